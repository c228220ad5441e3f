"""AdamW for a stack of flat weights, plain or in each layer's principal axes.

`torch.optim`'s classes spend more time per step on bookkeeping than our small networks spend on
arithmetic, and their state is not plain arrays. Here the state is buffers, saved and copied with
the weights.
"""

import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from itertools import count
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from rllib_mbmpo.nets.replay import Replay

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

Rate = float | Tensor  # A `Replay` needs a tensor for a learning rate that changes.


class Adam(nn.Module):
    """Holds the running moments of one weight tensor's gradient. All but `steps` are [K, ...]."""

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self.first = nn.Buffer(torch.zeros_like(like))
        self.second = nn.Buffer(torch.zeros_like(like))
        self.steps = nn.Buffer(like.new_zeros(()))

    @torch.no_grad()
    def step(self, weights: Tensor, gradient: Tensor, lr: Rate, decay: float = 0.0) -> None:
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

    def track(self, gradient: Tensor, number: int) -> None:
        """Learns from the `gradient` of the step with that `number`. Plain Adam needs nothing."""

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

    def __init__(self, networks: int, size: int) -> None:
        super().__init__()
        self.covariance = nn.Buffer(torch.zeros(networks, size, size, dtype=torch.float64))
        self.basis = nn.Buffer(torch.eye(size).repeat(networks, 1, 1))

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
        self._axes = [_Axes(len(like), rows) for rows, _ in self._shapes]
        self.axes = nn.ModuleList(self._axes)

    def _blocks(self, weights: Tensor) -> list[Tensor]:
        """Views `weights` [K, P] as one matrix [K, I, O] for each layer."""
        pieces = weights.split_with_sizes([rows * columns for rows, columns in self._shapes], dim=1)
        return [piece.view(-1, *shape) for piece, shape in zip(pieces, self._shapes, strict=True)]

    @torch.no_grad()
    def step(self, weights: Tensor, gradient: Tensor, lr: Rate, decay: float = 0.0) -> None:
        """Rotates `gradient` into the layers' axes, takes Adam's step there, and rotates it back."""
        layers = zip(self._axes, self._blocks(gradient + LEAST_GRADIENT), strict=True)
        rotated = torch.cat([axes.basis.mT.bmm(block).flatten(1) for axes, block in layers], dim=1)
        move = torch.zeros_like(weights)
        super().step(move, rotated, lr)
        weights.mul_(1 - lr * decay)
        for axes, own, block in zip(self._axes, *map(self._blocks, (weights, move)), strict=True):
            own.add_(axes.basis.bmm(block))

    def track(self, gradient: Tensor, number: int) -> None:
        """Adds every few gradients to the layers' covariances, and now and then renews their axes."""
        if number % STEPS_PER_SAMPLE == 0:
            blocks = self._blocks(gradient.double() + LEAST_GRADIENT)
            for axes, block in zip(self._axes, blocks, strict=True):
                axes.covariance.baddbmm_(block, block.mT, beta=MEMORY)
        if number % STEPS_PER_TURN == 0 or number in EARLY_TURNS:
            self._turn()
        if (
            number == 0
        ):  # The first step had no axes yet, so its moments would leak into every axis.
            self.first.zero_()
            self.second.zero_()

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


class Descent:
    """Takes gradient steps on a loss. The `learned` weights change in place.

    Args:
        loss: Maps a batch to a scalar.
        *learned: The weights that the loss depends on.
        can_replay: Whether `loss` keeps to the rules of a `Replay`.
    """

    def __init__(
        self, loss: Callable[[Any], Tensor], *learned: Learned, can_replay: bool = False
    ) -> None:
        self._loss, self._learned, self._replay = loss, learned, Replay(can_replay)
        # Counted here, so that no step waits to read its number from a GPU.
        self._numbers = [count(int(each.optimiser.steps)) for each in learned]

    def step(self, batch: object, share: Rate = 1.0) -> Tensor:
        """Takes one step on `batch`, at a `share` of the peak rates. Returns the loss before it."""
        value, gradients = self._replay(self._move, batch, share)
        for each, gradient, numbers in zip(self._learned, gradients, self._numbers, strict=True):
            each.optimiser.track(gradient, next(numbers))
        return value

    def _move(self, batch: object, share: Rate) -> tuple[Tensor, Sequence[Tensor]]:
        value = self._loss(batch)
        gradients = torch.autograd.grad(value, [each.weights for each in self._learned])
        for (weights, optimiser, lr, decay), gradient in zip(self._learned, gradients, strict=True):
            optimiser.step(weights, gradient, lr * share, decay)
        return value.detach(), gradients

    def run(self, batches: Sequence[object]) -> Tensor:
        """Takes a step on each batch, at a rate that warms up and falls to 0. Returns the last loss."""
        steps = torch.arange(len(batches), device=self._learned[0].weights.device)
        shares = ((steps + 1) / WARM_UP_STEPS).clamp(max=1) * (1.01 - steps / len(batches))
        for batch, share in zip(batches, shares, strict=True):
            value = self.step(batch, share)
        return value
