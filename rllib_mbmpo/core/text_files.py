"""Opens text that people saved with any editor or spreadsheet."""

import codecs
from pathlib import Path
from typing import TextIO

from rllib_mbmpo.errors import InputError


def open_text(path: Path) -> TextIO:
    """Opens `path` in the encoding that it seems to have. Line ends are left as they are."""
    try:
        with path.open("rb") as file:
            start = file.read(2**16)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    return path.open(encoding=_encoding(start), errors="replace", newline="")


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if start.count(0) > len(start) / 3:
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    try:
        codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8-sig"
