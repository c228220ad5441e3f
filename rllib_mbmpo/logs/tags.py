"""Brings tags that were logged at different or irregular times to one period."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rllib_mbmpo.config.sources import Source
from rllib_mbmpo.data.columns import Column
from rllib_mbmpo.data.outliers import dead_readings
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.logs.cells import settle_words
from rllib_mbmpo.logs.table import Expected, Table, check_size

JITTER, SKEW = 0.25, 0.05  # In periods: how far an interval, and a scan's stamp, may be off.
MOSTLY, RARELY, LEAST_INTERVALS = 0.8, 0.02, 5
SLOW = 6  # In periods. A reading that is sampled less often is held, not interpolated.
LONG = 10  # A silence of this many long intervals is a gap.
CLOCK_CHANGE_S, MOST_ROWS_PER_SAMPLE = 3_600, 1_000


@dataclass
class Tag:
    """One tag's samples in time order, with their rows. A dead sample's value is infinite."""

    times: np.ndarray
    values: np.ndarray
    rows: np.ndarray

    @cached_property
    def gaps(self) -> np.ndarray:
        """The intervals between the tag's samples."""
        return np.diff(self.times)

    @cached_property
    def interval(self) -> float:
        """The usual time between two samples."""
        return float(np.median(self.gaps)) if len(self.gaps) else np.inf

    @cached_property
    def is_regular(self) -> bool:
        """Whether that is nearly always the same."""
        is_usual = np.abs(self.gaps / self.interval - 1) <= JITTER
        return len(is_usual) >= LEAST_INTERVALS and bool(is_usual.mean() >= MOSTLY)

    @cached_property
    def repeats(self) -> float:
        """The share that equal the one before, which an export of changes leaves out."""
        is_same = (self.values[1:] == self.values[:-1]) & np.isfinite(self.values[1:])
        return float(is_same.sum() / max(1, len(is_same)))


def shortest_common(gaps: np.ndarray) -> float:
    """Takes the shortest interval that is common, since missing rows only make longer ones."""
    if not len(gaps := gaps[(gaps > 0) & np.isfinite(gaps)]):
        return 1.0
    usual = np.quantile(gaps, 0.5, method="lower")
    short = np.quantile(gaps[gaps > SKEW * usual], 0.1, method="lower")
    near = short if usual > (1 + 2 * JITTER) * short else usual
    return float(np.median(gaps[(gaps >= (1 - JITTER) * near) & (gaps <= (1 + 2 * JITTER) * near)]))


def _is_multiple(gaps: np.ndarray, period: float) -> np.ndarray:
    return np.asarray(np.abs(gaps / period - (gaps / period).round().clip(1)) <= JITTER)


def _are_multiples(gaps: np.ndarray, period: float) -> bool:
    return (
        not len(gaps := gaps[gaps > SKEW * period]) or _is_multiple(gaps, period).mean() >= MOSTLY
    )


def are_apart(table: Table, times: np.ndarray, source: Source) -> bool:
    """Says whether the rows are not yet one of every tag for each period."""
    if "tag" in table.columns or source.hold is not None:
        return True
    if not table.is_trend or "episode" in table.columns:
        return False
    gaps = np.diff(np.unique(times[~np.isnan(times)]))
    is_sparse = np.any([np.isnan(column) for column in table.columns.values()], 0).mean() > 0.5
    own = shortest_common(gaps)
    is_other = abs((source.period or own) / own - 1) > JITTER
    return bool(is_sparse or is_other or not _are_multiples(gaps, own))


