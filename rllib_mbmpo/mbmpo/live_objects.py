"""Settings that can be neither copied nor pickled, such as an env that holds a lock or a socket.

RLlib copies and pickles its config even where no other process needs it.
"""

import io
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from ray import cloudpickle

from rllib_mbmpo.config.privacy import is_secret, masked, names_next
from rllib_mbmpo.errors import InputError


@dataclass(frozen=True)
class LeftOut:
    """Stands in a pickle for such a setting, with the reason."""

    reason: str


def copied(value: Any) -> Any:
    """Returns a deep copy that shares what cannot be copied."""
    try:
        return deepcopy(value)
    except Exception:
        return {k: copied(item) for k, item in value.items()} if type(value) is dict else value


def picklable(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `values` with a `LeftOut` for each that cannot be pickled."""
    if _why_not_picklable(values) is None:
        return dict(values)
    reasons = {key: _why_not_picklable(value) for key, value in values.items()}
    return {key: LeftOut(reason) if (reason := reasons[key]) else v for key, v in values.items()}


def shareable(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `values` for a checkpoint: masked, and without the objects that hold a secret."""
    secretive = LeftOut("it holds a password or token")
    return {
        key: secretive if _SecretFinder().finds_one_in(value) else value
        for key, value in picklable(masked(dict(values))).items()
    }


class _SecretFinder(cloudpickle.CloudPickler):
    """Looks for a secret in all that a pickle would hold, such as a function's globals."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self._has_found = False

    def finds_one_in(self, value: Any) -> bool:
        self.dump(value)
        return self._has_found

    def persistent_id(self, part: Any) -> None:
        entries = part.items() if isinstance(part, dict) else [("", part)]
        if type(part) in (list, tuple):
            entries = [pair for pair in pairwise(part) if names_next(pair[0], len(part))]
        self._has_found |= any(is_secret(key, value) for key, value in entries)


def _why_not_picklable(value: Any) -> str | None:
    try:
        cloudpickle.dumps(value)
    except Exception as error:
        return str(error)
    return None


def refuse_left_out(values: Mapping[str, Any]) -> None:
    """Names a setting that did not come along to this process."""
    for key, value in values.items():
        if isinstance(value, LeftOut):
            raise InputError(
                f"{key} cannot be sent to another process or kept in a checkpoint ({value.reason}). "
                "For runners and Tune, give a class or function that builds it. To open a "
                f"checkpoint, pass it again in config={{{key!r}: ...}}."
            )
