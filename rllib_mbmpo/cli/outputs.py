"""Writes a command's output file without endangering an earlier one."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rllib_mbmpo.errors import InputError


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
