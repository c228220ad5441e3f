"""The controller in service, and the policy's gradual takeover from it."""

from __future__ import annotations

from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.control.bumpless import in_step
from rllib_mbmpo.control.controllers import Draws
from rllib_mbmpo.core.spaces import FlatSpace, unusable_entry
from rllib_mbmpo.core.torch_modes import own_torch_modes
from rllib_mbmpo.core.trajectories import as_float
from rllib_mbmpo.dynamics.model import LearnedModel
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.maml.policy import Policy

PERTURBATION = 0.08  # Of half the action's range.
RANDOM_CLASS_SHARE = 0.1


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


class TakeoverController:
    """Moves `share` of the way from the baseline's action to the policy's, and perturbs that gently.

    Where `model` sees a limit about to be crossed, the baseline acts alone.
    """

    @own_torch_modes()
    def __init__(
        self,
        baseline: Baseline,
        policy: Policy,
        share: float,
        model: LearnedModel | None,
        seed: int,
    ) -> None:
        self.window, self.baseline, self._policy = policy.window, baseline, policy
        self._share, self._model, self._draws = share, model, Draws(policy.head, seed, 0.0)
        columns = self.window.action
        self._is_category = torch.tensor([bool(column.classes) for column in columns])
        radii = [(c.high - c.low) / 2 if c.bounded else 1.0 for c in columns]
        self._spreads = torch.tensor(
            [min(PERTURBATION * r, c.max_change / 3) for r, c in zip(radii, columns, strict=True)]
        )
        self._coins = np.random.default_rng(seed)

    @torch.no_grad()
    def act(self, state: Tensor, step: int) -> Tensor:
        """Asks or informs the baseline at every step, so that its own state keeps up."""
        head, last = self._policy.head, self.window.last_action(state)
        obs = self.window.latest(state)[0].numpy()
        usual = as_float(self.baseline(obs))[None] if self._share < 1 else None
        action = self._policy(state) if self._share or usual is None else usual
        if self._share:
            is_own, other = self._coins.random() < self._share, action if usual is None else usual
            action = torch.where(
                self._is_category, action if is_own else other, other.lerp(action, self._share)
            )
        noise = self._draws.at(step)
        nudge = head.in_column_order(
            head.sample(torch.zeros_like(noise), noise.new_zeros(()), noise)
        )
        chance = head.to_env(head.uniform(noise, self.window.forbidden(state)))
        is_random = self._coins.random() < RANDOM_CLASS_SHARE
        nudged = action + self._spreads * nudge.clamp(-2, 2)
        action = torch.where(self._is_category, chance if is_random else action, nudged)
        action = head.limited(action, last)
        if self._model is not None and self._model.about_to_cross(state, action).any():
            return head.limited(
                as_float(self.baseline(obs))[None] if usual is None else usual, last
            )
        if usual is None:
            self.baseline.stand_by(obs, action[0].numpy())
        return action
