"""The learned plant as a Gymnasium env."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np
import torch

from rllib_mbmpo.core.seeding import torch_generator
from rllib_mbmpo.core.spaces import FlatSpace, unusable_entry
from rllib_mbmpo.core.torch_modes import own_torch_modes
from rllib_mbmpo.core.trajectories import as_float
from rllib_mbmpo.dynamics.model import LearnedModel
from rllib_mbmpo.errors import InputError


class LearnedEnv(gym.Env[Any, Any]):
    """Runs each episode in one member, with its noise, from a real episode's first observation.

    `reset(options={"obs": ...})` starts from an observation of the caller's. `info["uncertainty"]` is
    how far the members have drifted apart since then, in spreads of the real data.
    """

    def __init__(
        self,
        model: LearnedModel,
        spaces: tuple[FlatSpace, FlatSpace],
        first_observations: np.ndarray,
        horizon: int,
    ) -> None:
        self._model, (self._obs, self._action) = model, spaces
        self._first_observations, self._max_episode_steps = first_observations, horizon
        self.observation_space, self.action_space = self._obs.space, self._action.space
        self._steps: int | None = None

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Draws a member and a start."""
        super().reset(seed=seed)
        if unknown := set(options or {}) - {"obs"}:
            raise InputError(f"The only option is 'obs', not {unknown.pop()!r}.")
        rng = self.np_random
        row = _row(self._obs, options["obs"]) if options else rng.choice(self._first_observations)
        self._member = torch.tensor([rng.integers(self._model.size)])
        self._generator = torch_generator(int(rng.integers(2**31)))
        self._state = self._model.window.start(as_float(row[None, None]))
        self._steps, self._uncertainty = 0, 0.0
        return self._obs.unflatten(row, saturate=True), {}

    @own_torch_modes()
    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Predicts one step."""
        if self._steps is None:
            raise gym.error.ResetNeeded("Call reset() before step().")
        taken, model = as_float(_row(self._action, action)[None, None]), self._model
        noise = model.noise((1, 1, 1), self._generator)
        paths = model.roll_out(self._member, self._state, lambda *_: taken, 1, noise, doubting=True)
        self._state, self._steps = paths.last_estimate, self._steps + 1
        self._uncertainty += paths.uncertainty.item()
        obs = self._obs.unflatten(model.window.latest(paths.states[0, 0, 1]).numpy(), saturate=True)
        ends = bool(paths.terminated), self._steps >= self._max_episode_steps
        return obs, paths.rewards.item(), *ends, {"uncertainty": self._uncertainty}


def _row(space: FlatSpace, value: Any) -> np.ndarray:
    row = space.flatten(value)
    if problem := unusable_entry(row, space.names) or space.wrong_class(row):
        raise InputError(f"The learned env cannot go on from {problem}.")
    return row
