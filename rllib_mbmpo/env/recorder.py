"""Writes down each real step as it is taken, for runners and for the user's own loop alike."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from rllib_mbmpo.data.episodes import Transition
from rllib_mbmpo.data.journal import JournalFile, Record
from rllib_mbmpo.data.ledger import PendingAction
from rllib_mbmpo.env import interrupts


class Journal:
    """Hands out the files in which steps are kept as they are taken. This base class keeps none."""

    def begin(self) -> None:
        """Makes sure that all which has been booked so far is on disk."""

    def new_file(self) -> Path | None:
        """Returns a name that sorts after all earlier ones, or None if nothing is journalled."""

    def own_file(self) -> JournalFile | None:
        """Calls `begin`, and returns the open file for the steps that this process takes."""


class Recorder:
    """Writes each record of a real step to the journal, and then books it in the ledger.

    A record is a dict with any of these keys, and in a fleet with its `unit`:

    - `episode` and `evaluation`: a runner starts or continues the episode of that number.
    - `begun`: a step is about to be taken. In the user's own loop, this holds the `PendingAction`.
    - `step`: a `Transition`. With `reset` it is the first after a reset. With `runs_on` its action
      stays applied. An episode's last may have `success`.
    - `share`: the policy's share of the control from this record on.
    - `counts`: what is added to the fields of `Account`, for steps of which nothing else is kept.
    - `answers`: the unit's `PendingAction` is settled.

    Attributes:
        is_behind: Whether the journal and the books may differ, since a write has failed or was
            interrupted. The journal's keeper then starts it anew from the books.
    """

    def __init__(
        self, open_file: Callable[[], JournalFile | None], book: Callable[[Record], None]
    ) -> None:
        self._open_file, self._book, self.is_behind = open_file, book, False

    def begin(self, unit: str, pending: PendingAction | None = None) -> None:
        """Announces a step. If the journal cannot take that, it raises, and no step may be taken."""
        self._keep({"begun": pending and vars(pending)}, unit, has_happened=False)

    def end(self, unit: str, step: Transition, **marks: float) -> None:
        """Keeps the step's outcome. `marks` are further keys of its record."""
        self.note(unit, step=step, **marks)

    def note(self, unit: str = "", **record: Any) -> None:
        """Journals and books an event. If the journal fails, the event is booked and the error raised."""
        self._keep(record, unit, has_happened=True)

    def _keep(self, record: Record, unit: str, has_happened: bool) -> None:
        record, is_written = record | {"unit": unit} if unit else record, False
        try:
            file = self._open_file()
            self.is_behind = True
            if file:
                file.write(record)
            is_written = True
        finally:
            self.is_behind = True
            if is_written or has_happened:
                with interrupts.held(firmly=True):  # The step and its counts go in together.
                    self._book(record)
        self.is_behind = False


def is_stepping(records: list[Record]) -> bool:
    """Says whether a runner's records end with a step that was begun, and has no outcome."""
    return bool(records) and records[-1].get("begun", True) is None


def with_lost_step(records: list[Record]) -> list[Record]:
    """Completes the records of a runner that was cut off: a step that was in flight is lost."""
    return [*records, {"counts": {"lost_steps": 1}}] if is_stepping(records) else records
