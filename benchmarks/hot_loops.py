"""Times the hot loops with the default settings, against oneDNN's speed on a large float32 product.

python -m benchmarks.hot_loops halfcheetah [--gpu]
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable
from statistics import median
from unittest.mock import patch

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.tasks import TASKS
from rllib_mbmpo import Trainer
from rllib_mbmpo.nets import kernels

SEEDS = range(3)


def seconds(function: Callable[[], object]) -> float:
    """Returns the time of a call."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def peak() -> float:
    """Returns oneDNN's FLOP/s on a 1024 x 1024 product."""
    square = torch.randn(1024, 1024).to_mkldnn()
    times = [seconds(lambda: torch.nn.functional.linear(square, square)) for _ in range(5)]
    return 2 * 1024**3 / min(times)


def operations(function: Callable[[], object]) -> int:
    """Counts those of its products, which torch sees only where it works them out itself."""
    with (
        patch.object(kernels, "serves", lambda *_: False),
        FlopCounterMode(display=False) as counter,
    ):
        function()
    return counter.get_total_flops()


def hot_loops(task: str, seed: int, gpus: int) -> dict[str, tuple[Callable[[], object], int]]:
    """Returns each loop after 2,000 real steps, and how often to time it."""
    given = {"num_gpus": gpus, "num_cpus_for_main_process": 1, "journal": False}
    trainer = Trainer(TASKS[task].make, seed=seed, max_real_steps=2_000, **given)
    while not trainer.train()["done"]:
        pass
    loop = trainer._loop
    steps, sampled = loop.log.meta_steps, loop.imagine_adapted(0)
    assert steps
    return {
        "imagination": (lambda: loop.imagine_adapted(0).returns.cpu(), 15),
        "update": (lambda: steps.update(sampled, 0), 25),
        "fit": (loop.agent.fit_ensemble, 3),
    }


def main() -> None:
    """Prints a line per loop, with medians over the seeds."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--gpu", action="store_true", help="The peak is still the CPU's.")
    args = parser.parse_args()
    torch.set_num_threads(1)
    found = defaultdict(list)
    for seed in SEEDS:
        for name, (function, repeats) in hot_loops(args.task, seed, int(args.gpu)).items():
            count, most = operations(function), peak()
            taken = median(seconds(function) for _ in range(repeats))
            found[name].append((taken, count, count / taken / most, most))
    for name, rows in found.items():
        taken, count, share, most = map(median, zip(*rows, strict=True))
        print(
            f"{name}: {count / 1e9:.2f} GFLOP in {taken * 1e3:.1f} ms, "
            f"{share:.0%} of {most / 1e9:.0f} GFLOP/s"
        )


if __name__ == "__main__":
    main()