def resample(
    table: Table, times: np.ndarray, source: Source, plant: Expected
) -> tuple[np.ndarray, float]:
    """Gives `table` a row for each period with any sample. Returns the rows' times and the period."""
    tags = {name: _tag(table, name, times, plant) for name in table.positions if "time" not in name}
    lead = max((tag for name, tag in tags.items() if "obs" in name), key=lambda t: len(t.times))
    scan = min((shortest_common(t.gaps) for t in tags.values() if len(t.gaps)), default=1.0)
    own = scan if not lead.is_regular and _are_multiples(lead.gaps, scan) else lead.interval
    period, of_changes = source.period or plant.period or own, source.hold
    if of_changes is None:
        counts = [len(tag.times) for tag in tags.values()]
        has_repeats = any(tag.repeats > RARELY for tag in tags.values())
        of_changes = (not has_repeats and min(counts) < MOSTLY * max(counts)) or None
    union = np.unique(np.concatenate([tag.times for tag in tags.values()]))
    if period > np.ptp(union) or (period < scan / 2 and lead.is_regular and not of_changes):
        raise InputError(
            f"{table.label} has a row every {own:g} s over {np.ptp(union):,g} s, so it has no steps "
            f"with a period of {period:,.10g}."
        )
    grid = _grid(table, union, lead, period, source)
    table.columns, table.times, notes = {}, None, []
    for name, tag in tags.items():
        column = plant.column(name) if "obs" in name else None
        bridged, held = _reaches(tag, column, period, scan, of_changes, source.max_gap)
        if not (column or source.hold or source.max_gap) and _is_busy(tag, scan):
            # A long silence means missing rows, and not a steady action.
            held = min(held, tag.gaps[tag.gaps <= _long_silence(tag.gaps)].max() - SKEW * period)
        table.columns[name] = _at(tag, grid, SKEW * period, bridged, held)
        notes.append(f"{table.heading(name)} is {'interpolated' if bridged else 'held'}")
    table.rows = lead.rows[(np.searchsorted(lead.times, grid + SKEW * period) - 1).clip(0)]
    table.is_dead, table.facts["Resampled"] = np.zeros(len(grid), dtype=bool), ", ".join(notes)
    return grid, period


def _reaches(
    tag: Tag,
    reading: Column | None,
    period: float,
    scan: float,
    hold: bool | None,
    most: float | None,
) -> tuple[float, float]:
    """Returns the longest interval that is interpolated across, and the longest that a value is held.

    `reading` is None for an action, `scan` is the export's shortest interval, and `hold` says whether
    it has only changes. By default, a tag is taken for such if it is logged by event.
    """
    is_long, is_smooth = len(tag.gaps) > 4 * LEAST_INTERVALS, False
    is_by_event = not tag.is_regular and tag.repeats < 0.5
    if reading:
        moves = np.abs(np.diff(tag.values[np.isfinite(tag.values)]))
        has_deadband = is_long and len(moves) > 0 and moves.min() > JITTER * np.median(moves)
        is_by_event &= has_deadband or _are_multiples(tag.gaps, scan)
        is_smooth = not (reading.classes or reading.integer or reading.period or reading.exogenous)
        is_smooth &= tag.repeats < 0.5 and tag.interval <= SLOW * max(period, scan)
    usual = tag.interval * (1 + 2 * JITTER if tag.is_regular else LONG / 2)
    if is_by_event if hold is None else hold:
        held = most or (_long_silence(tag.gaps) if reading and _is_busy(tag, scan) else np.inf)
        return usual * (is_smooth and tag.is_regular) if len(tag.gaps) else 0.0, float(held)
    if is_smooth:
        return most or usual, JITTER * period
    return 0.0, most or (tag.interval - SKEW * period if tag.is_regular else usual)


def _is_busy(tag: Tag, scan: float) -> bool:
    return len(tag.gaps) > 4 * LEAST_INTERVALS and tag.interval <= SLOW * scan


def _long_silence(gaps: np.ndarray) -> float:
    return LONG * float(np.quantile(gaps, 0.9, method="lower"))


