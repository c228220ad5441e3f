"""Are the models' bands and reported errors honest, and how good are they ten steps ahead?

    python -m benchmarks.models [pendulum ...] [--seeds 0,1]

Trains with the defaults, and then predicts new episodes of the latest policy through `load_model`.
Each run is a line of benchmarks/results/models.csv, so the same command resumes.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from benchmarks.learning import ROOT, SEEDS
from benchmarks.tasks import TASKS
from rllib_mbmpo import Trainer, load_model
from rllib_mbmpo.control.controller import Driver
from rllib_mbmpo.data.episodes import Transition
from rllib_mbmpo.env.episodes import real_action
from rllib_mbmpo.holdings import Holdings

STEPS = {
    **dict.fromkeys(["pendulum", "noisy-pendulum"], 1_000),
    **dict.fromkeys(["lunarlander", "hopper", "cheetah-run"], 6_000),
}
AHEAD, NEW_STEPS, FAR = 10, 3_000, 3.0


def new_segments(name: str, held: Holdings) -> tuple[np.ndarray, np.ndarray]:
    """Runs the adapted policies. Returns observations [N, AHEAD + 1, O] and actions [N, AHEAD, A]."""
    env, observations, actions, episode = TASKS[name].make(), [], [], 10_000
    while len(actions) < NEW_STEPS:
        controller = held.state.explorer(held.ledger, held.settings, episode, "", None)
        driver, episode = Driver(), episode + 1
        seen, taken, ended = [held.obs.flatten(env.reset(seed=episode)[0])], [], False
        while not ended:
            action = real_action(driver.act(controller, seen[-1], len(taken)), held.action)
            obs, _, terminated, truncated, _ = env.step(action)
            taken.append(held.action.flatten(action))
            seen.append(held.obs.flatten(obs))
            driver.observe(Transition(seen[-2], taken[-1], 0.0, seen[-1], False, False))
            ended = (
                terminated or truncated or len(taken) == held.state.dynamics.findings.episode_limit
            )
        for start in range(len(taken) - AHEAD + 1):
            observations.append(seen[start : start + AHEAD + 1])
            actions.append(taken[start : start + AHEAD])
    return np.array(observations), np.array(actions)


def measure(name: str, seed: int) -> dict[str, Any]:
    """Returns one run's figures."""
    trainer, reported = Trainer(TASKS[name].make, seed=seed), []
    held = trainer._run.held
    while len(held.buffer()) < STEPS[name]:
        reported.append(trainer.train()["dynamics"]["validation_error"])
    with tempfile.TemporaryDirectory() as folder:
        model = load_model(trainer.save(folder))
    rows, actions = new_segments(name, held)
    start, real, spread = rows[:, 0], rows[:, 1:], held.buffer().data.obs.std(0)
    moves = (spread > 0) & (rows[:, 0] != rows[:, 1]).any(0)

    def predict(starts: np.ndarray) -> list[np.ndarray]:
        band = model.predict(held.obs.unflatten(starts), held.action.unflatten(actions))
        return [held.obs.flatten(x, real.shape[:2]) for x in (band.mean, band.low, band.high)]

    def size(difference: np.ndarray) -> np.ndarray:
        return np.asarray(np.sqrt(np.square(difference[..., moves] / spread[moves]).mean(-1)))

    mean, low, high = predict(start)
    inside = ((low <= real) & (real <= high)).mean(0)[:, moves]
    signs = np.random.default_rng(seed).choice([-1, 1], start.shape)
    _, far_low, far_high = predict(start + FAR * spread * signs)
    widths, errors = size(high - low), size(mean - real)
    ratios = np.array(reported[1:]) / reported[:-1]
    return {
        "task": name,
        "seed": seed,
        "inside_1": inside[0].mean(),
        "inside_10": inside[-1].mean(),
        "worst_entry_1": inside[0].min(),
        "worst_entry_10": inside[-1].min(),
        "far_width": np.median(size(far_high - far_low)[:, 0]) / np.median(widths[:, 0]),
        "rank_correlation": _rank_correlation(widths[:, 0], errors[:, 0]),
        "rank_correlation_1_to_10": _rank_correlation(widths, errors),
        "error_10": errors[:, -1].mean(),
        "next_over_reported": np.median(np.sqrt(ratios)),
    }


def _rank_correlation(first: np.ndarray, second: np.ndarray) -> float:
    return float(pd.Series(first.ravel()).rank().corr(pd.Series(second.ravel()).rank()))


def main() -> None:
    """Prints the lowest, the median and the highest over the seeds."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(STEPS))
    parser.add_argument("--seeds", default=SEEDS)
    parser.add_argument("--out", type=Path, default=ROOT / "results" / "models.csv")
    args = parser.parse_args()
    torch.set_num_threads(1)
    for name in args.tasks:
        for seed in map(int, args.seeds.split(",")):
            if not (args.out.exists() and f"\n{name},{seed}," in args.out.read_text()):
                line = pd.DataFrame([measure(name, seed)]).round(3)
                line.to_csv(args.out, mode="a", header=not args.out.exists(), index=False)
    table = pd.read_csv(args.out).drop(columns="seed").groupby("task", sort=False)
    print(table.agg(["min", "median", "max"]).stack(future_stack=True).to_string())


if __name__ == "__main__":
    main()
