"""The rewards that a network would learn badly: outliers, rare ones, and those of a termination."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.data.episodes import Transitions, as_float

OUTLYING = 100.0  # An outlier lies this many ranges of the ordinary rewards beyond them.
REPEATED = 3
STANDS_OUT = 3.0  # In standard deviations of the rewards.
MAX_TERMINATIONS = 256


def reward_bounds(steps: Transitions) -> tuple[float, float]:
    """Returns where rewards are clipped: one range beyond the ordinary ones, if there is an outlier.

    A value counts in full at a termination, or once it has come `REPEATED` times. Until then it may be
    a glitch.
    """
    rewards, bounds = steps.reward[~steps.terminated], [-np.inf, np.inf]
    if len(rewards) >= OUTLYING / 2:
        ordered = np.partition(rewards, [REPEATED - 1, -REPEATED])
        low, high = ordered[REPEATED - 1], ordered[-REPEATED]
        if 0 < OUTLYING * (high - low) < low - rewards.min():
            bounds[0] = low - (high - low)
        if 0 < OUTLYING * (high - low) < rewards.max() - high:
            bounds[1] = high + (high - low)
    return float(bounds[0]), float(bounds[1])


def rare_rewards(rewards: np.ndarray) -> np.ndarray:
    """Says which of `rewards` stand out above the rest, as a sparse goal's do."""
    return np.asarray(rewards > rewards.mean() + STANDS_OUT * rewards.std())


def terminal_jumps(steps: Transitions) -> np.ndarray:
    """Returns what terminal steps earn beyond the median reward, [N]; all 0 unless one stands out."""
    ordinary, jumps = steps.reward[~steps.terminated], np.zeros(len(steps))
    if 0 < steps.terminated.sum() < len(ordinary):
        beyond = np.where(steps.terminated, steps.reward - np.median(ordinary), 0.0)
        if np.abs(beyond).max() > (STANDS_OUT + 1) * ordinary.std():
            return beyond
    return jumps


@dataclass(frozen=True)
class TerminalRewards:
    """Takes a crash's penalty, or a goal's bonus, from the nearest real termination.

    A network would predict the termination and that jump apart from each other, and miss the jump as
    often as not. Then a crash would cost nothing.

    Attributes:
        places: The newest real terminal observations, in stds of the data, [M, O].
        std: The standard deviation of each entry in the data, [O].
        jumps: From `terminal_jumps`, [M].
    """

    places: Tensor
    std: Tensor
    jumps: Tensor

    @classmethod
    def of(cls, steps: Transitions, device: torch.device) -> TerminalRewards | None:
        """Returns None if no termination has a jump."""
        if not (jumps := terminal_jumps(steps)).any():
            return None
        rows, std = np.flatnonzero(steps.terminated)[::-1], steps.next_obs.std(0) + 1e-12
        # Good and bad ones are kept apart: a run of crashes must not push out the one landing.
        is_good = jumps[rows] > (jumps[rows].min() + jumps[rows].max()) / 2
        rows = np.concatenate([rows[is_good][:MAX_TERMINATIONS], rows[~is_good][:MAX_TERMINATIONS]])
        parts = (steps.next_obs[rows] / std, std, jumps[rows])
        return cls(*(as_float(part).to(device) for part in parts))

    def at(self, reached: Tensor, terminated: Tensor) -> Tensor:
        """Returns each step's jump, [..., H], for rollouts through `reached` [..., H, O].

        A rollout ends at its first termination, so only that place is looked up.
        """
        first = terminated.float().argmax(-1, keepdim=True)
        ends = reached.take_along_dim(first[..., None], dim=-2).flatten(0, -2)
        nearest = torch.cdist(ends / self.std, self.places).argmin(-1)
        return self.jumps[nearest].view_as(first) * terminated
