"""Finds a run's last good checkpoint, and adds the journalled steps that it lacks."""

import glob
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rllib_mbmpo.config.locations import PathLike, is_remote, location_of
from rllib_mbmpo.config.privacy import is_withheld
from rllib_mbmpo.config.sources import absolute
from rllib_mbmpo.data.journal import OPEN_SUFFIX, damaged, read_records, with_step
from rllib_mbmpo.env.recorder import with_lost_step
from rllib_mbmpo.errors import InputError, warn
from rllib_mbmpo.storage import journal_folders, run_folders
from rllib_mbmpo.storage.archive import FILE_NAME
from rllib_mbmpo.storage.checkpoint import Checkpoint
from rllib_mbmpo.storage.locations import checkpoint_at
from rllib_mbmpo.storage.migrations import migrated_records
from rllib_mbmpo.storage.segments import PATTERN, About, Extent, Segment, extent_of

STORED = object()  # Stands for the journal that a checkpoint names.
REREADS = 3


@dataclass(frozen=True)
class Resumption:
    """Where a journalled run stands.

    Attributes:
        checkpoint: The last good one, with the journal's steps added.
        location: Where that checkpoint was read.
        segment: The part of the journal that follows it.
        about: That segment's header.
        extent: How far the journal had been written.
    """

    checkpoint: Checkpoint
    location: str
    segment: Segment
    about: About
    extent: Extent

    @property
    def is_default(self) -> bool:
        """Whether the journal lies in one of the default places, and so moves on with each save."""
        journal = self.segment.folder.parent
        return run_folders.is_attached(journal) or journal_folders.is_in_state_folder(journal)


def resumption(journal: Path, near: PathLike | None = None) -> Resumption | None:
    """Reads a run by its journal; None if it has not begun. `near` may hold its checkpoint too."""
    for _ in range(REREADS):
        try:
            return _resumption(journal, near)
        except (FileNotFoundError, InputError):
            if not journal_folders.is_live(journal):  # Otherwise files may move as they are read.
                break
    return _resumption(journal, near)


def _resumption(journal: Path, near: PathLike | None) -> Resumption | None:
    extent, segments = extent_of(journal), Segment.all_in(journal)
    while segments:
        segment = segments.pop()
        about = segment.about
        try:
            checkpoint, location = _checkpoint_of(segment, about, near)
        except InputError:
            # A save that was cut short has left the segment before it in place.
            if segment.files or about.replaces not in [each.folder.name for each in segments]:
                raise
        else:
            return Resumption(_with_steps(checkpoint, segment), location, segment, about, extent)
    return None


def warn_of_resumption(resumed: Resumption) -> None:
    """Tells a user who asked for a new run that its journal already has one."""
    warn(
        f"The journal {resumed.segment.folder.parent} holds a run of "
        f"{resumed.checkpoint.account.real_steps:,} real steps, which goes on here. For a new run, "
        "give another folder."
    )


def latest_state(path: PathLike) -> tuple[Checkpoint, Resumption | None]:
    """Reads a run's folder with its journal, or a checkpoint with the journal that lies in it."""
    if not is_remote(path) and (journal := run_folders.find_journal(location_of(path))):
        if _follows_its_home(journal) and (resumed := resumption(journal, location_of(path))):
            return resumed.checkpoint, resumed
    return _alone(path), None


def _alone(path: PathLike) -> Checkpoint:
    with checkpoint_at(path) as folder:
        return Checkpoint.read(folder)


def _follows_its_home(journal: Path) -> bool:
    """Says whether a journal belongs to the checkpoint that it lies in, and warns if not."""
    if not run_folders.is_attached(journal):
        return True
    if _has_last_save(journal, Checkpoint.read(journal.parent, prefixes=())):
        return True
    warn(f"The steps in {journal} follow another checkpoint than the one there, and are left out.")
    return False


def _has_last_save(journal: Path, checkpoint: Checkpoint) -> bool:
    return any(checkpoint.id in segment.about.saves for segment in Segment.all_in(journal))


