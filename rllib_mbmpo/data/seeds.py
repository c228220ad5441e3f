"""Random streams named by what they are for.

A stream depends on the run's seed, a purpose and a counter, and on nothing else. So results do not
depend on which process does the work, and a checkpoint needs no generator state.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import numpy as np
import torch


class Purpose(IntEnum):
    """The uses of randomness. The values are part of what makes a run repeatable."""

    WEIGHTS = 0
    EPISODE = 1
    FIT = 2
    IMAGINE = 3
    UPDATE = 4
    EVALUATE = 5
    DIAGNOSE = 6
    ACT = 7
    GLOBAL = 8
    COMPARE = 11
    REFINE = 13


def derive_seed(seed: int | None, purpose: Purpose, counter: int = 0) -> int:
    """Returns a 31-bit seed, which every simulator accepts."""
    assert seed is not None, "A run draws its seed when it starts."
    return int(np.random.SeedSequence([seed, purpose, counter]).generate_state(1)[0] >> 1)


def torch_generator(seed: int) -> torch.Generator:
    """Returns a CPU generator. Draws are made there and moved, so all devices see the same ones."""
    return torch.Generator().manual_seed(seed)


@contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Seeds the global generators, which many envs draw from, and gives the user's back afterwards."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    random.seed(derive_seed(seed, Purpose.GLOBAL, 0))
    np.random.seed(derive_seed(seed, Purpose.GLOBAL, 1))
    for generator in (torch.default_generator, *torch.cuda.default_generators):
        generator.manual_seed(derive_seed(seed, Purpose.GLOBAL, 2))
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
        torch.cuda.set_rng_state_all(on_gpus)


def gumbel_noise(shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    """Draws noise whose sum with logits has its maximum at a softmax sample."""
    return -torch.rand(shape, generator=generator).clamp(min=1e-20).log().neg().log()
