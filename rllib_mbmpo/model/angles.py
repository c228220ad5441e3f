"""Finds the observation entries that are raw angles, or that wrap as a clock does."""

import math
from dataclasses import replace

import numpy as np
import torch

from rllib_mbmpo.data.columns import Columns
from rllib_mbmpo.data.episodes import Transitions, as_float
from rllib_mbmpo.model.regression import MIN_ROWS, MOST_INPUTS, residuals

PERIODS = (2 * math.pi, 360.0)
CLOCKS = (7.0, 12.0, 24.0, 60.0, 168.0, 365.0, 1_440.0, 86_400.0)
LARGEST_TURN = 1 / 6  # The most that an angle may turn in one step, in periods.
CONVINCING = 0.1  # The share of some error that may be left.


def _turn(change: np.ndarray, period: float) -> np.ndarray:
    return np.asarray((change + period / 2) % period - period / 2)


def find_wraps(obs: Columns, steps: Transitions) -> dict[int, float]:
    """Returns the period of each entry that moves in small steps, except for jumps by a whole period."""
    found = {}
    for index, column in enumerate(obs):
        before, after = steps.obs[:, index], steps.next_obs[:, index]
        change, extent = after - before, np.ptp([before, after])
        is_jump = np.abs(change) > extent / 2
        ticks = change[~is_jump & (change != 0)]
        if column.classes or not (is_jump.any() and len(ticks)):
            continue
        periods = [*PERIODS, column.high - column.low] if len(ticks) > len(change) / 2 else []
        if np.ptp(ticks) <= 1e-4 * extent:  # A clock. One jump may be a timer's reset, though.
            wraps = -np.sign(ticks[0]) * (change[is_jump] - ticks.mean())
            own = [float(f"{wraps[0]:.5g}")] * (len(wraps) > 1)
            fitting = (p for p in (*PERIODS, *CLOCKS, *own) if np.allclose(wraps, p, rtol=1e-4))
            periods = [*fitting, *periods[: len(PERIODS)]]
        for period in periods:
            is_spanned = period / 2 <= np.abs(change).max() and 0 < extent <= 1.001 * period
            if is_spanned and np.abs(_turn(change, period)).max() <= LARGEST_TURN * period:
                found[index] = float(period)
                break
    return found


def find_angles(obs: Columns, action: Columns, steps: Transitions) -> dict[int, float]:
    """Returns the period of each entry that wraps around, or on which the plant depends periodically."""
    if len(steps) < MIN_ROWS or 3 * len(obs) > MOST_INPUTS:
        return {}
    change, found = steps.next_obs - steps.obs, find_wraps(obs, steps)
    for index, period in found.items():
        change[:, index] = _turn(change[:, index], period)
    gaps = np.diff(np.sort(np.vstack([steps.obs, steps.next_obs]), axis=0), axis=0)
    candidates = []
    for index, column in enumerate(obs):
        for period in () if column.classes or index in found else PERIODS:
            turn = _turn(change[:, index], period)
            # Readings that lie far apart, as those of a fleet's units may, show nothing between them.
            covered = gaps[:, index].sum(where=gaps[:, index] <= LARGEST_TURN * period)
            if covered < period / 2 or np.abs(turn).max() > LARGEST_TURN * period:
                continue
            if np.abs(change[:, index]).max() < period / 2:
                candidates.append((index, period))
    targets = torch.from_numpy(np.column_stack([change, steps.reward]))
    inputs, floor = as_float(np.hstack([steps.obs, steps.action])), 1e-5 * targets.var(0) + 1e-30

    def errors(periods: dict[int, float]) -> torch.Tensor:
        columns = tuple(replace(c, period=periods.get(i, 0.0)) for i, c in enumerate(obs))
        return residuals(columns + action, inputs, targets).square().mean(0) + floor

    for index, period in candidates:
        ratios = errors(found | {index: period}) / errors(found)
        if ratios.min() < CONVINCING and ratios.max() < 2:
            found[index] = period
    return found
