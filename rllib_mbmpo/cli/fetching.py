"""Lets the commands read a run at a URI as they read a folder."""

import atexit
import shutil
import tempfile
from functools import cache
from pathlib import Path

from rllib_mbmpo.errors import InputError


def is_uri(location: str | Path) -> bool:
    """Says whether `location` is on another file system than ours."""
    return "://" in str(location).removeprefix("file://")


def local_folder(location: str | Path) -> Path:
    """Returns the folder itself, or a copy of a remote one that lasts until the command ends."""
    if is_uri(location):
        return _copy_of(str(location))
    return Path(str(location).removeprefix("file://")).expanduser().absolute()


def scratch_folder() -> Path:
    """Returns a new folder that lasts until the command ends."""
    folder = tempfile.mkdtemp(prefix="mbmpo-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


@cache
def _copy_of(uri: str) -> Path:
    import pyarrow.fs

    folder = scratch_folder()
    try:
        pyarrow.fs.copy_files(uri, str(folder))
    except FileNotFoundError:
        return folder / uri.rstrip("/").rpartition("/")[2]  # Callers say what is missing.
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"Cannot read {uri}: {error}") from None
    return folder
