"""The checkpoint's file: a ZIP archive of plain arrays and JSON, which needs no pickle and no Ray.

Its checksums reveal damage.
"""

import io
import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rllib_mbmpo.data.journal import sync
from rllib_mbmpo.errors import InputError, TrainingError
from rllib_mbmpo.storage.migrations import migrated, migrated_arrays, renamed

FORMAT_VERSION = 4
FILE_NAME = "mbmpo_state.npz"
DESCRIPTION, UNITS = "description.json", "data/unit"


def write(folder: Path, description: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    """Saves into `folder`, and onto the disk. To replace an earlier one, use `folder_for`."""
    if bad := [name for name, array in arrays.items() if not np.isfinite(array).all()]:
        raise TrainingError(f"{bad[0]} holds NaN or infinity, so no checkpoint was written.")
    try:
        with (folder / FILE_NAME).open("wb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                listed = {**description, "arrays": list(arrays)}
                archive.writestr(DESCRIPTION, json.dumps(listed, allow_nan=False))
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, array, allow_pickle=False)
            file.flush()
            sync(file.fileno())
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(folder / FILE_NAME)) from None


def read(folder: Path, prefixes: tuple[str, ...]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Returns the description in today's format, and the arrays that start with one of `prefixes`."""
    path = folder / FILE_NAME
    if not path.is_file():
        raise InputError(f"{folder} is not an MB-MPO checkpoint: it has no {FILE_NAME}.")
    with path.open("rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            description = json.loads(archive.read(DESCRIPTION))
            if (version := int(description["format_version"])) <= FORMAT_VERSION:
                names = description.pop("arrays", None) or _listed_names(archive)
                found = {
                    name: renamed(name) if version < FORMAT_VERSION else name for name in names
                }
                arrays = {
                    new: _array(archive, old)
                    for old, new in found.items()
                    if new.startswith(prefixes)
                }
                units = (
                    _array(archive, UNITS) if version < FORMAT_VERSION and UNITS in names else None
                )
                return migrated(description, units), migrated_arrays(arrays)
        except MemoryError:
            raise
        except Exception as error:  # zipfile raises a dozen kinds, by the byte that is hit.
            raise InputError(f"The checkpoint {path} is damaged ({error!r}).") from None
    raise InputError(
        f"The checkpoint {path} has format version {version}, and this release reads up to "
        f"{FORMAT_VERSION}. Upgrade rllib-mbmpo."
    )


def _listed_names(archive: zipfile.ZipFile) -> list[str]:
    """Lists the arrays of format 1, from the ZIP's directory. Only the members have checksums."""
    _, *members = archive.infolist()
    for member in members:
        archive.open(member).close()  # Compares the name with the member's own.
    if members[-1].filename != "data/truncated.npy":
        raise ValueError("arrays are missing")
    return [member.filename.removesuffix(".npy") for member in members]


def _array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    # Read whole, so that the checksum is compared before any of it is believed.
    return np.lib.format.read_array(io.BytesIO(archive.read(f"{name}.npy")), allow_pickle=False)
