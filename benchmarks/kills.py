"""Stops `rllib train` at a random moment, resumes it, and audits the steps against the env's meter.

python -m benchmarks.kills [--runs 30] [--trainer]

Each finished run is a line of benchmarks/results/kills.csv, so the same command resumes. With
--trainer, a default `Trainer` is killed instead: see trainer_kills.py.
"""

import argparse
import contextlib
import csv
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import psutil

from benchmarks.trainer_kills import kill_and_recover

CAP, BATCH, HORIZON = 300, 100, 50
SIGNALS, PHASES = ("SIGINT", "SIGTERM", "SIGKILL"), ("stepping", "fitting", "saving")
RESULTS = Path(__file__).parent / "results" / "kills.csv"


class Metered(gym.Wrapper[Any, Any, Any, Any]):
    """A slow Pendulum that notes each call in a file, with its time, before it does anything else."""

    def __init__(self, meter: str) -> None:
        super().__init__(gym.make("Pendulum-v1", max_episode_steps=HORIZON))
        self._meter = meter
        self._note("open")

    def _note(self, event: str) -> None:
        with open(self._meter, "ab", buffering=0) as file:
            file.write(f"{event} {time.time()}\n".encode())

    def step(self, action: Any) -> Any:
        """Takes 15 ms."""
        self._note("step")
        time.sleep(0.015)
        return self.env.step(action)

    def close(self) -> None:
        """Notes that."""
        self._note("close")


def times(meter: Path, event: str) -> list[float]:
    """Returns when the env saw each `event`."""
    lines = meter.read_text().splitlines() if meter.exists() else []
    return [float(line.split()[1]) for line in lines if line.startswith(event)]


def command(folder: Path, runners: int, seed: int) -> list[str]:
    """Returns the arguments of `rllib`."""
    config = {
        "env_config": {"meter": str(folder / "meter")},
        "max_real_steps": CAP,
        "train_batch_size": BATCH,
        "num_env_runners": runners,
        "num_maml_steps": 4,
        "dynamics_model": {"train_steps": 150},
        "seed": seed,
    }
    return [
        *("train", "--env", "benchmarks.kills.Metered", "--config", json.dumps(config)),
        *("--local-dir", str(folder), "--ray-num-cpus", str(runners + 1)),
    ]


def _await_moment(
    process: subprocess.Popen[str], folder: Path, phase: str, chance: random.Random
) -> None:
    steps = chance.randrange(1, CAP - 10) if phase == "stepping" else BATCH * chance.randint(1, 2)
    while len(times(folder / "meter", "step")) < steps:
        assert process.poll() is None, process.communicate()
        time.sleep(0.01)
    # The journal has two segments for as long as a save takes.
    while phase == "saving" and len(list(folder.glob("*/*/journal/segment-*"))) < 2:
        assert process.poll() is None, process.communicate()
        time.sleep(0.001)
    time.sleep(
        chance.uniform(
            *{"stepping": (0, 0.015), "fitting": (0.05, 0.3), "saving": (0, 0.02)}[phase]
        )
    )


def stop_and_resume(
    folder: Path, name: str, phase: str, runners: int, whole_group: bool, seed: int
) -> dict[str, Any]:
    """Does one run, and returns its audit. `whole_group` signals Ray's own processes too."""
    from rllib_mbmpo.storage.resuming import latest_state

    rllib, meter = (
        [sys.executable, "-m", "rllib_mbmpo", *command(folder, runners, seed)],
        folder / "meter",
    )
    output: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(rllib, start_new_session=True, **output) as process:
        while not meter.exists():
            assert process.poll() is None, process.communicate()
            time.sleep(0.1)
        _await_moment(process, folder, phase, random.Random(seed))
        signalled_at = time.time()
        (os.killpg if whole_group else os.kill)(process.pid, getattr(signal, name))
        orphans = _processes_of(process.pid)
        process.wait()
        ended_after = time.time() - signalled_at
        time.sleep(max(0.0, signalled_at + 4 - time.time()))  # Long enough for a late step to show.
        for orphan in orphans:
            with contextlib.suppress(psutil.NoSuchProcess):
                orphan.kill()
        printed = process.communicate()[0]
    before = times(meter, "step")
    audit = {
        "status": process.returncode,
        "seconds_to_exit": round(ended_after, 1),
        "says_how_to_resume": "--resume" in printed,
        "envs_left_open": len(times(meter, "open")) - len(times(meter, "close")),
        "last_step_after_signal_s": round(before[-1] - signalled_at, 2),
        "paid_at_stop": len(before),
        "kept_at_stop": len(latest_state(folder / "default")[0].transitions()),
    }
    subprocess.run([*rllib, "--resume"], check=True, capture_output=True)
    state = latest_state(folder / "default")[0]
    steps = state.transitions()
    return audit | {
        "paid": len(times(meter, "step")),
        "reported": state.account.real_steps,
        "kept": len(steps),
        "distinct": len(np.unique(np.hstack([steps.obs, steps.action]), axis=0)),
    }


def _processes_of(leader: int) -> list[psutil.Process]:
    """Finds what the command started, also after its death: it was the leader of their session."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError):
            found += [process] * (os.getsid(process.pid) == leader and process.pid != leader)
    return found


def main() -> None:
    """Goes through signals, phases and runner counts in turn."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=30)
    parser.add_argument("--out", type=Path)
    parser.add_argument("--trainer", action="store_true")
    args = parser.parse_args()
    args.out = args.out or (RESULTS.with_stem("trainer-kills") if args.trainer else RESULTS)
    done = len(args.out.read_text().splitlines()) - 1 if args.out.exists() else 0
    for seed in range(done, args.runs):
        case = {
            "name": SIGNALS[seed % 3],
            "phase": PHASES[seed // 6 % 3],
            "runners": 2 * (seed // 3 % 2),
            "whole_group": seed >= 18,
            "seed": seed,
        }
        with tempfile.TemporaryDirectory() as folder:
            row = (
                kill_and_recover(Path(folder), seed)
                if args.trainer
                else case | stop_and_resume(Path(folder), **case)
            )
        with args.out.open("a", newline="") as file:
            writer = csv.DictWriter(file, list(row), lineterminator="\n")
            if not seed:
                writer.writeheader()
            writer.writerow(row)
        print(row, flush=True)


if __name__ == "__main__":
    main()
