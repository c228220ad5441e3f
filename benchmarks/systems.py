"""The cost of much stored data, of a long log, and of the journal.

python -m benchmarks.systems stored-data
"""

import argparse
import itertools
import multiprocessing
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pandas as pd
import psutil

from rllib_mbmpo import Trainer
from rllib_mbmpo.data.episodes import Transition, Transitions
from rllib_mbmpo.data.journal import JournalFile
from rllib_mbmpo.env.recorder import Recorder


def _random_steps(episodes: int, seed: int = 0) -> tuple[Transitions, Any]:
    loop = Trainer("Pendulum-v1", seed=5000 + seed, train_batch_size=200 * episodes)._run
    list(loop.collect())
    return loop.held.buffer().data, loop.runners.simulator


def stored_data() -> None:
    """Times a default iteration with more and more stored steps: seeds 0-4, a process each."""
    found: dict[int, list[tuple[float, int]]] = {copies: [] for copies in (10, 100, 1000)}
    for seed, copies in itertools.product(range(5), found):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            found[copies].append(pool.apply(_iterate_with, (copies, seed)))
    for copies, rows in found.items():
        seconds, beside = map(median, zip(*rows, strict=True))
        print(f"{2000 * copies:,} steps: {seconds:.2f} s, {beside / 1e6:.0f} MB beside the data")


def _iterate_with(copies: int, seed: int) -> tuple[float, int]:
    """Returns the median of three iterations' seconds, and the most resident bytes after one."""
    work = {"num_maml_steps": 30, "dynamics_model": {"train_steps": 300}}  # Never cut short.
    (steps, _), trainer = _random_steps(10), Trainer("Pendulum-v1", seed=seed, **work)
    held, times, beside = trainer._run.held, [], []
    held.ledger.dataset.extend(Transitions.join([steps] * copies))
    trainer.train()  # The first one also scores the members on all that is new.
    for _ in range(3):
        start = time.process_time()
        trainer.train()
        times.append(time.process_time() - start)
        stored = sum(array.nbytes for array in vars(held.buffer().data).values())
        beside.append(psutil.Process().memory_info().rss - stored)
    return median(times), max(beside)


def long_log() -> None:
    """Loads long-format CSV files of one and ten million rows, each in a process of its own."""
    tags = [f"TI-{number}.PV" for number in range(3)] + ["TIC-9.OP"]
    options = {"obs": tags[:3], "action": tags[3:], "time": "Time"}
    code = f"""
import resource, sys, time
from rllib_mbmpo import Trainer
trainer, start = Trainer("Pendulum-v1", reward_fn=lambda obs, *_: obs[:, 0]), time.process_time()
steps = trainer.add_data(sys.argv[1], **{options})
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
print(f"{{steps:,}} steps in {{time.process_time() - start:.1f}} s; the process peaks at {{peak:.0f}} MB")
"""
    rng, block = np.random.default_rng(0), 250_000
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log.csv")
        for number in range(10):
            seconds = (number * block + np.arange(block)).repeat(len(tags))
            columns = {
                "Time": np.datetime64("2026-01-01T00:00:00") + seconds,
                "Tag": tags * block,
                "Value": rng.uniform(-1, 1, len(seconds)).round(4),
                "Quality": "Good",
            }
            pd.DataFrame(columns).to_csv(path, mode="a", header=not number, index=False)
            if number in (0, 9):
                print(f"{number + 1} million rows:", end=" ", flush=True)
                subprocess.run([sys.executable, "-c", code, path], check=True)


def journal() -> None:
    """Times the journal: per step, and as a share of three iterations on Pendulum with their saves."""
    for width in (3, 17, 376):
        row = Transition(np.ones(width), np.ones(width // 3), 1.0, np.ones(width), False, False)
        with tempfile.TemporaryDirectory() as folder:
            file, start = JournalFile(Path(folder, "file")), time.perf_counter()
            recorder = Recorder(lambda file=file: file, lambda _: None)
            for _ in range(10_000):
                recorder.begin("")
                recorder.end("", row)
            print(f"{width} entries: {(time.perf_counter() - start) * 100:.0f} µs a step")
    extra = {}
    for is_on in (False, True):
        seconds = []
        for _ in range(9):
            with tempfile.TemporaryDirectory() as folder:
                trainer = Trainer("Pendulum-v1", seed=0, journal=None if is_on else False)
                start = time.perf_counter()
                for _ in range(3):  # Learning would only add noise.
                    list(trainer._run.collect())
                    trainer._run.held.state.dynamics.findings.fitted_rows = len(
                        trainer._run.held.buffer()
                    )
                    trainer.save(Path(folder, "saved"))
                seconds.append(time.perf_counter() - start)
        extra[is_on] = median(seconds)
    whole = [trainer.train()["time_total_s"] for trainer in [Trainer("Pendulum-v1")] * 3]
    cost = extra[True] - extra[False]
    print(f"{cost * 1e3:.0f} ms, or {cost / 600 * 1e6:.0f} µs a step")
    print(f"{cost / whole[-1]:.2%} of {whole[-1]:.1f} s")


def main() -> None:
    """Runs the named benchmarks."""
    known = (stored_data, long_log, journal)
    by_name = {function.__name__.replace("_", "-"): function for function in known}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=by_name)
    names = parser.parse_args().names
    for name in names:
        print(f"{name}: {by_name[name].__doc__}")
        by_name[name]()


if __name__ == "__main__":
    main()
