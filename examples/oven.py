"""An oven, the PI controller that runs it, and the way from there to a guarded policy.

python examples/oven.py
"""

import tempfile

import gymnasium as gym
import numpy as np

from rllib_mbmpo import Trainer, load_policy

HOTTEST, LARGEST_MOVE = 62.0, 5.0
SETTINGS = {
    "obs_names": ["temperature", "setpoint"],
    "action_names": ["power"],
    "track": {"temperature": "setpoint"},
    "limits": {"temperature": (None, HOTTEST)},
    "max_action_change": LARGEST_MOVE,
}


class Oven(gym.Env):
    """A heater warms a block, and a probe follows the block. The set point moves every 100 steps."""

    observation_space = gym.spaces.Box(0, np.array([150, 100]), dtype=np.float64)
    action_space = gym.spaces.Box(0, 100, (1,), np.float64)
    _max_episode_steps = 200

    def __init__(self, gain=0.7, ambient=20.0, dead_time=0):
        self.gain, self.ambient, self.dead_time = gain, ambient, dead_time

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.block = self.probe = self.np_random.uniform(30, 50)
        self.queue = [(self.block - self.ambient) / self.gain] * self.dead_time
        self.fixed, self.clock = (options or {}).get("setpoint"), 0
        return self.read(), {}

    def step(self, action):
        self.queue.append(action[0])
        self.block += (self.gain * self.queue.pop(0) + self.ambient - self.block) / 25
        self.probe += (self.block - self.probe) / 5
        self.clock, before = self.clock + 1, self.wanted
        obs = self.read()
        return obs, -abs(obs[0] - before), False, False, {}

    def read(self):
        if self.clock % 100 == 0:
            self.wanted = self.fixed or self.np_random.uniform(35, 58)
        return np.array([self.np_random.normal(self.probe, 0.05), self.wanted])


class PI:
    """Has the SIMC tuning for the nominal oven with `dead_time`."""

    def __init__(self, dead_time=0):
        delay = dead_time + 2.5
        self.slope = 27.5 / 0.7 / (delay + max(6, delay))
        self.reset()

    def reset(self):
        self.bias, self.power = 0.0, None

    def __call__(self, obs):
        low, high = (
            (0, 100)
            if self.power is None
            else (self.power - LARGEST_MOVE, self.power + LARGEST_MOVE)
        )
        self.power = min(max(self.bias + self.slope * (obs[1] - obs[0]), low, 0), high, 100)
        self.bias += (self.power - self.bias) / 27.5
        return np.array([self.power])


def serve(controller, oven, steps=1000, seed=1000, setpoint=None):
    """Returns the true temperature after each step, and the set point before it."""
    controller.reset()
    obs, rows = oven.reset(seed=seed, options={"setpoint": setpoint})[0], []
    for _ in range(steps):
        wanted, obs = obs[1], oven.step(controller(obs))[0]
        rows.append((oven.probe, wanted))
    return np.transpose(rows)


if __name__ == "__main__":
    with Trainer(Oven, baseline=PI(), max_real_steps=1400, seed=0, **SETTINGS) as trainer:
        while not (result := trainer.train())["done"]:
            pass
        folder = trainer.save(tempfile.mkdtemp())
    print("Verdict:", result["baseline"])
    for name, controller in [("PI", PI()), ("Policy", load_policy(folder, fallback=PI()))]:
        celsius, wanted = serve(controller, Oven(ambient=25.0))
        print(f"{name} in a warmer room: mean error {np.abs(celsius - wanted)[100:].mean():.2f}")
