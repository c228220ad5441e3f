"""Example envs: Gymnasium tasks, with their time limits, plus a batched `reward` and `done`.

These functions are optional. Without them, MB-MPO learns the reward and termination too.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

from rllib_mbmpo.errors import require


class _Task(gym.Wrapper[Any, Any, Any, Any]):
    """Makes the Gymnasium env `env_id`, with `config` and `kwargs` as its arguments."""

    env_id: ClassVar[str]

    def __init__(self, config: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(gym.make(self.env_id, **{**(config or {}), **kwargs}))
        self._task: Any = self.env.unwrapped


class CartPoleWrapper(_Task):
    """CartPole-v1."""

    env_id = "CartPole-v1"

    def reward(self, obs: np.ndarray, action: np.ndarray, obs_next: np.ndarray) -> np.ndarray:
        """Pays 1 for every step, the last one included."""
        if self._task._sutton_barto_reward:
            return -self.done(obs_next).astype(np.float32)
        return np.ones(len(obs), dtype=np.float32)

    def done(self, obs_next: np.ndarray) -> np.ndarray:
        """Ends when the cart leaves the track or the pole leans too far."""
        off_track = np.abs(obs_next[:, 0]) > self._task.x_threshold
        return np.asarray(off_track | (np.abs(obs_next[:, 2]) > self._task.theta_threshold_radians))


class PendulumWrapper(_Task):
    """Pendulum-v1."""

    env_id = "Pendulum-v1"

    def reward(self, obs: np.ndarray, action: np.ndarray, obs_next: np.ndarray) -> np.ndarray:
        """Charges each row for its own angle, speed and torque."""
        angle = np.arctan2(obs[:, 1], obs[:, 0])
        torque = np.clip(action[:, 0], -self._task.max_torque, self._task.max_torque)
        return np.asarray(-(angle**2 + 0.1 * obs[:, 2] ** 2 + 0.001 * torque**2))

    def done(self, obs_next: np.ndarray) -> np.ndarray:
        """Never ends by itself."""
        return np.zeros(len(obs_next), dtype=bool)


class _MujocoTask(_Task):
    """A locomotion task. Its reward is learned: it rests on a position that is not observed."""

    def __init__(self, config: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        require("mujoco", "mujoco", self.env_id)
        super().__init__(config, **kwargs)


class HalfCheetahWrapper(_MujocoTask):
    """HalfCheetah-v5."""

    env_id = "HalfCheetah-v5"

    def done(self, obs_next: np.ndarray) -> np.ndarray:
        """Never ends by itself."""
        return np.zeros(len(obs_next), dtype=bool)


class _UprightTask(_MujocoTask):
    """A robot that can fall. Its observation starts with its height and its lean."""

    def _is_healthy(self, obs: np.ndarray) -> np.ndarray:
        upright = _within(obs[:, 1], self._task._healthy_angle_range)
        return np.asarray(upright & _within(obs[:, 0], self._task._healthy_z_range))

    def done(self, obs_next: np.ndarray) -> np.ndarray:
        """Ends when the robot leaves its healthy states: too low, too high or leaning too far."""
        task = self._task
        obs = obs_next if task._exclude_current_positions_from_observation else obs_next[:, 1:]
        return np.asarray(~self._is_healthy(obs) & task._terminate_when_unhealthy)


class HopperWrapper(_UprightTask):
    """Hopper-v5."""

    env_id = "Hopper-v5"

    def _is_healthy(self, obs: np.ndarray) -> np.ndarray:
        bounded = _within(obs[:, 1:], self._task._healthy_state_range).all(axis=1)
        return np.asarray(bounded & super()._is_healthy(obs))


class Walker2dWrapper(_UprightTask):
    """Walker2d-v5."""

    env_id = "Walker2d-v5"


def _within(values: np.ndarray, limits: tuple[float, float]) -> np.ndarray:
    return (limits[0] < values) & (values < limits[1])
