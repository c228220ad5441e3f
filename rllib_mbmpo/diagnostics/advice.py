"""Tells the user, once each, what the real data shows about their env."""

from collections.abc import Callable

import numpy as np

from rllib_mbmpo.control.step_tests import unidentified
from rllib_mbmpo.data.buffer import ReplayBuffer
from rllib_mbmpo.data.episodes import Transitions
from rllib_mbmpo.data.plant import KnownFunctions
from rllib_mbmpo.data.responses import without_effect
from rllib_mbmpo.diagnostics.sufficiency import coarse_readings, missing_tests
from rllib_mbmpo.env.functions import disagreements
from rllib_mbmpo.env.simulator import Simulator
from rllib_mbmpo.errors import warn
from rllib_mbmpo.holdings import Holdings
from rllib_mbmpo.model.ensemble import Ensemble
from rllib_mbmpo.model.fitting import MAX_WORKING_ROWS, FitReport, gather
from rllib_mbmpo.model.forecasting import evenly, forecast_error
from rllib_mbmpo.model.identification import linear_model
from rllib_mbmpo.model.regression import CLEARLY, MAX_ROWS
from rllib_mbmpo.model.rewards import REPEATED
from rllib_mbmpo.model.scoring import held_out_rows

MUCH_DATA = 1_000
MIN_HELD_OUT_ROWS = 15
BARELY = 0.85


def check_functions(simulator: Simulator, buffer: ReplayBuffer, is_first: bool) -> None:
    """Checks the user's reward and termination functions against the first real steps."""
    steps = buffer[:MUCH_DATA]
    messages = simulator.pass_over_failing(steps)
    if is_first:
        messages += disagreements(simulator.reward, simulator.termination, steps)
    for message in messages:
        warn(message)


def advise(held: Holdings, report: FitReport, known: KnownFunctions, advised: list[str]) -> None:
    """Warns about misleading rewards, unpredictable entries and hidden state, once for each topic."""
    buffer, dynamics = held.buffer(), held.state.dynamics
    topics: dict[str, Callable[[], str | None]] = {
        "reward": lambda: None if known.reward else _on_reward(report),
        "freak": lambda: _on_outlying_reward(dynamics.ensemble, buffer),
        "outliers": lambda: _on_outliers(dynamics.findings.outliers),
        "memory": lambda: _on_memory(held),
    }
    if held.settings.environment.baseline is not None or held.settings.max_real_steps == 0:
        unknown = (
            unidentified(dynamics.findings.uncertainty) if buffer.stored.logs.num_steps else []
        )
        topics["tests"] = lambda: missing_tests(buffer.recent(MAX_ROWS), held.action, unknown)
    if buffer.stored.logs.period:
        topics["period"] = lambda: coarse_readings(buffer.recent(MAX_ROWS), dynamics.window)
    if dynamics.findings.fits.bit_count() == 1:  # Costly checks: only at fits 1, 2, 4, 8 and so on.
        steps = buffer.recent(MAX_WORKING_ROWS)
        topics["ending"] = lambda: _on_failure(steps, known)
        topics["entries"] = lambda: _on_entries(held, buffer)
        topics["actions"] = lambda: without_effect(steps, held.obs, held.action)
        topics["history"] = lambda: _on_history(held, buffer)
    for topic, look in topics.items():
        if topic not in advised and (message := look()):
            advised.append(topic)
            warn(message)


def _on_reward(report: FitReport) -> str | None:
    """Returns a warning if the reward is badly predicted, and not only because the whole model is."""
    limit = np.clip(5 * np.mean(report.member_errors), 0.25, 0.7)
    if report.num_validation_rows < MIN_HELD_OUT_ROWS or not report.reward_error > limit:
        return None
    return (
        "The reward cannot be predicted from the observation and action: its error on held-out "
        f"steps is {report.reward_error:.0%} of its variance. It may be rare or noisy, or depend "
        "on something not observed. Add that to the observation, or give a reward_fn."
    )


