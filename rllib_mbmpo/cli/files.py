"""Lets the commands read a run at a URI as they read a folder, and write a file in one step."""

import atexit
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rllib_mbmpo.config.locations import download, is_remote, location_of
from rllib_mbmpo.errors import InputError

_copies: dict[str, Path] = {}


def local_folder(location: str | Path) -> Path:
    """Returns the folder itself, or a copy of a remote one that lasts until the command ends."""
    if is_remote(location):
        if (uri := str(location).rstrip("/")) not in _copies:
            _copies[uri] = _copy_of(uri)
        return _copies[uri]
    return Path(location_of(location))


def uri_of(path: Path) -> str | None:
    """Returns where a part of such a copy came from, for nodes that do not see this one's disk."""
    for uri, copy in _copies.items():
        if path.is_relative_to(copy):
            return "/".join([uri, *path.relative_to(copy).parts])
    return None


def scratch_folder() -> Path:
    """Returns a new folder that lasts until the command ends."""
    folder = tempfile.mkdtemp(prefix="mbmpo-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _copy_of(uri: str) -> Path:
    folder = scratch_folder()
    try:
        download(uri, folder)
    except InputError as error:
        if not isinstance(error.__cause__, FileNotFoundError):
            raise
        return folder / uri.rpartition("/")[2]  # Callers say what is missing.
    return folder


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a file beside `path`, with its suffix, that takes its place if the block succeeds."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{path.name}")
    partial.touch()
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
