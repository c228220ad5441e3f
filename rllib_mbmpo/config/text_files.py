"""Opens text that people saved with any editor or spreadsheet."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TextIO

from charset_normalizer import from_path

from rllib_mbmpo.errors import InputError

# Left to guess among all code pages, the library misreads short Windows-1252 files.
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def text_opener(path: Path) -> Callable[[], TextIO]:
    """Returns what opens `path` in its encoding, as often as needed."""
    try:
        # A table is no prose, so neither its symbols nor its language may count against it.
        fitting = from_path(
            path,
            cp_isolation=ENCODINGS,
            threshold=1,
            language_threshold=1,
            preemptive_behaviour=False,
        )
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    found = min(fitting, key=lambda match: match.encoding != "utf_8", default=None)
    if found is None:
        raise InputError(f"{path} is not text in UTF-8, UTF-16, UTF-32 or Windows-1252.")
    return partial(open, path, encoding=found.encoding.replace("utf_8", "utf_8_sig"))
