"""The containers for real and imagined experience.

Imagined data is ordered [task, rollout, time, ...], written [T, R, H, ...] in docstrings, or
[T, N, ...] once rollouts and time are merged. Masks mark what is valid, so nothing is ever split
by a number from the config. `terminated` means that the env ended the episode and nothing follows.
`truncated` means that we stopped watching, and the value of what follows still counts.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Transition(NamedTuple):
    """One real step, flat and in env units."""

    obs: np.ndarray
    action: np.ndarray
    reward: float
    next_obs: np.ndarray
    terminated: bool
    truncated: bool


@dataclass(frozen=True)
class Transitions:
    """Real steps in episode order and env units. An episode's last row has an end flag.

    Only the last episode may still be open, and so lack one.

    Shapes: `obs` and `next_obs` [N, O], `action` [N, A], the others [N].
    """

    obs: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    next_obs: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray

    def __len__(self) -> int:
        return len(self.reward)

    def __getitem__(self, rows: slice | np.ndarray) -> Transitions:
        return Transitions(**{name: array[rows] for name, array in vars(self).items()})

    @classmethod
    def zeros(cls, count: int, obs_width: int, action_width: int) -> Transitions:
        """Allocates `count` rows."""
        return cls(
            obs=np.zeros((count, obs_width)),
            action=np.zeros((count, action_width)),
            reward=np.zeros(count),
            next_obs=np.zeros((count, obs_width)),
            terminated=np.zeros(count, dtype=bool),
            truncated=np.zeros(count, dtype=bool),
        )

    @classmethod
    def of_rows(cls, rows: Sequence[Transition]) -> Transitions:
        """Stacks one or more single steps."""
        return cls(*map(np.array, zip(*rows, strict=True)))

    @classmethod
    def join(cls, parts: Sequence[Transitions]) -> Transitions:
        """Puts `parts` one after another."""
        return cls(*(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(cls)))

    @property
    def is_unfinished(self) -> np.ndarray:
        """Marks the terminal steps whose outcome is not known, so that `next_obs` repeats `obs`."""
        return np.asarray(self.terminated & (self.next_obs == self.obs).all(-1))

    def episode_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the first row of each episode, and the row after its last."""
        ends = self.terminated | self.truncated
        ends[-1:] = True
        stops = np.flatnonzero(ends) + 1
        return np.concatenate([[0], stops])[:-1], stops


@dataclass(frozen=True)
class Rollouts:
    """Imagined steps. A rollout that is still valid at its last step is truncated there.

    Attributes:
        states: [T, R, H + 1, S]. The extra one is for bootstrapping.
        features: The same, encoded, [T, R, H + 1, F].
        samples: The policy's draws, before the action transform, [T, R, H, A].
        outputs: The policy's outputs that they were drawn from, [T, R, H, D].
        rewards: The env's reward, [T, R, H].
        bonus: What disagreement, limits and moves add to it for learning, [T, R, H].
        terminated: Whether the episode ends with this step, [T, R, H].
        valid: False after a termination, and once the rollout is not trusted, [T, R, H].
        uncertainty: How far the members have drifted apart, if that was asked for, [T, R, H].
    """

    states: Tensor
    features: Tensor
    samples: Tensor
    outputs: Tensor
    rewards: Tensor
    bonus: Tensor
    terminated: Tensor
    valid: Tensor
    uncertainty: Tensor

    def returns(self) -> Tensor:
        """Sums the env's reward over each rollout, [T, R]."""
        return (self.rewards * self.valid).sum(-1)


@dataclass(frozen=True)
class Batch:
    """Imagined steps ready for a policy gradient. All fields start with [T, N]."""

    features: Tensor
    samples: Tensor
    log_probs: Tensor
    advantages: Tensor
    value_targets: Tensor
    mask: Tensor

    def __post_init__(self) -> None:
        for name, tensor in vars(self).items():
            if tensor.shape[:2] != self.mask.shape:
                raise ValueError(
                    f"{name} has shape {tuple(tensor.shape)}, but must start with "
                    f"[tasks, steps] = {tuple(self.mask.shape)}."
                )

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


def as_float(array: np.ndarray) -> Tensor:
    """Copies `array` into the networks' precision."""
    return torch.from_numpy(np.array(array, dtype=np.float32))
