"""A journal's folder. It has a segment for the steps that follow one checkpoint.

A segment is a folder `segment-N` with `about.jsonl` and the steps' files. The newest is the one that
counts. Where no saved checkpoint comes before the steps, the segment holds one of its own.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from rllib_mbmpo.data.journal import (
    OPEN_SUFFIX,
    JournalFile,
    force_to_disk,
    read_records,
    staging_folder,
)
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.storage.archive import FILE_NAME
from rllib_mbmpo.storage.checkpoint import Checkpoint

ABOUT = "about.jsonl"
PATTERN = "segment-*"
Extent = list[tuple[str, int]]


@dataclass(frozen=True)
class About:
    """Identifies the checkpoint that a segment's steps follow. Checkpoints are given by their ids.

    Attributes:
        checkpoint: The checkpoint that the steps follow.
        places: That checkpoint's path, relative to the journal's folder and absolute.
        replaces: The segment whose steps that checkpoint holds. A finished save deletes that segment.
        last_save: The last checkpoint that the user saved, as opposed to a rescue.
        origin: The checkpoint of another run, or of an earlier time, that this run set out from.
        failed_saves: The saves since `last_save` that raised, and may have been written all the same.
    """

    checkpoint: str
    places: list[str]
    replaces: str | None
    last_save: str | None
    origin: str | None
    failed_saves: list[str] = field(default_factory=list)

    @property
    def saves(self) -> list[str | None]:
        """The saved checkpoints that stand for this run."""
        return [self.last_save, *self.failed_saves]


@dataclass(frozen=True)
class Segment:
    """One segment on disk."""

    folder: Path

    @classmethod
    def all_in(cls, journal: Path) -> list[Segment]:
        """Lists a journal's segments, oldest first."""
        return [cls(folder) for folder in sorted(journal.glob(PATTERN))]

    @classmethod
    def create(
        cls, journal: Path, about: About, own: Checkpoint | None, carried: Sequence[Path] = ()
    ) -> Segment:
        """Adds the newest segment in one step.

        Args:
            journal: The journal's folder.
            about: The checkpoint that the segment's steps follow.
            own: A checkpoint to store in the segment, if no saved one comes before the steps.
            carried: Files of another segment that are still being written to.
        """
        numbers = [int(s.folder.name.rpartition("-")[2]) for s in cls.all_in(journal)]
        with staging_folder(journal) as staging:
            (staged := staging / "new").mkdir()
            file = JournalFile(staged / ABOUT)
            file.write(asdict(about))
            file.close()
            if own is not None:
                own.write(staged)
            for path in carried:
                os.link(path, staged / path.name)
            return cls(staged.rename(journal / f"segment-{max(numbers, default=0) + 1:08d}"))

    @property
    def about(self) -> About:
        """Reads which checkpoint the segment's steps follow."""
        try:
            (record,) = read_records(self.folder / ABOUT)
        except (OSError, ValueError):
            raise InputError(
                f"The journal's file {self.folder / ABOUT} is damaged or missing, so nothing says "
                "which checkpoint its steps follow. Name a checkpoint to go on without them."
            ) from None
        return About(**record)

    @property
    def files(self) -> list[Path]:
        """The files of its steps, in order."""
        return sorted(self.folder.glob("[0-9]*.jsonl"))

    def files_after(self, number: int) -> list[Path]:
        """Returns the segment's files whose number is above `number`."""
        return [file for file in self.files if _number(file) > number]

    @property
    def is_empty(self) -> bool:
        """Whether the segment holds no step, in a file or in a checkpoint of its own."""
        return not (self.files or (self.folder / FILE_NAME).exists())

    def reopen(self) -> int:
        """Marks a last file that was cut short as open, and returns its number."""
        if not (files := self.files):
            return 0
        if not any("end" in record for record in read_records(files[-1])[-1:]):
            files[-1].replace(files[-1].with_name(f"{_number(files[-1]):09d}{OPEN_SUFFIX}"))
        return _number(files[-1])

    def force_to_disk(self) -> None:
        """Makes a new segment survive a power cut."""
        force_to_disk(self.folder / ABOUT, self.folder, self.folder.parent)

    def delete(self) -> None:
        """Removes the segment in one step, as far as a reader can see."""
        doomed = self.folder.rename(self.folder.with_name(f".deleted-{self.folder.name}"))
        shutil.rmtree(doomed)


def _number(file: Path) -> int:
    return int(file.name.partition(".")[0])


def extent_of(journal: Path) -> Extent:
    """Returns what changes whenever anyone writes to `journal`."""
    files = sorted(journal.glob(f"{PATTERN}/*"))
    return [(f"{file.parent.name}/{file.name}", file.stat().st_size) for file in files]


def places_of(location: str, journal: Path) -> list[str]:
    """Returns several paths to a checkpoint, so that one still holds if it or the journal is moved.

    Where one lies in the other, they move and may be shared together, so the full path is left out.
    """
    if "://" in location:
        return [location]
    folder = Path(location).resolve()
    with suppress(ValueError):  # On Windows, no relative path leads to another drive.
        way = os.path.relpath(folder, journal)
        return [way] if folder.is_relative_to(journal) or way == os.pardir else [way, location]
    return [location]
