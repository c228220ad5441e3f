"""Decides which of a log's columns holds what."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from rllib_mbmpo.core.columns import Column, Columns
from rllib_mbmpo.core.entries import out_of_place
from rllib_mbmpo.core.sources import Headings, Source
from rllib_mbmpo.core.spaces import FlatSpace
from rllib_mbmpo.errors import InputError, suggestion

OURS = re.compile(r"episode|reward|terminated|truncated|(obs|action|next_obs)_\d+")
# What D4RL, RLlib and others call them. These count only where our own name is missing.
OTHER_NAMES = {
    "obs": "observation observations",
    "action": "actions",
    "next_obs": "new_obs next_observation next_observations",
    "reward": "rewards",
    "terminated": "terminateds terminal terminals terminations",
    "truncated": "truncateds truncations timeout timeouts time_out timelimit.truncated",
    "done": "done dones",
    "episode": "eps_id episode_id",
}
_MEANINGS = {other: name for name, others in OTHER_NAMES.items() for other in others.split()}
WIDE = ("obs", "action", "next_obs")
USUAL = {
    "date": "date|datum",
    "time": "(date|local|utc|event|sample)?time(stamp)?(utc|local)?|zeit(stempel)?|uhrzeit|xvalue|ts?",
    "tag": "(tag|point|item|signal|variable|sensor|channel|parameter|node)(name|id|path)?|name|field",
    "value": "(tag|raw|num|float)?value|val|wert|valeur|reading",
    "quality": "(opc|data)?quality|status(code)?|qualität",
    "unit": "(eng)?units?|uom|einheit",
}
MOST_LISTED = 40


def meaning(heading: object) -> tuple[str | None, bool]:
    """Returns the column that a heading means, if any, and whether that is our own name for it."""
    text = re.sub(r"[\s_-]+", "_", str(heading).strip().strip("\ufeff#").strip().lower())
    parts = re.fullmatch(r"(.*?)_?(\d*)", re.sub(r"^nextobs", "next_obs", text), re.DOTALL)
    assert parts
    stem, number = _MEANINGS.get(parts[1], parts[1]), parts[2]
    name = f"{stem}_{int(number or 0)}" if stem in WIDE else stem + number
    return name if name == "done" or OURS.fullmatch(name) else None, parts[1] not in _MEANINGS


def _plain(heading: object) -> str:
    return " ".join(str(heading).strip().lstrip("\ufeff#").casefold().split())


def _without_unit(heading: object) -> str:
    return re.sub(r"\s*[\[(][^\[(]*[\])]$", "", _plain(heading))


def matches(name: str, headings: Sequence[object]) -> list[int]:
    """Finds `name` as it is spelt; or else but for letter case and spaces; or else but for a unit."""
    forms: list[tuple[Callable[[object], str], str]] = [
        (str, name),
        (_plain, _plain(name)),
        (_without_unit, _plain(name)),
    ]
    for form, wanted in forms:
        if found := [i for i, heading in enumerate(headings) if form(heading) == wanted]:
            return found
    return []


def listed(headings: Sequence[object]) -> str:
    """Quotes the headings for a message."""
    names = [repr(str(h).strip()[:60]) for h in headings if str(h).strip()]
    more = len(names) - MOST_LISTED
    return (", ".join(names[:MOST_LISTED]) or "none") + f" and {more} more" * (more > 0)


def unit_of(heading: object) -> str | None:
    """Returns what stands in brackets at the end of a heading, unless that is an index."""
    found = re.search(r"[\[(]([^\[(]*[^\[(\d][^\[(]*)[\])]$", str(heading).strip())
    return found[1] if found else None


class NoColumns(InputError):
    """A file has none of what was asked for. In a folder, others may have it."""


@dataclass(frozen=True)
class Plant:
    """What is known of the env that a log is of.

    Attributes:
        obs: Its observation's flat form.
        action: Its action's.
        horizon: Its time limit, if it states one.
        reward: Maps rows of `(obs, action, next_obs)` to rewards, for a log that has none.
        entries: The observation's columns, with what the settings say of them.
        period: That of the run's other logs, if any.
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


class Layout(NamedTuple):
    """Where each of our names is, and whether the user named any of the readings."""

    positions: dict[str, int]
    is_trend: bool

    @property
    def stamps(self) -> list[int]:
        """The time's columns."""
        return [position for name, position in self.positions.items() if "time" in name]


