"""Keeps passwords, tokens and local paths out of the settings that a checkpoint holds.

A secret is stored nowhere, so the user gives it again. A path is noted in the user's state folder
under the mark that replaces it, so it comes back for that user alone.
"""

import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import pairwise
from pathlib import Path, PurePath
from typing import Any

import platformdirs

from rllib_mbmpo.errors import InputError

SECRET = "<secret>"
PATH_MARK = re.compile(r"<local (path|Path) ([0-9a-f]{20})>")
_SECRET_WORD = (
    r"pass(word|wd|phrase|code)|secret|token|credential|(api|access|private|licen[cs]e|auth)[\W_]?key"
    r"|(?<![a-z])(pass|pwd?|auth|authori[sz]ation|cookie|bearer|jwt|psk|sig|signature)"
)
SECRET_KEY = re.compile(rf"({_SECRET_WORD})s?([\W_]?(key|id|value|hash))?[\W\d_]*$", re.IGNORECASE)
# These words make a secret of a key wherever they stand in it, as in `password_plc`.
PLAIN_SECRET_KEY = re.compile(
    r"pass(word|wd|phrase)|(?<![a-z])(pwd|secret|token|credentials?|api[\W_]?key)(?![a-z])",
    re.IGNORECASE,
)
NUMERIC_SECRET_KEY = re.compile(r"pass(word|wd|code)", re.IGNORECASE)
_NAMED = rf"({_SECRET_WORD}|(pass(word|wd|phrase)|secret|token)[_-][\w-]+)"
# The user of a URL; and the value after a flag, or after a key in a query, a header, a DSN or JSON.
SECRET_IN_TEXT = re.compile(
    rf"(?<=://)[^/\s]+(?=@)|(?P<kept>{_NAMED}[\"']?\s*[=:]\s*(?:bearer |basic )?|--[\w-]*{_NAMED} +"
    r"""|\bbearer\s+)("(\\.|[^"])*"|'[^']*'|[^;&\s]+)""",
    re.IGNORECASE,
)


def state_folder() -> Path:
    """Returns where this user's runs keep what has no other place."""
    try:
        return platformdirs.user_state_path("rllib-mbmpo", appauthor=False)
    except RuntimeError:  # The user has no home folder, as in many a container.
        folder = Path(tempfile.gettempdir(), f"rllib-mbmpo-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        if folder.lstat().st_uid != os.getuid():
            raise InputError(f"{folder} is another user's. Set HOME or XDG_STATE_HOME.") from None
        return folder


def masked(value: Any) -> Any:
    """Returns `value` with a mark in place of each secret and local path, at any depth."""
    return _mapped(_masked_leaf, value, ())


def revealed(value: Any) -> Any:
    """Puts back the paths that this user's state folder knows."""
    return _mapped(_revealed_leaf, value, ())


def is_withheld(value: Any) -> bool:
    """Says whether `value` holds the mark that stands for a withheld secret or path."""
    return isinstance(value, str) and (SECRET in value or PATH_MARK.fullmatch(value) is not None)


def is_secret(key: Any, value: Any) -> bool:
    """Says whether the plain `value`, which is found under `key`, would be masked as a secret."""
    mark = _masked_leaf(value, (key,)) if isinstance(value, str | bytes | int) else None
    return isinstance(mark, str) and SECRET in mark and mark != value


def withheld_entries(value: Any) -> dict[tuple[Any, ...], str]:
    """Returns each placeholder for a secret or a path in `value`, by its keys."""
    leaves: dict[tuple[Any, ...], str] = {}
    _mapped(lambda leaf, keys: is_withheld(leaf) and leaves.setdefault(keys, leaf), value, ())
    return leaves


def refuse_withheld(env_config: Mapping[str, Any]) -> None:
    """Names an entry that a checkpoint has left out, and that has not been given again."""
    for keys, mark in withheld_entries(dict(env_config)).items():
        kind = "a secret" if SECRET in mark else "a path on its author's machine"
        raise InputError(
            f"env_config{''.join(f'[{key!r}]' for key in keys)} is {kind}, which a checkpoint does "
            f"not hold. Give it again, as in env_config={{{keys[0]!r}: ...}}."
        )


def _mapped(change: Callable[[Any, tuple[Any, ...]], Any], value: Any, keys: Any) -> Any:
    if isinstance(value, dict):
        items = {key: _mapped(change, item, (*keys, key)) for key, item in value.items()}
        return value if all(items[key] is value[key] for key in value) else items
    if type(value) in (list, tuple):
        pairs = pairwise([None, *value])  # The item after a flag, or a pair's second, is its value.
        return type(value)(
            _mapped(change, item, (*keys, before) if names_next(before, len(value)) else keys)
            for before, item in pairs
        )
    return change(value, keys)


def names_next(item: Any, length: int) -> bool:
    """Says whether `item`, in a list of that `length`, is a flag or a key for the next item."""
    return isinstance(item, str) and bool(
        re.fullmatch(r"--?[\w-]+", item) or (length == 2 and PLAIN_SECRET_KEY.fullmatch(item))
    )


def _masked_leaf(value: Any, keys: tuple[Any, ...]) -> Any:
    keys = keys[2:] if keys[:1] == ("units",) else keys  # A unit's name is no key.
    names = [re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(key)) for key in keys]
    is_named = any(SECRET_KEY.search(name) or PLAIN_SECRET_KEY.search(name) for name in names)
    if isinstance(value, str | bytes) and value and is_named:
        return SECRET
    if type(value) is int and names and NUMERIC_SECRET_KEY.search(names[-1]):
        return SECRET
    if not isinstance(value, str | PurePath):
        return value
    text = os.fspath(value)
    if (cleaned := SECRET_IN_TEXT.sub(rf"\g<kept>{SECRET}", text)) != text:
        return cleaned
    return _noted(text, "path" if isinstance(value, str) else "Path") if _is_local(text) else value


def _is_local(text: str) -> bool:
    """Says whether `text` is a path on this machine, and not a ROS topic or the like."""
    path, home = PurePath(text.removeprefix("file://")), Path(os.path.expanduser("~"))
    is_here = path.is_absolute() and len(path.parts) > 1 and os.path.exists(Path(*path.parts[:2]))
    return is_here or (len(home.parts) > 1 and f"{home}{os.sep}" in text)


def _noted(text: str, kind: str) -> str:
    digest = hashlib.sha256(os.fsencode(text)).hexdigest()[:20]
    note = state_folder() / "paths" / digest
    with suppress(OSError):  # The path is then asked for again, as on another machine.
        if not note.exists():
            note.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            note.write_bytes(os.fsencode(text))
    return f"<local {kind} {digest}>"


def _revealed_leaf(value: Any, _: tuple[Any, ...]) -> Any:
    if isinstance(value, str) and (mark := PATH_MARK.fullmatch(value)):
        with suppress(OSError):
            if text := os.fsdecode((state_folder() / "paths" / mark[2]).read_bytes()):
                return text if mark[1] == "path" else Path(text)
    return value
