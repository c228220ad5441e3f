"""Puts a log's rows in time order, and finds which of them follow one another by one period."""

from typing import NamedTuple, NoReturn

import numpy as np

from rllib_mbmpo.config.sources import Source
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.logs import tags
from rllib_mbmpo.logs.stamps import read_stamps
from rllib_mbmpo.logs.table import Expected, Table
from rllib_mbmpo.logs.tags import JITTER, shortest_common


class Timeline(NamedTuple):
    """When a table's rows were logged.

    Attributes:
        times: Each way to read their times, as where day and month cannot be told apart.
        follows: Whether each row is one period before the next.
        period: The time of one step.
        unit: " s", or nothing for plain numbers.
    """

    times: list[np.ndarray]
    follows: np.ndarray
    period: float
    unit: str


def put_in_order(table: Table, source: Source, plant: Expected) -> Timeline:
    """Leaves `table` with one row for each time, in order, and notes in it what that leaves out."""
    assert table.times is not None
    readings, has_unit = read_stamps(table.times, source)
    fewest, unit = min(np.isnan(times).sum() for times in readings), " s" * has_unit
    readings = [times for times in readings if np.isnan(times).sum() == fewest]
    if fewest > len(table.rows) / 2:
        bad = int(np.isnan(readings[0]).argmax())
        table.refuse(
            bad,
            f"the time {table.times.iloc[bad]!r:.80} is not a date, a time or a number. "
            "If it is, give its time_format, such as '%Y-%m-%d_%H-%M-%S'",
        )
    table.leave_out(np.isnan(readings[0]), "their time cannot be read")
    period = source.period
    if tags.are_apart(table, readings[0], source):
        shifts = [np.nanmin(other - readings[0]) for other in readings]
        if np.nanmax(readings[-1] - readings[0]) != shifts[-1]:
            _ask_for_dayfirst(table, readings)
        grid, period = tags.resample(table, readings[0], source, plant)
        readings = [grid + shift for shift in shifts]
    orderings = [_ordered(table, times, period) for times in readings]
    (order, follows, period, is_conflicting), *others = orderings
    if any(not np.array_equal(_pairs(order, follows), _pairs(*other[:2])) for other in others):
        _ask_for_dayfirst(table, readings)
    if is_conflicting.any() and is_conflicting.mean() > 0.5:
        table.refuse(
            int(is_conflicting.argmax()),
            "its time is repeated with other values, as most are. Export the times with their "
            "seconds; or name the episode column, or the tag and value columns",
        )
    table.leave_out(is_conflicting, "their time is repeated with other values")
    if copies := np.isfinite(readings[0]).sum() - is_conflicting.sum() - len(order):
        table.facts["Repeated"] = f"{copies:,} row(s) are copies of others, and count once"
    if has_unit and table.times is not None and table.times.dtype.kind in "iuf":
        readings.append(table.times.to_numpy(float))  # Format 2 knows such steps by these.
    table.take(order)
    line = Timeline([times[order] for times in readings], follows, period, unit)
    _describe_sampling(table, line)
    return line


def _ask_for_dayfirst(table: Table, readings: list[np.ndarray]) -> NoReturn:
    assert table.times is not None
    doubtful = int(np.nanargmax(np.abs(readings[0] - readings[1]) > 0))
    table.refuse(
        doubtful,
        f"in {table.times.iloc[doubtful]!r}, day and month cannot be told apart, and that changes "
        "which rows follow one another. Set dayfirst to true or false",
    )


def _pairs(order: np.ndarray, follows: np.ndarray) -> np.ndarray:
    pairs = np.column_stack([order, np.roll(order, -1)])[follows]
    return pairs[pairs[:, 0].argsort()]


def _ordered(
    table: Table, times: np.ndarray, period: float | None
) -> tuple[np.ndarray, np.ndarray, float, np.ndarray]:
    """Returns the usable rows, whether the next follows each, the period, and the rows in conflict."""
    episodes = table.columns.get("episode", np.zeros(len(times)))
    order = np.lexsort((times, episodes))
    order = order[~np.isnan(times[order])]
    gaps = np.where(np.diff(episodes[order]) == 0, np.diff(times[order]), np.inf)
    period = period or shortest_common(gaps)
    # Stamps that jitter do not quite repeat, in the hour that a clock is put back.
    is_repeat = gaps <= JITTER * period
    first, second = order[:-1][is_repeat], order[1:][is_repeat]
    # A simulator writes one row before an input jumps and one after, with one time and state.
    is_event = (second == first + 1) & (times[first] == times[second])
    differs = np.zeros(len(first), dtype=bool)
    for name, column in table.columns.items():
        is_other = ~np.isclose(column[first], column[second], rtol=0, atol=0, equal_nan=True)
        differs |= is_other & ~(is_event & ("obs" not in name))
    order[:-1][is_repeat] = np.where(is_event, second, first)
    is_new = np.append(True, ~is_repeat)[: len(order)]
    groups, is_conflicting = is_new.cumsum(), np.zeros(len(times), dtype=bool)
    is_conflicting[order] = np.isin(groups, groups[1:][is_repeat][differs])
    is_conflicting[first[differs]] = True
    order = order[is_new & ~is_conflicting[order]]
    follows = np.abs(np.diff(times[order]) - period) <= JITTER * period
    follows = np.append(follows & (np.diff(episodes[order]) == 0), False)[: len(order)]
    return order, follows, period, is_conflicting


def _describe_sampling(table: Table, line: Timeline) -> None:
    period, gaps = f"{line.period:.6g}{line.unit}", np.diff(line.times[0])[~line.follows[:-1]]
    gaps = gaps[gaps > 0]
    table.facts["Period"] = f"{period}, with {len(gaps):,} gap(s)"
    if len(gaps):
        table.facts["Gaps"] = f"{gaps.sum():,.6g}{line.unit} in all, and {gaps.max():,.6g} at most"
    if len(gaps) > 0.2 * len(line.follows) or (gaps < line.period).any():
        problem = (
            f"{table.label} is unevenly sampled: {len(gaps):,} of {len(line.follows):,} intervals are "
            f"not within {JITTER:.0%} of {period}, and give no step. If it logs only changes, give "
            "hold=True; or else give its period."
        )
        if len(gaps) > 0.75 * len(line.follows):
            raise InputError(problem)
        table.warnings.append(problem)
