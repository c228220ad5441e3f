"""AdamW for one stack of flat weights.

`torch.optim` spends more time per step on bookkeeping than our small networks spend on arithmetic,
and its state is not plain arrays. Here the state is three buffers, saved and rolled back with the
weights.
"""

import torch
from torch import Tensor, nn

BETAS = (0.9, 0.99)


class Adam(nn.Module):
    """Holds the running moments of one weight tensor's gradient."""

    first: Tensor
    second: Tensor
    steps: Tensor

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self.register_buffer("first", torch.zeros_like(like))
        self.register_buffer("second", torch.zeros_like(like))
        self.register_buffer("steps", torch.zeros(()))

    def _observe(self, gradient: Tensor) -> Tensor:
        """Updates the moments, and returns what `first` is divided by to give the step."""
        self.steps += 1
        self.first.lerp_(gradient, 1 - BETAS[0])
        self.second.mul_(BETAS[1]).addcmul_(gradient, gradient, value=1 - BETAS[1])
        size = (self.second / (1 - BETAS[1] ** self.steps)).sqrt_().add_(1e-8)
        return size.mul_(1 - BETAS[0] ** self.steps)

    @torch.no_grad()
    def step(self, weights: Tensor, gradient: Tensor, lr: float, decay: float = 0.0) -> None:
        """Moves `weights` in place against `gradient`."""
        size = self._observe(gradient)
        if decay:
            weights.mul_(1 - lr * decay)
        weights.addcdiv_(self.first, size, value=-lr)
