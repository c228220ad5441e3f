"""Decides which of a log's columns holds what, however its heading is spelt."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from rllib_mbmpo.config.sources import Headings, Source
from rllib_mbmpo.data.entries import out_of_place
from rllib_mbmpo.data.spaces import FlatSpace
from rllib_mbmpo.errors import InputError, suggestion
from rllib_mbmpo.logs.cells import TEXT

OURS = re.compile(r"episode|reward|terminated|truncated|(obs|action|next_obs)_\d+")
# The columns' names in D4RL, RLlib and other tools. An alias counts only if our own name is missing.
OTHER_NAMES = {
    "obs": "observation observations",
    "action": "actions",
    "next_obs": "new_obs next_observation next_observations",
    "reward": "rewards",
    "terminated": "terminateds terminal terminals terminations",
    "truncated": "truncateds truncations timeout timeouts time_out timelimit.truncated",
    "done": "done dones",
    "episode": "eps_id episode_id episode_index",
}
WIDE = ("obs", "action", "next_obs")
USUAL = {
    "date": "date|datum",
    "time": "(date|local|utc|event|sample|unix|elapsed)?time(stamp|string)?(utc|local|m?s|sec|min|h)?"
    "|zeit(stempel)?|uhrzeit|xvalue|ts?|epoch|elapsed|seconds|minutes|last(changed|updated)",
    "tag": "(tag|point|item|signal|var|variable|sensor|channel|parameter|node|entity|metric)"
    "(name|id|path)?|name|field|mess(stelle|punkt)",
    "value": "(tag|var|raw|num|float)?value|val|(mess)?wert|valeur|reading|state",
    "quality": "(opc|data)?quality|status(code)?|validity|qualität",
    "unit": "(eng)?units?|uom|einheit",
}
MOST_LISTED = 40
LABELS = ("episode", "tag", "quality", "unit")  # These columns hold no numbers to be read.
DATE, CLOCK = r"\d[-/.]\w+[-/.]\d", r"\d:\d\d"
AROUND_TAG = r"(?i)\b(export|trend|log)_|_(export|trend|log)$|[ _/-]\d{4}-?\d\d-?\d\d[\d T_-]*$"
LONG_HINT = " If it has a row for each value, name its tag and value columns."
_MEANINGS = {other: name for name, others in OTHER_NAMES.items() for other in others.split()}


def meaning(heading: object) -> tuple[str | None, bool]:
    """Returns the column that a heading means, if any, and whether that is our own name for it."""
    text = re.sub(r"[\s_-]+", "_", str(heading).strip().strip("\ufeff#").strip().lower())
    parts = re.fullmatch(r"(.*?)_?(\d*)", re.sub(r"^nextobs", "next_obs", text), re.DOTALL)
    assert parts
    stem, number = _MEANINGS.get(parts[1], parts[1]), parts[2]
    name = f"{stem}_{int(number or 0)}" if stem in WIDE else stem + number
    return name if name == "done" or OURS.fullmatch(name) else None, parts[1] not in _MEANINGS


def plain(heading: object) -> str:
    """Leaves out letter case and spare spaces."""
    return " ".join(str(heading).strip().lstrip("\ufeff#").casefold().split())


def without_unit(heading: object) -> str:
    """Leaves out a unit in brackets too."""
    return re.sub(r"\s*[\[(][^\[(]*[\])]$", "", plain(heading))


def matches(name: str, headings: Sequence[object]) -> list[int]:
    """Finds `name` as it is spelt; or else but for letter case and spaces; or else but for a unit."""
    forms: list[tuple[Callable[[object], str], str]] = [
        (str, name),
        (plain, plain(name)),
        (without_unit, plain(name)),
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


def usual_role(heading: object) -> str | None:
    """Returns the key of `USUAL` that a heading is a name for, if any."""
    word = re.sub(r"[\W_]", "", without_unit(heading))
    return next((role for role, names in USUAL.items() if re.fullmatch(names, word)), None)


class NoColumns(InputError):
    """A file has none of the wanted columns. In a folder, other files may have them."""


class Layout(NamedTuple):
    """Where each of our names is, and whether the user named any of the readings."""

    positions: dict[str, int]
    is_trend: bool

    @property
    def stamps(self) -> list[int]:
        """The time's columns."""
        return [position for name, position in self.positions.items() if "time" in name]

    def times(self, block: pd.DataFrame) -> pd.Series:
        """Returns the cells of the time in `block`; a date and a time of day are joined."""
        if len(self.stamps) == 1:
            return block[self.stamps[0]]
        date, *rest = (block[position].astype(TEXT).str.strip() for position in self.stamps)
        return date.str.removesuffix(" 00:00:00").str.cat(rest, sep=" ")

    @property
    def readings(self) -> dict[str, int]:
        """The columns of numbers."""
        return {n: p for n, p in self.positions.items() if n not in LABELS and "time" not in n}


