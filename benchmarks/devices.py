"""The wall-clock time of a round of learning: on one core, on two threads, and on a GPU.

    python -m benchmarks.devices one-core-1 gpu-1 --seeds 0

A case's number is its `effort`. Each round has the same 3,000 random steps of HalfCheetah-v5.
"""

import time
from functools import partial
from statistics import median
from typing import Any

import torch

from benchmarks.cases import run_cases
from rllib_mbmpo import Trainer

DEVICES: dict[str, dict[str, int]] = {
    "one-core": {},
    "two-threads": {"num_cpus_for_main_process": 2},
    "gpu": {"num_gpus": 1},
}


def timed_rounds(device: str, effort: int, seed: int) -> dict[str, Any]:
    """Returns the seconds of a first round, which loads the kernels, and the median of three more."""
    if device == "gpu" and not torch.cuda.is_available():
        raise SystemExit("This case needs a GPU.")
    settings = {"train_batch_size": 3_000, "effort": effort, "seed": seed, **DEVICES[device]}
    with Trainer("HalfCheetah-v5", journal=False, **settings) as trainer:
        first, seconds = trainer.train()["time_this_iter_s"], []
        for _ in range(3):
            start = time.perf_counter()
            trainer.learn()
            seconds.append(time.perf_counter() - start)
    return {"first": first, "seconds": median(seconds)}


if __name__ == "__main__":
    cases = {f"{d}-{e}": partial(timed_rounds, d, e) for d in DEVICES for e in (1, 4, 16)}
    run_cases("devices", cases, __doc__)
