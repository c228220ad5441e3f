"""Tries a small tanh network as the policy and the critic."""

import tempfile

from torch import nn

from rllib_mbmpo import Trainer, load_policy


class Small(nn.Sequential):
    def __init__(self, num_inputs, num_outputs):
        super().__init__(nn.Linear(num_inputs, 32), nn.Tanh(), nn.Linear(32, num_outputs))


if __name__ == "__main__":
    with Trainer("CartPole-v1", model={"custom_model": Small}, seed=0) as trainer:
        trainer.train()
        print("Return:", trainer.evaluate()["env_runners"]["episode_return_mean"])
        folder = trainer.save(tempfile.mkdtemp())
    print("Action:", load_policy(folder, custom_model=Small)([0.0, 0.0, 0.1, 1.0]))
