"""What a second core gains, and what two remote learners gain over none at `effort=4`.

    python -m benchmarks.cores [halfcheetah] [--only cores|learners]

Each seed takes its turn both ways, and is timed after its first iteration. Needs two idle cores.
"""

import argparse
import os
from collections import Counter
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import ray

from benchmarks.tasks import TASKS
from rllib_mbmpo import MBMPOConfig, Trainer

SEEDS = range(3)
EFFORT = 4.0


def timed(trainer: Trainer, iterations: int) -> dict[str, float]:
    """Returns an iteration's mean seconds, whole and by phase; and its updates."""
    trainer.train()
    loop, sums = trainer._run, Counter[str]()
    updates = loop.held.state.agent.record.updates
    for _ in range(iterations):
        result = trainer.train()
        sums.update({"seconds": result["time_this_iter_s"], **result["timers"]})
    sums["updates"] = loop.held.state.agent.record.updates - updates
    return {name: value / iterations for name, value in sums.items()}


def on_cores(task: str, count: int, seed: int) -> dict[str, float]:
    """Times five iterations with the defaults."""
    with Trainer(TASKS[task].make, seed=seed, num_cpus_for_main_process=count) as trainer:
        return timed(trainer, 5)


def on_learners(task: str, count: int, seed: int) -> dict[str, float]:
    """Times one iteration. The main process has one thread, and shares the cores with the learners."""
    config = MBMPOConfig().environment(TASKS[task].make).learners(num_learners=count)
    config.training(effort=EFFORT).resources(num_cpus_for_main_process=1)
    algo: Any = config.debugging(seed=seed).build_algo()
    try:
        return timed(algo.trainer, 1)
    finally:
        algo.stop()


def compare(name: str, counts: tuple[int, int], measure: Callable[..., dict[str, float]]) -> None:
    """Prints the medians of both `counts`, and each seed's ratio of their times."""
    found = [[measure(count, seed) for count in counts] for seed in SEEDS]
    for count, runs in zip(counts, zip(*found, strict=True), strict=True):
        medians = (f"{key} {median(run[key] for run in runs):.2f}" for key in runs[0])
        print(f"{count} {name}: {', '.join(medians)}")
    ratios = [round(few["seconds"] / many["seconds"], 2) for few, many in found]
    print(f"ratios {ratios}, median {median(ratios)}", flush=True)


def main() -> None:
    """Runs either comparison, or both."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", nargs="?", default="halfcheetah", choices=TASKS)
    parser.add_argument("--only", choices=("cores", "learners"))
    args = parser.parse_args()
    os.sched_setaffinity(0, {0, 1})
    if args.only != "learners":
        compare("core(s)", (1, 2), partial(on_cores, args.task))
    if args.only != "cores":
        ray.init(address="local", num_cpus=3, include_dashboard=False)
        compare("learners", (0, 2), partial(on_learners, args.task))


if __name__ == "__main__":
    main()
