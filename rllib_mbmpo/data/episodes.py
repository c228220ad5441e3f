"""The containers for real steps.

`terminated` means that the env ended the episode and nothing follows. `truncated` means that we stopped
watching, and the value of what follows still counts.
"""

from __future__ import annotations

from collections.abc import Sequence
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

    Only the last episode may still be open, and so lack one. Rows that are picked from the dataset
    by their numbers are in no such order.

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


def as_float(array: np.ndarray) -> Tensor:
    """Copies `array` into the networks' precision."""
    return torch.from_numpy(np.array(array, dtype=np.float32))
