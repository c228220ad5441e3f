"""Learns goal envs and manipulation tasks with no wiring, and records the rate of success.

    python -m benchmarks.goals fetch-reach

Needs highway-env, metaworld, gymnasium-robotics and MuJoCo 3.3: the Fetch envs fail under MuJoCo 4.
"""

import time
from functools import partial
from typing import Any

import gymnasium as gym

from benchmarks.cases import run_cases
from benchmarks.tasks import RepeatedAction
from rllib_mbmpo import Trainer

EVALUATION = {"evaluation_duration": 20, "evaluation_config": {"seed": 1000}}
META_WORLD = """reach button-press hammer sweep hand-insert lever-pull coffee-push push coffee-pull
    disassemble stick-pull push-back basketball assembly pick-place-wall""".split()


def until_solved(
    env_id: str, horizon: int, target: float, interval: int, most_steps: int, seed: int
) -> dict[str, float]:
    """Evaluates every `interval` real steps, until the rate of success is `target` or steps run out."""
    steps, seconds, rate = 0, 0.0, 0.0
    with Trainer(env_id, horizon=horizon, seed=seed, journal=False, **EVALUATION) as trainer:
        for due in range(interval, most_steps + 1, interval):
            start = time.process_time()
            while steps < due:
                steps = trainer.train()["num_env_steps_sampled_lifetime"]
            seconds += time.process_time() - start
            if (rate := trainer.evaluate()["env_runners"]["success_rate"]) >= target:
                break
    return {"real_steps": steps, "success_rate": rate, "cpu_seconds": seconds}


def meta_world_env(name: str, seed: int) -> gym.Env[Any, Any]:
    """Has 100 actions an episode, each held for two steps. The `seed` draws the task's 50 goals."""
    options = {"env_name": f"{name}-v3", "seed": seed, "disable_env_checker": True}
    env = gym.make("metaworld:Meta-World/MT1", **options)
    return gym.wrappers.TimeLimit(RepeatedAction(env, 2, 200), 100)


def meta_world(name: str, seed: int) -> dict[str, float]:
    """Learns for 50,000 simulator steps. Success counts at an episode's last step, on other goals."""
    unseen = {"evaluation_config": {"seed": 1000, "env": meta_world_env(name, seed + 1000)}}
    settings = EVALUATION | unseen | {"seed": seed, "journal": False}
    with Trainer(meta_world_env(name, seed), **settings) as trainer:
        start = time.process_time()
        while trainer.train()["num_env_steps_sampled_lifetime"] < 25_000:
            pass
        seconds, judged = time.process_time() - start, trainer.evaluate()["env_runners"]
    figures = {"success_rate": judged["success_rate"], "return": judged["episode_return_mean"]}
    return figures | {"cpu_seconds": seconds}


CASES = {
    "fetch-reach": partial(until_solved, "gymnasium_robotics:FetchReach-v4", 50, 0.9, 200, 2_000),
    "parking": partial(until_solved, "highway_env:parking-v0", 100, 0.8, 2_000, 20_000),
    **{name: partial(meta_world, name) for name in META_WORLD},
}

if __name__ == "__main__":
    run_cases("goals", CASES, __doc__)
