"""The settings of docs/real-plant.md on two plants.

python -m benchmarks.plant
"""

import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd
import torch

from benchmarks.tasks import EVALUATION_SEEDS, Env
from examples import reactor
from rllib_mbmpo import Trainer, load_policy

BRIM = 0.6


class Tanks(Env):
    """Two pumps feed two tanks. The upper one drains into the lower, whose level should follow a target.

    The lower pump is dear, so it pays to overfill the upper tank.
    """

    observation_space = gym.spaces.Box(0, 3, (3,), np.float64)
    action_space = gym.spaces.Box(0, 1, (2,), np.float64)
    _max_episode_steps = 100

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        """Starts with both tanks about half full."""
        super().reset(seed=seed)
        self._state = self.np_random.uniform([0.3, 0.5, 0.7], [0.5, 0.7, 1.2])
        return self._state.copy(), {}

    def step(self, action: Any) -> Any:
        """Each tank drains by the root of its level."""
        (upper, lower, target), rng = self._state, self.np_random
        upper += 0.25 * action[0] - 0.15 * upper**0.5 + 0.003 * rng.normal()
        lower += 0.1 * action[1] + 0.15 * max(upper, 0) ** 0.5 - 0.16 * lower**0.5
        gain = -abs(lower - target) - 0.3 * action[1]
        target = rng.uniform(0.7, 1.2) if rng.random() < 0.03 else target
        self._state = np.clip([upper, lower, target], 0, 3)
        return self._state.copy(), gain, False, False, {}


def two_loops(obs: np.ndarray) -> np.ndarray:
    """Proportional control of each tank by its own pump."""
    return np.clip([0.4 + 0.5 * (0.45 - obs[0]), 0.5 + 1.5 * (obs[2] - obs[1])], 0, 1)


def judged(env: Env, controller: Any, is_past: Callable[[np.ndarray], bool]) -> str:
    """Describes ten episodes."""
    rewards, moves, past = [], [], 0
    for seed in EVALUATION_SEEDS:
        getattr(controller, "reset", int)()
        obs, actions = env.reset(seed=seed)[0], []
        for _ in range(100):
            actions.append(controller(obs))
            obs, reward, *_ = env.step(actions[-1])
            rewards.append(reward)
            past += is_past(obs)
        moves.append(np.abs(np.diff(actions, axis=0)).mean())
    return f"reward {np.mean(rewards):.3f}, {past} steps past the limit, mean move {np.mean(moves):.3f}"


def trained(iterations: int, folder: str, env: Any, **settings: Any) -> tuple[Any, int]:
    """Returns the policy, and the violations while it learned."""
    trainer = Trainer(env, **settings)
    results = [trainer.train() for _ in range(iterations)]
    saved = trainer.save(tempfile.mkdtemp(dir=folder))
    return load_policy(saved), results[-1]["limits"]["num_violations_lifetime"]


def tanks(folder: str) -> None:
    """Trains live, with and without the limit."""
    settings = {
        "baseline": two_loops,
        "max_action_change": 0.2,
        "action_change_cost": 0.05,
        "exogenous": [2],
    }
    print("tanks, baseline:", judged(Tanks(), two_loops, lambda obs: obs[0] > BRIM))
    for seed in range(3):
        for limits in ({0: (None, BRIM)}, None):
            policy, broken = trained(4, folder, Tanks, limits=limits, seed=seed, **settings)
            figures = judged(Tanks(), policy, lambda obs: obs[0] > BRIM)
            print(f"tanks, limits={limits}, seed {seed}: {figures}; {broken} while learning")


def write_changes(history: Path, path: Path) -> None:
    """Exports the reactor's `history` again, with a row for each change of one tag."""
    table = pd.read_csv(history, skiprows=1, dtype=str).melt("Time", None, "Tag", "Value")
    changes = table[table["Value"] != table.groupby("Tag")["Value"].shift()]
    changes.sort_values("Time", kind="stable").to_csv(path, index=False)


def logged_reactor(folder: str) -> None:
    """Trains from the history alone: as a clean table, and as a long-format export of changes."""

    def is_hot(obs: np.ndarray) -> bool:
        return bool(obs[1] > reactor.HOTTEST)

    reactor.write_history(history := Path(folder, "history.csv"))
    write_changes(history, changes := Path(folder, "changes.csv"))
    log = {"obs": "AI-201.PV,TI-202.PV,AIC-201.SP", "action": "TIC-203.OP", "time": "Time"}
    settings = {
        "limits": {1: (None, reactor.HOTTEST)},
        "max_action_change": 3.0,
        "action_change_cost": 0.2,
        "exogenous": [2],
        "baseline": reactor.InService,
        "reward_fn": reactor.reward,
        "max_real_steps": 0,
    }
    print("reactor, baseline:", judged(reactor.Reactor(), reactor.InService(), is_hot))
    for seed, path in itertools.product(range(5), (history, changes)):
        data = log | {"path": path}
        policy, _ = trained(2, folder, reactor.Reactor, initial_data=data, seed=seed, **settings)
        print(f"reactor from {path.name}, seed {seed}:", judged(reactor.Reactor(), policy, is_hot))


def main() -> None:
    """Prints a line per run."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        tanks(folder)
        logged_reactor(folder)


if __name__ == "__main__":
    main()
