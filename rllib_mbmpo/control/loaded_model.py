"""The learned plant of a checkpoint, in the env's own units: as forecasts, and as an env."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.control.linear import state_space
from rllib_mbmpo.data.entries import indices_of
from rllib_mbmpo.data.episodes import as_float
from rllib_mbmpo.data.seeds import torch_generator
from rllib_mbmpo.data.spaces import FlatSpace, unusable_entry
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.model import bands
from rllib_mbmpo.model.learned_model import LearnedModel
from rllib_mbmpo.nets.modes import own_torch_modes

if TYPE_CHECKING:
    from scipy.signal import StateSpace

MAX_STEPS_AHEAD = 10_000
FILTERED_STEPS = 10
MAX_PREDICTED_VALUES = 10**8


class LearnedEnv(gym.Env[Any, Any]):
    """Runs each episode in one member, with its noise, from a real episode's first observation.

    `reset(options={"obs": ...})` starts from an observation of the caller's. `info["uncertainty"]` is
    how far the members have drifted apart since then, in standard deviations of the real data.
    """

    def __init__(
        self,
        model: LearnedModel,
        spaces: tuple[FlatSpace, FlatSpace],
        first_observations: np.ndarray,
        horizon: int,
        code: Tensor,
    ) -> None:
        self._model, (self._obs, self._action), self._code = model, spaces, code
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
        window = self._model.window
        self._state = window.with_code(window.start(as_float(row[None, None])), self._code)
        self._steps, self._uncertainty = 0, 0.0
        return self._obs.unflatten(row, saturate=True), {}

    @own_torch_modes()
    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Predicts one step."""
        if self._steps is None:
            raise gym.error.ResetNeeded("Call reset() before step().")
        taken, model = as_float(_row(self._action, action)[None, None]), self._model
        noise = model.ensemble.noise((1, 1, 1), self._generator)
        reached = model.ensemble.next_obs(
            model.ensemble.outputs_of_all(self._state[0], taken[0]), self._state[0]
        )
        own, other = reached[self._member], reached[(self._member + 1) % model.size]
        apart = model.ensemble.difference(own, other) / model.ensemble.obs_stds()
        self._uncertainty += apart.square().mean().sqrt().item()
        paths = model.roll_out(self._state, lambda *_: taken, 1, noise, members=self._member)
        self._state, self._steps = paths.states[:, :, 1], self._steps + 1
        obs = self._obs.unflatten(model.window.latest(paths.states[0, 0, 1]).numpy(), saturate=True)
        ends = bool(paths.terminated), self._steps >= self._max_episode_steps
        return obs, paths.rewards.item(), *ends, {"uncertainty": self._uncertainty}


def _row(space: FlatSpace, value: Any) -> np.ndarray:
    row = space.flatten(value)
    if problem := unusable_entry(row, space.names) or space.wrong_class(row):
        raise InputError(f"The learned env cannot go on from {problem}.")
    return row


@dataclass(frozen=True)
class Band:
    """A forecast. Each field holds the H observations after H actions, or N such batches.

    Attributes:
        mean: The expected observation; of a category, the likeliest class.
        low: The band's lower end. It may pass the space's bounds, as the plant may.
        high: The band's upper end.
    """

    mean: Any
    low: Any
    high: Any


