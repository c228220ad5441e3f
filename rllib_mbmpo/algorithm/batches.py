"""The container for imagined experience.

It is ordered [task, rollout, time, ...], written [T, R, H, ...] in docstrings, or [T, N, ...] once
rollouts and time are merged. Masks mark what is valid, so nothing is split by a number from the config.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields

import torch
from torch import Tensor


@dataclass(frozen=True)
class Batch:
    """Imagined steps ready for a policy gradient. All fields start with [T, N]."""

    features: Tensor
    samples: Tensor
    log_probs: Tensor
    advantages: Tensor
    value_targets: Tensor
    mask: Tensor

    def map(self, function: Callable[[Tensor], Tensor]) -> Batch:
        """Applies `function` to every field."""
        return Batch(**{name: function(tensor) for name, tensor in vars(self).items()})

    @classmethod
    def join(cls, parts: Sequence[Batch]) -> Batch:
        """Concatenates each task's steps."""
        return cls(*(torch.cat([getattr(p, f.name) for p in parts], 1) for f in fields(cls)))


def task_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Averages `values` [T, N] over each task's valid steps, giving [T]."""
    return (values * mask).sum(1) / mask.sum(1).clamp(min=1)
