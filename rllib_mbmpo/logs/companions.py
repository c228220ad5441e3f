"""The columns that a wide export may give each tag beside its value: a quality, and a time."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pandas as pd

from rllib_mbmpo.logs.cells import TEXT
from rllib_mbmpo.logs.layout import USUAL, Layout, without_unit

GOOD = r"good.*|ok|true|gut|valid|19[2-9]|2[01]\d|"  # The numbers are those of OPC DA.
STACKED = ("time", "tag", "value")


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
