"""Kills a `Trainer` that has no `journal` setting, recovers it as a user would, and audits its steps."""

import multiprocessing
import os
import random
import re
import signal
import time
import warnings
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

ENV = "Pendulum-v1"
# Learning is cut short, so that more of the kills fall on steps and saves.
SETTINGS = {"horizon": 30, "train_batch_size": 30, "num_maml_steps": 1}
SETTINGS |= {"dynamics_model": {"train_steps": 3}}
LONGEST_S = 1.5


class Metered(gym.Wrapper[Any, Any, Any, Any]):
    """Notes each step in a file before it takes it. A step's reward is its number there."""

    def __init__(self, meter: Path) -> None:
        super().__init__(gym.make(ENV))
        self._meter = meter.open("ab", buffering=0)

    def step(self, action: Any) -> Any:
        """Takes 3 ms."""
        self._meter.write(b".")
        time.sleep(0.003)
        obs, _, *rest = self.env.step(action)
        return obs, float(self._meter.tell()), *rest


def _run(folder: Path, seed: int) -> None:
    from rllib_mbmpo import Trainer

    os.environ["XDG_STATE_HOME"] = str(folder / "state")
    warnings.simplefilter("ignore")
    env = Metered(folder / "meter")
    trainer, (obs, _) = Trainer(env, seed=seed, **SETTINGS), env.reset(seed=seed)
    while True:
        if seed % 2:
            trainer.train()
        for _ in range(0 if seed % 2 else 30):
            obs, reward, *_ = env.step(trainer.act(obs))
            trainer.observe(obs, reward)
        trainer.save(folder / "saved")


def kill_and_recover(folder: Path, seed: int) -> dict[str, Any]:
    """Does one run, by `train()` for an odd `seed` and else in its own loop, and returns the audit."""
    from rllib_mbmpo import Trainer

    name, meter = ("SIGKILL", "SIGTERM")[seed // 2 % 2], folder / "meter"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["rllib_mbmpo.trainer", "gymnasium.envs.classic_control"])
    process = context.Process(target=_run, args=(folder, seed))
    process.start()
    while not (meter.exists() and meter.stat().st_size):
        assert process.is_alive()
        time.sleep(0.002)
    time.sleep(random.Random(seed).uniform(0, LONGEST_S))
    os.kill(process.pid, getattr(signal, name))
    process.join()
    was_saving, has_save = any(folder.glob("saved/.partial-*")), any(folder.glob("saved/*.npz"))
    before, os.environ["XDG_STATE_HOME"] = dict(os.environ), str(folder / "state")
    try:
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            Trainer(ENV).close()
            named = re.findall(r"Trainer\.load\('(.*?)'\)", " ".join(str(w.message) for w in said))
            held = Trainer.load(folder / "saved" if has_save else named[0])._run.held
    finally:
        os.environ.clear()
        os.environ.update(before)
    numbers = held.buffer().data.reward
    return {
        "seed": seed,
        "name": name,
        "loop": "train" if seed % 2 else "own",
        "was_saving": was_saving,
        "from": "checkpoint" if has_save else "state folder",
        "paid": meter.stat().st_size,
        "kept": len(numbers),
        "each_once_in_order": np.array_equal(numbers, np.arange(1, len(numbers) + 1)),
    }
