"""Converts the rows under a file's header into a `Table`, a block at a time."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from rllib_mbmpo.errors import InputError
from rllib_mbmpo.logs import companions
from rllib_mbmpo.logs.cells import DEAD, NOTHING, TEXT, CellReader, settle_words
from rllib_mbmpo.logs.layout import (
    LABELS,
    Layout,
    NoColumns,
    Request,
    listed,
    matches,
    unit_of,
    without_unit,
)
from rllib_mbmpo.logs.table import Table, agreed_units

MAX_TITLE_ROWS, MAX_UNIT_ROWS = 50, 3
BAD = r".*(bad|uncertain|question|invalid|fail|error|false|stale|suspect|schlecht).*"


def find_header(label: str, candidates: Sequence[Sequence[object]], request: Request) -> int:
    """Returns which of the first rows, in whichever way they were split, names the columns."""
    likenesses = [request.likeness(cells) for cells in candidates]
    if max(likenesses, default=0) >= 2:
        return int(np.argmax(likenesses))
    words = [sum(bool(re.match(r"\W*[^\W\d]", str(c))) for c in cells) for cells in candidates]
    if max(words, default=0) < 2:
        raise NoColumns(f"{label} has no header in its first {MAX_TITLE_ROWS} rows.")
    likeliest = candidates[max(range(len(words)), key=lambda i: (likenesses[i], words[i]))]
    request.layout(label, likeliest)
    raise NoColumns(
        f"{label} has no header that names the steps' columns; it has {listed(likeliest)}. Say which "
        "are obs, action and time; or call them episode, obs_0, ..., action_0, ..., reward."
    )


def table_of(
    label: str,
    headings: Sequence[object],
    blocks: Iterable[pd.DataFrame],
    request: Request,
    decimal: str | None = None,
) -> Table:
    """Converts `blocks`, whose columns are positions and whose index is the rows' numbers."""
    blocks = iter(blocks)
    first = next(blocks, pd.DataFrame(columns=range(len(headings))))
    layout = request.layout(label, headings, first[:MAX_TITLE_ROWS])
    blocks = chain([first], blocks)
    if layout.is_trend and not {"tag", "quality"} & layout.positions.keys():
        blocks = companions.with_qualities(headings, layout, blocks)
    if layout.is_trend and not request.source.is_untimed:
        if companions.have_own_times(headings, layout):
            blocks = companions.stacked(headings, layout, blocks)
            request = replace(request, source=replace(request.source, time=()))
            return table_of(label, companions.STACKED, blocks, request, decimal)
    cells = CellReader(label, layout.is_trend, request.source.decimal or decimal)
    converter = _Converter(headings, layout, request, cells)
    if layout.is_trend and layout.stamps:
        companions.refuse_several_plants(label, headings, layout, first, request)
    parts = [converter.convert(block) for block in blocks]
    stamps = [part.pop("time") for part in parts if "time" in part]
    columns = {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}
    table = Table(
        label,
        headings,
        {name: position for name, position in layout.positions.items() if name != "quality"},
        columns,
        columns.pop("rows"),
        columns.pop("dead"),
        pd.concat(stamps, ignore_index=True) if stamps else None,
        layout.is_trend,
        converter.units,
    )
    used = set(layout.positions.values())
    if others := [str(h) for i, h in enumerate(headings) if i not in used and str(h).strip()]:
        if layout.is_trend:
            table.facts["Not used"] = listed(others)
        else:
            table.warnings.append(f"{label}: these columns are not used: {', '.join(others)}.")
    if "quality" in columns:
        is_bad = ~converter.are_good(columns.pop("quality"))
        for name in layout.readings:
            columns[name][is_bad] = np.inf
    if "tag" in columns:
        table.facts["Tags"] = listed(list(converter.labels["tag"]))
        columns["tag"] = converter.places()[columns["tag"]]
        return table.as_long(request.tags())
    table.columns = {name: settle_words(cells, layout.is_trend) for name, cells in columns.items()}
    return table


