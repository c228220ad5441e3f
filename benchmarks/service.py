"""What a control engineer asks of a controller in service.

python -m benchmarks.service [CASE ...]
"""

import tempfile
import time
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd
import psutil
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.cases import run_cases
from examples.oven import HOTTEST, PI, SETTINGS, Oven, serve
from rllib_mbmpo import Trainer, load_model, load_policy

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


def two_lags(rng: np.random.Generator, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns a valve's random steps, and the one noisy reading before each. The valve saturates."""
    valve = np.repeat(rng.uniform(-1, 1, steps), rng.integers(3, 25, steps))[:steps]
    first, second, readings = 0.0, 0.0, []
    for opening in valve:
        readings.append(second + 0.01 * rng.normal())
        first += (np.clip(opening, -0.6, 0.4) - first) / 8
        second += (first - second) / 4
    return valve, np.array(readings)


def arx_error(valve: np.ndarray, level: np.ndarray, order: int) -> float:
    """Fits a linear model to the first 1,000 steps, and returns its free run's error after 1,050."""
    past = np.hstack([sliding_window_view(x[:999], order) for x in (level, valve)])
    weights = np.linalg.lstsq(np.c_[past, np.ones(len(past))], level[order:1000])[0]
    run = level.copy()
    for t in range(1051, len(run)):
        run[t] = np.r_[run[t - order : t], valve[t - order : t], 1] @ weights
    return float(np.sqrt(np.mean((run - level)[1051:] ** 2)))


def free_run(seed: int) -> dict[str, Any]:
    """Learns from a log of 1,000 steps, and simulates 1,000 further ones."""
    valve, level = two_lags(np.random.default_rng(seed), 12_000)
    box = gym.spaces.Box(-1, 1, (1,), np.float64)
    log = pd.DataFrame({"level": level[:1001], "valve": valve[:1001]})
    names = {"obs_names": ["level"], "action_names": ["valve"], "track": {"level": 0.0}}
    given = {"initial_data": log, "max_real_steps": 0, "seed": seed, **names}
    with (
        Trainer(observation_space=box, action_space=box, **given) as trainer,
        tempfile.TemporaryDirectory() as folder,
    ):
        length = trainer.train()["dynamics"]["history_length"]
        model = load_model(trainer.save(folder))

    def forecast(starts: np.ndarray, steps: int) -> tuple[Any, np.ndarray]:
        before, after = starts[:, None] + np.arange(-50, 0), starts[:, None] + np.arange(steps)
        past = level[before, None], valve[before, None]
        return model.predict(level[starts, None], valve[after, None], past=past), level[after + 1]

    band, real = forecast(np.array([1050]), 1000)
    error = float(np.sqrt(np.mean((band.mean[..., 0] - real) ** 2)))
    linear = min(arx_error(valve[:2051], level[:2051], order) for order in range(1, 31))
    band, real = forecast(np.arange(1050, 11_800, 25), 100)
    inside = ((band.low[..., 0] <= real) & (real <= band.high[..., 0])).mean(0)[[0, 9, 29, 99]]
    return {"error": error, "arx": linear, "inside": inside.tolist(), "history_length": length}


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
    run_cases("service", ovens | {"free-run": free_run, "months": months}, __doc__)
