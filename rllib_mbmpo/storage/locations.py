"""Lets a URI or a pyarrow filesystem stand wherever a checkpoint's folder does."""

import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from rllib_mbmpo.data.journal import force_to_disk
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.storage.archive import FILE_NAME
from rllib_mbmpo.storage.checkpoint import PathLike
from rllib_mbmpo.storage.run_folders import find_checkpoint

OBJECT_STORES = ("s3", "gcs", "abfs")  # An upload to these replaces a file in one step.
ABANDONED_S = 3_600


def is_remote(path: PathLike, filesystem: Any = None) -> bool:
    """Says whether `path` must be reached through pyarrow."""
    is_uri = "://" in os.fspath(path).removeprefix("file://")
    return is_uri or (filesystem is not None and filesystem.type_name != "local")


def location_of(path: PathLike, filesystem: Any = None) -> str:
    """Returns `path` in a form that holds in any folder."""
    text = os.fspath(path)
    if is_remote(text, filesystem):
        return text
    text = url2pathname(urlsplit(text).path) if text.startswith("file://") else text
    return os.fspath(Path(text).expanduser().absolute())


def on_filesystem(path: PathLike, filesystem: Any) -> tuple[Any, str]:
    """Returns the pyarrow filesystem of a remote `path`, and the path on it."""
    import pyarrow.fs

    if filesystem is None:
        return pyarrow.fs.FileSystem.from_uri(os.fspath(path).rstrip("/"))
    return filesystem, os.fspath(path).rstrip("/")


@contextmanager
def checkpoint_at(path: PathLike, filesystem: Any = None) -> Iterator[Path]:
    """Yields a local folder with the checkpoint at `path`, or with the newest one of that run."""
    if not is_remote(path, filesystem):
        yield find_checkpoint(location_of(path))
        return
    import pyarrow.fs

    with tempfile.TemporaryDirectory() as local:
        try:
            pyarrow.fs.copy_files(os.fspath(path), local, source_filesystem=filesystem)
        except (OSError, pyarrow.ArrowException) as error:
            raise InputError(f"Cannot read {path}: {error}") from None
        yield find_checkpoint(local)


@contextmanager
def folder_for(
    path: PathLike, filesystem: Any = None, make_way: Callable[[], None] = lambda: None
) -> Iterator[Path]:
    """Yields an empty folder. Once `make_way` has run, each of its files replaces that at `path`.

    That takes one step for each, and the archive comes last: with it, a folder is a checkpoint.
    """
    folder = None if is_remote(path, filesystem) else Path(location_of(path))
    made = [level for level in (folder, *folder.parents) if not level.exists()] if folder else []
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        for debris in folder.glob(".partial-*/"):  # Of a save that was killed.
            if time.time() - debris.stat().st_mtime > ABANDONED_S:
                shutil.rmtree(debris, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as staging:
        yield Path(staging)
        files = [file for file in Path(staging).rglob("*") if file.is_file()]
        files.sort(key=lambda file: file.name == FILE_NAME)
        names = [file.relative_to(staging) for file in files]
        make_way()
        if folder is None:
            _upload(dict(zip(files, names, strict=True)), *on_filesystem(path, filesystem))
            return
        for file, name in zip(files, names, strict=True):
            force_to_disk(file)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            file.replace(folder / name)
    levels = {folder / level for name in names for level in name.parents}
    force_to_disk(*levels, *(level.parent for level in made))


def _upload(names: dict[Path, Path], filesystem: Any, target: str) -> None:
    for file, name in names.items():
        final = f"{target}/{name.as_posix()}"
        is_atomic = filesystem.type_name in OBJECT_STORES
        first = final if is_atomic else f"{final}.partial-{uuid.uuid4().hex}"
        filesystem.create_dir(final.rpartition("/")[0])
        with file.open("rb") as source, filesystem.open_output_stream(first) as sink:
            shutil.copyfileobj(source, sink)
        if not is_atomic:
            filesystem.move(first, final)
