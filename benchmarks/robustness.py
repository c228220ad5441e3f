"""Does the meta-learning earn its cost when the models are wrong? The paper's experiment.

    python -m benchmarks.robustness

In every iteration, each member's predicted Pendulum observation gets a bias of its own, drawn from
[0, bias] per entry, and Gaussian noise at every step. Both are in spreads of one step's change.
"""

import argparse
import time
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor

from benchmarks.learning import ROOT, acting, write_curve
from benchmarks.tasks import TASKS, judge
from rllib_mbmpo import Trainer
from rllib_mbmpo.model.ensemble import Ensemble
from rllib_mbmpo.nets.networks import Layers

NOISE = 0.1
ITERATIONS = 7
METHODS = {
    "mbmpo-no-adaptation": {"inner_adaptation_steps": 0},
    "mbmpo": {},
}


class Biased(Ensemble):
    """Fitting is untouched, since only rollouts choose members by their numbers."""

    bias: Tensor

    def members(self, indices: Tensor | None = None) -> Layers:
        """Shifts each chosen member's last layer."""
        *hidden, (matrix, offset) = super().members(indices)
        return [*hidden, (matrix, offset if indices is None else offset + self.bias[indices])]

    def next_obs(self, outputs: Tensor, state: Tensor, noise: Tensor | None = None) -> Tensor:
        """Adds the noise of each step."""
        return super().next_obs(outputs + NOISE * torch.randn_like(outputs), state, noise)


def run(bias: float, method: str, seed: int) -> list[dict[str, float]]:
    """Returns one learning curve."""
    task, rows, seconds = TASKS["pendulum"], [], 0.0
    trainer = Trainer(task.make, seed=seed, **METHODS[method])
    generator = torch.Generator().manual_seed(seed)
    torch.manual_seed(seed)
    for _ in range(ITERATIONS):
        ensemble = trainer._run.held.state.dynamics.ensemble
        ensemble.__class__ = Biased
        shape = (ensemble.size, 1, ensemble.network.sizes[-1])
        ensemble.bias = bias * torch.rand(shape, generator=generator)
        ensemble.bias[..., ensemble.num_quantities :] = 0.0
        start = time.process_time()
        steps = trainer.train()["num_env_steps_sampled_lifetime"]
        seconds += time.process_time() - start
        score = round(judge(task.make(), acting(trainer)), 2)
        rows.append({"real_steps": steps, "cpu_seconds": round(seconds, 2), "return": score})
    return rows


def main() -> None:
    """Compares mean returns over the last three iterations, seed by seed. Finished runs are kept."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bias", type=float, default=0.25)
    parser.add_argument("--seeds", default="0,1,2,3,4,5,6,7,8,9")
    parser.add_argument("--methods", default=",".join(METHODS))
    parser.add_argument("--out", type=Path, default=ROOT / "results")
    args = parser.parse_args()
    torch.set_num_threads(1)
    first = None
    for method in args.methods.split(","):
        curves = []
        for seed in map(int, args.seeds.split(",")):
            path = args.out / f"pendulum-bias-{args.bias}" / f"{method}-{seed}.csv"
            if not path.exists():
                write_curve(path, run(args.bias, method, seed))
            curves.append(pd.read_csv(path))
        scores = torch.tensor([curve["return"][-3:].mean() for curve in curves])
        seconds = sum(curve["cpu_seconds"].iloc[-1] for curve in curves) / len(curves)
        first = scores if first is None else first
        gains = (scores - first)[torch.randint(len(scores), (10_000, len(scores)))].mean(1)
        low, high = gains.quantile(gains.new_tensor([0.025, 0.975]))
        print(
            f"{method}: {scores.round().int().tolist()}, mean {scores.mean():.0f}, {seconds:.1f} s; "
            f"gain over the first {(scores - first).mean():.0f} (95%: {low:.0f} to {high:.0f})",
            flush=True,
        )


if __name__ == "__main__":
    main()
