"""Reads and writes logs of real steps. docs/logged-data.md describes the format."""

import os
import re
from pathlib import Path

from rllib_mbmpo.core.options import absolute
from rllib_mbmpo.core.spaces import FlatSpace
from rllib_mbmpo.core.trajectories import Transitions
from rllib_mbmpo.data.logs import binary, delimited, minari_data
from rllib_mbmpo.data.logs.steps import to_columns, to_transitions
from rllib_mbmpo.errors import InputError

READERS = {
    ".csv": delimited.read,
    ".tsv": delimited.read,
    ".txt": delimited.read,
    ".parquet": binary.read_parquet,
    ".npz": binary.read_npz,
}
WRITERS = {
    ".csv": delimited.write,
    ".tsv": delimited.write,
    ".parquet": binary.write_parquet,
    ".npz": binary.write_npz,
}


def is_minari_id(source: str) -> bool:
    """Says whether `source` has the form of a Minari dataset's id."""
    return re.fullmatch(r"\w[\w/-]*-v\d+", source) is not None


def anchored(source: str | os.PathLike[str]) -> str:
    """Returns a log's path in a form that holds in any folder. A Minari id stays as it is."""
    path = absolute(source)
    return (
        os.fspath(source) if is_minari_id(os.fspath(source)) and not os.path.exists(path) else path
    )


def read_log(source: str | Path, obs: FlatSpace, action: FlatSpace) -> Transitions:
    """Reads a table, or a local Minari dataset by folder or id, of the env with these spaces."""
    path = Path(source)
    if path.is_dir() or (is_minari_id(str(source)) and not path.exists()):
        return to_transitions(minari_data.read(path, obs, action), obs, action)
    if not path.exists():
        raise InputError(f"The data file {path} does not exist.")
    if path.suffix.lower() not in READERS:
        raise InputError(
            f"{path} must end in {', '.join(READERS)}, or be a Minari dataset's folder."
        )
    return to_transitions(READERS[path.suffix.lower()](path), obs, action)


def write_log(path: Path, steps: Transitions) -> None:
    """Writes `steps` in the format that the suffix of `path`, one of `WRITERS`, names."""
    WRITERS[path.suffix.lower()](path, to_columns(steps))
