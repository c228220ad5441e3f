"""What `effort` buys, and what each part of the learner is worth, on four tasks of the control suite.

python -m benchmarks.ablation [CASE ...]
"""

import time
from functools import partial
from typing import Any

from benchmarks.cases import run_cases
from benchmarks.learning import acting
from benchmarks.tasks import TASKS, judge
from rllib_mbmpo import Trainer

NAMES = ("cheetah-run", "walker-run", "reacher-hard", "finger-spin")
SHORT, LONG = 5_000, 12_500  # Real steps.
EFFORTS = {"defaults": {}, "effort-0.25": {"effort": 0.25}, "effort-4": {"effort": 4.0}}
PARTS: dict[str, dict[str, Any]] = {
    "no-adaptation": {"inner_adaptation_steps": 0},
    "no-optimism": {"optimism": 0.0},
    "no-shared-starts": {"rollouts_per_start": 1},
    "no-shortening": {"max_uncertainty": None},
    "no-selection": {"average_over": 0, "hold_back": False},
    "no-preconditioning": {"dynamics_model": {"precondition": False}},
}


def returns(settings: dict[str, Any], stops: tuple[int, ...], seed: int) -> dict[str, Any]:
    """Gives each task's return after each of `stops` real steps, and the CPU minutes of all."""
    found, started = {name: list[float]() for name in NAMES}, time.process_time()
    for name in NAMES:
        with Trainer(TASKS[name].make, seed=seed, journal=False, **settings) as trainer:
            for stop in stops:
                while trainer.train()["num_env_steps_sampled_lifetime"] < stop:
                    pass
                found[name].append(judge(TASKS[name].make(), acting(trainer)))
    return {**found, "minutes": (time.process_time() - started) / 60}


if __name__ == "__main__":
    cases = {name: partial(returns, given, (SHORT, LONG)) for name, given in EFFORTS.items()}
    cases |= {name: partial(returns, given, (SHORT,)) for name, given in PARTS.items()}
    run_cases("ablation", cases, __doc__)
