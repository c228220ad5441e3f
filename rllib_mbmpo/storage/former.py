"""Keeps what a save would destroy: another run's checkpoint, and the steps that follow it."""

import shutil
import tempfile
from datetime import datetime
from pathlib import Path
from typing import Any

from rllib_mbmpo.config.locations import download, is_remote
from rllib_mbmpo.data.journal import force_to_disk
from rllib_mbmpo.errors import InputError, warn
from rllib_mbmpo.storage.archive import FILE_NAME
from rllib_mbmpo.storage.checkpoint import Checkpoint
from rllib_mbmpo.storage.journal_folders import is_live
from rllib_mbmpo.storage.locations import on_filesystem
from rllib_mbmpo.storage.run_folders import FORMER, JOURNAL, RESCUE_FOLDER
from rllib_mbmpo.storage.segments import Segment

RLLIB_FILES = ("algorithm_state.pkl", "class_and_ctor_args.pkl", "rllib_checkpoint.json")
RLLIB_FOLDER = "learner_group"


def keep_former(new: Checkpoint, location: str, filesystem: Any, journal: Path | None) -> None:
    """Backs up the checkpoint at `location`, unless that is an earlier state of the run `new`."""
    suffix = f"{FORMER}{datetime.now():%Y%m%d-%H%M%S-%f}"
    if is_remote(location, filesystem):
        is_kept = _keep_remote(new, *on_filesystem(location, filesystem), suffix)
        aside = location.rstrip("/") + suffix
    else:
        folder = Path(location).resolve()
        aside = f"{folder}{suffix}"
        is_kept = _keep_local(new, folder, Path(aside), journal)
    if is_kept:
        warn(f"{location} held another run, or a later state of this one. That is now in {aside}.")


def _is_foreign(folder: Path, new: Checkpoint) -> bool:
    try:
        return not new.descends_from(Checkpoint.read(folder, prefixes=()))
    except InputError:  # An unreadable checkpoint may still be of use to its owner.
        return (folder / FILE_NAME).exists()


def _keep_local(new: Checkpoint, folder: Path, aside: Path, own: Path | None) -> bool:
    moved = [] if folder == own else [segment.folder for segment in Segment.all_in(folder)]
    if moved and is_live(folder):
        raise InputError(f"{folder} is the journal of a run that is going on. Save elsewhere.")
    moved += list(folder.glob(RESCUE_FOLDER)) if moved else []
    if folder / JOURNAL != own and Segment.all_in(folder / JOURNAL):
        moved.append(folder / JOURNAL)
    if not (moved or _is_foreign(folder, new)):
        return False
    aside.mkdir()
    for name in (*RLLIB_FILES, FILE_NAME):
        if (folder / name).exists():
            shutil.copy2(folder / name, aside)
    if (folder / RLLIB_FOLDER).exists():
        shutil.copytree(folder / RLLIB_FOLDER, aside / RLLIB_FOLDER)
    force_to_disk(*aside.rglob("*"), aside.parent)
    for part in moved:
        part.rename(aside / part.name)
    force_to_disk(aside)
    return True


def _keep_remote(new: Checkpoint, filesystem: Any, path: str, suffix: str) -> bool:
    import pyarrow.fs

    if not filesystem.get_file_info(f"{path}/{FILE_NAME}").is_file:
        return False
    with tempfile.TemporaryDirectory() as local:
        archive = Path(local, FILE_NAME)
        download(f"{path}/{FILE_NAME}", archive, filesystem)
        if not _is_foreign(archive.parent, new):
            return False
    filesystem.create_dir(path + suffix)
    pyarrow.fs.copy_files(
        path, path + suffix, source_filesystem=filesystem, destination_filesystem=filesystem
    )
    return True
