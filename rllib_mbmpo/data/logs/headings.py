"""Decides which of a log's columns holds what."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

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
MOST_LISTED = 40


def meaning(heading: object) -> tuple[str | None, bool]:
    """Returns the column that a heading means, if any, and whether that is our own name for it."""
    text = re.sub(r"[\s_-]+", "_", str(heading).strip().strip("\ufeff#").strip().lower())
    parts = re.fullmatch(r"(.*?)_?(\d*)", re.sub(r"^nextobs", "next_obs", text), re.DOTALL)
    assert parts
    stem, number = _MEANINGS.get(parts[1], parts[1]), parts[2]
    name = f"{stem}_{int(number or 0)}" if stem in WIDE else stem + number
    return name if name == "done" or OURS.fullmatch(name) else None, parts[1] not in _MEANINGS


def _spelt(heading: object) -> str:
    return str(heading)


def _plain(heading: object) -> str:
    return " ".join(str(heading).strip().lstrip("\ufeff#").casefold().split())


def _without_unit(heading: object) -> str:
    return re.sub(r"\s*[\[(][^\[(]*[\])]$", "", _plain(heading))


def _matches(name: str, headings: Sequence[object]) -> list[int]:
    """Finds `name` as it is spelt; or else but for letter case and spaces; or else but for a unit."""
    for form, wanted in [(_spelt, name), (_plain, _plain(name)), (_without_unit, _plain(name))]:
        if found := [i for i, heading in enumerate(headings) if form(heading) == wanted]:
            return found
    return []


def listed(headings: Sequence[object]) -> str:
    """Quotes the headings for a message."""
    names = [repr(str(h).strip()[:60]) for h in headings if str(h).strip()]
    more = len(names) - MOST_LISTED
    return (", ".join(names[:MOST_LISTED]) or "none") + f" and {more} more" * (more > 0)


@dataclass(frozen=True)
class Request:
    """A log, and the spaces that it must fit."""

    source: Source
    obs: FlatSpace
    action: FlatSpace

    def _named(self, headings: Sequence[object]) -> dict[str, str]:
        """Returns the heading that the user gave for each column; `obs_names` may serve as such."""
        source, named = self.source, dict[str, str]()
        for flat, given in [(self.obs, source.obs), (self.action, source.action)]:
            is_ours = any(meaning(heading)[0] == f"{flat.role}_0" for heading in headings)
            if not given and not is_ours and all(_matches(name, headings) for name in flat.names):
                given = tuple(flat.names)
            if len(given) == 1 < len(flat.names):
                given = _expanded(given[0], headings)
            if given and len(given) != len(flat.names):
                raise InputError(
                    f"The log's {flat.role} names {len(given)} column(s), {listed(given)}, but "
                    f"{flat.space} has {len(flat.names)} entries."
                )
            named |= {f"{flat.role}_{i}": name for i, name in enumerate(given)}
        named |= {f"time_{i}": name for i, name in enumerate(source.time)}
        for role, given in [("reward", source.reward), ("episode", source.episode)]:
            if len(given) > 1:
                raise InputError(f"The log's {role} must be one column, not {listed(given)}.")
            named |= dict(zip([role], given, strict=False))
        return named

    def likeness(self, headings: Sequence[object]) -> int:
        """Counts the cells that name a column which we could use. A header has two or more."""
        source = self.source
        names = [*source.obs, *source.action, *source.time, *self.obs.names, *self.action.names]
        names = [part for name in names for part in {name, *name.split(",")}]
        plain = {_plain(name) for name in names}
        return sum(bool(meaning(h)[0] or {_plain(h), _without_unit(h)} & plain) for h in headings)

    def positions(self, label: str, headings: Sequence[object]) -> tuple[dict[str, int], bool]:
        """Returns where each column is, and whether the user named any of the readings."""
        named, positions = self._named(headings), {}
        for role, name in named.items():
            if len(found := _matches(name, headings)) != 1:
                problem = f"{len(found)} columns" if found else "no column"
                hint = "" if found else suggestion(name, map(str, headings))
                raise InputError(
                    f"{label} has {problem} {name!r}.{hint} Its columns are {listed(headings)}."
                )
            positions[role] = found[0]
        taken = set(positions.values())
        meanings = {i: meaning(h) for i, h in enumerate(headings) if i not in taken}
        for ours in (True, False):
            settled = {re.sub(r"_\d+$", "", name) for name in positions}
            for position, (meant, is_ours) in meanings.items():
                if meant and is_ours == ours and re.sub(r"_\d+$", "", meant) not in settled:
                    if meant in positions:
                        raise InputError(f"{label} has the column {meant} twice.")
                    positions[meant] = position
        if "terminated" in positions:
            positions.pop("done", None)
        return positions, bool({"obs_0", "action_0", "time_0"} & named.keys())


def _expanded(name: str, headings: Sequence[object]) -> Headings:
    """Reads one name as several: those of an array's columns, or a list with commas."""
    numbered = [str(h) for h in headings if re.fullmatch(re.escape(name) + r"_\d+", str(h))]
    return tuple(numbered or [part.strip() for part in name.split(",")])
