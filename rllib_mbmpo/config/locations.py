"""Where the user says that something is: a path, or the URI of a remote store."""

import os
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from rllib_mbmpo.errors import InputError

PathLike = str | os.PathLike[str]


def is_remote(path: PathLike, filesystem: Any = None) -> bool:
    """Says whether `path` must be reached through pyarrow."""
    is_uri = "://" in os.fspath(path).removeprefix("file://")
    return is_uri or (filesystem is not None and filesystem.type_name != "local")


def location_of(path: PathLike, filesystem: Any = None) -> str:
    """Returns `path` in a form that holds in any folder."""
    text = os.fspath(path)
    if is_remote(text, filesystem):
        return text
    if text.startswith("file://"):
        from urllib.request import url2pathname  # It is slow to import.

        parts = urlsplit(text)
        if parts.netloc not in ("", "localhost"):
            raise InputError(
                f"{text} names the host {parts.netloc!r}, which a file URI cannot reach. Give the "
                "path at which that share is mounted, or write file:/// before an absolute path."
            )
        text = url2pathname(parts.path)
    return os.fspath(Path(text).expanduser().absolute())


def download(path: PathLike, folder: PathLike, filesystem: Any = None) -> None:
    """Copies the remote `path` into the local `folder`."""
    import pyarrow.fs  # It is slow to import.

    try:
        pyarrow.fs.copy_files(os.fspath(path), os.fspath(folder), source_filesystem=filesystem)
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"Cannot read {path}: {error}") from error
