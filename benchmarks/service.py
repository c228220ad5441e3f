"""What a control engineer asks of a controller in service.

python -m benchmarks.service [CASE ...]
"""

import tempfile
import time
from functools import partial
from typing import Any

import numpy as np
import psutil

from benchmarks.cases import run_cases
from examples.oven import HOTTEST, PI, SETTINGS, Oven, serve
from rllib_mbmpo import Trainer, load_policy

SHIFTS = {"nominal": {}, "warm": {"ambient": 25.0}, "weak": {"gain": 0.56}}


def judged(controller: Any, oven: Oven) -> tuple[float, int]:
    """Returns the mean error after start-up, and the steps that are too hot, over 3,000 steps."""
    celsius, wanted = np.stack([serve(controller, oven, seed=s) for s in range(1000, 1003)], axis=1)
    return float(np.abs(celsius - wanted)[:, 100:].mean()), int((celsius > HOTTEST).sum())


def oven(dead_time: int, seed: int, **settings: Any) -> dict[str, Any]:
    """Learns for 1,500 steps beside the PI controller, and holds each verdict against the plant."""
    plant, pi, verdicts = partial(Oven, dead_time=dead_time), PI(dead_time), []
    given = {"baseline": pi, "max_real_steps": 1500, "seed": seed, **SETTINGS, **settings}
    theirs, result = judged(pi, plant())[0], {"done": False}
    with Trainer(plant, **given) as trainer, tempfile.TemporaryDirectory() as folder:
        while not result["done"]:
            result = trainer.train()
            policy = load_policy(trainer.save(folder))
            verdicts.append([judged(policy, plant())[0] / theirs, result["baseline"]["is_beaten"]])
    row = {"verdicts": verdicts, "hot": result["limits"]["num_violations_lifetime"], "offset": 0.0}
    for name, shift in SHIFTS.items():
        error, hot = judged(policy, plant(**shift))
        row[name], row["hot"] = [error, judged(pi, plant(**shift))[0]], row["hot"] + hot
        for wanted in (40, 48, 55):
            reached = serve(policy, plant(**shift), 400, setpoint=wanted)[0, 300:].mean()
            row["offset"] = max(row["offset"], abs(reached - wanted))
    return row | {key: result["dynamics"][key] for key in ("history_length", "delay")}


def months(seed: int, steps: int = 200_000) -> dict[str, Any]:
    """Runs one unbroken episode, and learns in the background every 10,000 steps. Needs two cores."""
    plant, seconds, megabytes, errors = Oven(), np.zeros(steps), [], np.zeros(steps)
    spaces = {"observation_space": Oven.observation_space, "action_space": Oven.action_space}
    obs, _ = plant.reset(seed=seed)
    with Trainer(baseline=PI(), seed=seed, **spaces, **SETTINGS) as trainer:
        for step in range(steps):
            started = time.perf_counter()
            action = trainer.act(obs)
            seconds[step] = time.perf_counter() - started
            obs, errors[step], *_ = plant.step(action)
            trainer.observe(obs)
            if step % 10_000 == 1_000:
                trainer.learn(wait=False)
                megabytes.append(psutil.Process().memory_info().rss // 2**20)
        result = trainer.learn()
    return {
        "act_ms": (1e3 * np.quantile(seconds, [0.5, 0.99, 1])).tolist(),
        "steps": result["num_env_steps_sampled_lifetime"],
        "lost": result["num_env_steps_lost_lifetime"],
        "iterations": result["training_iteration"],
        "megabytes": megabytes,
        "errors": (-errors.reshape(10, -1).mean(1)).tolist(),
    }


if __name__ == "__main__":
    ovens = {"oven": partial(oven, 0), "late-oven": partial(oven, 12)}
    run_cases("service", ovens | {"months": months}, __doc__)
