"""Opens text that people saved with any editor or spreadsheet."""

from pathlib import Path
from typing import TextIO

from charset_normalizer import from_bytes

from rllib_mbmpo.errors import InputError

# Left to guess among all code pages, the library misreads short Windows-1252 files.
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
SAMPLE_BYTES = 2**20


def open_text(path: Path) -> TextIO:
    """Opens `path` in the encoding of its start. A later byte that does not fit reads as an escape."""
    try:
        with path.open("rb") as file:
            start = file.read(SAMPLE_BYTES)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(start) == SAMPLE_BYTES:
        start = start[: (start.rfind(b"\n") + 1) // 4 * 4 or None]  # Not in mid-character.
    fitting = from_bytes(start, cp_isolation=ENCODINGS, threshold=1.0, preemptive_behaviour=False)
    # Its own ranking goes by how much the text looks like prose, which a table does not.
    found = min(
        fitting, key=lambda m: (m.encoding != "utf_8", m.encoding != "cp1252"), default=None
    )
    if found is None:
        raise InputError(f"{path} is not text in UTF-8, UTF-16, UTF-32 or Windows-1252.")
    encoding = "utf_8_sig" if found.encoding == "utf_8" else found.encoding
    return path.open(encoding=encoding, errors="backslashreplace")