class LoadedModel:
    """Predicts with calibrated bands, and stands in for the plant.

    Attributes:
        observation_space: The space of the observations that the model takes and predicts.
        action_space: The space of the actions that it takes.
    """

    def __init__(
        self,
        model: LearnedModel,
        spaces: tuple[FlatSpace, FlatSpace],
        residuals: Tensor,
        first_observations: np.ndarray,
        horizon: int,
        code: Tensor,
        period: float,
    ) -> None:
        self._model, (self._obs, self._action), self._residuals = model, spaces, residuals
        self._code, self._period = code, period
        self._first_observations, self._horizon = first_observations, horizon
        self.observation_space, self.action_space = self._obs.space, self._action.space

    @own_torch_modes()
    def predict(
        self, obs: Any, actions: Any, level: float = 0.9, past: Any = None, exogenous: Any = None
    ) -> Band:
        """Predicts the observation after each action.

        Args:
            obs: One observation, or a batch of N.
            actions: H actions, with that axis in front of each array; for a batch, axes N and H.
            level: The share of real values that the band should hold, entry by entry.
            past: `(observations, actions)` of the steps before `obs`, oldest first, laid out like
                `actions`. A model with a history needs them. Without, `obs` is taken for an
                episode's first.
            exogenous: A forecast of the exogenous entries after each action: an array [H, X] in the
                order of the observation, or a dict or DataFrame of H values by name. For a batch it
                may have the axis N in front. Entries without a forecast keep their value.

        Raises:
            InputError: A shape is wrong, a value is NaN, or there are over 10,000 actions.
        """
        if isinstance(level, bool) or not isinstance(level, Real) or not 0 < level < 1:
            raise InputError(f"level must be a number between 0 and 1, but is {level!r}.")
        count = self._obs.batch_size(obs)
        latest = _finite(self._obs.flatten(obs, count), self._obs, "obs").reshape(
            -1, len(self._obs.names)
        )
        plan = _series(self._action, actions, count, "actions")
        if not 0 < plan.shape[1] <= MAX_STEPS_AHEAD or not len(plan):
            raise InputError(
                f"predict takes 1 to {MAX_STEPS_AHEAD:,} actions for each of one or more "
                f"observations, but got {plan.shape[1]:,} for {len(plan):,}."
            )
        if (values := latest.numel() * plan.shape[1]) > MAX_PREDICTED_VALUES:
            raise InputError(
                f"{values:,} predicted values pass the limit of {MAX_PREDICTED_VALUES:,}."
            )
        known = None if exogenous is None else self._exogenous(exogenous, latest, plan.shape[1])
        predicted = bands.forecast(self._model, self._state(latest, past, count), plan, known)
        low, high = bands.band(self._model, predicted, self._residuals, float(level))
        is_whole = torch.tensor([column.integer for column in self._model.window.obs])
        ends = torch.where(is_whole, low.floor(), low), torch.where(is_whole, high.ceil(), high)
        rows = [(x[0] if count is None else x).numpy() for x in (predicted.mean, *ends)]
        return Band(*(self._obs.unflatten(part, saturate=True) for part in rows))

    def _exogenous(self, given: Any, latest: Tensor, length: int) -> Tensor:
        """Returns the exogenous entries after each step, [N, H, X]."""
        entries, whole = self._model.window.exogenous, latest[:, None].repeat(1, length, 1).numpy()
        if not entries:
            raise InputError("exogenous gives a forecast, but the run has no exogenous entries.")
        if hasattr(given, "keys"):
            named = [*given.keys()]
            parts = [
                ([i], np.asarray(given[k], float)[..., None])
                for k, i in zip(named, indices_of("exogenous", named, self._obs), strict=True)
            ]
        else:
            values = np.asarray(given, float)
            is_flat = len(entries) == 1 and values.shape in ((length,), (len(latest), length))
            parts = [(entries, values[..., None] if is_flat else values)]
        for columns, values in parts:
            if columns[0] not in entries:
                raise InputError(
                    f"exogenous names {self._obs.names[columns[0]]}, which the run predicts itself."
                )
            if values.shape not in ((length, len(columns)), (len(latest), length, len(columns))):
                names = ", ".join(self._obs.names[column] for column in columns)
                raise InputError(
                    f"exogenous must have {length} steps of {names}, one after each action, "
                    f"but has the shape {values.shape}."
                )
            whole[..., columns] = values
        return _finite(whole, self._obs, "exogenous")[..., entries]

    def _state(self, latest: Tensor, past: Any, count: int | None) -> Tensor:
        window, ensemble = self._model.window, self._model.ensemble
        if past is None:
            return window.with_code(window.start(latest), self._code)
        if not isinstance(past, tuple | list) or len(past) != 2:
            raise InputError(f"past must be (observations, actions), but is {past!r:.200}.")
        seen = _series(self._obs, past[0], count, "past observations")
        taken = _series(self._action, past[1], count, "past actions")
        if seen.shape[1] != taken.shape[1]:
            raise InputError(
                f"past has {seen.shape[1]} observation(s) and {taken.shape[1]} action(s). Give each "
                "earlier observation, without obs itself, and the action that was taken there."
            )
        kept = max(window.length - 1, FILTERED_STEPS)
        seen, taken = torch.cat([seen[:, -kept:], latest[:, None]], dim=1), taken[:, -kept:]
        first = taken[:, 0] if taken.shape[1] else None
        state = window.with_code(window.start(seen[:, 0], first), self._code)
        for action, reading in zip(taken.unbind(1), seen[:, 1:].unbind(1), strict=True):
            outputs = ensemble.outputs_of_all(state, action)
            expected = ensemble.mean_obs(ensemble.next_obs(outputs, state))
            reward = ensemble.reward(ensemble.outcome_part(outputs)).mean(0)
            state = window.shift(state, action, reward, expected.lerp(reading, ensemble.gain))
        return state

    @own_torch_modes()
    def linearize(self, obs: Any, action: Any) -> StateSpace:
        """Returns the linear system of deviations from a plant that has been resting at `obs`.

        Its inputs are the action's quantities and then the measured disturbances: the exogenous
        entries that are no set points. Its outputs are the other quantities of the observation.
        `dt` is the period of the logs, or else 1.

        Args:
            obs: One observation.
            action: The action that is held there.

        Raises:
            InputError: The observation or the action has only categories.
        """
        from scipy.signal import StateSpace

        window = self._model.window
        if not window.readings or all(column.classes for column in window.action):
            raise InputError("linearize needs a reading and an action that are not categories.")
        seen = _finite(self._obs.flatten(obs), self._obs, "obs")[None]
        held = _finite(self._action.flatten(action), self._action, "action")[None]
        state = window.with_code(window.start(seen), self._code)
        for _ in range(window.lookback):
            state = window.shift(state, held, torch.zeros(1), seen)
        return StateSpace(*state_space(self._model.ensemble, state, held), dt=self._period or 1.0)

    def as_env(self) -> LearnedEnv:
        """Returns the learned plant as a Gymnasium env, with the learned reward and termination."""
        spaces = (self._obs, self._action)
        return LearnedEnv(self._model, spaces, self._first_observations, self._horizon, self._code)


def _series(space: FlatSpace, value: Any, count: int | None, label: str) -> Tensor:
    """Flattens a sequence of values, or `count` such sequences, to [N, steps, C]."""
    shape, batch = space.leading_shape(value), () if count is None else (count,)
    if len(shape) <= len(batch) or shape[: len(batch)] != batch:
        wanted = (
            "(steps, ...)" if count is None else f"({count}, steps, ...) for {count} observations"
        )
        raise InputError(f"{label} must have the shape {wanted}, but have {shape}.")
    lead = shape[: len(batch) + 1]
    rows = _finite(space.flatten(value, lead), space, label)
    return rows[None] if count is None else rows


def _finite(rows: np.ndarray, space: FlatSpace, label: str) -> Tensor:
    if problem := unusable_entry(rows, space.names) or space.wrong_class(rows):
        raise InputError(f"{label} cannot be predicted from: {problem}.")
    return as_float(rows)
