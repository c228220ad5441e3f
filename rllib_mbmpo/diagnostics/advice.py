"""Tells the user, once each, what the real data shows about their env."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.algorithm.agent import Agent
from rllib_mbmpo.config.settings import DynamicsSettings
from rllib_mbmpo.data.buffer import RealBuffer
from rllib_mbmpo.data.responses import without_effect
from rllib_mbmpo.env.functions import disagreements
from rllib_mbmpo.env.simulator import Simulator
from rllib_mbmpo.errors import warn
from rllib_mbmpo.model.angles import find_wraps
from rllib_mbmpo.model.ensemble import Ensemble
from rllib_mbmpo.model.fitting import MAX_WORKING_ROWS, FitReport, gather
from rllib_mbmpo.model.rewards import REPEATED
from rllib_mbmpo.model.rollouts import LearnedModel
from rllib_mbmpo.model.scoring import evenly, held_out_rows
from rllib_mbmpo.nets.encoder import Encoder

CONVINCING_GAIN = 3.0
MUCH_DATA = 1_000
MIN_HELD_OUT_ROWS = 15
HISTORY_ROWS = 3_000
TRIED_HISTORY = 4
BARELY = 0.85


def check_functions(agent: Agent, simulator: Simulator) -> None:
    """Tries the user's functions on the first real steps, and compares them with those."""
    for note in simulator.pass_over_failing(agent.buffer.data):
        warn(note)
    if not agent.counters.fits:
        for message in disagreements(simulator.reward, simulator.termination, agent.buffer.data):
            warn(message)


def _advise_on_data(agent: Agent) -> None:
    counters, window, steps = agent.counters, agent.window, agent.buffer.data[-MAX_WORKING_ROWS:]
    if not counters.told_about_actions and (
        message := without_effect(steps, agent.obs, agent.action)
    ):
        counters.told_about_actions = True
        warn(message)
    if "angles" in counters.left_open and not counters.told_about_wraps:
        for index, period in find_wraps(window.obs, steps).items():
            if not window.obs[index].period:
                counters.told_about_wraps, name = True, agent.obs.names[index]
                warn(
                    f"{name} seems to wrap around, which showed too late to rebuild the models. For "
                    f"forecasts across that jump, start a run with angles={{{name!r}: {period:g}}}."
                )


def advise(agent: Agent, model: LearnedModel, report: FitReport, reward_is_learned: bool) -> None:
    """Warns about rewards that mislead, about what cannot be predicted, and about hidden state."""
    counters = agent.counters
    if reward_is_learned and not counters.told_about_reward and reward_is_unpredictable(report):
        counters.told_about_reward = True
        warn(
            "The reward cannot be predicted from the observation and action: its error on held-out "
            f"steps is {report.reward_error:.0%} of its variance. It may be rare or noisy, or depend "
            "on something not observed. Add that to the observation, or give a reward_fn."
        )
    if not counters.told_about_freak and np.isfinite(agent.ensemble.reward_bounds).any():
        counters.told_about_freak, rewards = True, agent.buffer.data.reward
        warn(
            f"A reward of {rewards[np.abs(rewards - np.median(rewards)).argmax()]:g} lies far beyond "
            f"all others. It is learned from as a much smaller one, unless it comes {REPEATED} times."
        )
    if not counters.told_about_ending and -model.failure.cost:
        counters.told_about_ending = True
        warn(
            "The rewards favour ending the episode: they are costs, and a termination stops them "
            "with no penalty. It comes in the worst states, so it is taken for a failure that goes on "
            f"at {-model.failure.cost:.3g} a step. To decide for yourself, give the last step a "
            "penalty, or each step a bonus."
        )
    # One fit on little data may simply be a poor one. A log alone gets no more data.
    if not counters.told_about_entries and (counters.fits > 1 or len(agent.buffer) >= MUCH_DATA):
        rows = evenly(held_out_rows(agent.buffer, agent.settings.dynamics), MUCH_DATA)
        if entries := unpredictable_entries(agent.ensemble, agent.buffer, rows):
            counters.told_about_entries = True
            names = [agent.obs.names[entry] for entry in entries]
            listed = ", ".join(names[:5]) + f" and {len(names) - 5} more" * (len(names) > 5)
            warn(
                f"The models barely beat predicting the mean for {listed}. That may be noise or an "
                "outside influence. Or it depends on something that is not observed (try "
                "history_length), or the fit is too short (try dynamics_model['train_steps'])."
            )
    if counters.outliers and not counters.told_about_outliers:
        counters.told_about_outliers = True
        warn(
            f"{len(counters.outliers):,} stored step(s), first step {counters.outliers[0]:,}, have a "
            "reading that is an error code or lies far from all others. They are kept, but not "
            "learned from. To decide for yourself, give that entry's range as valid."
        )
    is_due = counters.fits.bit_count() == 1  # Fits 1, 2, 4, 8 and so on.
    if is_due:
        _advise_on_data(agent)
    if is_due and agent.window.length == 1 and not counters.told_about_history:
        gain = history_gain(agent.ensemble, agent.buffer, agent.settings.dynamics)
        if gain > CONVINCING_GAIN:
            counters.told_about_history = True
            warn(
                f"The last {TRIED_HISTORY} steps predict the next observation with {gain:.0f} times "
                f"less error than one observation does. Set history_length={TRIED_HISTORY} if part "
                "of the state is hidden or actions lag. If not, the models only need more data."
            )


