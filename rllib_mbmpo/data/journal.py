"""The journal's files: JSON Lines, in which each record is written as soon as it is known.

A line is `{"crc":"XXXXXXXX","record":...}`. The CRC-32 runs on from line to line, so a changed or a
missing line shows. A file is named `N.open.jsonl` until its episode has ended, and then `N.jsonl`.
"""

import base64
import json
import os
import shutil
import sys
import time
import uuid
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from rllib_mbmpo.data.episodes import Transition
from rllib_mbmpo.errors import InputError, TrainingError

Record = dict[str, Any]
OPEN_SUFFIX = ".open.jsonl"
SYNC_EVERY_S = 1.0
_START = len(b'{"crc":"XXXXXXXX","record":')


class JournalFile:
    """Appends records, each with one system call. What has been written survives any kill.

    The file is also synced, at most every `SYNC_EVERY_S`, so a slow plant's steps survive a power cut.
    """

    def __init__(self, path: Path) -> None:
        """Creates `path`, which ends in `OPEN_SUFFIX` if the file is to be finished later."""
        self.path, self._crc, self._synced_at = path, 0, time.monotonic()
        try:
            self._file = path.open("xb", buffering=0)
        except OSError as error:
            raise self._failure(error) from None

    @property
    def is_closed(self) -> bool:
        """Whether it takes no more records, as after a failed write."""
        return self._file.closed

    def write(self, record: Mapping[str, Any]) -> None:
        """Appends one record."""
        encoded = {**record, "step": _encoded(record["step"])} if "step" in record else record
        text = json.dumps(encoded).encode()
        self._crc = zlib.crc32(text, self._crc)
        line = _line(self._crc, text) + b"\n"
        try:
            while line:
                line = line[self._file.write(line) :]
            if time.monotonic() - self._synced_at > SYNC_EVERY_S:
                sync(self._file.fileno())
                self._synced_at = time.monotonic()
        except BaseException as error:
            self.close()  # A torn record must stay the last.
            raise self._failure(error) if isinstance(error, OSError) else error from None

    def finish(self) -> None:
        """Marks the file as whole."""
        self.write({"end": 1})
        self.close()
        with suppress(FileNotFoundError):  # The folder has moved. The last record marks the end.
            self.path.replace(finished(self.path))

    def close(self) -> None:
        """Leaves the file as it is."""
        self._file.close()

    def _failure(self, error: OSError) -> TrainingError:
        return TrainingError(f"Cannot write the journal {self.path}: {error.strerror}.")


def sync(descriptor: int) -> None:
    """Returns once a file is on the disk. On macOS, `fsync` leaves it in the drive's cache."""
    os.fsync(descriptor)
    if sys.platform == "darwin":
        import fcntl

        with suppress(OSError):  # Not every file system has it.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def force_to_disk(*paths: Path) -> None:
    """Makes files, and the entries of folders, survive a power cut."""
    for path in paths:
        is_folder = path.is_dir()
        # Windows and some network file systems sync no folder, and Windows no file that is only read.
        with suppress(*[OSError] * is_folder):
            descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
            try:
                sync(descriptor)
            finally:
                os.close(descriptor)


def finished(path: Path) -> Path:
    """Returns the name that an open file gets once it is whole."""
    return path.with_name(path.name.replace(OPEN_SUFFIX, ".jsonl"))


def _line(crc: int, text: bytes) -> bytes:
    return b'{"crc":"%08x","record":%s}' % (crc, text)


def read_records(path: Path) -> list[Record]:
    """Returns a file's records. A torn last one is dropped, and any other damage is refused."""
    lines, crc, records = path.read_bytes().split(b"\n"), 0, []
    for number, line in enumerate(lines, start=1):
        # The last line has no line end. It may still be whole, with or without a stray byte after it.
        forms = [line, line[:-1]] if number == len(lines) else [line]
        for form in forms:
            text = form[_START:-1]
            if form == _line(zlib.crc32(text, crc), text):
                crc = zlib.crc32(text, crc)
                records.append(json.loads(text))
                break
        else:
            if number < len(lines):
                raise damaged(path, f"line {number} fails its checksum")
    return records


def damaged(path: Path, problem: str) -> InputError:
    """Names a journal file that cannot be trusted."""
    return InputError(
        f"The journal's file {path} is damaged ({problem}). Delete it to go on without its steps."
    )


def _encoded(step: Transition) -> str:
    """Gives little-endian float64 in Base64: exact, and far quicker than digits."""
    rest = (step.reward, step.terminated, step.truncated)
    values = np.concatenate([step.obs, step.next_obs, step.action, rest], dtype="<f8")
    return base64.b64encode(values.tobytes()).decode()


def with_step(record: Record, obs_width: int) -> Record:
    """Decodes the step of a record that has been read, if it has one."""
    if "step" not in record:
        return record
    values = np.frombuffer(base64.b64decode(record["step"]), dtype="<f8")
    obs, next_obs, action, rest = np.split(values, [obs_width, 2 * obs_width, -3])
    step = Transition(obs, action, float(rest[0]), next_obs, bool(rest[1]), bool(rest[2]))
    return record | {"step": step}


@contextmanager
def staging_folder(parent: Path) -> Iterator[Path]:
    """Yields a hidden folder in `parent`, for files that are to be moved into place, and removes it.

    On Windows, files from a folder of `tempfile` would stay closed to other accounts.
    """
    folder = parent / f".partial-{uuid.uuid4().hex}"
    try:
        folder.mkdir()
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
