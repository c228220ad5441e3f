"""What the stored steps show of each action's effect: whether it has one, and in which row.

All of it rests on linear regression, beyond what the observation already explains.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rllib_mbmpo.data.columns import Columns
from rllib_mbmpo.data.episodes import Transitions
from rllib_mbmpo.data.spaces import FlatSpace

LEAST_ROWS, MOST_ROWS, MOST_FEATURES = 100, 3_000, 64
LONGEST_DELAY = 40
LEAST_FREEDOM = 0.003  # The share of an action's variance that the observation leaves open.
DOUBT = 1.3  # A score must exceed the expected maximum of chance scores by this many stds.
EXPLAINS_MUCH, EXPLAINS_LITTLE = 0.3, 0.85  # The shares of a residual that are left.
PAST_STEPS = 4
JUMP = 4.0  # In changes that four steps in five stay within.
Residuals = Callable[[np.ndarray], np.ndarray]


class Response(NamedTuple):
    """How the readings respond to one entry of the action.

    Attributes:
        varies: Whether it moves at all, apart from the observation. If not, nothing more is known.
        has_effect: Whether anything observed, or the reward, depends on it.
    """

    varies: bool
    has_effect: bool = False


def responses(steps: Transitions, obs: Columns, action: Columns) -> list[Response] | None:
    """Returns a `Response` for each entry of the action, or None if the steps are too few to tell."""
    steps = steps[-MOST_ROWS:]
    state = _features(steps.obs, obs)
    if len(steps) < max(LEAST_ROWS, 4 * state.shape[1]) or state.shape[1] > MOST_FEATURES:
        return None
    change = _without_jumps(_features(steps.next_obs, obs) - state)
    outcomes = np.column_stack([change, steps.reward])
    past_changes = [_earlier(change, steps, 1 + lag) for lag in range(PAST_STEPS)]
    beyond_state = _residuals(state)
    centred, found = state - state.mean(0), []
    for index, column in enumerate(action):
        own = _features(steps.action[:, [index]], (column,))
        own = own - own.mean(0)
        if beyond_state(own).var(0).sum() <= LEAST_FREEDOM * own.var(0).sum() + 1e-24:
            found.append(Response(varies=False))
            continue
        lagged = [_earlier(own, steps, lag) for lag in range(LONGEST_DELAY + 1)]
        # An effect may be even, or change its sign with the state.
        others = np.hstack([own**2, (own[:, :, None] * centred[:, None]).reshape(len(own), -1)])
        # What the other actions explain is no chance, and would pass for this one's effect.
        known = np.hstack([state, _features(steps.action, action, without=index)])
        tried = np.hstack([*lagged, others])
        # Past changes stand in for a velocity that no sensor shows. With many readings and few
        # steps they would explain everything, so the test without them counts too.
        has_effect = _correlate(tried, outcomes, known) or _correlate(
            tried, outcomes, np.hstack([known, *past_changes])
        )
        found.append(Response(True, has_effect))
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


def is_logged_late(steps: Transitions, obs: Columns, action: Columns) -> bool | None:
    """Says whether each change follows from the next row's action, and from no earlier one.

    Under feedback the next action depends on the change too, but there the earlier ones still count,
    and the past foretells that action. If they count and it does not, the answer is None: a test
    signal shows within its own row, and in later ones.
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
        squares = np.square(_residuals(given)(targets[rows])).sum(0) / (rows.sum() - given.shape[1])
        return squares + 1e-6 * targets.var(0) + 1e-30

    if (left(taken, state) <= LEAST_FREEDOM * taken.var(0) + 1e-24).any():
        return False
    with_both = left(change, known, past, later)
    needs_later = with_both < EXPLAINS_MUCH * left(change, known, past)
    needs_past = with_both < EXPLAINS_LITTLE * left(change, known, later)
    if needs_later.any() and needs_past.any():
        return None if (left(later, known, past) > EXPLAINS_LITTLE * taken.var(0)).all() else False
    return bool(needs_later.any())


def _correlate(causes: np.ndarray, outcomes: np.ndarray, known: np.ndarray) -> bool:
    """Says whether any cause and outcome correlate beyond chance, apart from what `known` explains."""
    beyond_known = _residuals(known)
    causes, outcomes = _unit(beyond_known(causes)), _unit(beyond_known(outcomes))
    scores = np.abs(causes.T @ outcomes) / _inflation(causes, outcomes)
    freedom = max(len(known) - known.shape[1], 1)
    return bool(scores.max() > (np.sqrt(2 * np.log(scores.size)) + DOUBT) / np.sqrt(freedom))


def _without_jumps(change: np.ndarray) -> np.ndarray:
    """Clips rare, large changes, such as an angle's at its seam, which would drown the rest."""
    most = JUMP * np.quantile(np.abs(change), 0.8, axis=0)
    return np.where(most > 0, change.clip(-most, most), change)


def _inflation(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns by how much slow columns of unit length correlate more by chance (Bartlett), [F, S]."""
    lags = range(1, 1 + len(first) // 10)[:LONGEST_DELAY]
    own = [np.array([np.vecdot(x[lag:].T, x[:-lag].T) for lag in lags]) for x in (first, second)]
    return np.asarray(np.sqrt(np.maximum(1, 1 + 2 * own[0].T @ own[1])))


def _features(values: np.ndarray, columns: Columns, without: int | None = None) -> np.ndarray:
    """Makes categories one-hot."""
    parts = [
        values[:, [i]] == c.low + np.arange(c.classes) if c.classes else values[:, [i]]
        for i, c in enumerate(columns)
        if i != without
    ]
    return np.hstack([values[:, :0], *parts]).astype(np.float64)


def _earlier(values: np.ndarray, steps: Transitions, lag: int) -> np.ndarray:
    """Returns the rows `lag` steps before, or the nearest of the same episode."""
    starts, stops = steps.episode_bounds()
    first, last = (rows.repeat(stops - starts) for rows in (starts, stops - 1))
    return np.asarray(values[np.clip(np.arange(len(values)) - lag, first, last)])


def _residuals(inputs: np.ndarray) -> Residuals:
    """Returns what maps targets to the residuals of their linear fit on `inputs`."""
    axes, sizes, _ = np.linalg.svd(_unit(inputs - inputs.mean(0)), full_matrices=False)
    axes = axes[:, sizes > 1e-8 * sizes.max(initial=0)]

    def of(targets: np.ndarray) -> np.ndarray:
        wanted = targets - targets.mean(0)
        left = wanted - axes @ (axes.T @ wanted)
        return np.asarray(
            left * (np.vecdot(left.T, left.T) > 1e-14 * np.vecdot(wanted.T, wanted.T))
        )

    return of


def _unit(values: np.ndarray) -> np.ndarray:
    return np.asarray(values / (np.linalg.norm(values, axis=0) + 1e-300))
