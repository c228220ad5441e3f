"""Recognises the readings that no plant gave: a sensor's error codes, and far outliers."""

import numpy as np

from rllib_mbmpo.data.columns import Column, Columns
from rllib_mbmpo.data.episodes import Transitions
from rllib_mbmpo.data.spaces import LARGEST_VALUE

_NINES = [sign * (10.0**n - less) for sign in (-1, 1) for n in range(3, 10) for less in (1, 0.1)]
_FULL_SCALE = [code / 10**n for code in (-32768, -32767, 32767, 65535) for n in range(3)]
ERROR_CODES = np.array([*_NINES, *_FULL_SCALE, -99, -99.9, -99.99, -999.25, -(2**31), 2**31 - 1])
FAR = 5.0  # The distance from the nearest ordinary reading, in ranges of the ordinary readings.
ABSURD = 20.0  # In the same unit as `FAR`.
LONGEST_SPIKE = 2
JITTER = 1e-5  # Closer values count as equal, since a body at rest shows nothing of its range.
LEAST_VALUES, MOST_STUCK_VALUES = 8, 3
LOOSE_BOUND = 1e9  # A space's bound beyond this says nothing.


def dead_readings(
    values: np.ndarray, column: Column, far: float = FAR, is_action: bool = False
) -> np.ndarray:
    """Marks the dead ones among one entry's `values` [N], which are in time order.

    A `valid` range decides alone. Without one, a value is dead if it lies `far` from all ordinary
    ones, and is a short spike, outside the space, or absurd and stuck. An error code need only lie
    one range away. A level that the plant really keeps for a while is none of these, and an
    action may pulse.
    """
    is_dead = ~(np.abs(values) < LARGEST_VALUE)
    if column.valid:
        return is_dead | (values < column.valid[0]) | (values > column.valid[1])
    distinct = np.unique(values[~is_dead])
    ordinary = distinct[~np.isin(distinct, ERROR_CODES)]
    if not len(ordinary):
        return is_dead
    grain = JITTER * min(1.0, np.abs(ordinary).max()) or 1.0
    ordinary = ordinary[np.unique((ordinary / grain).round(), return_index=True)[1]]
    low, high = _bulk(ordinary, far)
    beyond = np.maximum(low - values, values - high)
    is_far, is_outside = beyond > far * (high - low), (values < column.low) | (values > column.high)
    is_unvouched = is_outside | (max(abs(column.low), abs(column.high)) > LOOSE_BOUND)
    is_dead |= np.isin(values, ERROR_CODES) & (beyond > high - low) & is_unvouched
    if len(ordinary) < LEAST_VALUES or column.classes or not is_far.any():
        return is_dead
    runs = np.cumsum(np.diff(is_far, prepend=False))
    is_spike = np.bincount(runs)[runs] <= LONGEST_SPIKE * (not is_action)
    is_stuck = len(np.unique(values[is_far])) <= MOST_STUCK_VALUES
    is_absurd = is_stuck & (beyond > ABSURD * (high - low)) & (values != 0)
    return is_dead | (is_far & (is_spike | is_outside | is_absurd))


def _bulk(distinct: np.ndarray, far: float) -> tuple[float, float]:
    """Widens the middle half of the sorted `distinct` values, up to any gap of `far` times its range."""
    if len(distinct) < LEAST_VALUES:
        return distinct[0], distinct[-1]
    first, last, gaps = len(distinct) // 4, 3 * len(distinct) // 4, np.diff(distinct)
    for _ in range(2):
        above = gaps[last:] > far * (distinct[last:-1] - distinct[first])
        last += int(np.append(above, True).argmax())
        below = gaps[:first] > far * (distinct[last] - distinct[1 : first + 1])
        first -= int(np.append(below[::-1], True).argmax())
    return distinct[first], distinct[last]


def dead_entries(steps: Transitions, obs: Columns, far: float = FAR) -> np.ndarray:
    """Marks the entries, [N, O], that are dead before or after each of `steps`."""
    is_dead = np.zeros(steps.obs.shape, dtype=bool)
    for index, column in enumerate(obs):
        before, after = steps.obs[:, index], steps.next_obs[:, index]
        extent = max(before.max(), after.max()) - min(before.min(), after.min())
        # Without such a jump, no gap is wide enough.
        if column.valid or np.abs(after - before).max() > extent / 10:
            may_jump = steps.terminated & (column.valid is None)  # A crash may make a reading jump.
            is_dead[:, index] = dead_readings(before, column, far)
            is_dead[:, index] |= dead_readings(after, column, far) & ~may_jump
    return is_dead
