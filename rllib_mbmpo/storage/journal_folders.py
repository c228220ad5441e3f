"""Locks a journal's folder, follows it through renames, and finds the journals of runs that died."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from rllib_mbmpo.config.privacy import state_folder
from rllib_mbmpo.errors import InputError, warn
from rllib_mbmpo.storage.segments import Segment

LOCK, SOFT_LOCK = "lock", "soft-lock"
QUIET = "quiet"  # A journal with this file is not announced: its run ended well, or it has been.
PROBE_S = 0.2  # A writer waits this long for the lock, which a reader may be probing.
MOST_NAMED = 3


class TrackedFolder:
    """Follows a folder through renames. Without Linux's /proc, it keeps the first path."""

    def __init__(self, path: Path) -> None:
        self._path, self._link = path, None
        with suppress(OSError):  # Windows opens no folder, and renames none that is in use.
            descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            self._link = f"/proc/self/fd/{descriptor}"

    @property
    def path(self) -> Path:
        """The folder's present path, or where it was last seen."""
        with suppress(OSError):
            if self._link and os.path.isdir(found := os.readlink(self._link)):
                self._path = Path(found)
        return self._path


class HeldFolder(TrackedFolder):
    """A journal that this process alone may write to. The lock ends with the process."""

    def __init__(self, path: Path) -> None:
        """Makes the folder and locks it. Raises `Timeout` if it is in use, or another OSError."""
        path.mkdir(parents=True, exist_ok=True)
        self._lock = _acquired(path, PROBE_S)
        super().__init__(path)
        try:
            tempfile.TemporaryFile(dir=path).close()
        except OSError:
            self.release()
            raise
        (path / QUIET).unlink(missing_ok=True)
        for debris in [*path.glob(".partial-*"), *path.glob(".deleted-*")]:
            shutil.rmtree(debris, ignore_errors=True)

    @classmethod
    def in_state_folder(cls) -> HeldFolder:
        """Makes a new journal in the user's state folder, for a run that has no checkpoint yet."""
        name = f"{datetime.now():%Y%m%d-%H%M%S}-"
        try:
            _homeless().mkdir(parents=True, exist_ok=True)
            return cls(Path(tempfile.mkdtemp(prefix=name, dir=_homeless())))
        except OSError as error:
            folder = Path(tempfile.mkdtemp(prefix=f"mbmpo-{name}"))
            warn(f"{_homeless()} cannot be written ({error.strerror}), so the journal is {folder}.")
            return cls(folder)

    def release(self) -> None:
        """Unlocks the journal, so that another run may write to it."""
        self._lock.release()

    def remove(self, *folders: str) -> None:
        """Deletes the journal's segments and the named `folders`, and then the journal if it is empty."""
        path = self.path
        for segment in Segment.all_in(path):
            segment.delete()
        for name in folders:
            shutil.rmtree(path / name, ignore_errors=True)
        with suppress(OSError):  # On Windows, releasing deletes it.
            (path / LOCK).unlink()
        self.release()
        with suppress(OSError):
            path.rmdir()


def _acquired(journal: Path, wait_s: float) -> BaseFileLock:
    """Locks a journal. Where the file system has no locks, as NFS without its daemon, a file does."""
    lock: BaseFileLock = FileLock(journal / LOCK, thread_local=False)
    try:
        lock.acquire(wait_s)
    except OSError as error:
        if error.errno != errno.ENOLCK:
            raise
        lock = SoftFileLock(journal / SOFT_LOCK, thread_local=False)
        lock.acquire(wait_s)
    return lock


def silence(journal: Path) -> None:
    """Keeps a journal in the state folder from being announced, until a run writes to it again."""
    if is_in_state_folder(journal):
        with suppress(OSError):
            (journal / QUIET).touch()


def _homeless() -> Path:
    return state_folder().resolve() / "journals"


def is_in_state_folder(journal: Path) -> bool:
    """Says whether `HeldFolder.in_state_folder` made the journal."""
    return journal.parent == _homeless()


def is_live(journal: Path, wait_s: float = 0.0) -> bool:
    """Says whether a run is writing to `journal`, and still is after `wait_s`."""
    try:
        if (journal / LOCK).exists() or (journal / SOFT_LOCK).exists():
            _acquired(journal, wait_s).release()
    except OSError as error:
        return isinstance(error, Timeout)
    return False


def check_writable(journal: Path) -> None:
    """Refuses a folder that could not be made or written. Makes nothing."""
    nearest = next(path for path in (journal, *journal.parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(
            f"The journal cannot be kept in {journal}: {nearest} is no folder that can be written."
        )


def announce_left_behind(besides: Path | None) -> None:
    """Says once how to recover the runs that died with their steps in the state folder."""
    folders = sorted(_homeless().glob("*"), reverse=True)
    unheard = [f for f in folders if f != besides and not (f / QUIET).exists()]
    found = [folder for folder in unheard if Segment.all_in(folder) and not is_live(folder)]
    if found:
        calls = ", ".join(f"Trainer.load({str(folder)!r})" for folder in found[:MOST_NAMED])
        warn(
            f"{len(found)} earlier run(s) died with real steps that only a journal in "
            f"{_homeless()} holds. To recover one, load and save it; the newest first: {calls}. "
            "Delete the folder of one that you do not need."
        )
    for folder in found:
        silence(folder)
