"""A log's columns as numbers, whichever kind of file they came from."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NoReturn

import numpy as np
import pandas as pd

from rllib_mbmpo.data.buffer import MAX_BUFFER_BYTES
from rllib_mbmpo.data.logs.cells import DEAD, NOTHING, TEXT, CellReader, settle_words
from rllib_mbmpo.data.logs.headings import Layout, NoColumns, Request, listed, matches, unit_of
from rllib_mbmpo.errors import InputError

MAX_TITLE_ROWS, MAX_UNIT_ROWS = 50, 3
GOOD = r"good.*|ok|true|gut|valid|19[2-9]|2[01]\d|"  # The numbers are those of OPC DA.
BAD = r".*(bad|uncertain|question|invalid|fail|error|false|stale|suspect|schlecht).*"


@dataclass
class Table:
    """Columns of floats under our names, as `cells` gives them. Episodes are numbered.

    In the long format the columns are `value` and `tag`, which holds a name's entry of `positions`.

    Attributes:
        label: The file, for messages.
        headings: All that it has.
        positions: Which of them each of our names has.
        columns: Each [N].
        rows: Each row's number as the user sees it, [N].
        is_dead: Rows with a dead reading, [N].
        times: The time column's cells, if it has one.
        is_trend: Whether the user named the columns, so that it need not have episodes.
        units: Those that it states, by our names.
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
    units: dict[str, str]
    facts: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def heading(self, name: str) -> str:
        """Returns what the file calls a column."""
        return str(self.headings[self.positions[name]]).strip()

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

    def as_long(self, tags: Mapping[str, str]) -> Table:
        """Returns it with a row for each value, and the `tags` by our names as its headings."""
        if self.times is None:
            raise InputError(
                f"{self.label} has tags to be joined, but no time column. Name it as time."
            )
        positions = {name: index for index, name in enumerate(tags)}
        table = replace(self, headings=list(tags.values()), positions=positions)
        if "tag" in self.columns:
            return table
        codes = np.repeat([positions[name] for name in self.columns], len(self.rows))
        values = np.concatenate(list(self.columns.values()))
        picks, table.columns = np.flatnonzero(~np.isnan(values)), {"tag": codes, "value": values}
        table.rows = table.is_dead = np.tile(self.rows, len(self.columns))
        table.take(picks)
        return replace(table, times=self.times.iloc[picks % len(self.rows)])


def check_size(label: object, size: int) -> None:
    """Refuses a log of `size` bytes, as stored or unpacked, before it is read."""
    if size > MAX_BUFFER_BYTES:
        raise InputError(
            f"{label} holds {size / 2**30:,.1f} GiB, and the limit for a log is "
            f"{MAX_BUFFER_BYTES / 2**30:g} GiB. Export fewer rows or columns."
        )


def agreed_units(label: str, known: Mapping[str, str], new: Mapping[str, str]) -> dict[str, str]:
    """Joins two sets of units, and refuses an entry that has another in each."""
    for name in known.keys() & new.keys():
        plain = (
            re.sub(r"deg(rees?)?(?=.)|[°º\s_]|elsius|ahrenheit|elvin", "", u[name].lower())
            for u in (known, new)
        )
        if len({re.sub("percent|pct", "%", unit) for unit in plain}) > 1:
            raise InputError(
                f"{label} has {name} in {new[name]}, but earlier rows or logs have it in {known[name]}. "
                "Convert one of them, or give both the same unit if they do not differ."
            )
    return {**new, **known}


def find_header(label: str, candidates: Sequence[Sequence[object]], request: Request) -> int:
    """Returns which of the first rows, in whichever way they were split, names the columns."""
    likenesses = [request.likeness(cells) for cells in candidates]
    if max(likenesses, default=0) >= 2:
        return int(np.argmax(likenesses))
    widths = [
        sum(bool(re.search(r"[^\W\d]{2}|^\W*[^\W\d]", str(c))) for c in cells)
        for cells in candidates
    ]
    if max(widths, default=0) < 2:
        raise NoColumns(
            f"{label} has no header in its first {MAX_TITLE_ROWS} rows. Add a row of headings."
        )
    widest = candidates[max(range(len(widths)), key=lambda i: (likenesses[i], widths[i]))]
    request.layout(label, widest)
    raise NoColumns(
        f"{label} has no header that names the steps' columns; it has {listed(widest)}. Say which "
        "are obs, action and time; or call them episode, obs_0, ..., action_0, ..., reward."
    )


