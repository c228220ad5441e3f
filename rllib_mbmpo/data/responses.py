"""What the stored steps show of each action's effect: whether, when, and in which row.

All of it rests on linear regression, beyond what the observation already explains.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rllib_mbmpo.data.columns import Columns
from rllib_mbmpo.data.episodes import Transitions
from rllib_mbmpo.data.spaces import FlatSpace

LEAST_ROWS, MOST_ROWS, MOST_FEATURES = 100, 3_000, 64
LONGEST_DELAY = 40
LEAST_FREEDOM = 0.003  # The share of an action's variance that the observation leaves open.
DOUBT = 1.3  # What a score must exceed the largest of chance by, in standard deviations.
EXPLAINS_MUCH, EXPLAINS_LITTLE = 0.3, 0.85  # The shares of a residual that are left.
PAST_STEPS = 4


class Response(NamedTuple):
    """What follows one entry of the action.

    Attributes:
        varies: Whether it moves at all, apart from the observation. If not, nothing more is known.
        has_effect: Whether anything observed, or the reward, depends on it.
        delay: The steps that pass before the strongest response; None if only the reward responds.
    """

    varies: bool
    has_effect: bool = False
    delay: int | None = None


def responses(steps: Transitions, obs: Columns, action: Columns) -> list[Response] | None:
    """Returns one for each entry of the action, or None if the steps are too few to tell."""
    steps = steps[-MOST_ROWS:]
    state = _features(steps.obs, obs)
    if len(steps) < max(LEAST_ROWS, 4 * state.shape[1]) or state.shape[1] > MOST_FEATURES:
        return None
    change = _features(steps.next_obs, obs) - state
    outcomes = _unit(_left(np.column_stack([change, steps.reward]), state))
    centred, found = state - state.mean(0), []
    for index, column in enumerate(action):
        own = _features(steps.action[:, [index]], (column,))
        own = own - own.mean(0)
        if _left(own, state).var(0).sum() <= LEAST_FREEDOM * own.var(0).sum() + 1e-24:
            found.append(Response(varies=False))
            continue
        lagged = [_earlier(own, steps, lag) for lag in range(LONGEST_DELAY + 1)]
        # An effect may be even, or change its sign with the state.
        others = np.hstack([own**2, (own[:, :, None] * centred[:, None]).reshape(len(own), -1)])
        scores = np.abs(_unit(_left(np.hstack([*lagged, others]), state)).T @ outcomes)
        chance = (np.sqrt(2 * np.log(scores.size)) + DOUBT) / np.sqrt(len(steps))
        by_delay = scores[: -others.shape[1], :-1].reshape(len(lagged), -1).max(1)
        delay = _delay(by_delay, own, steps, state, change) if by_delay.max() > chance else None
        found.append(Response(True, bool(scores.max() > chance), delay))
    return found


def without_effect(steps: Transitions, obs: FlatSpace, action: FlatSpace) -> str | None:
    """Names the entries of the action that were varied, and that nothing responded to."""
    found = responses(steps, obs.columns, action.columns) or []
    names = [
        name for name, r in zip(action.names, found, strict=False) if r.varies and not r.has_effect
    ]
    if not names:
        return None
    return (
        f"{', '.join(names)} changed neither the observation nor the reward in "
        f"{min(len(steps), MOST_ROWS):,} steps. Check that it reaches the plant. If it does, its "
        "effect is too weak or too late to show yet."
    )


def _delay(
    scores: np.ndarray, own: np.ndarray, steps: Transitions, state: np.ndarray, change: np.ndarray
) -> int:
    """Returns the first lag that carries much weight, when all are fitted at once."""
    lagged = np.hstack([_earlier(own, steps, lag) for lag in range(len(scores))])
    if len(steps) < 4 * lagged.shape[1]:
        return int(scores.argmax())
    left, targets = _left(lagged, state), _unit(_left(change, state))
    weights = np.abs(np.linalg.lstsq(left, targets, rcond=1e-6)[0])
    strongest = (
        weights[:, np.square(left.T @ targets).max(0).argmax()].reshape(len(scores), -1).max(1)
    )
    return int((strongest > strongest.max() / 2).argmax())


def is_logged_late(steps: Transitions, obs: Columns, action: Columns) -> bool:
    """Says whether each change follows from the next row's action, and from no earlier one.

    Under feedback the next action depends on the change too, but there the earlier ones still count.
    """
    steps = steps[-MOST_ROWS:]
    state, taken = _features(steps.obs, obs), _features(steps.action, action)
    change, later = _features(steps.next_obs, obs) - state, _earlier(taken, steps, -1)
    past = np.hstack([_earlier(taken, steps, lag) for lag in range(PAST_STEPS)])
    known = np.hstack([state, *(_earlier(change, steps, lag) for lag in (1, 2))])
    rows = ~(steps.terminated | steps.truncated)
    rows[-1] = False
    if rows.sum() < max(LEAST_ROWS // 4, 3 * (known.shape[1] + past.shape[1])):
        return False

    def left(targets: np.ndarray, *inputs: np.ndarray) -> np.ndarray:
        given = np.hstack(inputs)[rows]
        squares = np.square(_left(targets[rows], given)).sum(0) / (rows.sum() - given.shape[1])
        return squares + 1e-6 * targets.var(0) + 1e-30

    if (left(taken, state) <= LEAST_FREEDOM * taken.var(0) + 1e-24).any():
        return False
    with_both = left(change, known, past, later)
    needs_later = with_both < EXPLAINS_MUCH * left(change, known, past)
    needs_past = with_both < EXPLAINS_LITTLE * left(change, known, later)
    return bool(needs_later.any() and not needs_past.any())


def _features(values: np.ndarray, columns: Columns) -> np.ndarray:
    """Makes categories one-hot."""
    parts = [
        values[:, [i]] == c.low + np.arange(c.classes) if c.classes else values[:, [i]]
        for i, c in enumerate(columns)
    ]
    return np.hstack(parts).astype(np.float64)


def _earlier(values: np.ndarray, steps: Transitions, lag: int) -> np.ndarray:
    """Returns the rows `lag` steps before, or the nearest of the same episode."""
    starts, stops = steps.episode_bounds()
    first, last = (rows.repeat(stops - starts) for rows in (starts, stops - 1))
    return np.asarray(values[np.clip(np.arange(len(values)) - lag, first, last)])


def _left(targets: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """Returns the residuals of a linear fit."""
    given, wanted = _unit(inputs - inputs.mean(0)), targets - targets.mean(0)
    residuals = wanted - given @ np.linalg.lstsq(given, wanted, rcond=1e-8)[0]
    return np.asarray(residuals * (residuals.std(0) > 1e-7 * wanted.std(0)))


def _unit(values: np.ndarray) -> np.ndarray:
    return np.asarray(values / (np.linalg.norm(values, axis=0) + 1e-300))
