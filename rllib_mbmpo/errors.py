"""Errors whose message is meant for the user, and the category of our warnings."""

import difflib
import importlib
import re
import warnings
from collections.abc import Iterable
from types import ModuleType
from typing import Any

CONTROL = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


class InputError(ValueError):
    """A config, env, data file or checkpoint that cannot be used. The message says why."""


class TrainingError(RuntimeError):
    """Training cannot go on. The real data collected so far is kept."""


class MBMPOWarning(UserWarning):
    """Something that training works around, but the user should know."""


_already_shown: dict[Any, Any] = {}


def printable(text: str) -> str:
    """Spells out control characters, with which a name could steer a terminal or break an SVG file."""
    return CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def warn(message: str) -> None:
    """Tells the user `message` in one line, without a line of our source to go with it."""
    warnings.warn_explicit(
        printable(message), MBMPOWarning, "rllib_mbmpo", 0, registry=_already_shown
    )


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports an optional dependency, or says which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(
            f"{purpose} needs the '{extra}' extra: pip install 'rllib-mbmpo[{extra}]'."
        ) from None


def suggestion(word: object, known: Iterable[str]) -> str:
    """Returns " Did you mean 'x'?" if one of `known` is close to `word`, or an empty string."""
    close = difflib.get_close_matches(str(word), list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""
