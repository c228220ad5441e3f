"""Starts from a textbook pendulum whose constants are 30% off. The members learn the rest."""

import numpy as np
import torch

from rllib_mbmpo import Trainer

GRAVITY, MOTOR, SECONDS = 10.5, 3.9, 0.05  # The true ones are 15 and 3.


def physics(obs, action):
    cosine, sine, speed = obs.unbind(1)
    speed = speed + SECONDS * (GRAVITY * sine + MOTOR * action[:, 0])
    angle = torch.atan2(sine, cosine) + SECONDS * speed
    return torch.stack([angle.cos(), angle.sin(), speed], dim=1)


def reward(obs, action, next_obs):
    angle = np.arctan2(obs[:, 1], obs[:, 0])
    return -(angle**2) - 0.1 * obs[:, 2] ** 2 - 0.001 * action[:, 0] ** 2


if __name__ == "__main__":
    with Trainer("Pendulum-v1", dynamics_fn=physics, reward_fn=reward, seed=0) as trainer:
        trainer.train()
        print("Return:", trainer.evaluate()["env_runners"]["episode_return_mean"])
