"""From a historian's file to a guarded policy, on a small jacketed reactor. See docs/real-plant.md."""

from datetime import datetime, timedelta
from pathlib import Path

import gymnasium as gym
import numpy as np

NAMES = ["product", "temperature", "target"]
STEP_S, HOTTEST = 30, 352.0


class Reactor(gym.Env):
    """Heat speeds up a reaction, which gives off more heat. The jacket's temperature is the action."""

    observation_space = gym.spaces.Box(
        np.array([0, 250, 0.0]), np.array([1, 500, 1.0]), dtype=float
    )
    action_space = gym.spaces.Box(320.0, 350.0, (1,), float)
    _max_episode_steps = 100

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.product, self.kelvin = 0.5, self.np_random.uniform(339, 341)
        self.target = self.np_random.uniform(0.42, 0.62)
        return self._readings(), {}

    def step(self, action):
        for _ in range(10):
            made = 0.02 * np.exp(0.06 * (self.kelvin - 340)) * (1 - self.product)
            self.product += made - 0.02 * self.product
            self.kelvin += 15 * made + 0.03 * (action[0] - self.kelvin)
        self.kelvin += 0.05 * self.np_random.normal()
        gain = -100 * abs(self.product - self.target)
        if self.np_random.random() < 0.03:
            self.target = self.np_random.uniform(0.42, 0.62)
        return self._readings(), gain, False, False, {}

    def _readings(self):
        return np.array([self.product, self.kelvin, self.target])


def reward(obs, action, next_obs):
    return -100 * np.abs(next_obs[:, 0] - obs[:, 2])


class InService:
    """A cautious PI controller."""

    bias = 335.0

    def reset(self):
        self.bias = 335.0

    def __call__(self, obs):
        error = obs[2] - obs[0]
        self.bias = np.clip(self.bias + 5 * error, 320, 350)
        return np.clip([self.bias + 25 * error], 320, 350)


def write_history(path, steps=1_500):
    """Writes what a historian would export: tags, times, and now and then a dead reading."""
    plant, controller, now = Reactor(), InService(), datetime(2026, 5, 18, 6)
    obs, _ = plant.reset(seed=0)
    lines = ["R-201 trend", "Time,AI-201.PV,TI-202.PV [K],AIC-201.SP,TIC-203.OP [K]"]
    for step in range(steps):
        action = controller(obs)
        kelvin = "Bad" if step % 400 == 399 else f"{obs[1]:.2f}"
        lines.append(f"{now},{obs[0]:.4f},{kelvin},{obs[2]:.4f},{action[0]:.2f}")
        obs, now = plant.step(action)[0], now + timedelta(seconds=STEP_S)
    Path(path).write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    write_history("history.csv")
