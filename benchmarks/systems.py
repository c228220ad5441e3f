"""Scaling, faults and memory.

python -m benchmarks.systems parallel-sampling
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
import tracemalloc
from pathlib import Path
from statistics import median
from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd
import psutil
import ray

from benchmarks.learning import acting
from benchmarks.tasks import TASKS, judge
from rllib_mbmpo import MBMPOConfig, Trainer
from rllib_mbmpo.cli.tables import write_log
from rllib_mbmpo.data.episodes import Transition, Transitions
from rllib_mbmpo.data.journal import JournalFile
from rllib_mbmpo.env.recorder import Recorder

PENDULUM = TASKS["pendulum"]


def _config(**settings: Any) -> MBMPOConfig:
    return MBMPOConfig().update_from_dict({"env": "Pendulum-v1", "seed": 0, **settings})


def _random_steps(episodes: int, seed: int = 0) -> tuple[Transitions, Any]:
    loop = Trainer("Pendulum-v1", seed=5000 + seed, train_batch_size=200 * episodes)._run
    list(loop.collect())
    return loop.held.buffer().data, loop.runners.simulator


def parallel_sampling() -> None:
    """Collects 800 steps from a simulator that sleeps 20 ms a step, with 1 and with 4 runners."""

    class Slow(gym.Wrapper[Any, Any, Any, Any]):
        def step(self, action: Any) -> Any:
            time.sleep(0.02)
            return self.env.step(action)

    seconds = {}
    for runners in (1, 4):
        config = _config(num_env_runners=runners, train_batch_size=800, num_maml_steps=1)
        algo = config.environment(lambda: Slow(gym.make("Pendulum-v1"))).build_algo()
        seconds[runners] = median(algo.train()["timers"]["sampling_s"] for _ in range(3))
        algo.stop()
    print(
        f"1 runner: {seconds[1]:.2f} s, 4: {seconds[4]:.2f} s, ratio {seconds[1] / seconds[4]:.2f}"
    )


def killed_runners() -> None:
    """Trains on Pendulum with 2 runners, and kills one at a random moment of every iteration."""

    def kill(pid: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

    for seed in range(3):
        algo, chance = _config(num_env_runners=2, seed=seed).build_algo(), random.Random(seed)
        group, score, steps = algo.env_runner_group, -np.inf, 0
        while score < PENDULUM.target and steps < 3000:
            while not (
                pids := group.foreach_env_runner(lambda _: os.getpid(), local_env_runner=False)
            ):
                group.probe_unhealthy_env_runners(timeout_seconds=5)
            killer = threading.Timer(chance.uniform(0, 2), kill, [chance.choice(pids)])
            killer.start()
            result = algo.train()
            killer.join()
            score, steps = (
                judge(PENDULUM.make(), acting(algo.trainer)),
                result["num_real_steps_lifetime"],
            )
        print(
            f"seed {seed}: {score:.0f} after {steps} real steps, lost ones included; "
            f"{result['fault_tolerance']['num_runners_lost']} runners lost in {algo.iteration} iterations"
        )
        algo.stop()


def memory() -> None:
    """Watches the process's memory over 200 iterations, each with a tenth of the usual work."""
    algo = _config(num_maml_steps=3, dynamics_model={"train_steps": 50}).build_algo()
    for iteration in range(1, 201):
        algo.train()
        if iteration in (10, 50, 100, 150, 200):
            stored = sum(
                array.nbytes for array in vars(algo.trainer._run.held.buffer().data).values()
            )
            resident = psutil.Process().memory_info().rss
            print(
                f"iteration {iteration}: {resident / 1e6:.1f} MB resident, {stored / 1e6:.1f} MB data"
            )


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


def large_log() -> None:
    """Loads CSV logs of one and ten million rows, and traces the first's peak of allocations."""
    steps, _ = _random_steps(10)

    def load(path: Path) -> tuple[float, Transitions]:
        trainer, start = Trainer("Pendulum-v1"), time.process_time()
        trainer.add_data(path)
        return time.process_time() - start, trainer._run.held.buffer().data

    with tempfile.TemporaryDirectory() as folder:
        write_log(path := Path(folder, "log.csv"), steps)
        header, rows = path.read_text().split("\n", 1)
        for copies in (500, 5_000):
            with path.open("w") as file:
                file.writelines([header, "\n", *[rows] * copies])
            seconds, stored = load(path)
            print(f"{len(stored):,} rows, {path.stat().st_size / 1e6:.0f} MB: {seconds:.1f} s")
            if copies == 500:
                tracemalloc.start()
                size = sum(array.nbytes for array in vars(load(path)[1]).values())
                print(
                    f"peak {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB for {size / 1e6:.0f} MB"
                )
                tracemalloc.stop()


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


def offline() -> None:
    """Trains from a CSV file of 2,000 random Pendulum steps, with no real step."""
    for seed in range(5):
        with tempfile.TemporaryDirectory() as folder:
            write_log(path := Path(folder, "log.csv"), _random_steps(10, seed)[0])
            algo = _config(initial_data=path, max_real_steps=0, seed=seed).build_algo()
        scores = []
        for _ in range(15):
            assert algo.train()["num_real_steps_lifetime"] == 0
            scores.append(round(judge(PENDULUM.make(), acting(algo.trainer))))
        print(f"seed {seed}: {scores}", flush=True)
        algo.stop()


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
    known = (
        parallel_sampling,
        killed_runners,
        memory,
        stored_data,
        large_log,
        long_log,
        offline,
        journal,
    )
    by_name = {function.__name__.replace("_", "-"): function for function in known}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=by_name)
    names = parser.parse_args().names
    ray.init(address="local", num_cpus=4, include_dashboard=False)
    for name in names:
        print(f"{name}: {by_name[name].__doc__}")
        by_name[name]()


if __name__ == "__main__":
    main()
