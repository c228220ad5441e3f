"""Errors whose message is meant for the user, and the category of our warnings."""

import difflib
import importlib
import warnings
from collections.abc import Iterable
from types import ModuleType
from typing import Any


class InputError(ValueError):
    """A config, env, data file or checkpoint that cannot be used. The message says why."""


class TrainingError(RuntimeError):
    """Training cannot go on. The real data collected so far is kept."""


class MBMPOWarning(UserWarning):
    """Something that training works around, but the user should know."""


_already_shown: dict[Any, Any] = {}


def warn(message: str) -> None:
    """Tells the user `message` in one line, without a line of our source to go with it."""
    warnings.warn_explicit(message, MBMPOWarning, "rllib_mbmpo", 0, registry=_already_shown)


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
