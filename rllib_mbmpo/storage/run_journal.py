"""Keeps a running loop's journal in step with its checkpoints."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from rllib_mbmpo.data.journal import OPEN_SUFFIX, read_records
from rllib_mbmpo.errors import InputError, warn
from rllib_mbmpo.storage.checkpoint import Checkpoint
from rllib_mbmpo.storage.resuming import Resumption
from rllib_mbmpo.storage.segments import About, Segment, places_of
from rllib_mbmpo.training.loop import Loop


class RunJournal:
    """Writes nothing until the first step or save, so a run that is only read is not disturbed.

    Attributes:
        folder: Where the journal is, or None if there is none.
    """

    def __init__(self, folder: Path | None, loop: Loop) -> None:
        self.folder, self._loop = folder, loop
        self._segment: Segment | None = None
        self._about = About("", [], None, None, None)
        self._files = 0
        self._leftovers: list[Segment] = []
        try:
            if folder is not None:
                folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"The journal cannot be kept in {folder}: {error.strerror}.") from None

    def begin(self) -> None:
        """Makes sure that the state which the next steps follow is on disk."""
        while self._leftovers:
            self._leftovers.pop().delete()
        if self.folder is not None and self._segment is None:
            state = Checkpoint.of(self._loop)
            self._about = replace(self._about, checkpoint=state.id, places=[], replaces=None)
            self._switch_to(self._create(self._about, state))

    def new_file(self) -> Path | None:
        """Returns a name that sorts after all earlier ones, or None if nothing is journalled."""
        if self._segment is None:
            return None
        self._files += 1
        return self._segment.folder / f"{self._files:09d}{OPEN_SUFFIX}"

    def follow(self, restored: Checkpoint, resumed: Resumption | None) -> None:
        """Notes that the loop now continues from `restored`: in `resumed`'s segment, or in a new one."""
        if resumed is None or resumed.segment.folder.parent != self.folder:
            self._segment, self._about = None, About("", [], None, None, restored.id)
            self._leftovers = []
            return
        self._segment, self._about = resumed.segment, resumed.about
        self._leftovers = [
            s for s in Segment.all_in(resumed.segment.folder.parent) if _is_left_over(s, resumed)
        ]
        files = resumed.segment.files
        self._files = int(files[-1].name.partition(".")[0]) if files else 0
        if files and not any("end" in record for record in read_records(files[-1])[-1:]):
            files[-1].replace(files[-1].with_name(f"{self._files:09d}{OPEN_SUFFIX}"))

    @contextmanager
    def handing_over(
        self, checkpoint: Checkpoint, location: str | None, is_rescue: bool = False
    ) -> Iterator[None]:
        """Surrounds the save of the loop's present state, and then drops the steps that it holds.

        The next segment is there before the save begins, and the last one stays until it has ended.
        So a kill at any moment leaves one whose checkpoint is whole.

        Args:
            checkpoint: What is being saved.
            location: Where to: a path or a URI; "" for the trial's folder; or None for a place that
                we could not read again, so that the journal needs a copy.
            is_rescue: Whether the user did not ask for this save.
        """
        if self.folder is None:
            yield
            return
        old = self._segment
        if old is not None:
            self.begin()
        about = About(
            checkpoint.id,
            places_of(location, self.folder) if location else [],
            old.folder.name if old else None,
            self._about.last_save if is_rescue else checkpoint.id,
            self._about.origin,
        )
        new = self._create(about, checkpoint if location is None else None)
        try:
            yield
        except BaseException as error:
            new.delete()
            if old is not None:
                error.add_note(f"The real steps are still in the journal {self.folder}")
            raise
        self._about = about
        self._switch_to(new)
        if old is not None:
            old.delete()

    def note_change(self) -> None:
        """Keeps a copy of the present state, which has changed by more than journalled steps."""
        if self._segment is not None:
            with self.handing_over(Checkpoint.of(self._loop), None, is_rescue=True):
                pass

    def _create(self, about: About, own: Checkpoint | None) -> Segment:
        assert self.folder is not None
        last = Segment.all_in(self.folder)[-1:]
        if self._segment is None and last and last[0].files:
            warn(f"This run does not continue from the steps in {last[0].folder}. They stay there.")
        return Segment.create(self.folder, about, own)

    def _switch_to(self, new: Segment) -> None:
        """Goes on in `new`, and removes the segments of abandoned attempts that hold no steps."""
        assert self.folder is not None
        old, self._segment, self._files = self._segment, new, 0
        self._loop.own.close_file()
        for other in Segment.all_in(self.folder):
            if other not in (new, old) and not other.files:
                other.delete()


def _is_left_over(segment: Segment, resumed: Resumption) -> bool:
    """Says whether a kill during a save left `segment` behind: the old one, or the unused new one."""
    name = segment.folder.name
    return name == resumed.about.replaces or name > resumed.segment.folder.name
