"""How a setting is declared, and the types that settings have.

A setting is one dataclass field: its annotation holds the type and range, and `setting()` the default
and the help. pydantic checks values against the annotation, and its schema says in words what fits.
"""

import os
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from numbers import Real
from typing import Annotated, Any, NotRequired, get_type_hints

import numpy as np
from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    TypeAdapter,
    ValidationError,
    with_config,
)
from pydantic import WithJsonSchema as Schema
from typing_extensions import TypedDict  # pydantic refuses that of Python 3.11.

from rllib_mbmpo.errors import InputError
from rllib_mbmpo.legacy import names_built_in


def setting(default: Any, help: str, section: str = "training", shape: bool = False) -> Any:
    """Declares a setting.

    Args:
        default: The setting's value unless the user gives one.
        help: The setting's description in docs/config.md.
        section: The method of `MBMPOConfig` under which the manual lists it.
        shape: Whether it decides which arrays a checkpoint holds.
    """
    metadata = {"help": help, "section": section, "shape": shape, "is_automatic": False}
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def automatic(help: str, section: str = "training", shape: bool = False) -> Any:
    """Declares a setting that is None unless the user gives it. `choosing.chosen` fills it in."""
    metadata = {"help": help, "section": section, "shape": shape, "is_automatic": True}
    return field(default=None, metadata=metadata)


def described(words: str) -> Schema:
    """Describes a type's values in words, where its schema would read badly."""
    return Schema({"description": words})


def _only(kinds: Any, never: Any = ()) -> BeforeValidator:
    """Keeps pydantic from reading text as a number or a flag, or a set as a list."""

    def check(value: Any) -> Any:
        value = value.item() if isinstance(value, np.generic) else value
        if not isinstance(value, kinds) or isinstance(value, never):
            raise ValueError
        return value

    return BeforeValidator(check)


def _imported(value: Any) -> Any:
    try:
        return pkgutil.resolve_name(value) if isinstance(value, str) else value
    except (AttributeError, ImportError) as error:
        raise InputError(f"It cannot be imported: {error}.") from None


def _open_if_infinite(bound: float) -> float | None:
    if np.isnan(bound):
        raise ValueError
    return None if np.isinf(bound) else bound


NUMERIC, LISTED = _only(Real, never=bool), _only(list | tuple)
Flag = Annotated[bool, _only(int | float)]
Count = Annotated[int, Field(ge=1), NUMERIC]
CountOrZero = Annotated[int, Field(ge=0), NUMERIC]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), NUMERIC]
NotNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), NUMERIC]
Share = Annotated[float, Field(ge=0, le=1), NUMERIC]
Function = Annotated[
    Callable[..., Any], BeforeValidator(_imported), described("a function, or its dotted path")
]
CustomModel = Annotated[
    Callable[..., Any] | None,
    BeforeValidator(lambda value: None if names_built_in(value) else _imported(value)),
    described("a torch.nn.Module class, its dotted path, or None"),
]
Options = Annotated[dict[Any, Any], described("a dict")]
Location = Annotated[
    str,
    BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value),
    described("a path"),
]
Widths = Annotated[
    tuple[Annotated[int, Field(ge=1, le=8_192), NUMERIC], ...],
    LISTED,
    described("a list of layer widths from 1 to 8,192"),
]
Entry = CountOrZero | Annotated[str, _only(str)]
Entries = Annotated[tuple[Entry, ...], LISTED, described("a list of names or indices")]
Periods = Annotated[dict[Entry, Positive], described("a dict from entry to period")]
_SetPoint = Annotated[str, _only(str)] | Annotated[int | FiniteFloat, NUMERIC]


@with_config(ConfigDict(extra="forbid"))
class _Weighted(TypedDict):
    to: _SetPoint
    weight: NotRequired[Positive]
    band: NotRequired[NotNegative]


