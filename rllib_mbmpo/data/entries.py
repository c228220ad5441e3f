"""Turns the settings that name entries of the observation or action into indices, and checks them."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rllib_mbmpo.config.settings import EnvSettings, Settings
from rllib_mbmpo.data.spaces import FlatSpace
from rllib_mbmpo.errors import InputError, suggestion


def with_indices(settings: Settings, obs: FlatSpace, action: FlatSpace) -> Settings:
    """Refuses, by name, what cannot hold for these spaces."""
    env = settings.environment
    track = _targets(env.track, obs)
    named = (each["to"] if isinstance(each, dict) else each for each in (track or {}).values())
    set_points = [int(target) for target in named if isinstance(target, str)]
    exogenous = tuple(
        dict.fromkeys([*indices_of("exogenous", env.exogenous or (), obs), *set_points])
    )
    if unmoved := [obs.names[index] for index in track or () if index in exogenous]:
        raise InputError(f"track holds {unmoved[0]}, which is exogenous or a set point itself.")
    limits, angles = _by_index("limits", env.limits, obs), _by_index("angles", env.angles, obs)
    if len(exogenous) == len(obs.columns):
        raise InputError("exogenous names every entry, which leaves nothing to control.")
    for setting, indices in (
        ("limits", limits),
        ("angles", angles),
        ("track", [*(track or ()), *set_points]),
    ):
        if categories := [obs.names[i] for i in indices or () if obs.columns[i].classes]:
            raise InputError(f"{setting} names {categories[0]}, which is a category.")
    for index, (low, high) in (limits or {}).items():
        name, column = obs.names[index], obs.columns[index]
        if index in exogenous:
            raise InputError(
                f"limits names {name}, which is exogenous: no action can keep it there."
            )
        bottom, top = -math.inf if low is None else low, math.inf if high is None else high
        if bottom >= top or (low is None and high is None):
            raise InputError(f"limits has {(low, high)} for {name}, which is no (low, high) range.")
        if top <= column.low or bottom >= column.high:
            raise InputError(
                f"limits has {(low, high)} for {name}, which its space of {column.low:g} to "
                f"{column.high:g} can never keep."
            )
    _check_moves(settings, action)
    resolved = replace(
        env,
        exogenous=exogenous or None,
        limits=limits,
        angles=angles,
        track=track,
        valid=valid_ranges(env, obs),
    )
    return replace(settings, environment=resolved)


def without_restated(
    stored: Mapping[str, Any], changes: Mapping[str, Any], obs: FlatSpace
) -> dict[str, Any]:
    """Drops each entry from the `stored` options, which go by index, that `changes` names again."""
    kept = dict(stored)
    for setting in ("angles", "limits", "track", "valid"):
        if stored.get(setting) and isinstance(changes.get(setting), Mapping):
            named = indices_of(setting, changes[setting], obs)
            kept[setting] = {i: v for i, v in stored[setting].items() if i not in named}
    return kept


def _targets(given: dict[Any, Any] | None, obs: FlatSpace) -> dict[Any, Any] | None:
    """Returns `track` by index. A set point's own index is text, which tells it from a number."""
    targets: dict[Any, Any] = {}
    for index, (entry, spec) in zip(
        indices_of("track", given or (), obs), (given or {}).items(), strict=True
    ):
        target = spec["to"] if isinstance(spec, dict) else spec
        if isinstance(entry, int) and isinstance(target, int) and 0 <= target < len(obs.names):
            raise InputError(
                f"In track={{{entry}: {target}}}, {target} may be an entry or a number. Write "
                f"{obs.names[target]!r} or {float(target)}."
            )
        is_entry = isinstance(target, str)
        target = str(*indices_of("track", [target], obs)) if is_entry else float(target)
        targets[index] = spec | {"to": target} if isinstance(spec, dict) else target
    return targets or None


def valid_ranges(env: EnvSettings, obs: FlatSpace) -> dict[Any, Any] | None:
    """Returns `valid` by index."""
    valid = _by_index("valid", env.valid, obs)
    for index, (low, high) in (valid or {}).items():
        if low is not None and high is not None and low > high:
            raise InputError(
                f"valid has {(low, high)} for {obs.names[index]}, which is no (low, high) range."
            )
    return valid


def check_name_order(*flats: FlatSpace) -> None:
    """Refuses names that are a `Dict`'s own keys in another order, since they go by position."""
    for flat in flats:
        if misplaced := out_of_place(flat.names, flat.keys):
            raise InputError(
                f"{flat.role}_names gives {misplaced[0]!r} to the entry {misplaced[1]!r}. Names follow "
                f"the order of the space, which is {', '.join(dict.fromkeys(flat.keys)):.400}."
            )


def out_of_place(names: Sequence[str], entries: Sequence[str]) -> tuple[str, str] | None:
    """Finds one of `names` that speaks of another of `entries` than its own, and returns that pair."""
    said, meant = (
        [set(re.findall(r"[^\W_]+", x.casefold())) for x in xs] for xs in (names, entries)
    )
    unnamed = [
        words for words, name in zip(meant, said, strict=True) if words and not words <= name
    ]
    named = [words for words, name in zip(meant, said, strict=True) if words <= name]
    for name, entry, words, own in zip(names, entries, said, meant, strict=True):
        if not own <= words and any(other <= words and other not in named for other in unnamed):
            return name, entry
    return None


def _by_index(setting: str, given: dict[Any, Any] | None, flat: FlatSpace) -> dict[Any, Any] | None:
    return given and dict(zip(indices_of(setting, given, flat), given.values(), strict=True))


def indices_of(setting: str, entries: Iterable[int | str], flat: FlatSpace) -> list[int]:
    """Finds each of `entries`, which a `setting` gives by name or by index."""
    indices = []
    for entry in entries:
        # A `Dict` names its own entries: `speed` stands for `obs[speed]`, or for `obs[speed][0]`.
        short = re.compile(rf"{flat.role}\[{re.escape(str(entry))}\](\[\d+\])*")
        found = [i for i, name in enumerate(flat.names) if name == entry]
        if not found and str(entry).isdecimal():
            found = [int(entry)] if int(entry) < len(flat.names) else []
        elif not found:
            found = [i for i, name in enumerate(flat.names) if short.fullmatch(name)]
        if len(found) != 1:
            raise InputError(
                f"{setting} names {entry!r}, but the observation's entries are "
                f"{', '.join(flat.names):.400}.{suggestion(entry, flat.names)}"
            )
        if found[0] in indices:
            raise InputError(f"{setting} names {flat.names[found[0]]} twice.")
        indices += found
    return indices


def _check_moves(settings: Settings, action: FlatSpace) -> None:
    largest, count = settings.environment.max_action_change, len(action.columns)
    if isinstance(largest, tuple) and len(largest) != count:
        raise InputError(
            f"max_action_change has {len(largest)} number(s), but the action has {count} entries."
        )
    for name, column, most in zip(
        action.names, action.columns, settings.largest_moves(count), strict=True
    ):
        if column.classes and most is not None:
            raise InputError(f"max_action_change cannot apply to {name}, which is a category.")
        if column.integer and most is not None and most < 1:
            raise InputError(
                f"max_action_change={most:g} would never let the whole number {name} move."
            )
