"""Learns five plants from logs, and sets the free run beside that of the best ARX model.

python -m benchmarks.identification [CASE ...]
"""

import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.cases import run_cases
from rllib_mbmpo import Trainer, load_model

LOGGED, TESTED, PAST, AHEAD = 2_000, 6_000, 50, 100


class Plant(NamedTuple):
    """Has a state of 4 numbers, whose first `readings` are measured.

    Attributes:
        step: Maps the state, all actions so far (newest last) and an unseen load to the next state.
        readings: Their number, which is also that of the actions.
        noise: The sensors' std.
        load: The std of the load's step.
        is_closed: Whether the log is taken under PI control. The test never is.
    """

    step: Callable[[np.ndarray, np.ndarray, float], Any]
    readings: int
    noise: float
    load: float = 0.0
    is_closed: bool = False


def _saturating(x: np.ndarray, u: np.ndarray, _: float) -> Any:
    return [x[0] + (x[1] - x[0]) / 4, x[1] + (np.clip(u[-1, 0], -0.6, 0.4) - x[1]) / 8, 0, 0]


def _inverse(x: np.ndarray, u: np.ndarray, load: float) -> Any:
    slow, fast = x[1] + (2 * u[-3, 0] + load - x[1]) / 12, x[2] + (u[-3, 0] - x[2]) / 2
    return [slow - fast, slow, fast, 0]


def _coupled(x: np.ndarray, u: np.ndarray, load: float) -> Any:
    first, second = u[-1, 0] + 0.6 * u[-7, 1] + load, u[-4, 1] - 0.4 * u[-2, 0]
    return [x[0] + (first - x[0]) / 10, x[1] + (second - x[1]) / 6, 0, 0]


def _tanks(x: np.ndarray, u: np.ndarray, _: float) -> Any:
    upper, lower = np.sqrt(np.maximum(1 + x[[1, 0]], 0))
    return [x[0] + 0.2 * (upper - lower), x[1] + 0.2 * (1 + 0.5 * u[-1, 0] - upper), 0, 0]


def _spring(x: np.ndarray, u: np.ndarray, load: float) -> Any:
    speed = 0.9 * x[1] + 0.15 * (u[-1, 0] + load - x[0] - 0.5 * x[0] ** 3)
    return [x[0] + 0.5 * speed, speed, 0, 0]


PLANTS = {
    "saturating-valve": Plant(_saturating, 1, 0.01),
    "inverse-response": Plant(_inverse, 1, 0.02, 0.01),
    "coupled-loops": Plant(_coupled, 2, 0.02, 0.01, is_closed=True),
    "cascaded-tanks": Plant(_tanks, 1, 0.01, is_closed=True),
    "stiffening-spring": Plant(_spring, 1, 0.02, 0.005),
}


def simulate(plant: Plant, steps: int, is_closed: bool, rng: np.random.Generator) -> np.ndarray:
    """Returns readings and actions, [steps, 2 n]. Random steps are the actions, or their set points."""
    shape, n = (steps, plant.readings), plant.readings
    levels = np.stack(
        [np.repeat(x, rng.integers(5, 40, steps))[:steps] for x in rng.uniform(-1, 1, shape).T], 1
    )
    readings, actions = np.zeros(shape), np.zeros((10 + steps, n))
    state, load, integral = np.zeros(4), 0.0, np.zeros(n)
    for t, level in enumerate(levels):
        readings[t] = state[:n] + plant.noise * rng.normal(size=n)
        error = 0.7 * level - readings[t]
        integral = np.clip(integral + 0.05 * error, -1, 1)
        actions[10 + t] = np.clip(integral + 0.7 * error, -1, 1) if is_closed else level
        load = 0.98 * load + plant.load * rng.normal()
        state = np.array(plant.step(state, actions[: 11 + t], load))
    return np.hstack([readings, actions[10:]])


def arx_forecasts(log: np.ndarray, windows: np.ndarray, order: int) -> np.ndarray:
    """Fits `log` by least squares, and runs free over the last `AHEAD` rows of each of `windows`."""
    n, run = log.shape[1] // 2, windows.copy()
    past = sliding_window_view(log[:-1], order, axis=0).reshape(len(log) - order, -1)
    weights = np.linalg.lstsq(np.c_[past, np.ones(len(past))], log[order:, :n])[0]
    for t in range(PAST + 1, run.shape[1]):
        inputs = run[:, t - order : t].transpose(0, 2, 1).reshape(len(run), -1)
        run[:, t, :n] = inputs @ weights[:-1] + weights[-1]
    return run[:, PAST + 1 :, :n]


def free_run(plant: Plant, seed: int) -> dict[str, Any]:
    """Returns the RMS errors over 100 steps, and the share in the 90% band after 1, 10 and 100."""
    rng, n = np.random.default_rng(seed), plant.readings
    log, test = simulate(plant, LOGGED, plant.is_closed, rng), simulate(plant, TESTED, False, rng)
    names = [f"{kind}{index}" for kind in "yu" for index in range(n)]
    with (
        tempfile.TemporaryDirectory() as folder,
        Trainer(
            observation_space=gym.spaces.Box(-np.inf, np.inf, (n,), np.float64),
            action_space=gym.spaces.Box(-1, 1, (n,), np.float64),
            initial_data={
                "path": pd.DataFrame(log, columns=names),
                "obs": names[:n],
                "action": names[n:],
            },
            reward_fn=lambda obs, action, next_obs: -np.abs(next_obs).sum(1),
            max_real_steps=0,
            num_maml_steps=1,
            seed=seed,
        ) as trainer,
    ):
        length = trainer.train()["dynamics"]["history_length"]
        model = load_model(trainer.save(folder))
    windows = sliding_window_view(test, PAST + 1 + AHEAD, axis=0)[::20].transpose(0, 2, 1)
    readings, actions = np.split(windows, 2, axis=-1)
    past, real = (readings[:, :PAST], actions[:, :PAST]), readings[:, PAST + 1 :]
    band = model.predict(readings[:, PAST], actions[:, PAST:-1], past=past)

    def error(forecast: np.ndarray) -> float:
        return float(np.sqrt(np.mean((forecast - real) ** 2)))

    linear = min(error(arx_forecasts(log, windows, order)) for order in range(1, 31))
    inside = ((band.low <= real) & (real <= band.high)).mean((0, 2))[[0, 9, 99]]
    return {"error": error(band.mean), "arx": linear, "inside": inside.tolist(), "history": length}


if __name__ == "__main__":
    cases = {name: partial(free_run, plant) for name, plant in PLANTS.items()}
    run_cases("identification", cases, __doc__)
