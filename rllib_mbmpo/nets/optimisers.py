"""AdamW for a stack of flat weights, plain or in each layer's principal axes, and the undoing of a step.

`torch.optim`'s classes spend more time per step on bookkeeping than our small networks spend on
arithmetic, and their state is not plain arrays. Here the state is buffers, saved and rolled back with
the weights.
"""

from copy import deepcopy
from itertools import groupby
from typing import Self

import torch
from torch import Tensor, nn

from rllib_mbmpo.nets.custom import Network
from rllib_mbmpo.nets.kernels import for_products
from rllib_mbmpo.nets.networks import product

BETAS = (0.9, 0.99)
# The moments of a dead unit would decay to subnormal numbers, on which a CPU is 30 times as slow.
LEAST_GRADIENT = 1e-15
WARM_UP_STEPS = 10
STEPS_PER_SAMPLE = 4
STEPS_PER_TURN = 100
EARLY_TURNS = (0, 10, 30)
MEMORY = 0.97
NEGLIGIBLE = 1e-9  # Products of smaller numbers would be subnormal, and slow.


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
    """Holds Adam's moments in each layer's own axes: one-sided SOAP (Vyas et al., 2024).

    A layer's inputs are strongly correlated, so Adam's one step size per weight fits the loss badly.
    Along the principal axes they are not. Turning the output side too costs more than it gains here.
    """

    def __init__(self, like: Tensor, network: Network) -> None:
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


def make_optimiser(weights: Tensor, network: Network, precondition: bool) -> Adam:
    """Returns the optimiser for `weights`, a stack of `network`'s."""
    return PreconditionedAdam(weights, network) if precondition else Adam(weights)


class Snapshot:
    """A copy of some modules' state, to go back to."""

    def __init__(self, *modules: nn.Module) -> None:
        self._tensors = [t for module in modules for t in module.state_dict().values()]
        self._copies = [tensor.clone() for tensor in self._tensors]

    def still_finite(self) -> bool:
        """Says whether the modules hold no NaN or infinity now."""
        values = torch.cat([tensor.flatten() for tensor in self._tensors])
        return bool(values.mul_(0).sum() == 0)  # Several times quicker than `isfinite`.

    def restore(self) -> None:
        """Gives them back the copied state."""
        for tensor, copy in zip(self._tensors, self._copies, strict=True):
            tensor.copy_(copy)
