"""Tells the user, once each, what the real data shows about their env."""

import numpy as np

from rllib_mbmpo.data.responses import without_effect
from rllib_mbmpo.dynamics.angles import find_wraps
from rllib_mbmpo.dynamics.diagnosis import (
    TRIED_HISTORY,
    history_gain,
    reward_is_unpredictable,
    unpredictable_entries,
)
from rllib_mbmpo.dynamics.fitting import MAX_WORKING_ROWS, FitReport
from rllib_mbmpo.dynamics.model import LearnedModel
from rllib_mbmpo.dynamics.rewards import REPEATED
from rllib_mbmpo.dynamics.scoring import evenly, held_out_rows
from rllib_mbmpo.env.functions import disagreements
from rllib_mbmpo.env.simulator import Simulator
from rllib_mbmpo.errors import warn
from rllib_mbmpo.training.agent import Agent

CONVINCING_GAIN = 3.0
MUCH_DATA = 1_000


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
