"""Finds a run's last good checkpoint, and adds the journalled steps that it lacks."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rllib_mbmpo.core.sources import absolute
from rllib_mbmpo.data.buffer import RealBuffer
from rllib_mbmpo.data.journal import OPEN_SUFFIX, Record, damaged, read_records, step_of
from rllib_mbmpo.env.episode_files import EVALUATION, episode_of
from rllib_mbmpo.errors import InputError, warn
from rllib_mbmpo.storage import run_folders
from rllib_mbmpo.storage.archive import FILE_NAME
from rllib_mbmpo.storage.checkpoint import Checkpoint, PathLike
from rllib_mbmpo.storage.locations import checkpoint_at, is_remote
from rllib_mbmpo.storage.segments import About, Segment
from rllib_mbmpo.training.collection import CHARGE
from rllib_mbmpo.training.ledger import Ledger
from rllib_mbmpo.training.own_loop import OWN, PendingAction

STORED = object()  # Stands for the journal that a checkpoint names.


@dataclass(frozen=True)
class Resumption:
    """Where a journalled run stands.

    Attributes:
        checkpoint: The last good one, with the journal's steps added.
        location: Where that checkpoint was read.
        segment: The part of the journal that follows it.
        about: What that segment says of itself.
    """

    checkpoint: Checkpoint
    location: str
    segment: Segment
    about: About


def resumption(journal: Path, near: PathLike | None = None) -> Resumption | None:
    """Reads a run by its journal; None if it has not begun. `near` may hold its checkpoint too."""
    segments = Segment.all_in(journal)
    while segments:
        segment = segments.pop()
        about = segment.about
        try:
            checkpoint, location = _checkpoint_of(segment, about, near)
        except InputError:
            # A save that was cut short has left the segment before it in place.
            if segment.files or not segments or segments[-1].folder.name != about.replaces:
                raise
        else:
            return Resumption(_with_steps(checkpoint, segment), location, segment, about)
    return None


def warn_of_resumption(resumed: Resumption) -> None:
    """Tells a user who asked for a new run that its journal already has one."""
    warn(
        f"The journal {resumed.segment.folder.parent} holds a run of "
        f"{resumed.checkpoint.counters.real_steps:,} real steps, which goes on here. For a new run, "
        "give another folder."
    )


def latest_state(path: PathLike) -> tuple[Checkpoint, Resumption | None]:
    """Reads a run's folder with its journal, or a checkpoint named by its own path without."""
    if not is_remote(path) and (journal := run_folders.find_journal(path)):
        if resumed := resumption(journal, near=path):
            return resumed.checkpoint, resumed
    with checkpoint_at(path) as folder:
        return Checkpoint.read(folder), None


def state_to_load(folder: PathLike, journal: Any = STORED) -> tuple[Checkpoint, Resumption | None]:
    """Like `latest_state`, but a run's last save stands for the run too, if it has no other folder.

    Args:
        folder: A checkpoint or a run's folder.
        journal: The setting that the caller gave. With None or False, no journal is read.
    """
    if not journal:
        with checkpoint_at(folder) as local:
            return Checkpoint.read(local), None
    checkpoint, resumed = latest_state(folder)
    setting = checkpoint.options.get("journal") if journal is STORED else journal
    if resumed or not isinstance(setting, str | os.PathLike):
        return checkpoint, resumed
    place = Path(absolute(setting)).resolve()
    is_inside = journal is STORED and place in Path(folder).resolve().parents
    if not is_inside and checkpoint.id in [s.about.last_save for s in Segment.all_in(place)[-2:]]:
        resumed = resumption(place, near=folder)
        if resumed and resumed.about.last_save == checkpoint.id:
            return resumed.checkpoint, resumed
    return checkpoint, None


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
    yield from (str(f.resolve()) for f in folders if (f / FILE_NAME).exists())
    yield from filter(is_remote, about.places)


def _with_steps(checkpoint: Checkpoint, segment: Segment) -> Checkpoint:
    if not (files := segment.files):
        return checkpoint
    obs, action = checkpoint.spaces()
    buffer = RealBuffer(len(obs.columns), len(action.columns))
    buffer.add(checkpoint.transitions())
    ledger, pending = Ledger(buffer, checkpoint.counters, checkpoint.progress), checkpoint.pending
    for path in files:
        records = read_records(path)
        is_cut = not path.name.endswith(OPEN_SUFFIX) and not (records and "end" in records[-1])
        if is_cut and path != files[-1]:
            raise damaged(path, "its end is missing")
        pending = _book(records, ledger, pending) if records else pending
    return checkpoint.with_steps(ledger, pending)


def _book(
    records: list[Record], ledger: Ledger, pending: PendingAction | None
) -> PendingAction | None:
    """Books one file as it was booked when it was written. Returns the action that is then pending."""
    header, counters = records[0], ledger.counters
    if header["kind"] == CHARGE:
        setattr(counters, header["counter"], getattr(counters, header["counter"]) + header["end"])
    elif header["kind"] == OWN:
        for record in records[1:]:
            pending = PendingAction(**record["act"]) if "act" in record else None
            counters.lost_steps += record.get("lost", 0)
            if "step" in record:
                ledger.add_step(step_of(record, ledger.buffer.data.obs.shape[1]))
    else:
        episode, is_evaluation = (
            episode_of(records, ledger.buffer.data[:0]),
            header["kind"] == EVALUATION,
        )
        ledger.add_episode(episode, is_evaluation)
        ledger.count_start(header["number"], is_evaluation)
    return pending