def reward_is_unpredictable(report: FitReport) -> bool:
    """Says whether the reward is badly predicted, and not only because the whole model still is."""
    limit = np.clip(5 * np.mean(report.member_errors), 0.25, 0.7)
    return report.num_validation_rows >= MIN_HELD_OUT_ROWS and bool(report.reward_error > limit)


def unpredictable_entries(ensemble: Ensemble, buffer: RealBuffer, rows: np.ndarray) -> list[int]:
    """Returns the entries on which, at the held-out `rows`, the models barely beat a mean.

    That is the mean value, or the last value plus the mean change, whichever is better.
    """
    if len(rows) < MIN_HELD_OUT_ROWS:
        return []
    examples, data = gather(buffer, rows, ensemble), buffer.data[-MAX_WORKING_ROWS:]
    outputs = ensemble.outputs_of_all(examples.state, examples.action)
    predicted = ensemble.next_obs(outputs, examples.state).mean(0).cpu().numpy()
    steps = buffer.data[rows]
    guesses = (predicted, data.next_obs.mean(0), steps.obs + (data.next_obs - data.obs).mean(0))
    ours, *plain = (np.square(guess - steps.next_obs).mean(0) for guess in guesses)
    # An entry that seldom moves may have stood still in all of these rows.
    moves = (steps.next_obs != steps.obs).sum(0) >= MIN_HELD_OUT_ROWS / 2
    varies = np.minimum(*plain) > np.square(1e-3 * data.next_obs.std(0))
    moves[ensemble.window.exogenous] = False
    return np.flatnonzero(moves & varies & (ours > BARELY * np.minimum(*plain))).tolist()


def history_gain(ensemble: Ensemble, buffer: RealBuffer, settings: DynamicsSettings) -> float:
    """Returns how many times smaller a short history makes the error of some observation entry.

    The contender is only a linear fit on `TRIED_HISTORY` steps. It must beat both the ensemble and
    a linear fit without history, on held-out data, on an entry that the ensemble gets clearly wrong.
    """
    rows = np.arange(max(0, len(buffer) - HISTORY_ROWS), len(buffer))
    rows = rows[rows - buffer.first_rows(rows) >= TRIED_HISTORY - 1]
    device = ensemble.weights.device
    is_held_out = buffer.held_out(rows, settings.valid_split_ratio, settings.valid_block_length)
    held_out = torch.from_numpy(is_held_out).to(device)
    window = replace(ensemble.window, length=TRIED_HISTORY, with_last_action=False)
    encoder = Encoder(window.columns + window.action, window.successors).to(device)
    if held_out.sum() < MIN_HELD_OUT_ROWS or (~held_out).sum() < 3 * encoder.width:
        return 1.0

    examples = gather(buffer, rows, ensemble)
    targets = ensemble.observation_part(ensemble.targets(examples))
    outputs = ensemble.outputs_of_all(examples.state, examples.action)
    predicted = ensemble.observation_part(ensemble.expected(outputs)).mean(0)
    with_history = torch.cat([buffer.states(rows, window).to(device), examples.action], dim=-1)
    encoder.calibrate(with_history)

    def linear_error(features: Tensor) -> Tensor:
        x, y = torch.cat([features, torch.ones_like(features[:, :1])], 1).double(), targets.double()
        seen = x[~held_out]
        ridge = 1e-4 * torch.eye(x.shape[1], device=device)
        solution = torch.linalg.solve(seen.T @ seen + ridge, seen.T @ y[~held_out])
        return (x @ solution - y)[held_out].square().mean(0).float()

    without = torch.minimum(
        (predicted - targets)[held_out].square().mean(0),
        linear_error(ensemble.inputs(examples.state, examples.action)),
    )
    gains = without / linear_error(encoder(with_history)).clamp(min=1e-4)
    return torch.where(without > 0.05, gains, 1.0).max().item()
