"""Times the hot loops with the default settings, and compares them with the matmul peak.

    python -m benchmarks.hot_loops pendulum [--threads 2] [--gpu]

The peak is that of torch's plain float32 product, taken just before each loop. The second share is of
the quickest product that we use, which on most CPUs is the same.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable
from statistics import median

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.tasks import TASKS
from rllib_mbmpo import Trainer
from rllib_mbmpo.nets.modes import LARGE, for_products

SEEDS = range(5)


def seconds(function: Callable[[], object]) -> float:
    """Returns the time of a call."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def peaks() -> tuple[float, float]:
    """Returns the FLOP/s of a 1024 x 1024 product: torch's plain one, and our quickest."""
    square = torch.randn(1024, 1024)
    plain = min(seconds(lambda: square @ square) for _ in range(2))
    with for_products(LARGE):
        quickest = min(seconds(lambda: square @ square) for _ in range(2))
    return 2 * 1024**3 / plain, 2 * 1024**3 / quickest


def hot_loops(task: str, seed: int, gpus: int) -> dict[str, tuple[Callable[[], object], int]]:
    """Returns each loop on 1,000 stored steps, and how often to time it."""
    loop = Trainer(TASKS[task].make, seed=seed, train_batch_size=1000, num_gpus=gpus)._loop
    list(loop.collect())
    loop.fit_ensemble()
    agent, steps, sampled = loop.agent, loop.log.meta_steps, loop.imagine_adapted(0)
    assert steps
    return {
        "update": (lambda: steps.update(sampled, 0), 25),
        "model fit": (lambda: agent.fit_models(loop.runners.simulator.known), 1),
        "imagination": (lambda: loop.imagine_adapted(0).returns.cpu(), 15),
    }


def main() -> None:
    """Prints a line per loop, with medians over the seeds."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--gpu", action="store_true", help="The peak is still the CPU's.")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    found = defaultdict(list)
    for seed in SEEDS:
        for name, (function, repeats) in hot_loops(args.task, seed, int(args.gpu)).items():
            with FlopCounterMode(display=False) as counter:
                function()
            plain, quickest = peaks()
            taken = median(seconds(function) for _ in range(repeats))
            rate = counter.get_total_flops() / taken
            found[name].append((taken, rate / plain, rate / quickest, plain, quickest))
    for name, rows in found.items():
        taken, of_plain, of_quickest, plain, quickest = map(median, zip(*rows, strict=True))
        print(
            f"{name}: {taken * 1e3:.1f} ms, {of_plain:.0%} of {plain / 1e9:.0f} GFLOP/s, "
            f"{of_quickest:.0%} of {quickest / 1e9:.0f}"
        )


if __name__ == "__main__":
    main()
