"""Learns goal envs with no wiring, and records the rate of success.

    python -m benchmarks.goals fetch-reach

Needs highway-env, and gymnasium-robotics with MuJoCo 3.3: the Fetch envs fail under MuJoCo 4.
"""

import time
from functools import partial

from benchmarks.cases import run_cases
from rllib_mbmpo import Trainer

EVALUATION = {"evaluation_duration": 20, "evaluation_config": {"seed": 1000}}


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


CASES = {
    "fetch-reach": partial(until_solved, "gymnasium_robotics:FetchReach-v4", 50, 0.9, 200, 2_000),
    "parking": partial(until_solved, "highway_env:parking-v0", 100, 0.8, 2_000, 20_000),
}

if __name__ == "__main__":
    run_cases("goals", CASES, __doc__)
