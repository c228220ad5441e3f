"""A log's columns as numbers, whichever kind of file they came from."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from rllib_mbmpo.errors import InputError, warn

NAME = re.compile(r"episode|reward|terminated|truncated|(obs|action|next_obs)_\d+")
FLAGS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0, "t": 1.0, "f": 0.0, "y": 1.0, "n": 0.0}
NOTHING = {"", "na", "n/a", "null", "none", "-"}
# Thousands separators leave no doubt when a different decimal mark follows them.
GROUPED = re.compile(
    r"[+-]?\d{1,3}(?P<separator>[,.'\s])\d{3}((?P=separator)\d{3})*(?!(?P=separator))[.,]\d+"
)
MIGHT_BE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


def column_name(text: object) -> str | None:
    """Returns the column that a heading means, or None for one that we do not use."""
    name = re.sub(r"[\s_-]+", "_", str(text).strip().strip("\ufeff#").strip().lower())
    name = re.sub(r"^nextobs", "next_obs", name)
    if numbered := re.fullmatch(r"(obs|action|next_obs)_?(\d*)", name):
        name = f"{numbered[1]}_{int(numbered[2] or 0)}"
    return name if NAME.fullmatch(name) else None


def used_columns(path: Path, headings: Sequence[object]) -> dict[str, int]:
    """Returns the position of each column that we use, and names the others in a warning."""
    positions: dict[str, int] = {}
    for position, name in enumerate(map(column_name, headings)):
        if name in positions:
            raise InputError(f"{path} has the column {name} twice.")
        if name:
            positions[name] = position
    if others := [str(h) for h in headings if str(h).strip() and not column_name(h)]:
        warn(f"{path}: these columns are not used: {', '.join(others)}.")
    return positions


@dataclass
class Table:
    """Columns of floats by name. NaN stands for an empty cell, and episodes are numbered.

    Attributes:
        path: The file, for messages.
        columns: Each [N].
        rows: Each row's number as the user sees it, [N].
    """

    path: Path
    columns: dict[str, np.ndarray]
    rows: np.ndarray

    def refuse(self, index: int, problem: str) -> NoReturn:
        """Raises an error about one row."""
        raise InputError(f"{self.path}, row {self.rows[index]}: {problem}.")


@dataclass
class CellReader:
    """Turns one file's cells into numbers, and watches that it keeps to one decimal mark."""

    path: Path
    _episodes: dict[Any, int] = field(default_factory=dict)
    _first: dict[str, str] = field(default_factory=dict)

    def numbers(self, name: str, cells: Iterable[Any], rows: Sequence[int]) -> np.ndarray:
        """Converts part of a column."""
        if name == "episode":
            return np.array([self._episode(cell) for cell in cells], dtype=np.float64)
        texts = list(map(str, cells))
        try:
            values = np.array(texts, dtype=np.float64)
        except ValueError:
            pairs = zip(texts, rows, strict=True)
            return np.array([self._number(name, text, row) for text, row in pairs])
        if "point" not in self._first:
            for text, row in zip(texts, rows, strict=True):
                self._number(name, text, row)
        return values

    def _episode(self, cell: Any) -> float:
        label = str(cell).strip()
        if label.lower() in NOTHING | {"nan"}:
            return math.nan
        return self._episodes.setdefault(label, len(self._episodes))

    def _number(self, name: str, cell: str, row: int) -> float:
        text = cell.strip().replace("\N{MINUS SIGN}", "-").lower()
        if text in NOTHING:
            return math.nan
        if name in ("terminated", "truncated") and text in FLAGS:
            return FLAGS[text]
        if grouped := GROUPED.fullmatch(text):
            text = text.replace(grouped["separator"], "")
        try:
            value = float(text.replace(",", "."))
        except ValueError:
            raise InputError(
                f"{self.path}, row {row}: {name} is {cell!r}, which is not a plain number."
            ) from None
        mark = "point" if "." in text else "comma" if "," in text else "none"
        mark = "doubtful" if not grouped and MIGHT_BE_THOUSANDS.fullmatch(text) else mark
        if mark not in self._first:
            self._first[mark] = f"row {row}: {name} is {cell!r}"
        return value

    def check_decimal_marks(self) -> None:
        """Refuses a file in which a comma or a point might separate thousands."""
        first = self._first
        if "point" in first and (comma := first.get("comma") or first.get("doubtful")):
            raise InputError(
                f"{self.path}, {comma}, but {first['point']}. Use one decimal mark throughout, and "
                "no thousands separators."
            )
        if "doubtful" in first and "comma" not in first:
            raise InputError(
                f"{self.path}, {first['doubtful']}, where the comma may separate thousands or "
                "decimals. Save the file with decimal points and no thousands separators."
            )