def state_to_load(folder: PathLike, journal: Any = STORED) -> tuple[Checkpoint, Resumption | None]:
    """Reads the state from which a run goes on: its checkpoint, plus any journalled steps.

    A run's last checkpoint brings the journal's steps, wherever that journal is. The steps of a
    run that is still going on are left to that run.

    Args:
        folder: A checkpoint or a run's folder.
        journal: The setting that the caller gave. With None or False, no journal is read.
    """
    if not journal:
        return _alone(folder), None
    checkpoint, resumed = latest_state(folder)
    if resumed is None:
        resumed = _continued_elsewhere(checkpoint, folder, journal)
    elif run_folders.is_attached(place := resumed.segment.folder.parent):
        saved = Checkpoint.read(place.parent, prefixes=())
        is_named = Path(location_of(folder)).resolve() == place
        if not is_named and journal_folders.is_live(place):
            warn(f"Another run is going on from {place.parent}. This one starts without its steps.")
            return _alone(place.parent), None
        if steps := checkpoint.account.real_steps - saved.account.real_steps:
            warn(
                f"The run goes on with the {steps:,} real steps that it took after the save, from "
                f"{place}. journal=None takes the checkpoint alone."
            )
    return (resumed.checkpoint if resumed else checkpoint), resumed


def journal_to_go_on_in(checkpoint: Checkpoint, resumed: Resumption | None) -> str | bool | None:
    """Returns a loaded run's `journal` setting. A folder that only a file names is never used."""
    if resumed and not resumed.is_default:
        return str(resumed.segment.folder.parent)
    return False if checkpoint.options.get("journal") is False else None


def _continued_elsewhere(checkpoint: Checkpoint, source: PathLike, given: Any) -> Resumption | None:
    """Finds a journal outside the checkpoint's folder whose steps follow that checkpoint."""
    setting = checkpoint.options.get("journal") if given is STORED else given
    if not isinstance(setting, str | os.PathLike):
        return None
    named = [] if is_withheld(setting) else [Path(absolute(setting)).resolve()]
    folder = None if is_remote(source) else run_folders.find_checkpoint(location_of(source))
    near: list[Path] = []
    if given is STORED and folder:  # The two may have been moved or copied together.
        above = folder.resolve().parents
        if any(Segment.all_in(parent) for parent in above):
            return None
        levels = zip([*above[:1], *above[:2]], ("*/", "*/*/", "*/"), strict=False)
        near = [found.parent for parent, below in levels for found in parent.glob(below + PATTERN)]
    for journal in dict.fromkeys([*near, *named]):
        try:
            if not _has_last_save(journal, checkpoint):
                continue
        except InputError:
            if journal in named:
                raise
            continue
        resumed = resumption(journal, near=folder)
        if resumed and checkpoint.id in resumed.about.saves:
            is_original = folder is None or Path(resumed.location) == folder.resolve()
            if is_original or resumed.about.checkpoint != checkpoint.id:
                return resumed
    if given is STORED and not near and not any(journal.exists() for journal in named):
        warn(
            f"The run in {source} kept its journal in a folder that is not here. If it took steps "
            "after this save, give that folder as journal."
        )
    return None


def _checkpoint_of(segment: Segment, about: About, near: PathLike | None) -> tuple[Checkpoint, str]:
    journal, problems = segment.folder.parent, []
    for location in dict.fromkeys(_candidates(segment, about, near)):
        try:
            with checkpoint_at(location) as folder:
                if Checkpoint.read(folder, prefixes=()).id == about.checkpoint:
                    return Checkpoint.read(folder), location
        except InputError as error:
            problems.append(str(error))
    saved = f", saved in {about.places[-1]}," if about.places else ""
    raise InputError(
        f"The steps in the journal {journal} follow a checkpoint{saved} that "
        f"{'cannot be read. ' + ' '.join(problems) if problems else 'is gone.'} Nothing was changed. "
        "To go on without the steps that only it held, restore an earlier checkpoint by its own path."
    )


def _candidates(segment: Segment, about: About, near: PathLike | None) -> Iterator[str]:
    journal = segment.folder.parent
    named = [journal / place for place in about.places if not is_remote(place)]
    folders = [segment.folder, *named[:1], *run_folders.checkpoints_beside(journal)]
    folders += [*([] if near is None else [Path(near)]), *named[1:]]
    for place in (place.resolve() for place in named):
        folders += place.parent.glob(f"{glob.escape(place.name)}{run_folders.FORMER}*")
    yield from (str(f.resolve()) for f in folders if (f / FILE_NAME).exists())
    yield from filter(is_remote, about.places)


def _with_steps(checkpoint: Checkpoint, segment: Segment) -> Checkpoint:
    if not (files := segment.files):
        return checkpoint
    ledger, obs_width = checkpoint.ledger(), len(checkpoint.spaces()[0].columns)
    for path in files:
        records = migrated_records([with_step(record, obs_width) for record in read_records(path)])
        is_cut = not path.name.endswith(OPEN_SUFFIX) and not (records and "end" in records[-1])
        if is_cut and path != files[-1]:
            raise damaged(path, "its end is missing")
        for record in with_lost_step(records):
            ledger.book(record)
    return checkpoint.with_steps(ledger)
