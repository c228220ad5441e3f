"""Turns a log's cells into numbers, however they were spelt."""

from __future__ import annotations

import math
import re
import unicodedata
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from rllib_mbmpo.errors import InputError

TEXT = "string[pyarrow]"
FLAG_COLUMNS = ("terminated", "truncated", "done")
FLAGS = dict.fromkeys("true yes t y on wahr vrai".split(), 1.0)
FLAGS |= dict.fromkeys("false no f n off falsch faux".split(), 0.0)
NOTHING = {"", "na", "n/a", "null", "none", "-", "nan"}
DEAD = re.compile(r"#.*|bad\b.*|.*time ?out|no data|comm fail")
SIMPLE = r"-?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?"
# Thousands separators leave no doubt when a different decimal mark follows them.
GROUPED = re.compile(
    r"[+-]?\d{1,3}(?P<separator>[,.'\u2019\s])\d{3}((?P=separator)\d{3})*(?!(?P=separator))[.,]\d+"
    r"|[+-]?\d{1,3}(?P<space>['\u2019\s])\d{3}((?P=space)\d{3})*"
)
MIGHT_BE_THOUSANDS = r"[+-]?[1-9]\d{0,2},\d{3}"


@dataclass
class CellReader:
    """Reads one file, and watches that it keeps to one decimal mark.

    Attributes:
        label: Names the file.
        is_lenient: Whether any text is a dead reading. Otherwise only the usual marks of one are.
    """

    label: str
    is_lenient: bool
    _episodes: dict[str, int] = field(default_factory=dict)
    _first: dict[str, str] = field(default_factory=dict)

    def episodes(self, cells: pd.Series) -> np.ndarray:
        """Numbers the labels in the order of their first rows."""
        codes, labels = cells.factorize()
        numbers = [
            math.nan
            if text.lower() in NOTHING
            else self._episodes.setdefault(text, len(self._episodes))
            for text in (str(label).strip() for label in labels)
        ]
        return np.array([*numbers, math.nan])[codes]

    def numbers(
        self, name: str, cells: pd.Series, rows: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Converts part of a column. Returns the values, and where they are dead readings."""
        is_dead = np.zeros(len(cells), dtype=bool)
        if cells.dtype.kind in "iuf" or (cells.dtype.kind == "b" and self._takes_flags(name)):
            values = cells.to_numpy(np.float64, na_value=np.nan, copy=True)
            if "point" not in self._first and (has_point := np.nan_to_num(values) % 1 > 0).any():
                first = has_point.argmax()
                self._note("point", name, str(values[first]), rows[first])
            return values, is_dead
        texts = cells.astype(TEXT).fillna("").str.strip()
        texts = texts.str.lower() if cells.dtype.kind == "b" else texts
        is_simple = texts.str.fullmatch(SIMPLE).to_numpy(bool)
        simple, values = texts[is_simple], np.full(len(cells), np.nan)
        values[is_simple] = simple.str.replace(",", ".").astype("float64[pyarrow]")
        has_comma = simple.str.contains(",", regex=False)
        is_doubtful = has_comma & simple.str.fullmatch(MIGHT_BE_THOUSANDS)
        marks = {
            "point": simple.str.contains(".", regex=False),
            "comma": has_comma & ~is_doubtful,
            "doubtful": is_doubtful,
        }
        for mark, found in marks.items():
            if found.any():
                self._note(mark, name, simple.iloc[found.argmax()], rows[is_simple][found.argmax()])
        others = np.flatnonzero(~is_simple)
        codes, spellings = texts.iloc[others].factorize()
        firsts = others[np.unique(codes, return_index=True)[1]]
        read = [
            self._number(name, text, rows[i]) for text, i in zip(spellings, firsts, strict=True)
        ]
        values[others] = np.array([math.nan if value is None else value for value in read])[codes]
        is_dead[others] = np.array([value is None for value in read], dtype=bool)[codes]
        return values, is_dead

    def _takes_flags(self, name: str) -> bool:
        return self.is_lenient or name in FLAG_COLUMNS

    def _number(self, name: str, cell: str, row: int) -> float | None:
        text = (
            unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-").lower().lstrip("'")
        )
        text = re.sub(
            r"^\((\d[\d.,e-]*)\)$|^(\d[\d.,e-]*)-$", r"-\1\2", text
        )  # As accountants write.
        if text in NOTHING:
            return math.nan
        if self._takes_flags(name) and text in FLAGS:
            return FLAGS[text]
        if grouped := GROUPED.fullmatch(text):
            text = text.replace(grouped["separator"] or grouped["space"], "")
        try:
            value = float(text.replace(",", "."))
        except ValueError:
            # With a digit in front, it is rather a number in a spelling that we do not know.
            if DEAD.fullmatch(text) or (self.is_lenient and not re.match(r"[^a-z]*\d", text)):
                return None
            raise InputError(
                f"{self.label}, row {row}: {name} is {cell!r:.80}, which is not a plain number."
            ) from None
        mark = "point" if "." in text else "comma" if "," in text else "none"
        is_doubtful = not grouped and re.fullmatch(MIGHT_BE_THOUSANDS, text)
        self._note("doubtful" if is_doubtful else mark, name, cell, row)
        return value

    def _note(self, mark: str, name: str, cell: str, row: int) -> None:
        self._first.setdefault(mark, f"row {row}: {name} is {cell!r}")

    def check_decimal_marks(self) -> None:
        """Refuses a file in which a comma or a point might separate thousands."""
        first = self._first
        if "point" in first and (comma := first.get("comma") or first.get("doubtful")):
            raise InputError(
                f"{self.label}, {comma}, but {first['point']}. Use one decimal mark throughout, and "
                "no thousands separators."
            )
        if "doubtful" in first and "comma" not in first:
            raise InputError(
                f"{self.label}, {first['doubtful']}, where the comma may separate thousands or "
                "decimals. Save the file with decimal points and no thousands separators."
            )
