"""Turns a log's cells into numbers. An empty one becomes NaN, and a dead reading infinity."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd
from babel.numbers import parse_decimal

from rllib_mbmpo.errors import InputError

TEXT = "string[pyarrow]"
FLAG_COLUMNS = ("terminated", "truncated", "done")
TRUE, FALSE = 1e300, -1e300  # Words keep these until their column shows whether it is a switch.
WORDS = dict.fromkeys("true yes t y on wahr vrai".split(), TRUE)
WORDS |= dict.fromkeys("false no f n off falsch faux".split(), FALSE)
NOTHING = ["", "na", "n/a", "null", "none", "-", "nan"]
DEAD = r"-?(1[.,])?#.*|[<>].*|bad\b.*|.*time ?out|no data|comm fail"
LOCALES, OTHER_MARK = {".": "en", ",": "de"}, {".": ",", ",": "."}
REWRITES = {  # A spreadsheet's quote, a minus as typeset or as accountants write it, and groups.
    r"^'": "",
    "\N{MINUS SIGN}": "-",
    r"^\(([\d.,e-]+)\)$|^(\d[\d.,e-]*)-$": r"-\1\2",
    "(\\d)[ '\xa0\u2009\u2019\u202f](\\d{3})": r"\1\2",
}
SAMPLE_CELLS = 300


def decimal_mark(cells: Iterable[str]) -> str | None:
    """Returns the mark of the first cell that is a number with only one of the two."""
    for cell in cells:
        marks = []
        for mark, locale in LOCALES.items():
            with suppress(ValueError, ArithmeticError):
                parse_decimal(cell.strip().lstrip("+"), locale, strict=True)
                marks.append(mark)
        if len(marks) == 1:
            return marks[0]
    return None


@dataclass
class CellReader:
    """Reads one file, which must keep to one decimal mark.

    Attributes:
        label: Names the file.
        is_lenient: Whether any text is a dead reading. Otherwise only the usual marks of one are.
        decimal: The mark, once it is known.
    """

    label: str
    is_lenient: bool
    decimal: str | None

    def look_at(self, block: pd.DataFrame) -> None:
        """Learns the decimal mark from the text of `block`, if it is still unknown."""
        for _, cells in block.select_dtypes(exclude=["number", "bool"]).items():
            if self.decimal is None:
                texts = _texts(cells)
                marked = texts[texts.str.contains(r"\d[.,]|[.,]\d")].drop_duplicates()
                plain_first = marked.sort_values(key=lambda t: t.str.contains(r"[.,]\d{3}$"))
                self.decimal = decimal_mark(plain_first[:SAMPLE_CELLS])

    def numbers(self, name: str, cells: pd.Series) -> tuple[np.ndarray, np.ndarray]:
        """Converts `cells`, whose index is their rows. Returns the values, and which are dead."""
        takes_words = self.is_lenient or name in FLAG_COLUMNS
        if cells.dtype.kind in "iuf" or (cells.dtype.kind == "b" and takes_words):
            values = cells.to_numpy(np.float64, na_value=np.nan, copy=True)
            return values, np.zeros(len(cells), bool)
        texts = self._plain(name, cells)
        is_number = texts.str.fullmatch(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf(inity)?)")
        parsed = texts.where(is_number).astype("float64[pyarrow]")
        values = parsed.to_numpy(float, na_value=np.nan, copy=True)
        if cells.dtype == object:  # As from a workbook, where a number has no spelling.
            values[_are_floats(cells)] = cells[_are_floats(cells)]
        rest = texts[~is_number & ~texts.isin(NOTHING)]
        words = rest.map(WORDS if takes_words else {}).astype(float)
        # With a digit in front, it is rather a number in a spelling that we do not know.
        is_dead = rest.str.fullmatch(DEAD) | (self.is_lenient & ~rest.str.match(r"[^a-z]*\d"))
        if len(bad := rest.index[~is_dead & words.isna()]):
            raise InputError(
                f"{self.label}, row {bad[0]}: {name} is {str(cells[bad[0]]).strip()!r:.80}, which "
                f"is not a plain number. Use one decimal mark throughout: {self.decimal or '.'!r}."
            )
        values[cells.index.isin(rest.index)] = words.fillna(np.inf)
        return values, cells.index.isin(rest.index[words.isna()])

    def _plain(self, name: str, cells: pd.Series) -> pd.Series:
        """Spells the numbers among `cells` with a decimal point, and without groups."""
        texts, mark = _texts(cells), self.decimal or "."
        grouped = texts.str.fullmatch(
            rf"[+-]?[1-9]\d{{0,2}}(\{OTHER_MARK[mark]}\d{{3}})+(\{mark}\d*)?"
        )
        if self.decimal is None:
            # With three decimals throughout, 900 would be 900.000.
            has_hundreds = texts.str.fullmatch(r"-?\d{3}").any()
            dotted = texts.str.fullmatch(r"-?[1-9]\d?\.\d{3}") & has_hundreds
            if len(doubtful := cells[grouped | dotted]):
                raise InputError(
                    f"{self.label}, row {doubtful.index[0]}: {name} is {doubtful.iloc[0]!r}, where the "
                    "mark may separate thousands or decimals. Give decimal as '.' or ','."
                )
        if grouped.any():
            texts = texts.mask(grouped, texts.str.replace(OTHER_MARK[mark], ""))
        return texts.str.replace(".", "·").str.replace(",", ".") if mark == "," else texts


def _are_floats(cells: pd.Series) -> np.ndarray:
    return np.array([isinstance(cell, float) for cell in cells], dtype=bool)


def _texts(cells: pd.Series) -> pd.Series:
    spelt = cells.mask(_are_floats(cells)) if cells.dtype == object else cells
    texts = spelt.astype(TEXT).fillna("").str.strip().str.lower()
    if len(odd := texts[texts.str.contains(r"[^\d.,e+-]|-$")]):
        odd = odd.str.normalize("NFKC").astype(TEXT)
        for pattern, plain in [*REWRITES.items()] * 2:  # Neighbouring groups overlap.
            odd = odd.str.replace(pattern, plain, regex=True)
        texts = texts.mask(texts.index.isin(odd.index), odd.reindex(texts.index))
    return texts


def settle_words(values: np.ndarray, may_be_dead: bool = True) -> np.ndarray:
    """Reads ON and OFF as 1 and 0 in a switch's column. Among other numbers they are dead readings."""
    if not (is_word := np.abs(values) == TRUE).any():
        return values
    is_switch = np.isin(values[np.isfinite(values) & ~is_word], (0, 1)).all()
    return np.where(is_word, values > 0 if is_switch or not may_be_dead else np.inf, values)
