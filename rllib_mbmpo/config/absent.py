"""What a loaded run lacks, since a checkpoint holds no code."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from rllib_mbmpo.errors import InputError


@dataclass(frozen=True)
class Absent:
    """Names the functions and objects that a checkpoint could not hold, and the user must pass again.

    Attributes:
        code: The name of each class, function or object, by its setting.
        unknown: Settings of which a format-1 checkpoint says nothing.
        env_name: What the report calls the env.
        uses_env_methods: Whether the env's own `reward` or `done` was used, or may have been.
        horizon: The limit of an episode that the env stated.
        unvouched_env: The env's name, if only the checkpoint gives it and building it runs its code.
    """

    code: dict[str, str] = field(default_factory=dict)
    unknown: list[str] = field(default_factory=list)
    env_name: str = "logged data"
    uses_env_methods: bool = False
    horizon: int | None = None
    unvouched_env: str | None = None

    def check(self, settings: Collection[str]) -> None:
        """Refuses to go on if one of `settings` is absent."""
        refuse_missing(
            {key: name for key, name in self.code.items() if key in settings}, "Trainer.load"
        )


def refuse_missing(code: Mapping[str, str], call: str) -> None:
    """Names the classes and functions in `code`, by their settings, which `call` must be given."""
    if code:
        listed = " and ".join(f"{key} ({name})" for key, name in code.items())
        keywords = ", ".join(
            re.sub(r"\[(.*)\]=\.\.\.", r"={\1: ...}", f"{key}=...") for key in code
        )
        raise InputError(
            f"This run was trained with {listed}, which its checkpoint does not hold. Pass that "
            f"again: {call}(folder, {keywords})."
        )
