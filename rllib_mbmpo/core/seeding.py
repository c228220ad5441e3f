"""Random streams named by what they are for.

A stream depends on the run's seed, a purpose and a counter, and on nothing else. So results do not
depend on which process does the work, and a checkpoint needs no generator state.
"""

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


def derive_seed(seed: int, purpose: Purpose, counter: int = 0) -> int:
    """Returns a 31-bit seed, which every simulator accepts."""
    return int(np.random.SeedSequence([seed, purpose, counter]).generate_state(1)[0] >> 1)


def torch_generator(seed: int) -> torch.Generator:
    """Returns a CPU generator. Draws are made there and moved, so all devices see the same ones."""
    return torch.Generator().manual_seed(seed)


def gumbel_noise(shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    """Draws noise whose sum with logits has its maximum at a softmax sample."""
    return -torch.rand(shape, generator=generator).clamp(min=1e-20).log().neg().log()
