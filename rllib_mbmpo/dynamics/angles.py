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
# Over several turns a weaker sign will do: that this period explains more than its neighbours.
SEVERAL_TURNS, OTHER_PERIODS, CLEARLY_BETTER = 2.0, (0.7, 1.5), 0.7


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

    def columns_with(periods: dict[int, float]) -> Columns:
        return tuple(replace(c, period=periods.get(i, 0.0)) for i, c in enumerate(obs)) + action

    def errors(periods: dict[int, float]) -> torch.Tensor:
        return residuals(columns_with(periods), inputs, targets).square().mean(0) + floor

    def errors_when_turning(index: int, period: float) -> torch.Tensor:
        """Leaves the entry out, and lets it turn the others, as a joint turns a link."""
        phase, rest = inputs[:, [index]].double() * 2 * math.pi / period, inputs.clone()
        rest[:, index] = 0
        turning = torch.cat([phase.sin(), phase.cos()], dim=1)
        return residuals(columns_with(found), rest, targets, turning).square().mean(0) + floor

    for index, period in candidates:
        plain = errors(found)
        ratios = errors(found | {index: period}) / plain
        if ratios.min() < CONVINCING and ratios.max() < 2:
            found[index] = period
        elif extent[index] > SEVERAL_TURNS * period:
            turning = errors_when_turning(index, period)
            rivals = [plain, *(errors_when_turning(index, k * period) for k in OTHER_PERIODS)]
            is_best = (turning / torch.stack(rivals).amin(0)).min() < CLEARLY_BETTER
            if is_best and (turning / plain).max() < 2:
                found[index] = period
    return found
