"""Trains on an env of your own: a water tank whose level should follow a set point."""

import gymnasium as gym
import numpy as np

from rllib_mbmpo import Trainer, check_env


class Tank(gym.Env):
    observation_space = gym.spaces.Box(0.0, 2.0, (2,))  # The level and the set point, in metres.
    action_space = gym.spaces.Box(0.0, 100.0, (1,))  # The valve, in percent.

    def __init__(self, outflow=0.08):
        self.outflow = outflow

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.target = self.np_random.uniform(0.3, 1.7, 2)
        return np.float32([self.level, self.target]), {}

    def step(self, action):
        change = 0.002 * action[0] - self.outflow * np.sqrt(self.level)
        self.level = np.clip(self.level + change, 0.0, 2.0)
        reward = -abs(self.level - self.target)
        return np.float32([self.level, self.target]), reward, False, False, {}


if __name__ == "__main__":
    check_env(Tank, horizon=40)
    trainer = Trainer(Tank, env_config={"outflow": 0.1}, horizon=40, seed=0)
    for _ in range(2):
        result = trainer.train()
        score = trainer.evaluate()["env_runners"]["episode_return_mean"]
        print(f"{result['num_env_steps_sampled_lifetime']} real steps: return {score:.2f}")
    print("Valve at 0.5 m, for 1.5 m:", trainer.act([0.5, 1.5], explore=False))
