"""The wall-clock time of an iteration: on one core, on two threads, and on a GPU.

    python -m benchmarks.devices one-core-1 gpu-1 --seeds 0

A case's number is its `effort`. An iteration is one episode of HalfCheetah-v5 and one round.
"""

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
    "gpu-replayed": {"num_gpus": 1, "torch_compile_learner": True},
}


def timed_iterations(device: str, effort: int, seed: int) -> dict[str, Any]:
    """Returns the seconds of the first iteration, and the median of the next three."""
    if "num_gpus" in DEVICES[device] and not torch.cuda.is_available():
        raise SystemExit("This case needs a GPU.")
    settings = {"learn_every": 0, "effort": effort, "seed": seed, **DEVICES[device]}
    with Trainer("HalfCheetah-v5", journal=False, **settings) as trainer:
        first, *seconds = (trainer.train()["time_this_iter_s"] for _ in range(4))
    return {"first": first, "seconds": median(seconds)}


if __name__ == "__main__":
    cases = {f"{d}-{e}": partial(timed_iterations, d, e) for d in DEVICES for e in (1, 4, 16)}
    run_cases("devices", cases, __doc__)
