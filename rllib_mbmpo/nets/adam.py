"""AdamW for one stack of flat weights, on torch's fused kernel.

`torch.optim`'s classes spend more time per step on bookkeeping than our small networks spend on
arithmetic, and their state is not plain arrays. Here the state is buffers, saved and rolled back with
the weights.
"""

from copy import deepcopy
from typing import Self

import torch
from torch import Tensor, nn

BETAS = (0.9, 0.99)
# The moments of a dead unit would decay to subnormal numbers, on which a CPU is 30 times as slow.
LEAST_GRADIENT = 1e-15
WARM_UP_STEPS = 10


def rate_share(step: int, steps: int) -> float:
    """Rises from 0 over the first of a fit's `steps`, and falls to 0 at its end."""
    return min((step + 1) / WARM_UP_STEPS, 1.0) * (1.01 - step / steps)


class Adam(nn.Module):
    """Holds the running moments of one weight tensor's gradient. All but `steps` are [K, ...]."""

    first: Tensor
    second: Tensor
    steps: Tensor

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self.register_buffer("first", torch.zeros_like(like))
        self.register_buffer("second", torch.zeros_like(like))
        self.register_buffer("steps", like.new_zeros(()))

    @torch.no_grad()
    def step(
        self, weights: Tensor, gradient: Tensor, lr: float, decay: float = 0.0, number: int = 0
    ) -> None:
        """Moves `weights` in place against `gradient`.

        `number` is the value of `steps`, which the caller counts so as not to wait for the device.
        """
        self.steps.add_(1)
        torch._fused_adamw_(
            [weights],
            [gradient + LEAST_GRADIENT],
            [self.first],
            [self.second],
            [],
            [self.steps],
            lr=lr,
            beta1=BETAS[0],
            beta2=BETAS[1],
            weight_decay=decay,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )

    def part(self, rows: slice) -> Self:
        """Returns a copy for those of the K networks."""
        stacked = {id(state): state[rows].clone() for state in self.buffers() if state.dim()}
        return deepcopy(self, stacked)

    def take(self, rows: slice, part: Self) -> None:
        """Undoes `part`."""
        for own, new in zip(self.buffers(), part.buffers(), strict=True):
            (own[rows] if own.dim() else own).copy_(new)
