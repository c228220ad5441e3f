"""Tells the user, once each, what the real data shows about their env."""

from collections.abc import Callable

import numpy as np

from rllib_mbmpo.algorithm.agent import Agent
from rllib_mbmpo.data.buffer import ReplayBuffer
from rllib_mbmpo.data.responses import without_effect
from rllib_mbmpo.env.functions import disagreements
from rllib_mbmpo.env.simulator import Simulator
from rllib_mbmpo.errors import warn
from rllib_mbmpo.model.ensemble import Ensemble
from rllib_mbmpo.model.fitting import MAX_WORKING_ROWS, FitReport, gather
from rllib_mbmpo.model.history import history_needed
from rllib_mbmpo.model.learned_model import LearnedModel
from rllib_mbmpo.model.rewards import REPEATED
from rllib_mbmpo.model.scoring import evenly, held_out_rows

MUCH_DATA = 1_000
MIN_HELD_OUT_ROWS = 15
BARELY = 0.85


def check_functions(agent: Agent, simulator: Simulator) -> None:
    """Tries the user's functions on the first real steps, and compares them with those."""
    for note in simulator.pass_over_failing(agent.buffer.data):
        warn(note)
    if not agent.fit_state.fits:
        for message in disagreements(simulator.reward, simulator.termination, agent.buffer.data):
            warn(message)


def advise(
    agent: Agent,
    model: LearnedModel,
    report: FitReport,
    reward_is_learned: bool,
    advised: list[str],
) -> None:
    """Warns about misleading rewards, unpredictable entries and hidden state, unless `advised` of it."""
    steps = agent.buffer.recent(MAX_WORKING_ROWS)
    topics: dict[str, Callable[[], str | None]] = {
        "reward": lambda: _on_reward(report) if reward_is_learned else None,
        "freak": lambda: _on_outlying_reward(agent),
        "ending": lambda: _on_failure(model),
        "entries": lambda: _on_entries(agent),
        "outliers": lambda: _on_outliers(agent),
        "memory": lambda: _on_memory(agent),
    }
    if agent.fit_state.fits.bit_count() == 1:  # These cost more: only fits 1, 2, 4, 8 and so on.
        topics["actions"] = lambda: without_effect(steps, agent.obs, agent.action)
        topics["history"] = lambda: _on_history(agent)
    for topic, look in topics.items():
        if topic not in advised and (message := look()):
            advised.append(topic)
            warn(message)


def _on_reward(report: FitReport) -> str | None:
    """Speaks if the reward is badly predicted, and not only because the whole model still is."""
    limit = np.clip(5 * np.mean(report.member_errors), 0.25, 0.7)
    if report.num_validation_rows < MIN_HELD_OUT_ROWS or not report.reward_error > limit:
        return None
    return (
        "The reward cannot be predicted from the observation and action: its error on held-out "
        f"steps is {report.reward_error:.0%} of its variance. It may be rare or noisy, or depend "
        "on something not observed. Add that to the observation, or give a reward_fn."
    )


def _on_outlying_reward(agent: Agent) -> str | None:
    if not np.isfinite(agent.ensemble.reward_bounds).any():
        return None
    rewards = agent.buffer.data.reward
    return (
        f"A reward of {rewards[np.abs(rewards - np.median(rewards)).argmax()]:g} lies far beyond "
        f"all others. It is learned from as a much smaller one, unless it comes {REPEATED} times."
    )


def _on_failure(model: LearnedModel) -> str | None:
    if not model.failure.cost:
        return None
    return (
        "The rewards favour ending the episode: they are costs, and a termination stops them. It "
        f"comes in the worst states, so it is taken for a failure that goes on at "
        f"{-model.failure.cost:.3g} a step. To decide for yourself, give each step a bonus."
    )


def _on_entries(agent: Agent) -> str | None:
    # One fit on little data may simply be a poor one. A log alone gets no more data.
    if agent.fit_state.fits <= 1 and len(agent.buffer) < MUCH_DATA:
        return None
    rows = evenly(held_out_rows(agent.buffer, agent.settings.dynamics), MUCH_DATA)
    if not (entries := unpredictable_entries(agent.ensemble, agent.buffer, rows)):
        return None
    names = [agent.obs.names[entry] for entry in entries]
    listed = ", ".join(names[:5]) + f" and {len(names) - 5} more" * (len(names) > 5)
    return (
        f"The models barely beat predicting the mean for {listed}. That may be noise or an "
        "outside influence. Or it depends on something that is not observed (try "
        "history_length), or the fit is too short (try dynamics_model['train_steps'])."
    )


def _on_outliers(agent: Agent) -> str | None:
    if not (rows := agent.fit_state.outliers):
        return None
    return (
        f"{len(rows):,} stored step(s), first step {rows[0]:,}, have a "
        "reading that is an error code or lies far from all others. They are kept, but not "
        "learned from. To decide for yourself, give that entry's range as valid."
    )


def _on_memory(agent: Agent) -> str | None:
    if "history_length" not in agent.left_open or agent.settings.history_length == 1:
        return None
    delay = f", with a delay of {agent.fit_state.delay} step(s)" * bool(agent.fit_state.delay)
    return (
        f"The steps show hidden state{delay}, so the models and the policy now see the last "
        f"{agent.window.length}. Reset a loaded policy at each episode's start. history_length=1 "
        "keeps a policy without memory."
    )


def _on_history(agent: Agent) -> str | None:
    if "history_length" in agent.left_open:
        return None
    length = history_needed(agent.ensemble, agent.buffer)
    if length == agent.window.length:
        return None
    return (
        f"The last {length} steps predict the plant clearly better than {agent.window.length}: part "
        f"of its state is hidden, or actions lag. Start a run with history_length={length}."
    )


def unpredictable_entries(ensemble: Ensemble, buffer: ReplayBuffer, rows: np.ndarray) -> list[int]:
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
