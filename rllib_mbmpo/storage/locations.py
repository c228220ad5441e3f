"""Lets a URI or a pyarrow filesystem stand wherever a checkpoint's folder does."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rllib_mbmpo.errors import InputError
from rllib_mbmpo.storage.checkpoint import PathLike
from rllib_mbmpo.storage.run_folders import find_checkpoint


def is_remote(path: PathLike, filesystem: Any = None) -> bool:
    """Says whether `path` must be reached through pyarrow."""
    return "://" in os.fspath(path) or (filesystem is not None and filesystem.type_name != "local")


def location_of(path: PathLike, filesystem: Any = None) -> str:
    """Returns `path` in a form that holds in any folder."""
    return os.fspath(path if is_remote(path, filesystem) else Path(path).expanduser().absolute())


@contextmanager
def checkpoint_at(path: PathLike, filesystem: Any = None) -> Iterator[Path]:
    """Yields a local folder with the checkpoint at `path`, or with the newest one of that run."""
    if not is_remote(path, filesystem):
        yield find_checkpoint(path).absolute()
        return
    import pyarrow.fs

    with tempfile.TemporaryDirectory() as local:
        try:
            pyarrow.fs.copy_files(os.fspath(path), local, source_filesystem=filesystem)
        except (OSError, pyarrow.ArrowException) as error:
            raise InputError(f"Cannot read {path}: {error}") from None
        yield find_checkpoint(local)


@contextmanager
def folder_for(path: PathLike, filesystem: Any = None) -> Iterator[Path]:
    """Yields a local folder whose files end up at `path`."""
    if not is_remote(path, filesystem):
        folder = Path(location_of(path))
        folder.mkdir(parents=True, exist_ok=True)
        yield folder
        return
    import pyarrow.fs

    target = os.fspath(path)
    if filesystem is None:
        filesystem, target = pyarrow.fs.FileSystem.from_uri(target)
    with tempfile.TemporaryDirectory() as local:
        yield Path(local)
        filesystem.create_dir(target)
        pyarrow.fs.copy_files(local, target, destination_filesystem=filesystem)
