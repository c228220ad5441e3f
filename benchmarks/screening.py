"""What each mechanism of the learner is worth, by a random factorial design.

    python -m benchmarks.screening small --runs 300 [--worker 0/2]

Each run draws a task and a seed, and turns each switch off with the chance `OFF`. A regression of the
scores on the tasks and the switches then lets every run inform every switch. To judge a new idea, give
it a line in `SWITCHES`, and screen into a new file.
"""

import argparse
import json
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pandas as pd
import torch
from scipy import stats

from benchmarks.cases import RESULTS
from benchmarks.learning import acting
from benchmarks.tasks import TASKS, judge
from rllib_mbmpo import Trainer
from rllib_mbmpo.config.choosing import Architecture, Shapes
from rllib_mbmpo.config.options import merged

OFF = 0.25
FIRST_SEED = 1_000  # The seeds that the docs report are lower.


class Stop(NamedTuple):
    """The real steps at which a task's curve is steep, and the returns that score 0 and 1,000."""

    steps: int
    worst: float = 0.0
    best: float = 1_000.0


KINDS = {
    "small": {
        "pendulum": Stop(400, -1_200, -150),
        "cartpole": Stop(300, 0, 500),
        "inverted-pendulum": Stop(400),
        "acrobot": Stop(400, -500, -80),
        "mountaincar": Stop(400, -200, -100),
        "mountaincar-continuous": Stop(400, 0, 95),
        "noisy-pendulum": Stop(600, -1_200, -200),
        "blind-cartpole": Stop(400, 0, 500),
    },
    "large": {
        "ball_in_cup-catch": Stop(4_000),
        "cheetah-run": Stop(7_500),
        "finger-spin": Stop(7_500),
        "reacher-hard": Stop(10_000),
        "walker-walk": Stop(7_500),
        "halfcheetah": Stop(10_000, 0, 5_000),
        "hopper": Stop(5_000, 0, 3_300),
        "lunarlander": Stop(7_500, -200, 280),
    },
}


class Off(NamedTuple):
    """Turns a mechanism off: by settings, by other values for our names, or by a missing part."""

    settings: Mapping[str, Any] = {}
    values: Mapping[str, Any] = {}
    part: str | None = None


def _no_jumps(steps: Any) -> np.ndarray:
    return np.zeros(len(steps))


SWITCHES = {
    "inner step": Off({"inner_adaptation_steps": 0}),
    "optimism": Off({"optimism": 0.0}),
    "bonus on flat rewards": Off(values={"model.bonus.FLAT_WEIGHT": 1e-9}),
    "coloured noise": Off(values={"state.COLOUR": 0.0}),
    "overshoot penalty": Off(values={"algorithm.objective.OVERSHOOT_COEFF": 0.0}),
    "centred rewards": Off(values={"algorithm.imagination.centred": lambda rewards, *_: rewards}),
    "siblings' baseline": Off(values={"algorithm.imagination.beside_siblings": lambda x, *_: x}),
    "recent starts": Off(values={"algorithm.starts.RECENCY": 1.0}),
    "early starts": Off({"reset_start_share": 0.0}, {"algorithm.starts.EARLY_SHARE": 0.0}),
    "starts before rewards": Off(values={"algorithm.starts.REWARDED_SHARE": 0.0}),
    "onward starts": Off(values={"algorithm.starts.ONWARD_SHARE": 0.0}),
    "averaging": Off({"average_over": 0}),
    "rare steps": Off(values={"model.fitting.RARE_SHARE": 0.0}),
    "left-out blocks": Off(values={"model.fitting.LEFT_OUT_SHARE": 0.0}),
    "terminal rewards": Off(
        values={"model.fitting.terminal_jumps": _no_jumps}, part="terminal_rewards"
    ),
    "history search": Off({"history_length": 1}),
    "SOAP": Off(values={"nets.optimisers.PreconditionedAdam._turn": lambda _: None}),
    "reward network": Off(part="reward_network"),
    "process noise": Off(part="process_noise"),
    "Fourier features": Off(part="fourier_features"),
    "residual layers": Off(part="residual"),
    "skip connection": Off(part="skip_connection"),
    "layer norm": Off(part="layer_norm"),
    "formula for gamma": Off({"gamma": 0.98}),
    "formula for learn_every": Off({"learn_every": 200}),
    "formula for rollout_length": Off({"rollout_length": 16}),
    "formula for max_log_std": Off({"max_log_std": -0.5}),
    "formula for the members' lr": Off({"dynamics_model": {"lr": 0.008}}),
}


def score(task: str, stop: Stop, seed: int, off: list[str]) -> float:
    """Trains without the switches `off`, and scales the policy's return."""
    settings: dict[str, Any] = {"seed": seed, "journal": False, "max_real_steps": stop.steps}
    parts = Architecture(**{part: False for name in off if (part := SWITCHES[name].part)})
    at_start = Shapes.at_start
    values = {
        "model.identification.Architecture": lambda: parts,
        "holdings.Shapes.at_start": lambda *given: replace(at_start(*given), architecture=parts),
    }
    for name in off:
        settings = merged(settings, SWITCHES[name].settings)
        values |= SWITCHES[name].values
    with ExitStack() as stack:
        for name, value in values.items():
            stack.enter_context(mock.patch(f"rllib_mbmpo.{name}", value))
        trainer = stack.enter_context(Trainer(TASKS[task].make, **settings))
        while not trainer.train()["done"]:
            pass
        found = judge(TASKS[task].make(), acting(trainer))
    return float(np.clip(1_000 * (found - stop.worst) / (stop.best - stop.worst), 0, 1_000))


def effects(runs: pd.DataFrame) -> pd.DataFrame:
    """Returns what each switch adds to the score while on, and half of its 95% interval."""
    is_on = pd.DataFrame({name: [name not in off for off in runs["off"]] for name in SWITCHES})
    design = pd.concat([is_on, pd.get_dummies(runs["task"])], axis=1).to_numpy(float)
    weights, _, rank, _ = np.linalg.lstsq(design, runs["score"])
    freedom = len(runs) - rank
    variance = np.square(runs["score"] - design @ weights).sum() / max(freedom, 1)
    errors = np.sqrt(variance * np.linalg.pinv(design.T @ design).diagonal())
    table = pd.DataFrame({"effect": weights, "interval": stats.t.ppf(0.975, freedom) * errors})
    return table[: len(SWITCHES)].set_axis(list(SWITCHES))


def main() -> None:
    """Does the runs that the file lacks, and prints the effects."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("--runs", type=int, default=300)
    parser.add_argument("--worker", default="0/1", help="Does every N-th run, as I/N.")
    parser.add_argument("--out", type=Path)
    args = parser.parse_args()
    path, tasks = args.out or RESULTS / f"screening-{args.kind}.jsonl", KINDS[args.kind]
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    path.touch()
    done = {json.loads(line)["seed"] for line in path.read_text().splitlines()}
    worker, workers = map(int, args.worker.split("/"))
    for seed in range(FIRST_SEED + worker, FIRST_SEED + args.runs, workers):
        if seed not in done:
            rng = np.random.default_rng(seed)
            task, off = str(rng.choice([*tasks])), [name for name in SWITCHES if rng.random() < OFF]
            row = {"seed": seed, "task": task, "score": round(score(task, tasks[task], seed, off))}
            with path.open("a") as file:
                print(json.dumps(row | {"off": off}), file=file)
    print(effects(pd.read_json(path, lines=True)).round().to_string())


if __name__ == "__main__":
    main()
