"""What known physics saves on Pendulum-v1, and what wrong physics costs.

python -m benchmarks.physics [CASE ...]
"""

from functools import partial
from typing import Any

import gymnasium as gym
import torch

from benchmarks.cases import run_cases
from benchmarks.learning import acting
from benchmarks.tasks import judge
from examples.known_physics import physics, reward
from rllib_mbmpo import Trainer


def wrong(obs: torch.Tensor, action: torch.Tensor) -> torch.Tensor:
    """Has nothing to do with a pendulum."""
    return 3 * torch.sin(2 * obs.roll(1, 1) - action)


def steps_to_swing_up(dynamics_fn: Any, seed: int) -> dict[str, Any]:
    """Takes 100 steps, and then whole episodes, until the return is -200."""
    env, returns = gym.make("Pendulum-v1"), {}
    given = {"dynamics_fn": dynamics_fn, "reward_fn": reward, "seed": seed, "journal": False}
    for cap in (100, 1_600):
        with Trainer("Pendulum-v1", max_real_steps=cap, **given) as trainer:
            while max(returns.values(), default=-999) < -200 and cap not in returns:
                steps = trainer.train()["num_real_steps_lifetime"]
                returns[steps] = judge(env, acting(trainer))
    return {"steps": steps, "returns": returns}


if __name__ == "__main__":
    functions = {"rough": physics, "none": None, "wrong": wrong}
    cases = {name: partial(steps_to_swing_up, function) for name, function in functions.items()}
    run_cases("physics", cases, __doc__)
