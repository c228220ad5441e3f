"""The seam through which the parts of a fit run side by side."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

Result = TypeVar("Result")


class Workers(Protocol):
    """Runs calls that need nothing of each other.

    A call may run on a copy of its arguments, so it returns whatever it changes.
    """

    @property
    def count(self) -> int:
        """How many run at once."""

    def start(self, calls: Sequence[Callable[[], Result]]) -> Callable[[], list[Result]]:
        """Gives each worker one, and the last worker the rest. Returns what waits for them."""


class _Alone:
    count = 1

    def start(self, calls: Sequence[Callable[[], Result]]) -> Callable[[], list[Result]]:
        return lambda: [call() for call in calls]


ALONE: Workers = _Alone()