Targets = Annotated[
    dict[Entry, _SetPoint | _Weighted],
    described(
        "a dict from entry to its set point: a name, a number, or a dict with that as 'to', a "
        "'weight' above 0 and a 'band' of at least 0"
    ),
]
UnitName = Annotated[str, Field(pattern=r"\S"), BeforeValidator(str), _only(str | int, never=bool)]
Units = Annotated[
    dict[UnitName, Annotated[dict[Any, Any], BeforeValidator(lambda given: given or {})]],
    described("a dict from each unit's name to a dict"),
]
_Bound = Annotated[float, NUMERIC, AfterValidator(_open_if_infinite)] | None
Limits = Annotated[
    dict[Entry, Annotated[tuple[_Bound, _Bound], LISTED]],
    described("a dict from entry to (low, high), each a number or None"),
]
Moves = Annotated[
    Positive | Annotated[tuple[Positive | None, ...], _only(list | tuple | np.ndarray)],
    described("a number above 0, or a list of them"),
]
Names = Annotated[
    tuple[Annotated[str, Field(pattern=r"\S")], ...],
    _only(list | tuple | np.ndarray),
    described("a list of names"),
]


def _rising(points: tuple[tuple[int, float], ...]) -> tuple[tuple[int, float], ...]:
    steps = [step for step, _ in points]
    if not steps or steps != sorted(set(steps)):
        raise ValueError
    return points


_SCHEDULE = "a list of [steps, value] pairs with rising steps and values"
RateSchedule = Annotated[
    tuple[tuple[CountOrZero, Positive], ...],
    AfterValidator(_rising),
    described(f"{_SCHEDULE} above 0"),
]
WeightSchedule = Annotated[
    tuple[tuple[CountOrZero, NotNegative], ...],
    AfterValidator(_rising),
    described(f"{_SCHEDULE} of at least 0"),
]
ShareSchedule = Annotated[
    tuple[tuple[CountOrZero, Share], ...],
    AfterValidator(_rising),
    described(f"{_SCHEDULE} from 0 to 1"),
]


@dataclass(frozen=True)
class Declaration:
    """All that is known of one setting."""

    name: str
    default: Any
    help: str
    section: str
    shape: bool
    is_automatic: bool
    adapter: TypeAdapter[Any]

    @property
    def takes(self) -> str:
        """The setting's type and range, in words."""
        return _in_words(self.adapter.json_schema())

    def checked(self, value: Any, label: str | None = None) -> Any:
        """Returns `value` in its plain form, or refuses it under the name `label`."""
        if value is None and self.is_automatic:
            return None
        try:
            return self.adapter.validate_python(value)
        except ValidationError as error:
            cause = error.errors()[0].get("ctx", {}).get("error")
            raise InputError(
                f"{label or self.name} must be {self.takes}, but is {value!r:.200}."
                + f" {cause}" * isinstance(cause, InputError)
            ) from None


@cache
def declarations(group: type) -> dict[str, Declaration]:
    """Returns the settings that the dataclass `group` declares itself, by name."""
    hints, defaults = get_type_hints(group, include_extras=True), group()
    return {
        f.name: Declaration(
            f.name, getattr(defaults, f.name), adapter=TypeAdapter(hints[f.name]), **f.metadata
        )
        for f in fields(group)
        if "help" in f.metadata
    }


def _in_words(schema: Mapping[str, Any]) -> str:
    if "description" in schema:
        return str(schema["description"])
    if "anyOf" in schema:
        return " or ".join(map(_in_words, schema["anyOf"]))
    if "enum" in schema:
        return f"one of {', '.join(schema['enum'])}"
    kinds = {"integer": "a whole number", "number": "a number", "boolean": "True or False"}
    bounds = {"exclusiveMinimum": "above", "minimum": "of at least", "maximum": "and at most"}
    limits = [f"{words} {schema[key]:,.10g}" for key, words in bounds.items() if key in schema]
    return " ".join([kinds.get(schema["type"], "None"), *limits])
