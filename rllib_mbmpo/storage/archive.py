"""The checkpoint's file: a ZIP archive of plain arrays and JSON, which needs no pickle and no Ray.

It is replaced in one step, so a kill during a save leaves the previous one whole. Its checksums
reveal damage.
"""

from __future__ import annotations

import json
import os
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rllib_mbmpo.errors import InputError, TrainingError
from rllib_mbmpo.storage.migrations import migrated

FORMAT_VERSION = 2
FILE_NAME = "mbmpo_state.npz"
DESCRIPTION = "description.json"


def write(folder: Path, description: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    """Saves into `folder`, replacing an earlier archive only once this one is on disk."""
    if bad := [name for name, array in arrays.items() if not np.isfinite(array).all()]:
        raise TrainingError(f"{bad[0]} holds NaN or infinity, so no checkpoint was written.")
    partial = folder / f"{FILE_NAME}.partial"
    with partial.open("wb") as file:
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr(DESCRIPTION, json.dumps(description, allow_nan=False))
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(folder / FILE_NAME)


def read(folder: Path, prefixes: tuple[str, ...]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Returns the description in today's format, and the arrays that start with one of `prefixes`."""
    path = folder / FILE_NAME
    if not path.is_file():
        raise InputError(f"{folder} is not an MB-MPO checkpoint: it has no {FILE_NAME}.")
    try:
        with zipfile.ZipFile(path) as archive:
            description = json.loads(archive.read(DESCRIPTION))
            if (version := int(description["format_version"])) <= FORMAT_VERSION:
                names = [name for name in archive.namelist() if name.startswith(prefixes)]
                arrays = {name.removesuffix(".npy"): _array(archive, name) for name in names}
                return migrated(description), arrays
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"The checkpoint {path} is damaged ({error}). Use an earlier one."
        ) from None
    raise InputError(
        f"The checkpoint {path} has format version {version}, and this release reads up to "
        f"{FORMAT_VERSION}. Upgrade rllib-mbmpo."
    )


def _array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(name) as member:
        array = np.lib.format.read_array(member, allow_pickle=False)
        member.read()  # The checksum is compared at the end of the member.
    return array
