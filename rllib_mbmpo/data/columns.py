"""The flat form of observations and actions: one column per number, in the env's own units."""

import math
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Column:
    """One number of an observation or action.

    Attributes:
        low: Smallest value. For a category, the value of its first class.
        high: Largest value.
        classes: Number of classes of a category, or 0 for a quantity.
        integer: Whether a quantity takes whole values only.
        period: A full turn of an angle, or 0.
        limits: What an observed entry must keep within.
        valid: The range outside which a reading is dead. With None, `outliers` judges the readings.
        exogenous: Whether no action influences it.
        max_change: An action's largest move per step.
        is_mask: Whether it says that a class of the action is allowed.
        is_code: Whether it is part of a unit's code, which needs no scaling.
        goal_of: For an entry of a goal env's `desired_goal`, the index of its `achieved_goal`.
    """

    low: float = -math.inf
    high: float = math.inf
    classes: int = 0
    integer: bool = False
    period: float = 0.0
    limits: tuple[float, float] = (-math.inf, math.inf)
    valid: tuple[float, float] | None = None
    exogenous: bool = False
    max_change: float = math.inf
    is_mask: bool = False
    is_code: bool = False
    goal_of: int | None = None

    @property
    def width(self) -> int:
        """The number of network inputs: one per class, two for an angle, or else one."""
        return self.classes or (2 if self.period else 1)

    @property
    def bounded(self) -> bool:
        """Whether both bounds are real ones. Envs often write the largest float for "none"."""
        return max(abs(self.low), abs(self.high)) < 1e18

    @property
    def centre(self) -> float:
        """The middle of the range, or the allowed value nearest to 0 if it has no middle."""
        return (self.low + self.high) / 2 if self.bounded else min(max(0.0, self.low), self.high)


Columns = tuple[Column, ...]


def num_features(columns: Iterable[Column]) -> int:
    """Counts network inputs."""
    return sum(column.width for column in columns)
