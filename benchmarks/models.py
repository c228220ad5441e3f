"""Are the models' bands and reported errors honest, and how good are they ten steps ahead?

    python -m benchmarks.models [pendulum ...] [--seeds 0,1]

Trains with the defaults, and then predicts new episodes of the latest policy through `load_model`.
A plain ensemble, as format 1 had by default, is fitted to the same data beside the run. Each run is
a line of benchmarks/results/models.csv, so the same command resumes.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from benchmarks.learning import ROOT, SEEDS
from benchmarks.tasks import TASKS
from rllib_mbmpo import Trainer, load_model
from rllib_mbmpo.algorithm.agent import Agent
from rllib_mbmpo.control.exploration import real_action
from rllib_mbmpo.data.episodes import as_float
from rllib_mbmpo.data.seeds import torch_generator
from rllib_mbmpo.model.bands import forecast
from rllib_mbmpo.model.ensemble import Ensemble
from rllib_mbmpo.model.fitting import fit
from rllib_mbmpo.model.learned_model import LearnedModel
from rllib_mbmpo.nets.optimisers import Adam
from rllib_mbmpo.storage.migrations import FORMAT_1_DYNAMICS

STEPS = {
    **dict.fromkeys(["pendulum", "noisy-pendulum"], 1_000),
    **dict.fromkeys(["lunarlander", "hopper", "cheetah-run"], 6_000),
}
PLAIN = {"ensemble_size": 5, "lr": 5e-3, "batch_size": 128, "train_steps": 500, "weight_decay": 0.1}
AHEAD, NEW_STEPS, FAR = 10, 3_000, 3.0


class PlainEnsemble:
    """Deterministic members that all see the same data."""

    def __init__(self, agent: Agent, seed: int) -> None:
        hiddens = (64, 64) if len(agent.obs.names) <= 8 else (128, 128, 128)
        values: dict[str, Any] = {"fcnet_hiddens": hiddens, **FORMAT_1_DYNAMICS, **PLAIN}
        self._settings = replace(agent.settings.dynamics, **values)
        self.ensemble = Ensemble(agent.window, self._settings, torch_generator(seed))
        self._optimiser, self._rng = Adam(self.ensemble.weights), np.random.default_rng(seed)

    def fit(self, agent: Agent) -> None:
        """Takes one iteration's fit."""
        fit(self.ensemble, self._optimiser, agent.buffer, self._settings, self._rng)


def new_stretches(name: str, agent: Agent) -> tuple[np.ndarray, np.ndarray]:
    """Runs the adapted policies. Returns observations [N, AHEAD + 1, O] and actions [N, AHEAD, A]."""
    env, observations, actions, episode = TASKS[name].make(), [], [], 10_000
    while len(actions) < NEW_STEPS:
        controller, episode = agent.explorer(episode), episode + 1
        seen, taken, ended = [agent.obs.flatten(env.reset(seed=episode)[0])], [], False
        while not ended:
            action = real_action(controller, as_float(seen[-1][None]), len(taken), agent.action)
            obs, _, terminated, truncated, _ = env.step(action)
            taken.append(agent.action.flatten(action))
            seen.append(agent.obs.flatten(obs))
            ended = terminated or truncated or len(taken) == agent.fit_state.episode_limit
        for start in range(len(taken) - AHEAD + 1):
            observations.append(seen[start : start + AHEAD + 1])
            actions.append(taken[start : start + AHEAD])
    return np.array(observations), np.array(actions)


def measure(name: str, seed: int) -> dict[str, Any]:
    """Returns one run's figures."""
    trainer, reported = Trainer(TASKS[name].make, seed=seed), []
    agent = trainer._run.agent
    plain = PlainEnsemble(agent, seed)
    while len(agent.buffer) < STEPS[name]:
        reported.append(trainer.train()["dynamics"]["validation_error"])
        plain.fit(agent)
    with tempfile.TemporaryDirectory() as folder:
        model = load_model(trainer.save(folder))
    rows, actions = new_stretches(name, agent)
    start, real, spread = rows[:, 0], rows[:, 1:], agent.buffer.data.obs.std(0)
    moves = (spread > 0) & (rows[:, 0] != rows[:, 1]).any(0)

    def predict(starts: np.ndarray) -> list[np.ndarray]:
        band = model.predict(agent.obs.unflatten(starts), agent.action.unflatten(actions))
        return [agent.obs.flatten(x, real.shape[:2]) for x in (band.mean, band.low, band.high)]

    def size(difference: np.ndarray) -> np.ndarray:
        return np.asarray(np.sqrt(np.square(difference[..., moves] / spread[moves]).mean(-1)))

    mean, low, high = predict(start)
    inside = ((low <= real) & (real <= high)).mean(0)[:, moves]
    signs = np.random.default_rng(seed).choice([-1, 1], start.shape)
    _, far_low, far_high = predict(start + FAR * spread * signs)
    plain_mean = forecast(LearnedModel(plain.ensemble), as_float(start), as_float(actions)).mean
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
        "error_10_over_plain": errors[:, -1].mean() / size(plain_mean.numpy() - real)[:, -1].mean(),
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