@dataclass(frozen=True)
class Request:
    """A log, and the spaces that it must fit. `stem` is the path of a file with only some tags."""

    source: Source
    obs: FlatSpace
    action: FlatSpace
    stem: str | None = None

    def tags(self, headings: Sequence[object] = ()) -> dict[str, str]:
        """Returns the heading that the user gave for each reading; `obs_names` may serve as such."""
        named = dict(zip(["reward"], self.source.reward, strict=False))
        for flat, given in [(self.obs, self.source.obs), (self.action, self.source.action)]:
            is_ours = any(meaning(heading)[0] == f"{flat.role}_0" for heading in headings)
            are_there = self.stem or not headings or all(matches(n, headings) for n in flat.names)
            given = given or tuple(flat.names if are_there and not is_ours else ())
            names = _in_order(given, flat, headings) if given else ()
            named |= {f"{flat.role}_{i}": name for i, name in enumerate(names)}
        return named

    def likeness(self, headings: Sequence[object]) -> int:
        """Counts the cells that name a column which we could use. A header has two or more."""
        source, usual = self.source, self._usual(headings)
        names = [*source.obs, *source.action, *source.time, *self.obs.names, *self.action.names]
        wanted = {plain(part) for name in names for part in (name, *name.split(","))}
        count = sum(bool(meaning(h)[0] or {plain(h), without_unit(h)} & wanted) for h in headings)
        has_time = bool({"date", "time"} & usual.keys())
        is_long = has_time and "value" in usual and bool("tag" in usual or self.stem)
        return max(count + bool(count and has_time and not source.time), 2 * is_long)

    def _usual(self, headings: Sequence[object]) -> dict[str, int]:
        """Finds the columns of the long format and of the time: as they were named, or are usually."""
        # The first of each role counts. Beside a value, a state is something else.
        ranked = sorted(enumerate(headings), key=lambda pair: plain(pair[1]) == "state")
        found = {usual_role(heading): i for i, heading in reversed(ranked)}
        for role in ("time", "tag", "value"):
            for name in getattr(self.source, role)[:1]:
                found |= dict(zip([role], matches(name, headings), strict=False))
        return {role: position for role, position in found.items() if role}

    def layout(
        self, label: str, headings: Sequence[object], top: pd.DataFrame | None = None
    ) -> Layout:
        """Finds the columns. The `top` rows may show a time that the user has not named."""
        source, usual = self.source, self._usual(headings)
        named, positions = self._shape(label, headings, usual)
        named |= {f"time_{i}": name for i, name in enumerate(source.time)}
        for role in ("episode", "tag", "value", "quality"):
            named |= dict(zip([role], getattr(source, role), strict=False))
        for role, name in named.items():
            if len(found := matches(name, headings)) != 1:
                problem = f"{len(found)} columns" if found else "no column"
                hint = "" if found else suggestion(name, map(str, headings))
                hint += "" if hint or found or "obs" not in role else LONG_HINT
                raise InputError(
                    f"{label} has {problem} {name!r}.{hint} Its columns are {listed(headings)}."
                )
            positions[role] = found[0]
        is_trend = bool(positions.keys() - {"reward", "episode"})
        if "tag" not in positions:
            _add_our_names(label, headings, positions)
        if top is not None and not (source.time or source.is_untimed or "next_obs_0" in positions):
            stamps = _unnamed_time(top.drop(columns=list(positions.values())), usual)
            positions |= {f"time_{i}": position for i, position in enumerate(stamps)}
        return Layout(positions, is_trend)

    def _shape(
        self, label: str, headings: Sequence[object], usual: dict[str, int]
    ) -> tuple[dict[str, str], dict[str, int]]:
        """Finds the table's form: a column for each tag, the long format, or a file of only some tags.

        Returns:
            The headings that it must have, and the positions that are known, by our names.
        """
        named = self.tags(headings)
        there = {role: name for role, name in named.items() if matches(name, headings)}
        if any(meaning(heading)[0] == "obs_0" for heading in headings):
            return named, {}
        known = {role: usual[role] for role in ("quality",) if role in usual}
        if self.source.tag or ({"tag", "value"} <= usual.keys() and not there):
            return {}, {role: p for role, p in usual.items() if role not in ("date", "time")}
        if self.stem is None or there:
            return (there, known if len(there) == 1 else {}) if self.stem else (named, {})
        stems = [stem.split("/")[-1] for stem in (self.stem, re.sub(AROUND_TAG, "", self.stem))]
        roles = [role for role, name in named.items() if matches(name, stems)]
        if not roles or "value" not in usual:
            raise NoColumns(
                f"{label} has no column {named['obs_0']!r}. Its columns are {listed(headings)}."
            )
        return {}, known | {roles[0]: usual["value"]}


