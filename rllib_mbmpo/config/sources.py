"""How the user describes logs: `initial_data`, and the arguments of `add_data`."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

from rllib_mbmpo.config.privacy import is_withheld
from rllib_mbmpo.errors import InputError, suggestion

Headings = tuple[str, ...]
SECONDS = {
    "ns": 1e-9,
    "us": 1e-6,
    "ms": 1e-3,
    "s": 1.0,
    "min": 60.0,
    "h": 3_600.0,
    "days": 86_400.0,
}
CHOICES = {"decimal": (".", ","), "time_unit": tuple(SECONDS)}
FLAGS = ("dayfirst", "hold", "late_actions", "normalized_actions")


@dataclass(frozen=True)
class Source:
    """One log and its options. docs/logged-data.md describes each field."""

    path: Any
    obs: Headings = ()
    action: Headings = ()
    time: Headings = ()
    reward: Headings = ()
    episode: Headings = ()
    dayfirst: bool | None = None
    period: float | None = None
    sheet: str | None = None
    tag: Headings = ()
    value: Headings = ()
    quality: Headings = ()
    decimal: str | None = None
    time_unit: str | None = None
    time_format: str | None = None
    hold: bool | None = None
    max_gap: float | None = None
    late_actions: bool | None = None
    normalized_actions: bool | None = None
    unit: str | None = None
    is_untimed: bool = False  # For `time=False`.


def is_frame(value: Any) -> bool:
    """Recognises a pandas DataFrame, without importing pandas."""
    return hasattr(value, "iloc") and hasattr(value, "columns")


def is_minari_id(source: str) -> bool:
    """Says whether `source` has the form of a Minari dataset's id."""
    return re.fullmatch(r"\w[\w/-]*-v\d+", source) is not None


def absolute(location: str | os.PathLike[str]) -> str:
    """Resolves a path from the folder where the user started. A Tune trial runs in another folder."""
    start = os.environ.get("TUNE_ORIG_WORKING_DIR", os.getcwd())
    path = os.path.expanduser(location)
    return path if "://" in path else os.path.join(start, path)


def anchored(given: Any) -> Any:
    """Makes each path in the description of a log absolute. A Minari id stays as it is."""
    if isinstance(given, list | tuple):
        return [anchored(item) for item in given]
    if isinstance(given, Mapping):
        return {key: anchored(v) if key == "path" else v for key, v in given.items()}
    if not isinstance(given, str | os.PathLike) or is_withheld(given):
        return given
    path = absolute(given)
    return os.fspath(given) if is_minari_id(os.fspath(given)) and not os.path.exists(path) else path


def sources_of(given: Any, shared: Mapping[str, Any] | None = None) -> list[Source]:
    """Checks a path, a DataFrame, a dict or a list of them. `shared` applies to each."""
    shared = {key: value for key, value in (shared or {}).items() if value is not None}
    if isinstance(given, list | tuple) and given:
        return [source for item in given for source in sources_of(item, shared)]
    if isinstance(given, Mapping):
        if "path" not in given:
            raise InputError(f"A log given as a dict needs 'path', but has {list(given)}.")
        return sources_of(given["path"], shared | {k: v for k, v in given.items() if k != "path"})
    if not (isinstance(given, str | os.PathLike) or is_frame(given)):
        raise InputError(
            "A log (initial_data) must be a path, a DataFrame, a dict with 'path', or a list of "
            f"them, but is {given!r:.200}."
        )
    is_untimed = shared.get("time") is False
    options = {k: _checked(k, v) for k, v in shared.items() if not (k == "time" and is_untimed)}
    return [Source(anchored(given), is_untimed=is_untimed, **options)]


def _checked(key: str, value: Any) -> Any:
    known = [field.name for field in fields(Source) if field.name != "is_untimed"]
    if key not in known:
        raise InputError(f"A log has no option {key!r}.{suggestion(key, known)}")
    if key in CHOICES:
        wanted, fits = f"one of {CHOICES[key]}", value in CHOICES[key]
    elif key in FLAGS:
        wanted, fits = "True or False", isinstance(value, bool)
    elif key in ("period", "max_gap"):
        wanted, fits = "a number above 0", isinstance(value, Real) and 0 < float(value) < 1e30
    elif key == "unit":
        wanted, fits = "a unit's name", isinstance(value, str | int)
    elif key in ("sheet", "time_format"):
        wanted, fits = "a sheet's name" if key == "sheet" else "text", isinstance(value, str)
    else:
        names = (
            list(value) if hasattr(value, "__iter__") and not isinstance(value, str) else [value]
        )
        fits = bool(names) and all(isinstance(name, str | int) for name in names)
        is_list = key in ("obs", "action", "time")
        wanted = "a column's name" + ", or a list of them" * is_list
        fits = fits and (is_list or len(names) == 1)
        if fits:
            return tuple(map(str, names))
    if not fits:
        raise InputError(f"A log's {key} must be {wanted}, but is {value!r:.200}.")
    return value
