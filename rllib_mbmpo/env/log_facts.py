"""What `check_env` says of each tag of a log."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rllib_mbmpo.core.spaces import FlatSpace
from rllib_mbmpo.data.responses import Response, responses

if TYPE_CHECKING:
    from rllib_mbmpo.data.logs import Reading


def describe_tags(
    reading: Reading, obs: FlatSpace, action: FlatSpace
) -> tuple[dict[str, str], list[str]]:
    """Returns each entry's unit, range and dead share, and each action's effect; and any warnings."""
    facts, warnings = {}, []
    for flat in (obs, action):
        for index, (name, values) in enumerate(
            zip(flat.names, getattr(reading.steps, flat.role).T, strict=True)
        ):
            key = f"{flat.role}_{index}"
            unit = reading.units.get(key, "(no unit)")
            facts[name] = (
                f"{values.min():.6g} to {values.max():.6g} {unit}, {reading.dead_shares[key]:.1%} dead"
            )
    found = responses(reading.steps, obs.columns, action.columns)
    for index, name in enumerate(action.names):
        response = found[index] if found else None
        facts[name] += f"; {_in_words(response, reading)}"
        if response and not response.has_effect:
            warnings.append(
                f"{name} {_in_words(response, reading)}. Log some steps of it in manual mode."
            )
    return facts, warnings


def _in_words(response: Response | None, reading: Reading) -> str:
    if response is None:
        return "too few steps to tell its effect"
    if not response.varies:
        return "does not vary enough to learn from: it is constant, or follows from the readings"
    if not response.has_effect:
        return "varies, but nothing responds to it"
    if response.delay is None:
        return "varies enough to learn from"
    seconds = f" ({response.delay * reading.period:g} s)" * ("time" in reading.units)
    return f"varies enough to learn from, with a delay of {response.delay} step(s){seconds}"
