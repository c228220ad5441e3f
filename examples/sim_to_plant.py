"""Learns on draws of a simulator's uncertain constants, and then on the one real pendulum.

python examples/sim_to_plant.py
"""

import tempfile

import gymnasium as gym
import numpy as np

from rllib_mbmpo import Trainer


class Pendulum(gym.Wrapper):
    def __init__(self, mass=1.0, length=1.0, motor=1.0, friction=0.0):
        super().__init__(gym.make("Pendulum-v1"))
        self.unwrapped.m, self.unwrapped.l = mass / abs(motor), length
        self.sign, self.friction = np.sign(motor), friction

    def step(self, action):
        self.unwrapped.state[1] *= 1 - self.friction
        return self.env.step(self.sign * action)


if __name__ == "__main__":
    draws = np.random.default_rng(0).uniform(0.8, 1.2, (8, 2)).tolist()
    units = {
        f"draw {i}": {"mass": mass, "length": length} for i, (mass, length) in enumerate(draws)
    }
    with Trainer(Pendulum, units=units, seed=0) as simulated:
        for _ in range(3):
            simulated.train()
        folder = simulated.save(tempfile.mkdtemp())
    plant = {"plant": {"mass": 0.7, "friction": 0.02}}
    with Trainer.load(folder, Pendulum, units=plant, horizon=50, train_batch_size=50) as real:
        print(real.train()["units"]["plant"])
        print("Deploy with load_policy(folder, unit='plant'):", real.save(folder))
