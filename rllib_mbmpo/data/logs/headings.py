"""What a heading means, however it is spelt."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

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
    "time": "(date|local|utc|event|sample|unix|elapsed)?time(stamp|string)?(utc|local|m?s|sec|min|h)?"
    "|zeit(stempel)?|uhrzeit|xvalue|ts?|epoch|elapsed|seconds|minutes",
    "tag": "(tag|point|item|signal|var|variable|sensor|channel|parameter|node|entity|metric)"
    "(name|id|path)?|name|field|mess(stelle|punkt)",
    "value": "(tag|var|raw|num|float)?value|val|(mess)?wert|valeur|reading",
    "quality": "(opc|data)?quality|status(code)?|validity|qualität",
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
