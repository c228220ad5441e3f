"""What a second core gains: on one machine, and as a second learner on a node of its own.

    python -m benchmarks.cores [halfcheetah] [--only cores|learners]

Times the second iteration of each seed with the defaults, taking turns. Needs two idle cores.
"""

import argparse
import os
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from statistics import median
from typing import Any

import ray
from ray.cluster_utils import Cluster

from benchmarks.tasks import TASKS
from rllib_mbmpo import MBMPOConfig, Trainer

SEEDS = range(5)


def on_cores(task: str, count: int, seed: int) -> tuple[float, float]:
    """Returns the seconds of an iteration, and the bytes that it exchanges."""
    with Trainer(TASKS[task].make, seed=seed, num_cpus_for_main_process=count) as trainer:
        return timed(trainer)


def timed(trainer: Any) -> tuple[float, float]:
    """See `on_cores`."""
    trainer.train()
    before, seconds = trainer._loop.learners.traffic, trainer.train()["time_this_iter_s"]
    return seconds, trainer._loop.learners.traffic - before


def with_learners(task: str, count: int, seed: int) -> Any:
    """Builds an algorithm, and holds each learner to a core."""
    config = MBMPOConfig().environment(TASKS[task].make).learners(num_learners=count)
    algo = config.resources(num_cpus_for_main_process=1).debugging(seed=seed).build_algo()
    for core, learner in enumerate(algo.trainer._loop.learners.others):
        ray.get(
            learner.actor.__ray_call__.remote(lambda _, core=core: os.sched_setaffinity(0, {core}))
        )
    return algo


def on_learners(task: str, count: int, seed: int) -> tuple[float, float]:
    """See `on_cores`."""
    algo = with_learners(task, count, seed)
    try:
        return timed(algo.trainer)
    finally:
        algo.stop()


def compare(name: str, measure: Callable[[int, int], tuple[float, float]]) -> None:
    """Prints the times of one and of two, and their ratio."""
    found = [(measure(1, seed), measure(2, seed)) for seed in SEEDS]
    medians = []
    for count, column in enumerate(zip(*found, strict=True), 1):
        seconds, traffic = zip(*column, strict=True)
        medians.append(median(seconds))
        print(
            f"{count} {name}: {[round(s, 1) for s in seconds]}, median {medians[-1]:.1f} s, "
            f"{median(traffic) / 1e6:.0f} MB"
        )
    print(f"ratio {medians[0] / medians[1]:.2f}", flush=True)


def check_two_nodes(task: str, cluster: Cluster, node: Any) -> None:
    """Holds an adapting meta-step against one learner's, and then takes a node away."""
    algo = with_learners(task, 2, 0)
    algo.train()
    loop = algo.trainer._loop
    sampled, moves = loop.imagine_adapted(0), []
    for workers in (loop.learners, type(loop.learners)(loop.learners.others[:1], True)):
        workers.links = {i: loop.learners.links[i] for i in range(workers.count)}
        agent, steps = deepcopy((loop.agent, loop.log.meta_steps))
        steps.update(sampled, 0, workers)
        moves.append((agent.policy.weights - loop.agent.policy.weights).detach())
    print(f"an update differs by {(moves[0] - moves[1]).norm() / moves[1].norm():.0e} of its size")
    cluster.remove_node(node)
    result = algo.train()
    lost = result["fault_tolerance"]["num_learners_lost"]
    print(f"with {lost} lost: {result['time_this_iter_s']:.1f} s")
    algo.stop()


def main() -> None:
    """Prints the times by seed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", nargs="?", default="halfcheetah", choices=TASKS)
    parser.add_argument("--only", choices=("cores", "learners"))
    args = parser.parse_args()
    os.sched_setaffinity(0, {0, 1})
    if args.only != "learners":
        compare("core(s)", partial(on_cores, args.task))
    if args.only == "cores":
        return
    cluster = Cluster(True, head_node_args={"num_cpus": 1, "include_dashboard": False})
    try:
        node = cluster.add_node(num_cpus=1)
        ray.init(address=cluster.address)
        compare("learner(s)", partial(on_learners, args.task))
        check_two_nodes(args.task, cluster, node)
    finally:
        ray.shutdown()
        cluster.shutdown()


if __name__ == "__main__":
    main()
