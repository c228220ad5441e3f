"""Adam in the principal axes of each layer's gradients: one-sided SOAP (Vyas et al., 2024).

A layer's inputs are strongly correlated, so Adam's one step size per weight fits the loss badly.
Along the principal axes they are not. Turning the output side too costs more than it gains here.
"""

import torch
from torch import Tensor, nn

from rllib_mbmpo.nets.adam import LEAST_GRADIENT, Adam
from rllib_mbmpo.nets.networks import MLP, product

STEPS_PER_SAMPLE = 4
STEPS_PER_TURN = 100
EARLY_TURNS = (0, 10, 30)
MEMORY = 0.97
NEGLIGIBLE = 1e-9  # Products of smaller numbers would be subnormal, and slow.


class _Axes(nn.Module):
    """The running covariance of one layer's gradient columns, and its eigenvectors; [K, I, I]."""

    covariance: Tensor
    basis: Tensor

    def __init__(self, count: int, size: int) -> None:
        super().__init__()
        self.register_buffer("covariance", torch.zeros(count, size, size))
        self.register_buffer("basis", torch.eye(size).repeat(count, 1, 1))

    def turn(self) -> Tensor:
        """Renews the basis, and returns the matrices that take old coordinates to new ones."""
        old = self.basis.clone()
        # A diverged fit is undone by the caller; it must not fail here first.
        vectors = torch.linalg.eigh(self.covariance.nan_to_num(0, 0, 0).double()).eigenvectors
        self.basis.copy_(vectors * (vectors.abs() > NEGLIGIBLE))
        return self.basis.mT @ old


class PreconditionedAdam(Adam):
    """Holds Adam's moments in each layer's own axes, for a stack of `network`'s weights."""

    def __init__(self, like: Tensor, network: MLP) -> None:
        super().__init__(like)
        self._network = network
        self._axes = [_Axes(len(like), block.shape[1]) for block in network.blocks(like)]
        self.axes = nn.ModuleList(self._axes)

    @torch.no_grad()
    def step(
        self, weights: Tensor, gradient: Tensor, lr: float, decay: float = 0.0, number: int = 0
    ) -> None:
        """See `Adam.step`."""
        blocks, gradient = self._network.blocks, gradient + LEAST_GRADIENT
        layers = list(zip(self._axes, blocks(gradient), strict=True))
        if number % STEPS_PER_SAMPLE == 0:
            for axes, block in layers:
                axes.covariance.baddbmm_(block, block.mT, beta=MEMORY)
        if number % STEPS_PER_TURN == 0 or number in EARLY_TURNS:
            moments = zip(self._axes, blocks(self.first), blocks(self.second), strict=True)
            for axes, first, second in moments:
                change = axes.turn()
                first.copy_(change @ first)
                second.copy_(change.square() @ second)

        turned = torch.cat(
            [product(axes.basis.mT, block).flatten(1) for axes, block in layers], dim=1
        )
        move = torch.zeros_like(turned)
        super().step(move, turned, lr)
        moves = [
            product(axes.basis, block) for axes, block in zip(self._axes, blocks(move), strict=True)
        ]
        weights.mul_(1 - lr * decay).add_(torch.cat([block.flatten(1) for block in moves], dim=1))


def make_optimiser(weights: Tensor, network: MLP, precondition: bool) -> Adam:
    """Returns the optimiser for `weights`, a stack of `network`'s."""
    return PreconditionedAdam(weights, network) if precondition else Adam(weights)