@dataclass(frozen=True)
class Request:
    """A log, and the spaces that it must fit. `stem` names a file that may hold only some tags."""

    source: Source
    obs: FlatSpace
    action: FlatSpace
    stem: str | None = None

    def tags(self, headings: Sequence[object] | None = None) -> dict[str, str]:
        """Returns the heading that the user gave for each reading; `obs_names` may serve as such."""
        source, named = self.source, dict[str, str]()
        for flat, given in [(self.obs, source.obs), (self.action, source.action)]:
            is_ours = any(meaning(heading)[0] == f"{flat.role}_0" for heading in headings or ())
            are_there = (
                headings is None or self.stem or all(matches(n, headings) for n in flat.names)
            )
            given = given or tuple(flat.names if are_there and not is_ours else ())
            if len(given) == 1 < len(flat.names):
                given = _expanded(given[0], headings or ())
            if given and len(given) != len(flat.names):
                raise InputError(
                    f"The log's {flat.role} names {len(given)} column(s), {listed(given)}, but "
                    f"{flat.space} has {len(flat.names)} entries."
                )
            if sorted(map(_plain, given)) == sorted(names := [*map(_plain, flat.names)]):
                given = tuple(sorted(given, key=lambda name: names.index(_plain(name))))
            elif given and (pair := out_of_place(given, flat.keys)):
                raise InputError(
                    f"The log's {flat.role} gives {pair[0]!r} to the entry {pair[1]!r}. "
                    f"Follow the order of {listed(flat.names)}."
                )
            named |= {f"{flat.role}_{i}": name for i, name in enumerate(given)}
        return named | dict(zip(["reward"], source.reward, strict=False))

    def likeness(self, headings: Sequence[object]) -> int:
        """Counts the cells that name a column which we could use. A header has two or more."""
        source = self.source
        names = [*source.obs, *source.action, *source.time, *source.tag, *source.value]
        plain = {
            _plain(p)
            for n in [*names, *self.obs.names, *self.action.names]
            for p in {n, *n.split(",")}
        }
        count = sum(bool(meaning(h)[0] or {_plain(h), _without_unit(h)} & plain) for h in headings)
        usual = self._usual(headings)
        is_long = "value" in usual and "time_0" in usual and ("tag" in usual or self.stem)
        return max(count + bool(count and "time_0" in usual and not source.time), 2 * bool(is_long))

    def _usual(self, headings: Sequence[object]) -> dict[str, int]:
        """Finds the columns of the long format and the time: as they were named, or are usually."""
        found: dict[str, int] = {}
        for role, pattern in USUAL.items():
            given = getattr(self.source, role, ())[:1]
            usual = [
                i
                for i, h in enumerate(headings)
                if re.fullmatch(pattern, re.sub(r"[\W_]", "", _without_unit(h)))
            ]
            found |= dict(
                zip([role], matches(given[0], headings) if given else usual, strict=False)
            )
        stamps = [found.pop(role) for role in ("date", "time") if role in found]
        return found | {f"time_{i}": position for i, position in enumerate(dict.fromkeys(stamps))}

    def layout(
        self, label: str, headings: Sequence[object], top: pd.DataFrame | None = None
    ) -> Layout:
        """Finds the columns. The `top` rows may show a time that no heading does."""
        source, named, usual = self.source, self.tags(headings), self._usual(headings)
        there = {role: name for role, name in named.items() if matches(name, headings)}
        is_ours = any(meaning(heading)[0] == "obs_0" for heading in headings)
        positions: dict[str, int] = {}
        if (
            source.tag
            or source.value
            or ({"tag", "value"} <= usual.keys() and not (there or is_ours))
        ):
            named, positions = {}, {k: p for k, p in usual.items() if "time" not in k}
        elif self.stem and "obs_0" in named and not there:
            roles = [role for role, name in named.items() if matches(name, [self.stem])]
            if not roles or "value" not in usual:
                raise NoColumns(
                    f"{label} has no column {named['obs_0']!r}. Its columns are {listed(headings)}."
                )
            named, positions = {}, {roles[0]: usual["value"]}
        elif self.stem:
            named = there
        if len(named) < 2 and "quality" in usual and not is_ours:
            positions["quality"] = usual["quality"]
        named |= {f"time_{i}": name for i, name in enumerate(source.time)}
        named |= {
            role: given[0]
            for role in ("episode", "tag", "value", "quality")
            if (given := getattr(source, role))
        }
        for role, name in named.items():
            if len(found := matches(name, headings)) != 1:
                problem = f"{len(found)} columns" if found else "no column"
                hint = "" if found else suggestion(name, map(str, headings))
                raise InputError(
                    f"{label} has {problem} {name!r}.{hint} Its columns are {listed(headings)}."
                )
            positions[role] = found[0]
        is_trend = bool(positions.keys() - {"reward", "episode"})
        meanings = {i: meaning(h) for i, h in enumerate(headings) if i not in positions.values()}
        for ours in (True, False) if "tag" not in positions else ():
            settled = {re.sub(r"_\d+$", "", name) for name in positions}
            for position, (meant, is_ours) in meanings.items():
                if meant and is_ours == ours and re.sub(r"_\d+$", "", meant) not in settled:
                    if meant in positions:
                        raise InputError(f"{label} has the column {meant} twice.")
                    positions[meant] = position
        if "terminated" in positions:
            positions.pop("done", None)
        if not (source.time or source.is_untimed or "next_obs_0" in positions) and top is not None:
            positions |= _unnamed_time(top.drop(columns=list(positions.values())), usual)
        return Layout(positions, is_trend)


def _unnamed_time(unused: pd.DataFrame, usual: dict[str, int]) -> dict[str, int]:
    """Takes the columns that are called a time and hold digits, or else the first that holds dates."""
    texts = {position: cells.astype("string") for position, cells in unused.items()}
    called = [
        p
        for k, p in usual.items()
        if "time" in k and p in texts and texts[p].str.contains(r"\d").any()
    ]
    dated = [
        p
        for p, t in texts.items()
        if t.str.contains(r"\d:\d\d|\d[-/.]\w+[-/.]\d", na=False).mean() > 0.5
    ]
    has_clock = called and texts[called[-1]].str.contains(r"\d[-/.]\w+[-/.]\d").any()
    return {
        f"time_{i}": position
        for i, position in enumerate(called[-1:] if has_clock else called or dated[:1])
    }


def _expanded(name: str, headings: Sequence[object]) -> Headings:
    """Reads one name as several: those of an array's columns, or a list with commas."""
    numbered = [str(h) for h in headings if re.fullmatch(re.escape(name) + r"_\d+", str(h))]
    return tuple(numbered or [part.strip() for part in name.split(",")])
