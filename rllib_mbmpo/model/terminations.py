"""What an episode's last step earns beyond an ordinary one: a crash's penalty, or a goal's bonus.

A network would predict the end and that jump apart from each other, and miss the jump as often as
not. Then a crash would cost nothing. So the jump is taken from the nearest real ends.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.data.episodes import Transitions, as_float

MAX_ENDS = 256
JUMP = 4.0  # In standard deviations of the other rewards.
SHARPEST = (2.0, 0.0)  # The slope and the offset of a termination's logit, where no chance shows.
PRIOR_WEIGHT, NEWTON_STEPS = 0.5, 25


def jumps(steps: Transitions) -> np.ndarray:
    """Returns that part of each reward, [N]. It is 0 unless the last steps stand out."""
    ends, ordinary = np.flatnonzero(steps.terminated), steps.reward[~steps.terminated]
    found = np.zeros(len(steps))
    if 0 < len(ends) < len(ordinary):
        beyond = steps.reward[ends] - np.median(ordinary)
        if np.abs(beyond).max() > JUMP * ordinary.std():
            found[ends] = beyond
    return found


def platt_scaling(logits: Tensor, ended: Tensor, counts: Tensor) -> Tensor:
    """Returns the slope and offset under which `logits` [..., N] best give the chance of `ended` [N].

    The networks see terminations repeated, so their own odds are too high. Each row counts `counts`
    [N] times. A weak prior keeps the result finite where the logits tell all ends from the rest.
    """
    logits = logits.reshape(-1, len(ended)).double().nan_to_num()
    features = torch.stack([logits, torch.ones_like(logits)], dim=-1).flatten(0, 1)
    weights, targets = (x.double().repeat(len(logits)) for x in (counts / len(logits), ended))
    prior = scale = features.new_tensor(SHARPEST)
    for _ in range(NEWTON_STEPS):
        chances = (features @ scale).sigmoid()
        gradient = features.T @ (weights * (chances - targets)) + PRIOR_WEIGHT * (scale - prior)
        curvature = features.T * (weights * chances * (1 - chances)) @ features
        step = torch.linalg.solve(curvature + PRIOR_WEIGHT * torch.eye(2).to(scale), gradient)
        scale = scale - step / (step.abs() / scale.new_tensor([0.25, 1.0])).max().clamp(min=1)
    return scale.float()


@dataclass(frozen=True)
class TerminalRewards:
    """The newest real ends of each kind: where, in stds of the data [M, O], and their jumps [M]."""

    places: Tensor
    std: Tensor
    jumps: Tensor

    @classmethod
    def of(cls, steps: Transitions, device: torch.device) -> TerminalRewards | None:
        """Returns None if no end has a jump."""
        if not (found := jumps(steps)).any():
            return None
        ends, std = np.flatnonzero(steps.terminated)[::-1], steps.next_obs.std(0) + 1e-12
        # Good and bad ends are kept apart: a run of crashes must not push out the one landing.
        is_good = found[ends] > (found[ends].min() + found[ends].max()) / 2
        ends = np.concatenate([ends[is_good][:MAX_ENDS], ends[~is_good][:MAX_ENDS]])
        parts = (steps.next_obs[ends] / std, std, found[ends])
        return cls(*(as_float(part).to(device) for part in parts))

    def at(self, reached: Tensor, terminated: Tensor) -> Tensor:
        """Returns the jump of each step, [...], that has `terminated` at `reached` [..., O]."""
        nearest = torch.cdist(reached[terminated] / self.std, self.places).argmin(-1)
        return torch.zeros_like(reached[..., 0]).masked_scatter(terminated, self.jumps[nearest])
