"""The controller in service."""

from __future__ import annotations

from copy import deepcopy
from typing import Any

import numpy as np

from rllib_mbmpo.data.spaces import FlatSpace, unusable_entry
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.model.learner import ModelLearner
from rllib_mbmpo.plant.bumpless import in_step


class Baseline:
    """A copy of the user's `action = baseline(obs)`, on flat rows. Their own is left as it was."""

    def __init__(
        self, given: Any, obs: FlatSpace, action: FlatSpace, role: str = "baseline"
    ) -> None:
        """Builds a class, copies anything else, and resets it."""
        self._obs, self._action, self._role = obs, action, role
        self._missed: tuple[np.ndarray, np.ndarray] | None = None
        try:
            self._function = given() if isinstance(given, type) else deepcopy(given)
        except Exception as error:
            raise InputError(
                f"{role} must be a function, a class with no arguments, or an object that can be "
                f"copied, since it also runs inside the models: {error!r}."
            ) from error
        if callable(reset := getattr(self._function, "reset", None)):
            reset()

    @classmethod
    def of(cls, learner: ModelLearner) -> Baseline:
        """Returns a run's own, as it is at an episode's start."""
        return cls(learner.settings.environment.baseline, learner.obs, learner.action)

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        """Maps [O] to [A]. If it was not in charge of the last step, it goes on from that action."""
        if self._missed is not None:
            copy = in_step(self._function, *self._missed, (self._obs, self._action))
            self._function, self._missed = self._function if copy is None else copy, None
        return checked_action(self._function(self._obs.unflatten(obs)), self._action, self._role)

    def stand_by(self, obs: np.ndarray, applied: np.ndarray) -> None:
        """Tells it that someone else has answered `obs` [O] with `applied` [A]."""
        if callable(follow := getattr(self._function, "follow", None)):
            follow(self._obs.unflatten(obs), self._action.unflatten(applied))
        else:
            self._function(self._obs.unflatten(obs))
            self._missed = obs.copy(), applied.copy()

    def copy(self) -> Baseline:
        """Returns one in the same state."""
        return deepcopy(self, {id(space): space for space in (self._obs, self._action)})


def checked_action(
    value: Any, space: FlatSpace, source: str, may_be_nan: bool = False
) -> np.ndarray:
    """Flattens an action of the user's, and names `source` if it cannot be applied."""
    try:
        row = space.flatten(value)
    except InputError as error:
        raise InputError(f"{source} gave no action of the env: {error}") from None
    known = np.where(
        np.isfinite(row) | (not may_be_nan), row, [c.low if c.classes else 0 for c in space.columns]
    )
    if problem := unusable_entry(known, space.names) or space.wrong_class(known):
        raise InputError(f"{source} gave {problem}, which cannot be applied.")
    return row
