"""Runs MB-MPO and its peers on the same tasks, seeds, evaluation and cores.

    python -m benchmarks.learning pendulum --methods mbmpo,sbx-sac

Each finished run's curve is appended to benchmarks/results/learning.csv. Runs that are there are
skipped, so the same command resumes. Time leaves out start-up and evaluation.
"""

import argparse
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import torch
from filelock import FileLock

from benchmarks.cases import RESULTS
from benchmarks.peers import PEERS, Progress
from benchmarks.tasks import TASKS, Act, judge

ROOT = Path(__file__).parent
CURVES = RESULTS / "learning.csv"
SEEDS = "0,1,2,3,4"
# "mbmpo" is pure defaults and the plain env. Those in `EXAMPLES` read a tuned example.
VARIANTS: dict[str, dict[str, Any]] = {
    "mbmpo": {},
    "mbmpo-tuned": {},
    "mbmpo-2023": {},
    "mbmpo-gpu": {"num_gpus": 1},
    "mbmpo-history": {"history_length": 4},
    "mbmpo-lstm": {"model": {"use_lstm": True, "lstm_use_prev_action": True}},
}
EXAMPLES = {"mbmpo-tuned": "{}-mbmpo.yaml", "mbmpo-2023": "{}-2023-mbmpo.yaml"}


def acting(trainer: Any, unit: str = "") -> Callable[[], Act]:
    """Adapts a trainer's present meta-policy to `judge`."""
    from rllib_mbmpo.control.serving import LoadedPolicy

    def new_episode() -> Act:
        held = trainer._run.held
        return LoadedPolicy(held.controller(unit), held.obs, held.action)

    return new_episode


def mbmpo(method: str, task: str, seed: int, cores: int, cap: int | None) -> Progress:
    """Trains for at most `cap` real steps."""
    from rllib_mbmpo import Trainer
    from rllib_mbmpo.cli.experiments import read_experiments

    settings = {"env": TASKS[task].make, **VARIANTS[method]}
    if method in EXAMPLES:
        (example,) = read_experiments(
            ROOT.parent / "tuned_examples" / EXAMPLES[method].format(task)
        )
        settings |= example.config | {"env": example.env, "evaluation_interval": None}
    settings |= {"max_real_steps": cap, "num_cpus_for_main_process": cores, "seed": seed}
    steps = 0
    with TemporaryDirectory() as journal, Trainer(journal=journal, **settings) as trainer:
        while True:
            yield steps, acting(trainer)
            steps = trainer.train()["num_env_steps_sampled_lifetime"]


def curve(
    method: str, name: str, seed: int, cores: int, hold: int, to_end: bool, minutes: list[float]
) -> Iterator[dict[str, float]]:
    """Trains until the steps are used up or, unless `to_end`, `hold` past the target.

    With `minutes`, it is judged after each of those CPU times instead, and ends with the last.
    """
    task, is_peer = TASKS[name], method in PEERS
    limit = task.peer_steps if is_peer else task.max_steps
    if method == "mbmpo-tuned":
        limit = max(limit, task.tuned_steps)
    if is_peer:
        progress = PEERS[method](name, seed, cores)
    else:
        progress = mbmpo(method, name, seed, cores, limit if to_end else None)
    next(progress)  # Start-up.
    env = TASKS[task.judged_in or name].make()
    steps, judged_at, seconds, cpu_seconds, since_target = 0, 0, 0.0, 0.0, -1
    marks = sorted(60 * each for each in minutes)

    def goes_on() -> bool:
        if minutes:
            return bool(marks)
        return steps < limit if to_end or since_target < 0 else since_target < hold

    while goes_on():
        start, cpu_start = time.perf_counter(), time.process_time()
        steps, new_episode = next(progress)
        seconds += time.perf_counter() - start
        cpu_seconds += time.process_time() - cpu_start
        is_due = steps // task.judging_interval > judged_at // task.judging_interval
        if cpu_seconds < marks[0] if marks else to_end and not is_due:
            continue
        del marks[:1]
        score, judged_at = judge(env, new_episode), steps
        since_target += since_target >= 0 or score >= task.target
        yield {
            "real_steps": steps,
            "seconds": round(seconds, 2),
            "cpu_seconds": round(cpu_seconds, 2),
            "return": round(score, 2),
            "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
        }


def stored_curves(task: str, method: str, path: Path = CURVES) -> dict[int, pd.DataFrame]:
    """Returns the finished runs of one method on one task, by seed."""
    if not path.exists():
        return {}
    rows = pd.read_csv(path)
    return dict(list(rows[(rows["task"] == task) & (rows["method"] == method)].groupby("seed")))


def append_curve(path: Path, rows: list[dict[str, Any]]) -> None:
    """Adds a finished run to the table at `path`, which other processes may be adding to."""
    with FileLock(path.with_suffix(".lock")):
        pd.DataFrame(rows).to_csv(path, mode="a", header=not path.exists(), index=False)


def main() -> None:
    """Runs each method in a process of its own, held to the chosen cores."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--methods", default="mbmpo", help=", ".join([*VARIANTS, *PEERS]))
    parser.add_argument("--seeds", default=SEEDS)
    parser.add_argument("--cores", default="0", help="The ids of the cores to run on, as in 0,1.")
    parser.add_argument(
        "--hold", type=int, default=0, help="Evaluations to go on after the target."
    )
    parser.add_argument("--to-end", action="store_true", help="Use up the task's real steps.")
    parser.add_argument(
        "--minutes", type=float, nargs="+", default=[], help="Judge at these CPU times."
    )
    parser.add_argument("--out", type=Path, default=CURVES)
    args = parser.parse_args()
    methods, cores = args.methods.split(","), {int(core) for core in args.cores.split(",")}
    if unknown := set(methods) - {*VARIANTS, *PEERS}:
        parser.error(f"unknown method {unknown.pop()}")
    if len(methods) > 1:
        for method in methods:
            command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--methods", method]
            subprocess.run(command, check=True)
        return

    os.sched_setaffinity(0, cores)
    torch.set_num_threads(len(cores))  # More threads than cores would slow a peer a hundredfold.
    label = methods[0] + (f"-{len(cores)}-cores" if len(cores) > 1 else "")
    label = f"timed-{label}" if args.minutes else label
    for task in args.tasks:
        for seed in map(int, args.seeds.split(",")):
            if seed not in stored_curves(task, label, args.out):
                ending = (args.hold, args.to_end, args.minutes)
                rows = []
                for row in curve(methods[0], task, seed, len(cores), *ending):
                    rows.append({"task": task, "method": label, "seed": seed, **row})
                    print(task, label, seed, row, flush=True)  # A run may take hours.
                append_curve(args.out, rows)


if __name__ == "__main__":
    main()
