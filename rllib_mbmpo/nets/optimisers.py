"""AdamW for a stack of flat weights, plain or in each layer's principal axes, and the undoing of a step.

`torch.optim`'s classes spend more time per step on bookkeeping than our small networks spend on
arithmetic, and their state is not plain arrays. Here the state is buffers, saved and rolled back with
the weights.
"""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from itertools import count
from typing import Self

import torch
from torch import Tensor, nn

from rllib_mbmpo.nets import kernels
from rllib_mbmpo.nets.custom import Network
from rllib_mbmpo.nets.jit import Step, run

BETAS = (0.9, 0.99)
# The moments of a dead unit would decay to subnormal numbers, on which a CPU is 30 times as slow.
LEAST_GRADIENT = 1e-15
WARM_UP_STEPS = 10
STEPS_PER_SAMPLE = 4
STEPS_PER_TURN = 100
EARLY_TURNS = (0, 10, 30)
MEMORY = 0.97
NEGLIGIBLE = 1e-9  # Products of smaller numbers would be subnormal, and slow.
Stepper = Callable[[Tensor, float, float], None]  # Takes a gradient, the rate and the decay.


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
    def step(self, weights: Tensor, gradient: Tensor, lr: float, decay: float = 0.0) -> None:
        """Moves `weights` in place against `gradient`."""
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

    def stepper(self, weights: Tensor) -> Stepper:
        """Prepares for many steps on `weights`."""
        return partial(self.step, weights)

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

    def step(self, weights: Tensor, gradient: Tensor, lr: float, decay: float = 0.0) -> None:
        """See `Adam.step`."""
        self.stepper(weights)(gradient, lr, decay)

    def stepper(self, weights: Tensor) -> Stepper:
        """See `Adam.stepper`."""
        weights, numbers = weights.detach(), count(int(self.steps))
        given, turned, move = (torch.empty_like(weights) for _ in range(3))
        sampling, turning, moving = list[Step](), list[Step](), list[Step]()
        blocks = map(self._network.blocks, (given, turned, move, weights))
        for axes, of_given, of_turned, of_move, own in zip(self._axes, *blocks, strict=True):
            sampling.append(partial(axes.covariance.mul_, MEMORY))
            sampling.append(
                kernels.product(of_given, of_given.mT, axes.covariance, axes.covariance)
            )
            turning.append(kernels.product(axes.basis.mT, of_given, None, of_turned))
            moving.append(kernels.product(axes.basis, of_move, own, own))

        def step(gradient: Tensor, lr: float, decay: float) -> None:
            torch.add(gradient, LEAST_GRADIENT, out=given)
            if (number := next(numbers)) % STEPS_PER_SAMPLE == 0:
                run(sampling)
            if number % STEPS_PER_TURN == 0 or number in EARLY_TURNS:
                self._turn()
            run(turning)
            Adam.step(self, move.zero_(), turned, lr)
            weights.mul_(1 - lr * decay)
            run(moving)

        return step

    def _turn(self) -> None:
        moments = map(self._network.blocks, (self.first, self.second))
        for axes, first, second in zip(self._axes, *moments, strict=True):
            change = axes.turn()
            first.copy_(change @ first)
            second.copy_(change.square() @ second)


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
