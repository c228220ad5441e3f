"""What a loaded run was trained with, and has not been given again."""

from collections.abc import Collection
from dataclasses import dataclass, field

from rllib_mbmpo.errors import InputError


@dataclass(frozen=True)
class Absent:
    """A checkpoint holds no code. This goes into the next one too, so that it is not forgotten.

    Attributes:
        code: The name of each class, function or object, by its setting.
        unknown: Settings of which a format-1 checkpoint says nothing.
        env_name: What the report calls the env.
        uses_env_methods: Whether the env's own `reward` or `done` was used, or may have been.
    """

    code: dict[str, str] = field(default_factory=dict)
    unknown: list[str] = field(default_factory=list)
    env_name: str = "logged data"
    uses_env_methods: bool = False

    def check(self, settings: Collection[str]) -> None:
        """Refuses to go on if one of `settings` is absent."""
        if missing := {key: name for key, name in self.code.items() if key in settings}:
            listed = " and ".join(f"{key} ({name})" for key, name in missing.items())
            keywords = ", ".join(f"{key}=..." for key in missing)
            raise InputError(
                f"This run was trained with {listed}, which its checkpoint does not hold. Pass "
                f"that again: Trainer.load(folder, {keywords})."
            )
