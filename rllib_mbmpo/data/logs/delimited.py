"""CSV and TSV files, read a block at a time so that memory follows the numbers, not the text."""

import csv
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import TextIO

import numpy as np

from rllib_mbmpo.core.text_files import open_text
from rllib_mbmpo.data.logs.table import CellReader, Table, column_name, used_columns
from rllib_mbmpo.errors import InputError

DELIMITERS = ",;\t| "
MAX_TITLE_ROWS = 50
BLOCK_ROWS = 20_000


def read(path: Path) -> Table:
    """Reads the table under the first line that looks like its header."""
    with open_text(path) as file:
        header_row, delimiter, headings = _find_header(path, file)
        positions, cells = used_columns(path, headings), CellReader(path)
        records = _records(path, file, header_row, delimiter, headings)
        parts: dict[str, list[np.ndarray]] = {name: [np.zeros(0)] for name in positions}
        numbers = [np.zeros(0, dtype=np.int64)]
        while block := list(islice(records, BLOCK_ROWS)):
            rows = [row for row, _ in block]
            numbers.append(np.array(rows))
            for name, position in positions.items():
                parts[name].append(cells.numbers(name, [r[position] for _, r in block], rows))
    cells.check_decimal_marks()
    columns = {name: np.concatenate(parts.pop(name)) for name in positions}
    return Table(path, columns, np.concatenate(numbers))


def _find_header(path: Path, file: TextIO) -> tuple[int, str, list[str]]:
    for row, line in enumerate(islice(file, MAX_TITLE_ROWS), start=1):
        for delimiter in DELIMITERS:
            try:
                headings = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            except csv.Error:
                continue
            names = [name for name in map(column_name, headings) if name]
            if len(names) >= 2 and (delimiter != " " or "obs_0" in names):
                return row, delimiter, headings
    raise InputError(
        f"{path} has no header in its first {MAX_TITLE_ROWS} rows. One row must name the columns: "
        "episode, obs_0, ..., action_0, ..., reward."
    )


def _records(
    path: Path, file: TextIO, header_row: int, delimiter: str, headings: list[str]
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
    needed = max(i for i, heading in enumerate(headings) if column_name(heading)) + 1
    try:
        for record in reader:
            row = header_row + reader.line_num
            is_empty = not "".join(record).strip(" \t\xa0\x1a")
            if is_empty or record == headings or record[0].startswith("#"):
                continue
            if len(record) < needed or "".join(record[len(headings) :]).strip():
                raise InputError(
                    f"{path}, row {row}: it has {len(record)} cells, but the header has "
                    f"{len(headings)}. The row begins {delimiter.join(record)[:60]!r}."
                )
            yield row, record
    except csv.Error as error:
        raise InputError(f"{path}, row {header_row + reader.line_num}: {error}.") from None


def write(path: Path, columns: Mapping[str, np.ndarray]) -> None:
    """Writes every number with the digits that it needs to read back exactly."""
    import pandas as pd

    pd.DataFrame(columns).to_csv(
        path, sep="\t" if path.suffix.lower() == ".tsv" else ",", index=False
    )
