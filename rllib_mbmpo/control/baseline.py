"""The controller in service."""

from __future__ import annotations

from copy import copy, deepcopy
from typing import Any

import numpy as np

from rllib_mbmpo.control.bumpless import in_step
from rllib_mbmpo.control.copies import isolated
from rllib_mbmpo.data.buffer import ReplayBuffer
from rllib_mbmpo.data.seeds import seeded_globals
from rllib_mbmpo.data.spaces import FlatSpace, unusable_entry
from rllib_mbmpo.data.window import Window
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.model.forecasting import evenly

SAME_ACTION = 1e-4  # As a share of the action's range. A controller that reads the clock jitters.


class Baseline:
    """The user's `action = baseline(obs)`, on flat rows."""

    def __init__(
        self, given: Any, obs: FlatSpace, action: FlatSpace, is_imagined: bool = False
    ) -> None:
        """Makes a fresh controller from the `given` class, object or function, and resets it.

        If the controller `is_imagined`, the objects that its functions refer to are copied too.
        """
        copied = isolated if is_imagined else deepcopy
        self._obs, self._action = obs, action
        self._missed: tuple[np.ndarray, np.ndarray] | None = None
        try:
            self._function = copied(given() if isinstance(given, type) else given)
        except Exception as error:
            raise InputError(
                "baseline must be a class with no arguments, or a function or an object that can be "
                f"copied with all that it refers to, since it also runs inside the models: {error!r}."
            ) from error
        if callable(reset := getattr(self._function, "reset", None)):
            reset()

    def check_copies(self, readings: np.ndarray) -> None:
        """Refuses a controller whose copies answer differently to one of `readings` [N, O]."""
        ranges = [c.high - c.low if c.bounded else 1.0 for c in self._action.columns]
        for obs in readings:
            answers = []
            for _ in range(2):
                with seeded_globals(0):
                    answers.append(self.copy()(obs))
            if (np.abs(answers[0] - answers[1]) > SAME_ACTION * np.array(ranges)).any():
                raise InputError(
                    "baseline keeps its state where it cannot be copied, such as in a class or a "
                    "module, so running it inside the models would disturb the real controller. "
                    "Give an object that holds its own state."
                )

    def __call__(self, obs: np.ndarray) -> np.ndarray:
        """Maps [O] to an action [A]. After another controller's step, it continues from that action."""
        if self._missed is not None:
            wound = in_step(self._function, *self._missed, (self._obs, self._action))
            self._function, self._missed = self._function if wound is None else wound, None
        return checked_action(self._function(self._obs.unflatten(obs)), self._action, "baseline")

    def stand_by(self, obs: np.ndarray, applied: np.ndarray) -> None:
        """Tells the baseline that another controller has answered `obs` [O] with `applied` [A]."""
        if callable(follow := getattr(self._function, "follow", None)):
            follow(self._obs.unflatten(obs), self._action.unflatten(applied))
        else:
            self._function(self._obs.unflatten(obs))
            self._missed = obs.copy(), applied.copy()

    def answers(self, buffer: ReplayBuffer, rows: np.ndarray, window: Window) -> np.ndarray:
        """Returns what a copy of the baseline would have done at each of `rows`, by episode; [N, A].

        The copy's integral drifts away from the real actions. So for a policy whose `window` shows
        the step before, each answer is the last real action plus the copy's move.
        """
        readings, episodes = buffer.data.obs[rows], buffer.first_rows(rows)
        self.check_copies(readings[[*readings.argmin(0), *readings.argmax(0)]])
        copies = {episode: self.copy() for episode in np.unique(episodes)}
        answers = np.array([copies[e](obs) for e, obs in zip(episodes, readings, strict=True)])
        some = evenly(np.arange(len(rows)), 10)
        has_state = any((self.copy()(readings[n]) != answers[n]).any() for n in some)
        if has_state and window.length > 1:
            ((before, exists),) = buffer.behind(rows, 1)
            drift = buffer.data.action[before] - answers[np.maximum(before - rows[0], 0)]
            is_quantity = np.array([not column.classes for column in window.action])
            answers += drift * is_quantity * (exists & (before >= rows[0]))[:, None]
        return answers

    def copy(self) -> Baseline:
        """Returns an independent baseline in the same state."""
        twin = copy(self)
        twin._function = isolated(self._function)
        return twin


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
