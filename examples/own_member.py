"""Tries a gated network as the ensemble's members."""

import tempfile

from torch import nn

from rllib_mbmpo import Trainer, load_model


class Gated(nn.Module):
    def __init__(self, num_inputs, num_outputs):
        super().__init__()
        self.linear = nn.Linear(num_inputs, num_outputs)
        self.gated = nn.Sequential(nn.Linear(num_inputs, 64), nn.GLU(), nn.Linear(32, num_outputs))

    def forward(self, x):
        return self.linear(x) + self.gated(x)


if __name__ == "__main__":
    with Trainer("Pendulum-v1", dynamics_model={"custom_model": Gated}, seed=0) as trainer:
        trainer.train()
        folder = trainer.save(tempfile.mkdtemp())
    model = load_model(folder, custom_model=Gated)
    print("Speed:", model.predict([-1.0, 0.0, 0.0], [[2.0]]).mean[0, 2])  # The true one is 0.3.
