"""Reads a log's time column, and finds which rows follow one another by one period."""

from __future__ import annotations

import re
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from rllib_mbmpo.core.sources import Source
from rllib_mbmpo.data.logs.cells import SIMPLE, TEXT
from rllib_mbmpo.data.logs.table import Table
from rllib_mbmpo.errors import InputError

JITTER = 0.25  # Of the period.
DAY = 86_400.0
MAX_ODD_SPELLINGS = 20_000
CLOCK = r"\d{1,2}:\d\d(:\d\d([.,]\d+)?)?( ?[AaPp][Mm])?"


class Timeline(NamedTuple):
    """A table's usable rows in time order.

    Attributes:
        order: Their positions in the table.
        times: Their times, in seconds if `has_unit`.
        follows: Whether each is one period before the next.
        period: The time of one step.
        has_unit: Whether the cells were dates or times of day, and not plain numbers.
        is_conflicting: Marks the table's rows that share a time, and differ.
    """

    order: np.ndarray
    times: np.ndarray
    follows: np.ndarray
    period: float
    has_unit: bool
    is_conflicting: np.ndarray


def timeline(table: Table, source: Source) -> Timeline:
    """Orders the rows, and notes in `table` what that leaves out."""
    assert table.times is not None
    readings, has_unit = _readings(table.times, source.dayfirst)
    fewest = min(np.isnan(times).sum() for times in readings)
    readings = [times for times in readings if np.isnan(times).sum() == fewest]
    if fewest > len(table.rows) / 2:
        bad = int(np.isnan(readings[0]).argmax())
        table.refuse(
            bad, f"the time {table.times.iloc[bad]!r:.80} is not a date, a time or a number"
        )
    line, *others = (_ordered(table, times, has_unit, source.period) for times in readings)
    if any(not np.array_equal(_pairs(line), _pairs(other)) for other in others):
        doubtful = int(np.nanargmax(readings[0] != readings[1]))
        table.refuse(
            doubtful,
            f"in {table.times.iloc[doubtful]!r}, day and month cannot be told apart, and that "
            "changes which rows follow one another. Set dayfirst to true or false",
        )
    if line.is_conflicting.mean() > 0.5:
        table.refuse(
            int(line.is_conflicting.argmax()),
            "its time is repeated with other values, as most are. Export the times with their "
            "seconds; or, if the rows are of several runs, name the episode column",
        )
    table.leave_out(np.isnan(readings[0]), "their time cannot be read")
    table.leave_out(line.is_conflicting, "their time is repeated with other values")
    if copies := len(table.rows) - fewest - line.is_conflicting.sum() - len(line.order):
        table.facts["Repeated"] = f"{copies:,} row(s) are copies of others, and count once"
    _describe_sampling(table, line)
    return line


def _pairs(line: Timeline) -> np.ndarray:
    firsts = np.flatnonzero(line.follows)
    pairs = np.column_stack([line.order[firsts], line.order[firsts + 1]])
    return pairs[pairs[:, 0].argsort()]


def _ordered(table: Table, times: np.ndarray, has_unit: bool, period: float | None) -> Timeline:
    episodes = table.columns.get("episode", np.zeros(len(times)))
    order = np.lexsort((times, episodes))[: len(times)]
    order = order[~np.isnan(times[order])]
    is_repeat = (np.diff(times[order]) == 0) & (np.diff(episodes[order]) == 0)
    first, second = order[:-1][is_repeat], order[1:][is_repeat]
    differs = np.zeros(len(first), dtype=bool)
    for column in table.columns.values():
        differs |= ~np.isclose(column[first], column[second], rtol=0, atol=0, equal_nan=True)
    is_new = np.append(True, ~is_repeat)[: len(order)]
    groups, is_conflicting = is_new.cumsum(), np.zeros(len(times), dtype=bool)
    is_conflicting[order] = np.isin(groups, groups[1:][is_repeat][differs])
    gaps = np.diff(times[order])[(np.diff(episodes[order]) == 0) & ~is_repeat]
    order, period = order[is_new & ~is_conflicting[order]], period or _period(gaps)
    follows = np.abs(np.diff(times[order]) - period) <= JITTER * period
    follows = np.append(follows & (np.diff(episodes[order]) == 0), False)[: len(order)]
    return Timeline(order, times[order], follows, period, has_unit, is_conflicting)


def _period(gaps: np.ndarray) -> float:
    """Takes the shortest interval that is common, since missing rows only make longer ones."""
    if not len(gaps):
        return 1.0
    usual, short = (np.quantile(gaps, share, method="lower") for share in (0.5, 0.1))
    near = short if usual > (1 + 2 * JITTER) * short else usual
    return float(np.median(gaps[(gaps >= (1 - JITTER) * near) & (gaps <= (1 + 2 * JITTER) * near)]))


