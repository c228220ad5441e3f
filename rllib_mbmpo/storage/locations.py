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

from rllib_mbmpo.config.locations import PathLike, download, is_remote, location_of
from rllib_mbmpo.data.journal import force_to_disk, staging_folder
from rllib_mbmpo.env import interrupts
from rllib_mbmpo.storage.archive import FILE_NAME
from rllib_mbmpo.storage.run_folders import find_checkpoint

# These stores show a file only after a complete upload. Azure empties the file when the upload starts.
COMPLETING_STORES = ("s3", "gcs")
ABANDONED_S = 3_600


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
    with tempfile.TemporaryDirectory() as local:
        download(path, local, filesystem)
        yield find_checkpoint(local)


@contextmanager
def folder_for(
    path: PathLike, filesystem: Any = None, make_way: Callable[[], None] = lambda: None
) -> Iterator[Path]:
    """Yields an empty folder. Once `make_way` has run, each of its files replaces that at `path`.

    Each file is replaced atomically. The archive comes last, since it marks a folder as a checkpoint.
    """
    folder = None if is_remote(path, filesystem) else Path(location_of(path))
    made = [level for level in (folder, *folder.parents) if not level.exists()] if folder else []
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        for debris in folder.glob(".partial-*/"):  # Left by a save that was killed.
            if time.time() - debris.stat().st_mtime > ABANDONED_S:
                shutil.rmtree(debris, ignore_errors=True)
    with staging_folder(folder) if folder else tempfile.TemporaryDirectory() as staging:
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
    import pyarrow

    for file, name in names.items():
        final, kind = f"{target}/{name.as_posix()}", filesystem.type_name
        first = final if kind in COMPLETING_STORES else f"{final}.partial-{uuid.uuid4().hex}"
        filesystem.create_dir(final.rpartition("/")[0])
        content = pyarrow.py_buffer(file.read_bytes())
        # pyarrow completes an upload when its stream is closed or dropped, after an exception too.
        # So nothing may come between opening it and its one write.
        with interrupts.held(firmly=True), filesystem.open_output_stream(first) as sink:
            sink.write(content)
        if kind == "abfs":  # Most of its accounts cannot move a file.
            filesystem.copy_file(first, final)
            filesystem.delete_file(first)
        elif first != final:
            filesystem.move(first, final)
