"""Times all that a user waits for, other than learning, on a small run and on a larger one.

    python -m benchmarks.interfaces --seeds 0

Only public names are used, so another version can be timed by putting it on PYTHONPATH. Needs an
idle machine. A command is timed from a new process; a call in Python is the median of its repeats.
"""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from tempfile import TemporaryDirectory

import gymnasium as gym
import numpy as np

from benchmarks.cases import run_cases
from rllib_mbmpo import Trainer, load_model, load_policy

TUNER = """
import sys, rllib_mbmpo
from ray import tune
run = tune.RunConfig(stop={"training_iteration": 1}, storage_path=sys.argv[2], verbose=0)
tune.Tuner("MBMPO", param_space={"env": sys.argv[1], "seed": 0}, run_config=run).fit()
"""


def timed(call: Callable[[], object], repeats: int = 1) -> float:
    """Returns the median seconds of `call`."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return float(np.median(seconds))


def command(*arguments: str) -> float:
    """Returns the seconds that a new Python takes with these arguments."""
    run = partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True)
    return timed(run)


def own_loop(trainer: Trainer, env: gym.Env, goes_on: Callable[[int], bool]) -> np.ndarray:
    """Returns the seconds of each `act` and of each `observe`, [steps, 2]."""
    obs, seconds = env.reset(seed=0)[0], []
    while goes_on(len(seconds)):
        start = time.perf_counter()
        action = trainer.act(obs)
        acting = time.perf_counter() - start
        obs, *outcome, _ = env.step(action)
        seconds.append((acting, timed(partial(trainer.observe, obs, *outcome))))
        obs = env.reset()[0] if any(outcome[1:]) else obs
        time.sleep(0.005)
    return np.array(seconds)


def interfaces(env_id: str, iterations: int, seed: int) -> dict[str, float]:
    """Returns the seconds of each interface, for a run that has a limit which it never nears."""
    env, rllib = gym.make(env_id), partial(command, "-m", "rllib_mbmpo")
    obs, rest = env.reset(seed=0)[0], np.zeros(env.action_space.shape)
    with TemporaryDirectory() as folder, chdir(folder):
        with Trainer(env_id, limits={0: (-50, 50)}, seed=seed) as trainer:
            for _ in range(iterations):
                trainer.train()
            found = {"save": timed(partial(trainer.save, "run"), 3)}
            calls = own_loop(trainer, env, lambda step: step < 200)
            found["act"], found["observe"] = np.median(calls, axis=0)
            learning = trainer.learn(wait=False)
            calls = own_loop(trainer, env, lambda _: not learning.done())
            found["act while learning, 99th percentile"] = np.quantile(calls[:, 0], 0.99)
        once = ("--stop", json.dumps({"training_iteration": 1}), "--local-dir", "runs")
        return found | {
            "Trainer.load": timed(lambda: Trainer.load("run", journal=False).close(), 3),
            "load_policy": timed(partial(load_policy, "run"), 3),
            "action": timed(partial(load_policy("run"), obs), 200),
            "guarded action": timed(partial(load_policy("run", fallback=rest), obs), 200),
            "planned action": timed(partial(load_policy("run", plan=True), obs), 20),
            "predict 100 steps": timed(partial(load_model("run").predict, obs, [rest] * 100), 5),
            "import Trainer": command("-c", "from rllib_mbmpo import Trainer"),
            "rllib check": rllib("check", "--env", env_id),
            "rllib report": rllib("report", "run", "-o", "report.html"),
            "rllib export": rllib("export", "run", "-o", "policy.onnx"),
            "rllib train, one iteration": rllib("train", "--env", env_id, *once),
            "Tuner, one iteration": command("-c", TUNER, env_id, folder),
        }


CASES = {
    "pendulum": partial(interfaces, "Pendulum-v1", 2),
    "halfcheetah": partial(interfaces, "HalfCheetah-v5", 5),
}

if __name__ == "__main__":
    run_cases("interfaces", CASES, __doc__)