def _describe_sampling(table: Table, line: Timeline) -> None:
    period = f"{line.period:.6g}" + " s" * line.has_unit
    gaps = np.diff(line.times)[~line.follows[:-1]]
    gaps = gaps[gaps > 0]
    table.facts["Period"] = f"{period}, with {len(gaps):,} gap(s)"
    if len(gaps) > 0.2 * len(line.times) or (gaps < line.period).any():
        problem = (
            f"{table.label} is unevenly sampled: {len(gaps):,} of {len(line.times):,} intervals are "
            f"not within {JITTER:.0%} of {period}, and give no step. Export it at one fixed period, "
            "or give that as period."
        )
        if len(gaps) > 0.75 * len(line.times):
            raise InputError(problem)
        table.warnings.append(problem)


def _readings(cells: pd.Series, dayfirst: bool | None) -> tuple[list[np.ndarray], bool]:
    """Returns each way to read the cells, with NaN where it fails; and whether they are seconds."""
    if cells.dtype.kind in "iuf":
        return [cells.to_numpy(np.float64, na_value=np.nan)], False
    if cells.dtype.kind == "m":
        return [cells.dt.total_seconds().to_numpy()], True
    if cells.dtype.kind == "M":
        return [_seconds(pd.to_datetime(cells, utc=True))], True
    texts = (
        cells.astype(TEXT)
        .fillna("")
        .str.replace("[\\s\xa0\u202f]+", " ", regex=True)
        .str.strip(" '")
    )
    known = texts[texts.str.contains(r"\d", na=False)]
    sample = known.iloc[len(known) // 2] if len(known) else "0"
    if re.fullmatch(SIMPLE, sample) and not re.fullmatch(r"(19|20)\d\d[01]\d[0-3]\d{7}", sample):
        return [
            pd.to_numeric(texts.str.replace(",", "."), errors="coerce").to_numpy(
                float, na_value=np.nan
            )
        ], False
    texts = texts.str.replace(r"(:\d\d),(\d)", r"\1.\2", regex=True)
    if re.fullmatch(CLOCK, sample):  # With no date, only the file's order shows midnight.
        seconds = _parsed("2000-01-01 " + texts, f"2000-01-01 {sample}", False)
        seconds[~np.isnan(seconds)] = np.unwrap(seconds[~np.isnan(seconds)], period=DAY)
        return [seconds], True
    # Compiled, since Arrow's own engine cannot read this replacement.
    short_year = (re.compile(r"^(\d{1,2}[-/. ]\w+[-/. ])(\d\d)\b"), r"\g<1>20\2")
    if re.match(short_year[0], sample):
        texts, sample = texts.str.replace(*short_year, regex=True), re.sub(*short_year, sample)
    if not re.match(r"\d{1,2}([-/.])\d{1,2}\1", sample):
        choices = [False]
    elif dayfirst is None:
        choices = [True] if re.match(r"\d+\.", sample) else [False, True]
    else:
        choices = [dayfirst]
    return [_parsed(texts, sample, choice) for choice in choices], True


def _parsed(texts: pd.Series, sample: str, dayfirst: bool) -> np.ndarray:
    with warnings.catch_warnings(action="ignore"):
        # Asked about a day past the twelfth, pandas would overrule `dayfirst`.
        pattern = guess_datetime_format(
            re.sub(r"^\d+([-/.])\d+\1(?=\d{4})", r"01\g<1>02\1", sample), dayfirst
        )
        pattern = "ISO8601" if re.match(r"\d{4}-\d\d-\d\d[T ]?[\d:.Z+-]*$", sample) else pattern
        seconds = _seconds(
            pd.to_datetime(
                texts, format=pattern or "mixed", dayfirst=dayfirst, utc=True, errors="coerce"
            )
        )
        # Such as a midnight without its time, or a whole second without its fraction.
        odd = np.flatnonzero(
            np.isnan(seconds) & texts.str.contains(r"\d.*\d{4}|\d{4}.*\d", na=False)
        )
        month = texts.iloc[odd].str.extract(r"^(\d{1,2})[-/.](\d{1,2})[-/.]")[int(dayfirst)]
        odd = odd[~(month.fillna("0").astype(int) > 12).to_numpy()][:MAX_ODD_SPELLINGS]
        mixed = pd.to_datetime(
            texts.iloc[odd], format="mixed", dayfirst=dayfirst, utc=True, errors="coerce"
        )
    seconds[odd] = _seconds(mixed)
    return seconds


def _seconds(stamps: pd.Series) -> np.ndarray:
    return np.array((stamps - pd.Timestamp(0, tz="UTC")).dt.total_seconds(), dtype=np.float64)
