"""What a second core gains: as a second thread, and as a second learner on a node of its own.

    python -m benchmarks.cores [halfcheetah]

Times iterations with the defaults. Needs two idle cores.
"""

import argparse
import os
from statistics import median
from typing import Any

import psutil
import ray
from ray.cluster_utils import Cluster

from benchmarks.tasks import TASKS
from rllib_mbmpo import MBMPOConfig, Trainer

ITERATIONS = 3


def seconds_per_iteration(trainer: Any) -> float:
    """Returns the median, after an iteration to warm up."""
    trainer.train()
    return median(trainer.train()["time_this_iter_s"] for _ in range(ITERATIONS))


def with_learners(task: str, count: int) -> None:
    """Holds each learner to a core, and afterwards takes the last one's node away."""
    cluster = Cluster(True, head_node_args={"num_cpus": 1, "include_dashboard": False})
    try:
        others = [cluster.add_node(num_cpus=1) for _ in range(count - 1)]
        ray.init(address=cluster.address)
        config = MBMPOConfig().environment(TASKS[task].make).learners(num_learners=count)
        algo = config.resources(num_cpus_for_main_process=1).debugging(seed=0).build_algo()
        pool = algo.trainer._loop.learners
        for core, actor in enumerate(pool.actors):
            pid = ray.get(actor.__ray_call__.remote(lambda _: os.getpid()))
            psutil.Process(pid).cpu_affinity([core])
        seconds = seconds_per_iteration(algo)
        print(f"{count} learner(s): {seconds:.1f} s, {pool.traffic / algo.iteration / 1e6:.0f} MB")
        for node in others:
            cluster.remove_node(node)
            result = algo.train()
            lost = result["fault_tolerance"]["num_learners_lost"]
            print(f"with {lost} lost: {result['time_this_iter_s']:.1f} s")
        algo.stop()
    finally:
        ray.shutdown()
        cluster.shutdown()


def main() -> None:
    """Prints a line for each."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", nargs="?", default="halfcheetah", choices=TASKS)
    task = parser.parse_args().task
    for threads in (1, 2):
        with Trainer(TASKS[task].make, seed=0, num_cpus_for_main_process=threads) as trainer:
            print(f"{threads} thread(s): {seconds_per_iteration(trainer):.1f} s", flush=True)
    for count in (1, 2):
        with_learners(task, count)


if __name__ == "__main__":
    main()