def _in_order(given: Headings, flat: FlatSpace, headings: Sequence[object]) -> Sequence[str]:
    """Returns a heading for each entry. One name may stand for an array's columns, or be a list."""
    names: Sequence[str] = given
    if len(given) == 1 < len(flat.names):
        numbered = [str(h) for h in headings if re.fullmatch(re.escape(given[0]) + r"_\d+", str(h))]
        names = numbered or [part.strip() for part in given[0].split(",")]
    if len(names) != len(flat.names):
        raise InputError(
            f"The log's {flat.role} names {len(names)} column(s), {listed(names)}, but "
            f"{flat.space} has {len(flat.names)} entries."
        )
    if sorted(map(plain, names)) == sorted(own := [*map(plain, flat.names)]):
        return sorted(names, key=lambda name: own.index(plain(name)))
    if pair := out_of_place(names, flat.keys):
        raise InputError(
            f"The log's {flat.role} gives {pair[0]!r} to the entry {pair[1]!r}. Follow the order of "
            f"{listed(flat.names)}."
        )
    return names


def _add_our_names(label: str, headings: Sequence[object], positions: dict[str, int]) -> None:
    """Adds the columns that need no naming. Other tools' names count where ours are missing."""
    meanings = {i: meaning(h) for i, h in enumerate(headings) if i not in positions.values()}
    for ours in (True, False):
        settled = {re.sub(r"_\d+$", "", name) for name in positions}
        for position, (meant, is_ours) in meanings.items():
            if meant and is_ours == ours and re.sub(r"_\d+$", "", meant) not in settled:
                if meant in positions:
                    raise InputError(f"{label} has the column {meant} twice.")
                positions[meant] = position
    if "terminated" in positions:
        positions.pop("done", None)


def _unnamed_time(unused: pd.DataFrame, usual: dict[str, int]) -> list[int]:
    """Takes a date and a time of day; or else dates, times, or a count that is called the time."""
    texts = {position: cells.astype("string").dropna() for position, cells in unused.items()}
    dates, clocks = (
        [place for place, cells in texts.items() if 2 * cells.str.contains(form).sum() > len(cells)]
        for form in (DATE, CLOCK)
    )
    if both := [position for position in dates if position in clocks]:
        is_split = usual.get("date") in both and usual.get("time") in set(clocks) - set(dates)
        return [usual["date"], usual["time"]] if is_split else both[:1]
    if dates or clocks or usual.get("time") not in texts:
        return dates[:1] + clocks[:1]
    cells = texts[usual["time"]].str.replace(",", ".")
    numbers = pd.to_numeric(cells, errors="coerce").dropna().astype(float)
    is_monotonic = min((numbers.diff() > 0).mean(), (numbers.diff() < 0).mean()) < 0.1
    is_a_setting = len(numbers) < 2 or (numbers.nunique() == 1 and "tag" not in usual)  # As `Ts`.
    return [usual["time"]] * bool(is_monotonic and not is_a_setting)