def table_of(
    label: str,
    headings: Sequence[object],
    blocks: Iterable[pd.DataFrame],
    request: Request,
    hint: str | None = None,
) -> Table:
    """Converts `blocks` of rows, whose columns are positions and whose index is the rows' numbers.

    `hint` is the decimal mark, if the file's first lines show it.
    """
    blocks = iter(blocks)
    first = next(blocks, pd.DataFrame(columns=range(len(headings))))
    layout = request.layout(label, headings, first[:MAX_TITLE_ROWS])
    converter = _Converter(label, headings, layout, request, hint)
    converted = [converter.convert(block) for block in chain([first], blocks)]
    times = (
        pd.concat([part.pop("time") for part in converted], ignore_index=True)
        if layout.stamps
        else None
    )
    columns = {n: np.concatenate([part.pop(n) for part in converted]) for n in list(converted[0])}
    rows, is_dead = columns.pop("rows"), columns.pop("dead")
    table = Table(
        label,
        headings,
        layout.positions,
        columns,
        rows,
        is_dead,
        times,
        layout.is_trend,
        converter.units,
    )
    if others := [
        str(h)
        for i, h in enumerate(headings)
        if i not in layout.positions.values() and str(h).strip()
    ]:
        if layout.is_trend:
            table.facts["Not used"] = listed(others)
        else:
            table.warnings.append(f"{label}: these columns are not used: {', '.join(others)}.")
    if "quality" in columns:
        is_bad = ~converter.are_good(columns.pop("quality"))
        table.positions = {name: p for name, p in layout.positions.items() if name != "quality"}
        for name in columns.keys() - {"tag"}:
            columns[name][is_bad] = np.inf
    if "tag" in columns:
        table.facts["Tags"] = listed(list(converter.labels["tag"]))
        columns["tag"] = converter.roles()[columns["tag"]]
        return table.as_long(request.tags())
    table.columns = {n: settle_words(v, layout.is_trend) for n, v in columns.items()}
    return table


