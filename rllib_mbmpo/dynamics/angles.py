"""Finds the observation entries that are raw angles, in radians or degrees."""

import math
from dataclasses import replace

import numpy as np
import torch

from rllib_mbmpo.core.columns import Columns
from rllib_mbmpo.core.trajectories import Transitions, as_float
from rllib_mbmpo.dynamics.regression import residuals

PERIODS = (2 * math.pi, 360.0)
MIN_ROWS, MAX_ENTRIES = 100, 64
LARGEST_TURN = 1 / 6  # Of a period, in one step.
CONVINCING = 0.1  # The share of some error that may be left.


def find_angles(obs: Columns, action: Columns, steps: Transitions) -> dict[int, float]:
    """Returns the period of each entry that jumps by one, or on which all else depends by one."""
    if len(steps) < MIN_ROWS or len(obs) > MAX_ENTRIES:
        return {}
    change, found = steps.next_obs - steps.obs, {}
    extent = np.ptp(np.vstack([steps.obs, steps.next_obs]), axis=0)
    candidates = []
    for index, column in enumerate(obs):
        for period in () if column.classes else PERIODS:
            turn = (change[:, index] + period / 2) % period - period / 2
            if extent[index] < period / 2 or np.abs(turn).max() > LARGEST_TURN * period:
                continue
            if np.abs(change[:, index]).max() < period / 2:
                candidates.append((index, period))
            elif extent[index] <= 1.001 * period and np.mean(turn != 0) > 0.5:
                found[index], change[:, index] = period, turn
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
