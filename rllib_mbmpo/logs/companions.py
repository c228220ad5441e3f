"""The columns that an export may have beside a tag's value: a quality, a time and a machine."""

import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pandas as pd

from rllib_mbmpo.errors import InputError
from rllib_mbmpo.logs.cells import TEXT
from rllib_mbmpo.logs.layout import USUAL, Layout, Request, listed, matches, without_unit
from rllib_mbmpo.logs.stamps import read_stamps

GOOD = r"good.*|ok|true|gut|valid|19[2-9]|2[01]\d|"  # The numbers are those of OPC DA.
STACKED = ("time", "tag", "value")
MACHINE = r"(?i).*(id|no|nr|number|device|machine|asset|unit|line|plant|serial)"


def with_qualities(
    headings: Sequence[object], layout: Layout, blocks: Iterable[pd.DataFrame]
) -> Iterator[pd.DataFrame]:
    """Kills each reading whose quality is bad. A pump's status or a product's quality is none."""
    names, values = [without_unit(heading) for heading in headings], [*layout.readings.values()]
    pairs, kind = [], rf"[\W_]*({USUAL['quality']}|q)"
    bare = [place for place, name in enumerate(names) if re.fullmatch(kind, name)]
    for value in values:
        tag = re.escape(re.sub(r"[\W_]+(value|val)$", "", names[value]))
        own = [place for place, name in enumerate(names) if re.fullmatch(tag + kind, name)]
        found = own or (bare if len(bare) == 1 else [place for place in bare if place == value + 1])
        pairs += [(value, place) for place in found if place not in values]
    for block in blocks:
        for value, place in pairs:
            if place in block:
                texts = block[place].astype(TEXT).fillna("").str.lower().str.removesuffix(".0")
                is_bad = texts.str.match(r"\s*(bad|uncertain|questionable)\b|bad[a-z_]{4}")
                is_bad |= ~texts.str.fullmatch(GOOD) & ((texts == "192").mean() > 0.2)
                is_number = block[value].dtype.kind in "iuf"
                block = block.copy(deep=False)
                block[value] = block[value].mask(is_bad, np.inf if is_number else "Bad")
        yield block


def have_own_times(headings: Sequence[object], layout: Layout) -> bool:
    """Says whether a time column stands before each of several readings."""
    before = [place - 1 for place in layout.readings.values()]
    are_times = all(
        place >= 0 and re.search(r"(?i)time|zeit|stamp", str(headings[place])) for place in before
    )
    is_plain = len(before) > 1 and "episode" not in layout.positions
    return is_plain and are_times and not set(before) & set(layout.readings.values())


def stacked(
    headings: Sequence[object], layout: Layout, blocks: Iterable[pd.DataFrame]
) -> Iterator[pd.DataFrame]:
    """Yields such a table in the long format, with the columns `STACKED`."""
    for block in blocks:
        for place in layout.readings.values():
            rows = pd.DataFrame({0: block[place - 1], 1: str(headings[place]), 2: block[place]})
            yield rows.dropna(subset=[0])


def refuse_several_plants(
    label: str, headings: Sequence[object], layout: Layout, rows: pd.DataFrame, request: Request
) -> None:
    """Refuses `rows` in which the labels of an unused column take turns, each with its own readings."""
    places = dict(layout.positions)
    if "tag" in places:  # Its episodes are not kept apart.
        tags = rows[places["tag"]].dropna().unique()
        rows = rows[rows[places["tag"]].isin(tags[matches(request.tags()["obs_0"], tags)])]
        places.pop("episode", None)
    cells = rows[places.get("value", next(iter(layout.readings.values())))].astype(TEXT)
    unused = [p for p in rows if p not in places.values() and p < len(headings)]
    for place, column in () if "episode" in places else rows[unused].items():
        is_label = column.dtype.kind not in "biuf" or re.fullmatch(MACHINE, str(headings[place]))
        if is_label and 1 < column.nunique() < len(rows) / 5:
            values = pd.to_numeric(cells.str.replace(",", "."), errors="coerce").astype(float)
            order = read_stamps(layout.times(rows), request.source)[0][0].argsort(kind="stable")
            values, names = values.iloc[order], column.iloc[order].astype(TEXT).fillna("")
            is_smoother = (
                values.groupby(names).diff().abs().mean() < 0.7 * values.diff().abs().mean()
            )
            if is_smoother and (names != names.shift()).mean() > 0.3:
                raise InputError(
                    f"{label} mixes several plants: {listed(names.unique())} in its column "
                    f"{headings[place]!r}. Read it with pandas, and pass a DataFrame for each."
                )
