"""CSV and TSV files, read a block at a time so that memory follows the numbers, not the text."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, TextIO

import numpy as np
import pandas as pd

from rllib_mbmpo.config.text_files import text_opener
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.logs.cells import TEXT, decimal_mark
from rllib_mbmpo.logs.converting import MAX_TITLE_ROWS, find_header, table_of
from rllib_mbmpo.logs.layout import Layout, Request
from rllib_mbmpo.logs.table import Table

DELIMITERS = ",;\t| "
BLOCK_CELLS = 1_000_000
# From 3.1 on, pandas rounds correctly by itself, and warns about this option.
EXACT_FLOATS = {"float_precision": "round_trip"} if re.match(r"2\.|3\.0", pd.__version__) else {}
MAX_LINE, SAMPLE_LINES = 2**20, 200
MAX_SPARE_CELLS = 200
SPREADSHEET_ERRORS = ("#N/A", "#NV", "#DIV", "#VALUE", "#NUM", "#REF", "#NULL", "#NAME")


def read(path: Path, label: str, request: Request) -> Table:
    """Reads the table under the line that looks most like its header."""
    open_text = text_opener(path)
    with open_text() as file:
        lines = [file.readline(MAX_LINE) for _ in range(SAMPLE_LINES)]
    splits = [
        (row, delimiter, _cells(line, delimiter))
        for delimiter in DELIMITERS
        for row, line in enumerate(lines[:MAX_TITLE_ROWS], start=1)
        # A sentence would split at its spaces, too.
        if delimiter != " " or not re.search(r"[,;\t|]", line)
    ]
    row, delimiter, headings = splits[find_header(label, [s[2] for s in splits], request)]
    width, cells = len(headings), (_cells(line, delimiter) for line in lines[row:] if line.strip())
    top = pd.DataFrame([(row + [""] * width)[:width] for row in cells], None, range(width), TEXT)
    layout = request.layout(label, headings, top)
    used = list(layout.readings.values())
    marks = (
        decimal_mark(c for c in part.to_numpy().flat if re.search(r"\d[.,]", c))
        for part in (top[used], top)
    )
    hint = request.source.decimal or next(filter(None, marks), None)
    # Only where the mark is a point may pandas read the numbers by itself, which is much quicker.
    as_text = [p for p in layout.positions.values() if p not in used or hint != "."]
    spare = 1
    while True:
        with open_text() as file, open_text() as again:
            sheet = _Sheet(label, row, delimiter, headings, layout, enumerate(again, 1))
            try:
                return table_of(label, headings, sheet.blocks(file, spare, as_text), request, hint)
            except pd.errors.ParserError as error:
                # pandas must be told the widest row, which may be a comment.
                wide = re.search(r"Expected \d+ fields in line \d+, saw (\d+)", str(error))
                if unclosed := re.search(r"EOF inside string starting at row (\d+)", str(error)):
                    sheet.refuse_quote(row + 1 + int(unclosed[1]))
                if not wide or (spare := int(wide[1]) - len(headings)) > MAX_SPARE_CELLS:
                    raise InputError(f"{label}, counted from its header: {error}") from None


def _cells(line: str, delimiter: str) -> list[str]:
    with suppress(csv.Error):
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return []


@dataclass
class _Sheet:
    """Sorts out the rows that are no data. `lines` runs beside pandas, for a doubtful row's text."""

    label: str
    header_row: int
    delimiter: str
    headings: list[str]
    layout: Layout
    lines: Iterator[tuple[int, str]]

    def refuse_quote(self, row: int) -> NoReturn:
        raise InputError(
            f"{self.label}, line {row}: a quote is opened and not closed, so it swallows the rows "
            "after it. Close or remove it."
        )

    def blocks(self, file: TextIO, spare: int, as_text: list[int]) -> Iterator[pd.DataFrame]:
        for _ in range(self.header_row):
            file.readline()
        width = len(self.headings) + spare
        reader = pd.read_csv(
            file,
            sep=self.delimiter,
            header=None,
            names=range(width),
            skipinitialspace=True,
            skip_blank_lines=False,
            keep_default_na=False,
            na_values=[""],
            dtype=dict.fromkeys(as_text, TEXT),
            chunksize=max(1, BLOCK_CELLS // width),
            low_memory=False,
            **EXACT_FLOATS,
        )
        last = self.header_row
        for block in reader:
            if not isinstance(block.index, pd.RangeIndex):  # The first row was the widest.
                raise pd.errors.ParserError(
                    f"Expected {width} fields in line 1, saw {width + block.index.nlevels}"
                )
            if len(block):
                spans = self._line_spans(block, last)
                block.index, last = last + 1 + spans.cumsum() - spans, last + int(spans.sum())
                yield block[self._is_data(block)]

    def _line_spans(self, block: pd.DataFrame, last: int) -> np.ndarray:
        """Counts each row's lines. A cell may hold several, but not whole rows."""
        spans, row_like = np.ones(len(block), dtype=np.int64), len(self.headings) - 1
        for _, column in block.select_dtypes(exclude=["number", "bool"]).items():
            cells = column.astype(TEXT)
            for index in np.flatnonzero(cells.str.contains("\n", regex=False, na=False)):
                _, *later = cells.iloc[index].split("\n")
                is_row = any(line.count(self.delimiter) >= row_like - 1 > 0 for line in later)
                if is_row and any(map(str.isdigit, later[0])):
                    self.refuse_quote(last + 1 + int(spans[:index].sum()))
                spans[index] += len(later)
        return spans

    def _is_data(self, block: pd.DataFrame) -> np.ndarray:
        width, needed = len(self.headings), max(self.layout.positions.values())
        is_doubtful = block[needed].isna() | block.iloc[:, width:].notna().any(axis=1)
        if block[0].dtype.kind not in "biuf":
            first = block[0].astype(TEXT).fillna("")
            is_doubtful |= first.str.startswith("#", na=False)
        if block[needed].dtype.kind not in "biuf":
            last = block[needed].astype(TEXT).fillna("").str.strip(" \t\xa0")
            is_doubtful |= last == ""
        is_data = np.ones(len(block), dtype=bool)
        for index in np.flatnonzero(is_doubtful):
            row = block.index[index]
            line = next((line for number, line in self.lines if number == row), "")
            cells = _cells(line, self.delimiter)
            if not "".join(cells).strip(" \t\xa0\x1a"):
                # With no time to show it, a row whose readings are all dead must stay.
                is_untimed = self.layout.is_trend and not self.layout.stamps
                is_data[index] = is_untimed and len(cells) == width
            elif cells[0].startswith("#") and len(cells) != width:
                is_data[index] = False
            elif line.count('"') % 2:
                continue  # The quoted cell goes on in the next line.
            elif "".join(cells[width:]).strip() or (
                len(cells) <= needed and not self.layout.is_trend
            ):
                raise InputError(
                    f"{self.label}, row {row}: it has {len(cells)} cells, but the header has "
                    f"{width}. The row begins {line.strip()[:60]!r}."
                )
            elif cells[0].startswith("#") and not any(map(_is_number, cells[1:])):
                is_data[index] = cells[0].upper().startswith(SPREADSHEET_ERRORS)
        return is_data


def _is_number(cell: str) -> bool:
    return re.fullmatch(r"\W*\d[\d.,eE+-]*\s*", cell) is not None