def _on_outlying_reward(ensemble: Ensemble, buffer: ReplayBuffer) -> str | None:
    if not np.isfinite(ensemble.reward_bounds).any():
        return None
    rewards = buffer.data.reward
    return (
        f"A reward of {rewards[np.abs(rewards - np.median(rewards)).argmax()]:g} lies far beyond "
        f"all others. It is learned from as a much smaller one, unless it comes {REPEATED} times."
    )


def _on_failure(steps: Transitions, known: KnownFunctions) -> str | None:
    """Returns a warning if rewards are costs, and terminating in a bad state costs little more."""
    rewards, last = known.rewards_of(steps) if known.reward else steps.reward, steps.terminated
    if not REPEATED <= last.sum() <= len(steps) / 2 or rewards.mean() >= 0:
        return None
    final, usual = np.median(rewards[last]), np.quantile(rewards[~last], 0.25)
    if not 10 * usual < final < usual:
        return None
    return (
        "The rewards favour ending the episode: they are costs, and a termination stops them. If a "
        "termination is a failure, give it a penalty, or give each step a bonus."
    )


def _on_entries(held: Holdings, buffer: ReplayBuffer) -> str | None:
    # One fit on little data may simply be a poor one. A log alone gets no more data.
    if held.state.dynamics.findings.fits <= 1 and len(buffer) < MUCH_DATA:
        return None
    rows = held_out_rows(buffer, held.settings.dynamics.valid_split_ratio)
    rows = evenly(buffer.with_history(rows, held.state.window.length), MUCH_DATA)
    if not (entries := unpredictable_entries(held.state.dynamics.ensemble, buffer, rows)):
        return None
    names = [held.obs.names[entry] for entry in entries]
    listed = ", ".join(names[:5]) + f" and {len(names) - 5} more" * (len(names) > 5)
    return (
        f"The models barely beat predicting the mean for {listed}. That may be noise or an "
        "outside influence. Or it depends on something that is not observed (try "
        "history_length), or the fit is too short (try dynamics_model['train_steps'])."
    )


def _on_outliers(rows: list[int]) -> str | None:
    if not rows:
        return None
    return (
        f"{len(rows):,} stored step(s), first step {rows[0]:,}, have a "
        "reading that is an error code or lies far from all others. They are kept, but not "
        "learned from. To decide for yourself, give that entry's range as valid."
    )


def _on_memory(held: Holdings) -> str | None:
    dynamics = held.state.dynamics
    if held.settings.history_length or dynamics.shapes.history_length == 1:
        return None
    delay = f", with a delay of {dynamics.findings.delay} step(s)" * bool(dynamics.findings.delay)
    return (
        f"The steps show hidden state{delay}, so the models and the policy now see the last "
        f"{dynamics.window.length}. Reset a loaded policy at each episode's start. history_length=1 "
        "keeps a policy without memory."
    )


def _on_history(held: Holdings, buffer: ReplayBuffer) -> str | None:
    dynamics, present = held.state.dynamics, held.state.window.length
    length = dynamics.findings.order
    rows = held_out_rows(buffer, held.settings.dynamics.valid_split_ratio)
    if held.settings.history_length is None or length <= present or not len(rows):
        return None
    longer = linear_model(dynamics, buffer, held.settings, length)
    ours, theirs = (forecast_error(each.ensemble, buffer, rows) for each in (dynamics, longer))
    if not CLEARLY * theirs < ours:
        return None
    return (
        f"The last {length} steps predict the plant clearly better than {present}: part "
        f"of its state is hidden, or actions lag. Start a run with history_length={length}."
    )


def unpredictable_entries(ensemble: Ensemble, buffer: ReplayBuffer, rows: np.ndarray) -> list[int]:
    """Returns the entries on which, at the held-out `rows`, the models barely beat a mean.

    The naive forecast is the mean value, or the last value plus the mean change, whichever is better.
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
