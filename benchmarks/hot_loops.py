"""Times the hot loops with the default settings, and compares them with the matmul peak.

python -m benchmarks.hot_loops pendulum [--threads 2] [--gpu]
"""

import argparse
import time
from collections.abc import Callable

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.tasks import TASKS
from rllib_mbmpo import Trainer


def seconds(function: Callable[[], object], repeats: int) -> float:
    """Returns the median time of a call."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return sorted(times)[repeats // 2]


def main() -> None:
    """Prints a line per loop."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--gpu", action="store_true", help="The peak is still the CPU's.")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    square = torch.randn(1024, 1024)
    peak = 2 * 1024**3 / seconds(lambda: square @ square, 15)
    print(f"matmul peak: {peak / 1e9:.0f} GFLOP/s")

    trainer = Trainer(TASKS[args.task].make, seed=0, train_batch_size=1000, num_gpus=int(args.gpu))
    loop = trainer._loop
    list(loop.collect())
    loop.fit_ensemble()
    last = loop.agent.settings.meta.num_maml_steps - 1  # This one always adapts, the first never.
    agent, plain, adapted = loop.agent, loop.imagine_and_adapt(0), loop.imagine_and_adapt(last)
    loops = {
        "plain update": (lambda: agent.meta_update(plain), 31),
        "second-order update": (lambda: agent.meta_update(adapted), 31),
        "model fit": (lambda: agent.fit_models(loop.runners.simulator.known), 3),
        "imagination": (lambda: loop.imagine_and_adapt(0).returns.cpu(), 31),
    }
    for name, (function, repeats) in loops.items():
        with FlopCounterMode(display=False) as counter:
            function()
        taken = seconds(function, repeats)
        print(
            f"{name}: {taken * 1e3:.1f} ms, {counter.get_total_flops() / taken / peak:.0%} of peak"
        )


if __name__ == "__main__":
    main()
