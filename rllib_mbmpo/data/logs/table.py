"""A log's columns as numbers, whichever kind of file they came from."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

import numpy as np
import pandas as pd

from rllib_mbmpo.core.spaces import LARGEST_VALUE
from rllib_mbmpo.data.buffer import MAX_BUFFER_BYTES
from rllib_mbmpo.data.logs.cells import TEXT, CellReader
from rllib_mbmpo.data.logs.headings import Request, listed
from rllib_mbmpo.errors import InputError

MAX_TITLE_ROWS = 50
MAX_UNIT_ROWS = 3


@dataclass
class Table:
    """Columns of floats under our names. NaN stands for an empty cell, and episodes are numbered.

    Attributes:
        label: The file, for messages.
        headings: All that it has.
        positions: Which of them each column has.
        columns: Each [N].
        rows: Each row's number as the user sees it, [N].
        is_dead: Rows with a dead reading, [N].
        times: The time column's cells, if one was named.
        is_trend: Whether the user named the columns, so that it need not have episodes.
        facts: How it was understood, by topic.
        warnings: What was left out, or looks wrong.
    """

    label: str
    headings: Sequence[object]
    positions: dict[str, int]
    columns: dict[str, np.ndarray]
    rows: np.ndarray
    is_dead: np.ndarray
    times: pd.Series | None
    is_trend: bool
    facts: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def refuse(self, index: int, problem: str) -> NoReturn:
        """Raises an error about one row."""
        raise InputError(f"{self.label}, row {self.rows[index]}: {problem}.")

    def leave_out(self, is_out: np.ndarray, reason: str) -> None:
        """Says that some rows give no step."""
        if count := int(is_out.sum()):
            self.warnings.append(
                f"{self.label}: {count:,} row(s) are left out, first row {self.rows[is_out].min()}, "
                f"since {reason}."
            )

    def take(self, picks: np.ndarray) -> None:
        """Keeps the rows `picks`, in that order. The times must have been read."""
        self.rows, self.is_dead, self.times = self.rows[picks], self.is_dead[picks], None
        for name, column in self.columns.items():
            self.columns[name] = column[picks]


def check_size(label: object, size: int) -> None:
    """Refuses a log of `size` bytes, as stored or unpacked, before it is read."""
    if size > MAX_BUFFER_BYTES:
        raise InputError(
            f"{label} holds {size / 2**30:,.1f} GiB, and the limit for a log is "
            f"{MAX_BUFFER_BYTES / 2**30:g} GiB. Export fewer rows or columns."
        )


def find_header(label: str, candidates: Sequence[Sequence[object]], request: Request) -> int:
    """Returns which of the first rows, in whichever way they were split, names the columns."""
    likenesses = [request.likeness(cells) for cells in candidates]
    if max(likenesses, default=0) >= 2:
        return int(np.argmax(likenesses))
    widths = [sum(bool(str(cell).strip()) for cell in cells) for cells in candidates]
    if max(widths, default=0) < 2:
        raise InputError(f"{label} has no header in its first {MAX_TITLE_ROWS} rows.")
    widest = candidates[max(range(len(widths)), key=lambda i: (likenesses[i], widths[i]))]
    request.positions(label, widest)
    raise InputError(
        f"{label} has no header that names the steps' columns; it has {listed(widest)}. Say which "
        "are obs, action and time; or call them episode, obs_0, ..., action_0, ..., reward."
    )


def table_of(
    label: str, headings: Sequence[object], blocks: Iterable[pd.DataFrame], request: Request
) -> Table:
    """Converts `blocks` of rows, whose columns are positions and whose index is the rows' numbers."""
    positions, is_trend = request.positions(label, headings)
    cells, stamps = CellReader(label, is_trend), [p for n, p in positions.items() if "time" in n]
    readings = {n: p for n, p in positions.items() if "time" not in n and n != "episode"}
    parts: dict[str, list[np.ndarray]] = {n: [np.zeros(0)] for n in positions if "time" not in n}
    rows, dead, times = [np.zeros(0, dtype=np.int64)], [np.zeros(0, dtype=bool)], []
    for block in blocks:
        if len(rows) == 1:
            block = block.iloc[_unit_rows(block[list(readings.values())]) :]
        rows.append(block.index.to_numpy(np.int64))
        dead.append(np.zeros(len(block), dtype=bool))
        for name, position in readings.items():
            values, is_dead = cells.numbers(name, block[position], rows[-1])
            parts[name].append(values)
            if not is_trend:
                dead[-1] |= is_dead
            elif name.startswith("obs_"):
                dead[-1] |= ~(np.abs(values) < LARGEST_VALUE)
        if "episode" in positions:
            parts["episode"].append(cells.episodes(block[positions["episode"]]))
        if len(stamps) > 1:
            first, *rest = (block[position].astype(TEXT).str.strip() for position in stamps)
            times.append(first.str.removesuffix(" 00:00:00").str.cat(rest, sep=" "))
        elif stamps:
            times.append(block[stamps[0]])
    cells.check_decimal_marks()
    columns = {name: np.concatenate(parts.pop(name)) for name in list(parts)}
    table = Table(
        label,
        headings,
        positions,
        columns,
        np.concatenate(rows),
        np.concatenate(dead),
        pd.concat(times, ignore_index=True) if times else None,
        is_trend,
    )
    used = set(positions.values())
    if others := [str(h) for i, h in enumerate(headings) if i not in used and str(h).strip()]:
        if is_trend:
            table.facts["Not used"] = listed(others)
        else:
            table.warnings.append(f"{label}: these columns are not used: {', '.join(others)}.")
    return table


def _unit_rows(readings: pd.DataFrame) -> int:
    """Counts the rows under the header that hold text and no number, such as units."""
    count = 0
    for row in readings.iloc[:MAX_UNIT_ROWS].itertuples(index=False):
        texts = pd.Series(row, dtype=object).dropna().astype(TEXT).str.strip()
        is_value = texts.str.fullmatch(r"\W*\d[\d\s.,eE+-]*|(?i:true|false)")
        if not len(texts) or is_value.mean() >= 0.5 or (is_value & (texts != "1")).any():
            break
        count += 1
    return count
