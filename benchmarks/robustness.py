"""Does the meta-learning earn its cost when the models are wrong? The paper's experiment.

    python -m benchmarks.robustness

In every iteration, each member's predicted Pendulum observation gets a bias of its own, drawn from
[0, bias] per entry, and Gaussian noise at every step. Both are in spreads of one step's change.
"""

import argparse
import time
from statistics import fmean

import torch
from torch import Tensor

from benchmarks.learning import ROOT, SEEDS, acting, write_curve
from benchmarks.tasks import TASKS, judge
from rllib_mbmpo import Trainer
from rllib_mbmpo.dynamics.ensemble import Ensemble

NOISE = 0.1
ITERATIONS = 7


class Biased(Ensemble):
    """Fitting is untouched. Imagination has one task per member, in the members' order."""

    bias: Tensor

    def next_obs(self, outputs: Tensor, state: Tensor, noise: Tensor | None = None) -> Tensor:
        """Distorts the standardised change."""
        distortion = self.bias + NOISE * torch.randn_like(outputs)
        return super().next_obs(outputs + distortion, state, noise)


def run(bias: float, inner_steps: int, seed: int) -> list[dict[str, float]]:
    """Returns one learning curve."""
    task = TASKS["pendulum"]
    trainer = Trainer(task.make, inner_adaptation_steps=inner_steps, seed=seed)
    ensemble, rows, seconds = trainer._loop.agent.ensemble, [], 0.0
    ensemble.__class__ = Biased
    for _ in range(ITERATIONS):
        ensemble.bias = bias * torch.rand(ensemble.size, 1, ensemble.network.sizes[-1])
        start = time.process_time()
        steps = trainer.train()["num_env_steps_sampled_lifetime"]
        seconds += time.process_time() - start
        score = round(judge(task.make(), acting(trainer)), 2)
        rows.append({"real_steps": steps, "cpu_seconds": round(seconds, 2), "return": score})
    return rows


def main() -> None:
    """Prints each seed's mean return over the last three iterations. Finished runs are kept."""
    import pandas as pd

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--biases", default="0.5,1.0")
    parser.add_argument("--seeds", default=SEEDS)
    args = parser.parse_args()
    for bias in map(float, args.biases.split(",")):
        for inner_steps, method in [(1, "mbmpo"), (0, "mbmpo-no-adaptation")]:
            scores = []
            for seed in map(int, args.seeds.split(",")):
                path = ROOT / "results" / f"pendulum-bias-{bias}" / f"{method}-{seed}.csv"
                if not path.exists():
                    write_curve(path, run(bias, inner_steps, seed))
                scores.append(round(fmean(pd.read_csv(path)["return"][-3:])))
            print(f"bias {bias}, {method}: {scores}", flush=True)


if __name__ == "__main__":
    main()
