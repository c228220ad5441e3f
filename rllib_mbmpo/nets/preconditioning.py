"""Adam in the principal axes of each layer's gradients: one-sided SOAP (Vyas et al., 2024).

A layer's inputs are strongly correlated, so Adam's one step size per weight fits the loss badly.
Along the principal axes they are not. Turning the output side too costs more than it gains here.
"""

from itertools import groupby

import torch
from torch import Tensor, nn

from rllib_mbmpo.nets.adam import LEAST_GRADIENT, Adam
from rllib_mbmpo.nets.kernels import for_products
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
        # Neighbouring layers of one shape are turned in one product.
        shapes = [tuple(block.shape[1:]) for block in network.blocks(like)]
        runs = [(shape, [*run]) for shape, run in groupby(range(len(shapes)), shapes.__getitem__)]
        self._runs = [(shape, slice(run[0], run[-1] + 1)) for shape, run in runs]
        self._run_sizes = [rows * columns * len(run) for (rows, columns), run in runs]

    @torch.no_grad()
    def step(
        self, weights: Tensor, gradient: Tensor, lr: float, decay: float = 0.0, number: int = 0
    ) -> None:
        """See `Adam.step`."""
        blocks, gradient = self._network.blocks, gradient + LEAST_GRADIENT
        if number % STEPS_PER_SAMPLE == 0:
            for axes, block in zip(self._axes, blocks(gradient), strict=True):
                axes.covariance.baddbmm_(block, block.mT, beta=MEMORY)
        if number % STEPS_PER_TURN == 0 or number in EARLY_TURNS:
            moments = zip(self._axes, blocks(self.first), blocks(self.second), strict=True)
            for axes, first, second in moments:
                change = axes.turn()
                first.copy_(change @ first)
                second.copy_(change.square() @ second)

        bases = [
            own[0] if len(own) == 1 else torch.stack(own, dim=1).flatten(0, 1)
            for own in ([axes.basis for axes in self._axes[run]] for _, run in self._runs)
        ]
        turned = self._times([basis.mT for basis in bases], gradient)
        move = torch.zeros_like(turned)
        super().step(move, turned, lr)
        weights.mul_(1 - lr * decay).add_(self._times(bases, move))

    def _times(self, matrices: list[Tensor], values: Tensor) -> Tensor:
        """Multiplies each run of layers in `values` [K, P] by its matrices, [K * layers, I, I]."""
        parts, products = values.split_with_sizes(self._run_sizes, dim=1), []
        for matrix, part, (shape, _) in zip(matrices, parts, self._runs, strict=True):
            with for_products(part.numel() * shape[0]):
                products.append(product(matrix, part.reshape(-1, *shape)).reshape(len(values), -1))
        return torch.cat(products, dim=1)


def make_optimiser(weights: Tensor, network: MLP, precondition: bool) -> Adam:
    """Returns the optimiser for `weights`, a stack of `network`'s."""
    return PreconditionedAdam(weights, network) if precondition else Adam(weights)