def _tag(table: Table, name: str, times: np.ndarray, plant: Expected) -> Tag:
    """Sorts one tag's samples. Samples that contradict one another count as dead."""
    if "tag" in table.columns:
        values, is_own = table.columns["value"], table.columns["tag"] == table.positions[name]
    else:
        values, is_own = table.columns[name], ~np.isnan(table.columns[name])
    picks = np.flatnonzero(is_own & ~np.isnan(times))
    if not len(picks):
        raise InputError(f"{table.label} has no value of {table.heading(name)!r}.")
    order = picks[np.argsort(times[picks], kind="stable")]
    at, values = times[order], np.nan_to_num(settle_words(values[order]), nan=np.inf, posinf=np.inf)
    is_new = np.append(True, np.diff(at) > 0)
    values[np.isin(at, at[1:][~is_new[1:] & (values[1:] != values[:-1])])] = np.inf
    logged = times[np.sort(order[is_new])]
    logged = logged if (np.diff(logged) > 0).sum() >= len(logged) / 2 else logged[::-1]
    backs = np.flatnonzero((np.diff(logged) < 0) & (np.diff(logged) >= -CLOCK_CHANGE_S))
    for back in backs if len(backs) <= 1 + np.ptp(logged) / 1e7 else ():  # A clock is put back.
        values[(logged[back + 1] <= at) & (at <= logged[back])] = np.inf
    values = values[is_new]
    values[dead_readings(values, plant.column(name), is_action="obs" not in name)] = np.inf
    return Tag(at[is_new], values, table.rows[order[is_new]])


def _grid(table: Table, union: np.ndarray, lead: Tag, period: float, source: Source) -> np.ndarray:
    """Lists times one `period` apart, outside the long silences of all tags.

    Where `lead` keeps to that period they count from its own stamps, and otherwise from time 0. So
    neither jitter nor a longer export moves them.
    """
    silence = source.max_gap or max(_long_silence(np.diff(union)), period, 2 * lead.interval)
    breaks = np.flatnonzero(np.diff(union) > silence)
    starts, stops = union[np.append(0, breaks + 1)], union[np.append(breaks, -1)]
    is_on_time = _is_multiple(lead.gaps, period)
    stamps = lead.times[np.append(is_on_time, False) | np.append(False, is_on_time)]
    stamps = stamps if len(stamps) and _are_multiples(lead.gaps, period) else stamps[:0]
    origins = (
        stamps[np.searchsorted(stamps, starts).clip(max=len(stamps) - 1)] if len(stamps) else 0
    )
    anchors = np.union1d(origins - np.floor((origins - starts) / period + JITTER) * period, stamps)
    ends = stops[np.searchsorted(starts - 2 * JITTER * period, anchors, side="right") - 1]
    counts = np.floor((ends - anchors) / period + JITTER + 1).clip(0)
    counts = np.minimum(counts, (np.diff(anchors, append=np.inf) / period).round()).astype(np.int64)
    if counts.sum() > MOST_ROWS_PER_SAMPLE * len(union) + 1e6 and not source.period:
        raise InputError(
            f"{table.label} has {len(union):,} stamps, which its shortest interval of {period:g} "
            f"would turn into {counts.sum():,} steps. Give the period of a step."
        )
    check_size(f"{table.label}, resampled,", 32 * int(counts.sum()) * len(table.positions))
    places = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
    return np.asarray(anchors.repeat(counts) + places * period)


def _at(tag: Tag, grid: np.ndarray, skew: float, bridged: float, held: float) -> np.ndarray:
    """Interpolates between samples up to `bridged` apart, or else holds one for up to `held`."""
    before = np.searchsorted(tag.times, grid + skew, side="right") - 1
    after = np.minimum(before + 1, len(tag.times) - 1)
    age, width = grid - tag.times[before], tag.times[after] - tag.times[before]
    values = np.where((before >= 0) & (age <= max(held, skew)), tag.values[before], np.inf)
    inside = np.flatnonzero((before >= 0) & (age > skew) & (width > 0) & (width <= bridged))
    first, second = tag.values[before[inside]], tag.values[after[inside]]
    with np.errstate(invalid="ignore"):
        values[inside] = first + (second - first) * age[inside] / width[inside]
    return np.where(np.isfinite(values), values, np.inf)
