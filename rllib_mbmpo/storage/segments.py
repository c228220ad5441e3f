"""A journal's folder. It has a segment for the steps that follow one checkpoint.

A segment is a folder `segment-N` with `about.jsonl` and the steps' files. The newest is the one that
counts. Where no saved checkpoint comes before the steps, the segment holds one of its own.
"""

from __future__ import annotations

import os
import shutil
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

from rllib_mbmpo.data.journal import JournalFile, read_records
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.storage.checkpoint import Checkpoint

ABOUT = "about.jsonl"
PATTERN = "segment-*"


@dataclass(frozen=True)
class About:
    """What a segment's steps follow. Checkpoints are given by their ids.

    Attributes:
        checkpoint: The one that they follow.
        places: Where it was saved: from the journal's folder, and in full.
        replaces: The segment whose steps that checkpoint holds. It goes once the save has ended.
        last_save: The last checkpoint that the user saved, as opposed to a rescue.
        origin: The checkpoint of another run, or of an earlier time, that this run set out from.
    """

    checkpoint: str
    places: list[str]
    replaces: str | None
    last_save: str | None
    origin: str | None


@dataclass(frozen=True)
class Segment:
    """One segment on disk."""

    folder: Path

    @classmethod
    def all_in(cls, journal: Path) -> list[Segment]:
        """Lists a journal's segments, oldest first."""
        return [cls(folder) for folder in sorted(journal.glob(PATTERN))]

    @classmethod
    def create(cls, journal: Path, about: About, own: Checkpoint | None) -> Segment:
        """Adds the newest segment in one step, with the checkpoint `own` if given."""
        numbers = [int(s.folder.name.rpartition("-")[2]) for s in cls.all_in(journal)]
        journal.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=journal) as staging:
            (staged := Path(staging, "new")).mkdir()
            file = JournalFile(staged / ABOUT)
            file.write(asdict(about))
            file.close()
            if own is not None:
                own.write(staged)
            return cls(staged.rename(journal / f"segment-{max(numbers, default=0) + 1:08d}"))

    @property
    def about(self) -> About:
        """Reads what its steps follow."""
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

    def delete(self) -> None:
        """Removes it in one step, as far as a reader can see."""
        doomed = self.folder.rename(self.folder.with_name(f".deleted-{self.folder.name}"))
        shutil.rmtree(doomed)


def places_of(location: str, journal: Path) -> list[str]:
    """Returns the ways to a checkpoint, of which one still holds if it or the journal is moved."""
    return [location] if "://" in location else [os.path.relpath(location, journal), location]