class _Converter:
    """Converts one file's blocks, and remembers its labels and units from one to the next."""

    def __init__(
        self,
        label: str,
        headings: Sequence[object],
        layout: Layout,
        request: Request,
        hint: str | None,
    ) -> None:
        self._label, self._headings, self._layout, self._request = label, headings, layout, request
        self._cells = CellReader(label, layout.is_trend, request.source.decimal or hint)
        self.labels: dict[str, dict[str, int]] = {
            n: {} for n in ("episode", "tag", "quality", "unit") if n in layout.positions
        }
        self._readings = {
            n: p for n, p in layout.positions.items() if n not in self.labels and "time" not in n
        }
        self.units = {n: unit for n, p in self._readings.items() if (unit := unit_of(headings[p]))}
        self._is_below_header = True

    def convert(self, block: pd.DataFrame) -> dict[str, np.ndarray | pd.Series]:
        block = self._without_headers(block)
        part = {name: self._numbered(name, block) for name in self.labels}
        if "tag" in part:
            roles = self.roles()[part["tag"]]
            block, part = (
                block[roles >= 0],
                {name: codes[roles >= 0] for name, codes in part.items()},
            )
            for role, unit in (
                np.unique([roles[roles >= 0], part.pop("unit")], axis=1).T if "unit" in part else ()
            ):
                self._note_unit(list(self._request.tags())[role], list(self.labels["unit"])[unit])
        part |= {"rows": block.index.to_numpy(np.int64), "dead": np.zeros(len(block), dtype=bool)}
        self._cells.look_at(block[list(self._readings.values())])
        for name, position in self._readings.items():
            part[name], is_dead = self._cells.numbers(name, block[position])
            part["dead"] |= is_dead & (not self._layout.is_trend)
        if self._layout.stamps:
            first, *rest = (block[position] for position in self._layout.stamps)
            clocks = [cells.astype(TEXT).str.strip() for cells in rest]
            part["time"] = (
                first.astype(TEXT)
                .str.strip()
                .str.removesuffix(" 00:00:00")
                .str.cat(clocks, sep=" ")
                if rest
                else first
            )
        return part

    def _numbered(self, name: str, block: pd.DataFrame) -> np.ndarray:
        """Numbers a column's labels in the order of their first rows. No episode is NaN."""
        codes, labels = block[self._layout.positions[name]].factorize(use_na_sentinel=False)
        known, texts = self.labels[name], ("" if pd.isna(x) else str(x).strip() for x in labels)
        numbers = [
            np.nan
            if name == "episode" and t.lower() in NOTHING
            else known.setdefault(t, len(known))
            for t in texts
        ]
        return np.array(numbers, dtype=float if name == "episode" else np.int32)[codes]

    def roles(self) -> np.ndarray:
        """Returns, for each tag met so far, its place among the wanted ones or -1."""
        met, roles = list(self.labels["tag"]), np.full(len(self.labels["tag"]), -1, dtype=np.int16)
        for place, (name, wanted) in enumerate(self._request.tags().items()):
            for index in matches(wanted, met):
                roles[index] = place
                self._note_unit(name, unit_of(met[index]))
        return roles

    def are_good(self, codes: np.ndarray) -> np.ndarray:
        """Reads qualities. Where none is a known good one, the commonest is, unless it is a bad one."""
        texts = pd.Series(
            [t.lower().removesuffix(".0") for t in self.labels["quality"]], dtype=TEXT
        )
        is_good = texts.str.fullmatch(GOOD).to_numpy(bool, copy=True)
        if len(codes) and not is_good[texts != ""].any():
            is_good[np.bincount(codes).argmax()] = True
        return np.asarray((is_good & ~texts.str.fullmatch(BAD).to_numpy(bool))[codes])

    def _note_unit(self, name: str, unit: str | None) -> None:
        if unit := (unit or "").strip(" []()"):
            self.units = agreed_units(self._label, self.units, {name: unit})

    def _without_headers(self, block: pd.DataFrame) -> pd.DataFrame:
        """Drops each repeat of the header, and the rows of units below it or the first."""
        texts = block[list(self._readings.values())].select_dtypes(exclude=["number", "bool"])
        names = [
            re.escape(re.split(r"\s*[\[(]", str(self._headings[p]).strip())[0])
            for p in self._layout.positions.values()
        ]
        is_header = np.zeros(len(block), dtype=bool)
        for position, cells in texts.items():
            cells, heading = cells.astype(TEXT).str.strip(), str(self._headings[position]).strip()
            is_header |= (is_same := (cells == heading).to_numpy(bool, na_value=False))
            is_name = cells.str.fullmatch(
                rf"({'|'.join(names)})\s*([\[(].*)?", case=False, na=False
            )
            if len(other := cells[is_name & ~is_same & cells.str.contains(r"[^\d.,-]", na=False)]):
                raise InputError(
                    f"{self._label}, row {other.index[0]}: a second header has {other.iloc[0]!r} where "
                    f"the first has {heading!r}. Save each table as a file of its own."
                )
        starts = [0] * self._is_below_header + list(np.flatnonzero(is_header) + 1)
        self._is_below_header &= not len(block)
        for start in starts if texts.shape[1] and "tag" not in self.labels else ():
            for index in range(start, min(start + MAX_UNIT_ROWS, len(block))):
                row = block.iloc[index]
                cells = row[list(self._readings.values())].dropna().astype(TEXT).str.strip()
                is_value = cells.str.fullmatch(r"\W*\d[\d\s.,eE+-]*|(?i:true|false)")
                is_timed = any(re.search(r"\d\D\d|^\d+$", str(row[p])) for p in self._layout.stamps)
                if (
                    is_timed
                    or not len(cells)
                    or is_value.mean() >= 0.5
                    or (is_value & (cells != "1")).any()
                ):
                    break
                is_header[index] = True
                for name, position in self._readings.items() if index == start else ():
                    text = cells.get(position, "")
                    self._note_unit(
                        name, None if re.fullmatch(rf"(?i){DEAD}|on|off|-?", text) else text
                    )
        return block[~is_header] if is_header.any() else block
