"""A log's columns as numbers, whichever kind of file they came from, and the plant that they are of."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NoReturn

import numpy as np
import pandas as pd

from rllib_mbmpo.data.columns import Column, Columns
from rllib_mbmpo.data.dataset import MAX_BYTES
from rllib_mbmpo.data.spaces import FlatSpace
from rllib_mbmpo.errors import InputError


@dataclass(frozen=True)
class Expected:
    """What is known of the env that a log is of.

    Attributes:
        obs: The flat form of the env's observation.
        action: The flat form of the env's action.
        horizon: The env's time limit, if it states one.
        reward: Maps rows of `(obs, action, next_obs)` to rewards, for a log that has none.
        entries: The observation's columns, with what the settings say of them.
        period: The period of the run's other logs, if any.
    """

    obs: FlatSpace
    action: FlatSpace
    horizon: int | None = None
    reward: Callable[..., np.ndarray] | None = None
    entries: Columns = ()
    period: float = 0.0

    def column(self, name: str) -> Column:
        """Returns what one of our names holds."""
        stem, _, index = name.removeprefix("next_").partition("_")
        columns = {"obs": self.entries or self.obs.columns, "action": self.action.columns}.get(stem)
        return columns[int(index)] if columns else Column(valid=(-np.inf, np.inf))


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
        units: The units that the table states, under our column names.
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
        """Returns the table with a row for each value, and the `tags` by our names as its headings."""
        if not len(self.rows) and self.times is None:
            raise InputError(f"{self.label} has a header but no rows.")
        if self.times is None:
            raise InputError(f"{self.label} has tags to join, but no time column. Name it as time.")
        positions = {name: index for index, name in enumerate(tags)}
        table = replace(self, headings=list(tags.values()), positions=positions)
        if "tag" in self.columns:
            return table
        names = [name for name in self.columns if name in tags]
        codes = np.repeat([positions[name] for name in names], len(self.rows))
        values = np.concatenate([self.columns[name] for name in names])
        picks, table.columns = np.flatnonzero(~np.isnan(values)), {"tag": codes, "value": values}
        table.rows = table.is_dead = np.tile(self.rows, len(names))
        table.take(picks)
        return replace(table, times=self.times.iloc[picks % len(self.rows)])


def check_size(label: object, size: int) -> None:
    """Refuses a log of `size` bytes, as stored or unpacked, before it is read."""
    if size > MAX_BYTES:
        raise InputError(
            f"{label} holds {size / 2**30:,.1f} GiB, and the limit for a log is "
            f"{MAX_BYTES / 2**30:g} GiB. Export fewer rows or columns."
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
