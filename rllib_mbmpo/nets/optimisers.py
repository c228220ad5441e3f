"""AdamW for a stack of flat weights, plain or in each layer's principal axes.

`torch.optim`'s classes spend more time per step on bookkeeping than our small networks spend on
arithmetic, and their state is not plain arrays. Here the state is buffers, saved and copied with
the weights.
"""

import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

BETAS, EPSILON = (0.9, 0.99), 1e-5
# The moments of a dead unit would decay to subnormal numbers, on which a CPU is 30 times as slow.
LEAST_GRADIENT = 1e-15
WARM_UP_STEPS = 10
LIGHT_DECAY = 0.05  # The weight decay where there is little risk of overfitting.
STEPS_PER_SAMPLE = 4
STEPS_PER_TURN = 100
EARLY_TURNS = (0, 10, 30)
MEMORY = 0.97
MOST_AXES = 256
# As a share of the trace. Without it, rounding would choose the axes that have had no gradient.
TIE_BREAK = 1e-4
NEGLIGIBLE = 1e-9  # Products of smaller numbers would be subnormal, and slow.


class Adam(nn.Module):
    """Holds the running moments of one weight tensor's gradient. All but `steps` are [K, ...]."""

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self.first = nn.Buffer(torch.zeros_like(like))
        self.second = nn.Buffer(torch.zeros_like(like))
        self.steps = nn.Buffer(like.new_zeros(()))

    @torch.no_grad()
    def step(self, weights: Tensor, gradient: Tensor, lr: float, decay: float = 0.0) -> None:
        """Moves `weights` in place against `gradient`."""
        adamw(
            [weights],
            [gradient + LEAST_GRADIENT],
            [self.first],
            [self.second],
            [],
            [self.steps],
            fused=True,
            lr=lr,
            beta1=BETAS[0],
            beta2=BETAS[1],
            weight_decay=decay,
            eps=EPSILON,
            amsgrad=False,
            maximize=False,
        )

    def resume(self) -> None:
        """Prepares for a run of steps. Plain Adam needs nothing."""

    def part(self, rows: slice) -> Self:
        """Returns a copy that holds the moments of only some of the K networks."""
        stacked = {id(state): state[rows].clone() for state in self.buffers() if state.dim()}
        return deepcopy(self, stacked)

    def take(self, rows: slice, part: Self) -> None:
        """Writes back the moments of a copy that `part` made."""
        for own, new in zip(self.buffers(), part.buffers(), strict=True):
            (own[rows] if own.dim() else own).copy_(new)


class _Axes(nn.Module):
    """The running covariance of one layer's gradient columns, and its eigenvectors; [K, I, I]."""

    def __init__(self, count: int, size: int) -> None:
        super().__init__()
        self.covariance = nn.Buffer(torch.zeros(count, size, size, dtype=torch.float64))
        self.basis = nn.Buffer(torch.eye(size).repeat(count, 1, 1))

    def turn(self) -> Tensor:
        """Renews the basis, and returns the matrices that take old coordinates to new ones."""
        old = self.basis.clone()
        covariance = self.covariance.nan_to_num(0, 0, 0)  # The caller undoes a diverged fit.
        variances = covariance.diagonal(dim1=1, dim2=2)
        ramp = torch.linspace(0, TIE_BREAK, len(old[0]), device=old.device)
        variances += variances.sum(1, keepdim=True) * ramp
        vectors = torch.linalg.eigh(covariance).eigenvectors
        self.basis.copy_(vectors * (vectors.abs() > NEGLIGIBLE))
        return self.basis.mT @ old


class PreconditionedAdam(Adam):
    """Holds Adam's moments in each layer's own axes: one-sided SOAP (Vyas et al., 2024).

    A layer's inputs are strongly correlated, so Adam's one step size per weight fits the loss badly.
    Along the principal axes they are not. Turning the output side too costs more than it gains here.
    A layer with over `MOST_AXES` inputs is turned in blocks, or the cost would grow with their square.
    """

    def __init__(self, like: Tensor, block_shapes: list[tuple[int, int]]) -> None:
        super().__init__(like)
        self._shapes = [
            (len(part), columns)
            for rows, columns in block_shapes
            for part in torch.arange(rows).chunk(math.ceil(rows / MOST_AXES))
        ]
        self._number = 0
        self._axes = [_Axes(len(like), rows) for rows, _ in self._shapes]
        self.axes = nn.ModuleList(self._axes)

    def _blocks(self, weights: Tensor) -> list[Tensor]:
        """Views `weights` [K, P] as one matrix [K, I, O] for each layer."""
        pieces = weights.split_with_sizes([rows * columns for rows, columns in self._shapes], dim=1)
        return [piece.view(-1, *shape) for piece, shape in zip(pieces, self._shapes, strict=True)]

    @torch.no_grad()
    def step(self, weights: Tensor, gradient: Tensor, lr: float, decay: float = 0.0) -> None:
        """Rotates `gradient` into the layers' axes, takes Adam's step there, and rotates it back."""
        number, self._number = self._number, self._number + 1
        layers = list(zip(self._axes, self._blocks(gradient + LEAST_GRADIENT), strict=True))
        if number % STEPS_PER_SAMPLE == 0:
            for axes, block in layers:
                axes.covariance.baddbmm_(block.double(), block.double().mT, beta=MEMORY)
        if number % STEPS_PER_TURN == 0 or number in EARLY_TURNS:
            self._turn()
        rotated = torch.cat([axes.basis.mT.bmm(block).flatten(1) for axes, block in layers], dim=1)
        move = torch.zeros_like(weights)
        super().step(move, rotated, lr)
        weights.mul_(1 - lr * decay)
        for axes, own, block in zip(self._axes, *map(self._blocks, (weights, move)), strict=True):
            own.add_(axes.basis.bmm(block))

    def resume(self) -> None:
        """Reads the count of steps once, so that no step has to wait for a GPU."""
        self._number = int(self.steps)

    def _turn(self) -> None:
        moments = map(self._blocks, (self.first, self.second))
        for axes, first, second in zip(self._axes, *moments, strict=True):
            change = axes.turn()
            first.copy_(change @ first)
            second.copy_(change.square() @ second)


class Learned(NamedTuple):
    """Weights to be fitted, with their optimiser, its peak rate and its weight decay."""

    weights: Tensor
    optimiser: Adam
    lr: float
    decay: float = 0.0


def minimise(
    loss: Callable[[Tensor], Tensor], batches: Sequence[Tensor], *learned: Learned
) -> Tensor:
    """Takes one step for each batch, at a rate that warms up and then falls to 0.

    Args:
        loss: Maps a batch to a scalar.
        batches: The indices of each step's examples.
        *learned: The weights that the loss depends on. They change in place.

    Returns:
        The last batch's loss.
    """
    for each in learned:
        each.optimiser.resume()
    for step, batch in enumerate(batches):
        value = loss(batch)
        gradients = torch.autograd.grad(value, [each.weights for each in learned])
        share = min((step + 1) / WARM_UP_STEPS, 1.0) * (1.01 - step / len(batches))
        for (weights, optimiser, lr, decay), gradient in zip(learned, gradients, strict=True):
            optimiser.step(weights, gradient, lr * share, decay)
    return value.detach()