class _Converter:
    """Remembers a file's labels and units from one block to the next."""

    def __init__(
        self, headings: Sequence[object], layout: Layout, request: Request, cells: CellReader
    ) -> None:
        self._headings, self._layout, self._cells = headings, layout, cells
        self.labels: dict[str, dict[str, int]] = {n: {} for n in LABELS if n in layout.positions}
        self._tags = request.tags() if "tag" in self.labels else {}
        self.units = {n: unit for n, p in layout.readings.items() if (unit := unit_of(headings[p]))}
        self._is_below_header = True

    def convert(self, block: pd.DataFrame) -> dict[str, Any]:
        block, readings = self._without_headers(block), self._layout.readings
        part: dict[str, Any] = {name: self._numbered(name, block) for name in self.labels}
        if self._tags:
            places = self.places()[part["tag"]]
            is_wanted = places >= 0
            if "unit" in part:
                for place, unit in np.unique([places, part.pop("unit")], axis=1).T:
                    if place >= 0:
                        self._note_unit([*self._tags][place], [*self.labels["unit"]][unit])
            block, part = block[is_wanted], {name: codes[is_wanted] for name, codes in part.items()}
        part |= {"rows": block.index.to_numpy(np.int64), "dead": np.zeros(len(block), dtype=bool)}
        self._cells.look_at(block[list(readings.values())])
        for name, position in readings.items():
            part[name], is_dead = self._cells.numbers(name, block[position])
            part["dead"] |= is_dead & (not self._layout.is_trend)
        return part | ({"time": self._layout.times(block)} if self._layout.stamps else {})

    def _numbered(self, name: str, block: pd.DataFrame) -> np.ndarray:
        """Numbers a column's labels in the order of their first rows. No episode is NaN."""
        codes, labels = block[self._layout.positions[name]].factorize(use_na_sentinel=False)
        known, texts = self.labels[name], ["" if pd.isna(x) else str(x).strip() for x in labels]
        if name != "episode":
            return np.array([known.setdefault(t, len(known)) for t in texts], np.int32)[codes]
        found = [np.nan if t.lower() in NOTHING else known.setdefault(t, len(known)) for t in texts]
        return np.array(found, dtype=float)[codes]

    def places(self) -> np.ndarray:
        """Returns, for each tag met so far, its place among the wanted ones or -1."""
        met, places = list(self.labels["tag"]), np.full(len(self.labels["tag"]), -1, dtype=np.int16)
        for place, (name, wanted) in enumerate(self._tags.items()):
            for index in matches(wanted, met):
                places[index] = place
                self._note_unit(name, unit_of(met[index]))
        return places

    def are_good(self, codes: np.ndarray) -> np.ndarray:
        """Says which quality `codes` are good. With no known word for good, the commonest one is."""
        texts = pd.Series([*self.labels["quality"]], dtype=TEXT).str.lower().str.removesuffix(".0")
        is_good = texts.str.fullmatch(companions.GOOD).to_numpy(bool, copy=True)
        if len(codes) and not is_good[texts != ""].any():
            is_good[np.bincount(codes).argmax()] = True
        return np.asarray((is_good & ~texts.str.fullmatch(BAD).to_numpy(bool))[codes])

    def _note_unit(self, name: str, unit: str | None) -> None:
        if unit := (unit or "").strip(" []()"):
            self.units = agreed_units(self._cells.label, self.units, {name: unit})

    def _without_headers(self, block: pd.DataFrame) -> pd.DataFrame:
        """Drops each repeat of the header, and the rows of units below it or the first."""
        texts = block[[*self._layout.readings.values()]].select_dtypes(exclude=["number", "bool"])
        names = {without_unit(self._headings[p]) for p in self._layout.positions.values()}
        is_header = np.zeros(len(block), dtype=bool)
        for _, column in texts.items():
            cells = column.astype(TEXT)
            words = cells[cells.str.contains(r"[^\d.,eE+-]", na=False)].unique()
            is_header |= cells.isin([w for w in words if without_unit(w) in names]).to_numpy(bool)
        for position, column in texts[is_header].items():
            heading = str(self._headings[position]).strip()
            for row, word in column[column.astype(TEXT).fillna("").str.strip() != heading].items():
                raise InputError(
                    f"{self._cells.label}, row {row}: a second header has {word!r} where the first "
                    f"has {heading!r}. Save each table as a file of its own."
                )
        starts = [0] * self._is_below_header + list(np.flatnonzero(is_header) + 1)
        self._is_below_header &= not len(block)
        for start in starts if texts.shape[1] and not self._tags else ():
            is_header[start : start + self._unit_rows(block[start:][:MAX_UNIT_ROWS])] = True
        return block[~is_header] if is_header.any() else block

    def _unit_rows(self, rows: pd.DataFrame) -> int:
        """Counts the first `rows` that hold text, but no time or number. The first gives the units."""
        readings = self._layout.readings
        for count, (_, row) in enumerate(rows.iterrows()):
            cells = row[[*readings.values()]].dropna().astype(TEXT).str.strip()
            is_value = cells.str.fullmatch(r"\W*\d[\d\s.,eE+-]*|(?i:true|false)")
            is_timed = any(re.search(r"\d\D\d|^\d+$", str(row[p])) for p in self._layout.stamps)
            if is_timed or 2 * is_value.sum() >= len(cells) or (is_value & (cells != "1")).any():
                return count
            units = cells[~cells.str.lower().str.fullmatch(f"{DEAD}|on|off|-")]
            for name, position in readings.items() if count == 0 else ():
                self._note_unit(name, units.get(position))
        return len(rows)
