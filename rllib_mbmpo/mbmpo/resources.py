"""Shrinks a request for runners, CPUs and GPUs to fit the cluster, where Ray would wait forever."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import ray
import torch
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from rllib_mbmpo import ray_hooks

Resources = Mapping[str, float]
RELEASE_WAIT_S = 3.0


def shrunk(config: AlgorithmConfig, nodes: Sequence[Resources], in_trial: bool) -> dict[str, Any]:
    """Returns the settings that must change for `config` to fit on `nodes`.

    Args:
        config: The config of any RLlib algorithm.
        nodes: What each node, or each bundle of a trial's placement group, offers.
        in_trial: Whether the main process needs a reservation too, as under Tune.
    """
    free = [dict(node) for node in nodes]

    def at_most(amount: float, resource: str) -> float:
        return min(amount, max((node.get(resource, 0) for node in free), default=0))

    def reserve(bundle: Resources) -> bool:
        for node in free:
            if all(node.get(name, 0) >= amount - 1e-9 for name, amount in bundle.items()):
                node.update({name: node.get(name, 0) - amount for name, amount in bundle.items()})
                return True
        return False

    gpus = at_most(1e9, "GPU") if in_trial else torch.cuda.device_count()
    fitted: dict[str, Any] = {
        "num_gpus": min(config.num_gpus, gpus),
        "num_gpus_per_learner": min(config.num_gpus_per_learner, gpus),
    }
    if in_trial:
        fitted["num_cpus_for_main_process"] = cpus = at_most(
            config.num_cpus_for_main_process, "CPU"
        )
        on_main = 0 if config.num_learners else fitted["num_gpus_per_learner"]
        reserve({"CPU": cpus, "GPU": on_main, **config.custom_resources_for_main_process})
    learner = (
        {"GPU": fitted["num_gpus_per_learner"]} if fitted["num_gpus_per_learner"] else {"CPU": 1}
    )
    fitted["num_learners"] = sum(reserve(learner) for _ in range(config.num_learners))
    runner = {
        "CPU": at_most(config.num_cpus_per_env_runner, "CPU") or config.num_cpus_per_env_runner,
        "GPU": at_most(config.num_gpus_per_env_runner, "GPU"),
        **config.custom_resources_per_env_runner,
    }
    for name in ("num_env_runners", "evaluation_num_env_runners"):
        wanted, fitted[name] = getattr(config, name), 0
        while fitted[name] < wanted and reserve(runner):
            fitted[name] += 1
    if fitted["num_env_runners"] or fitted["evaluation_num_env_runners"]:
        fitted |= {
            "num_cpus_per_env_runner": runner["CPU"],
            "num_gpus_per_env_runner": runner["GPU"],
        }
    return {
        name: int(value) if value == int(value) else value
        for name, value in fitted.items()
        if value != getattr(config, name)
    }


def whole_cluster() -> list[Resources]:
    """Returns each living node's resources."""
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def shrunk_for_this_process(config: AlgorithmConfig) -> dict[str, Any]:
    """Returns the settings that must change to fit this trial's reservation, or the free resources."""
    if group := ray.util.get_current_placement_group():
        return shrunk(config, group.bundle_specs, in_trial=True)
    best = shrunk(config, whole_cluster(), in_trial=False)
    deadline = time.monotonic() + RELEASE_WAIT_S
    while config.num_env_runners or config.evaluation_num_env_runners or config.num_learners:
        # The runners of an algorithm that has just stopped take a moment to free their CPUs.
        free = ray_hooks.free_resources()
        now = shrunk(config, free, in_trial=False)
        if now == best or time.monotonic() > deadline:
            return now
        time.sleep(0.1)
    return best


def describe(config: AlgorithmConfig, changes: Mapping[str, Any]) -> str:
    """Says in one line what `changes` does to `config`."""
    if "num_gpus" in changes:
        changes = {name: value for name, value in changes.items() if name != "num_gpus_per_learner"}
    parts = [
        f"{name}={new:g} instead of {getattr(config, name):g}" for name, new in changes.items()
    ]
    return (
        f"The cluster is too small for the request, so this runs with {', '.join(parts)} "
        "(shrink_to_cluster=False waits for an autoscaler instead)."
    )
