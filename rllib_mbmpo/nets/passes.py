"""An `MLP`'s forward and backward pass on the CPU, as lists of kernels that are bound to their memory.

Binding takes longer than a small pass does, so a loop binds once. `MLP.plain` defines the result.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from rllib_mbmpo.nets import kernels
from rllib_mbmpo.nets.jit import Step, run

Layers = list[tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Layout:
    """A fully connected network with a linear last layer; `sizes` runs from input to output.

    With `skip`, that layer sees the network's input beside the last hidden layer. With `layer_norm`,
    the hidden layers are standardised, which bounds the output however far out the input is. With
    `residual`, a hidden layer adds to the one before it, if that is as wide. The first layer also sees
    a sine and a cosine of each of the first `fourier_inputs` inputs.
    """

    sizes: tuple[int, ...]
    activation: str = "silu"
    skip: bool = False
    layer_norm: bool = False
    residual: bool = False
    fourier_inputs: int = 0

    @cached_property
    def shapes(self) -> list[tuple[int, int]]:
        """Those of the layers' matrices."""
        *hidden, (inputs, outputs) = pairwise(
            (self.sizes[0] + 2 * self.fourier_inputs, *self.sizes[1:])
        )
        return [*hidden, (inputs + self.sizes[0] * bool(self.skip and hidden), outputs)]

    @cached_property
    def adding(self) -> list[bool]:
        """Whether each hidden layer adds to its input."""
        return [self.residual and n > 0 and i == o for n, (i, o) in enumerate(self.shapes[:-1])]


class Passes:
    """Serves inputs shaped `like` [K, N, I], while the `layers` change in place.

    Only one that `keeps` the activations' derivatives can go backward.

    Attributes:
        found: Where `backward` writes the layers' gradients, if they are wanted. Set it before that.
    """

    def __init__(self, network: Layout, layers: Layers, like: Tensor, keeps: bool = False) -> None:
        layers = (
            [(matrix.detach(), bias.detach()) for matrix, bias in layers] if keeps else [*layers]
        )
        self._network, self._layers, self.kind = network, layers, (like.shape, keeps)
        self.found: Layers = []
        inputs, count, is_normed = network.sizes[0], network.fourier_inputs, network.layer_norm
        # What each layer sees, and the outputs.
        widths = [*(width for width, _ in network.shapes), network.sizes[-1]]
        self._seen = seen = [like.new_empty((*like.shape[:2], width)) for width in widths]
        self._kept: list[list[Tensor]] = []
        self._forward: list[Step] = []
        self._enter, self._has_skip = kernels.copy(inputs, count), network.skip and len(layers) > 1
        if self._has_skip:
            self._forward.append(
                kernels.copy(inputs)(seen[0][..., :inputs], seen[-2][..., -inputs:])
            )
        for index, adds in enumerate(network.adding):
            width, x, y = network.sizes[index + 1], seen[index], seen[index + 1]
            y = y if y.shape[2] == width else y[..., :width]
            self._kept.append([y.new_empty(y.shape) for _ in range(keeps * (1 + is_normed))])
            activate = kernels.activate(width, network.activation, is_normed, adds, keeps)
            self._forward.append(kernels.product(x, *layers[index], y))
            self._forward.append(activate(y, *[x] * adds, *self._kept[-1]))
        self._forward.append(kernels.product(seen[-2], *layers[-1], seen[-1]))

    def forward(self, x: Tensor) -> Tensor:
        """Returns the outputs, [K, N, O]."""
        self._enter(x if x.stride(2) == 1 else x.contiguous(), self._seen[0])()
        run(self._forward)
        return self._seen[-1].clone()

    def backward(self, gradients: Tensor) -> None:
        """Takes those of the last outputs, once."""
        self._seen[-1].copy_(gradients)
        run(self._backward)

    @cached_property
    def _backward(self) -> list[Step]:
        network, found, steps, gradients = self._network, self.found, list[Step](), self._seen[-1]
        passed = None  # What goes round a layer that adds to its input.
        for index in reversed(range(len(self._layers))):
            if found:
                steps.append(
                    kernels.product(self._seen[index].mT, gradients, None, found[index][0])
                )
                steps.append(kernels.column_sums(gradients.shape[2])(gradients, found[index][1]))
            if index:
                width, kept = network.sizes[index], self._kept[index - 1]
                after = torch.empty_like(kept[0]) if passed is None else passed
                steps.append(
                    kernels.product(gradients, self._layers[index][0][:, :width].mT, passed, after)
                )
                # A derivative is needed once, so the gradient takes its place.
                steps.append(kernels.through(width, network.layer_norm)(after, *kept))
                passed, gradients = after if network.adding[index - 1] else None, kept[0]
        return steps

    def input_gradient(self) -> Tensor:
        """Follows `backward`, and returns that of the inputs."""
        widths = [self._network.sizes[0], *[self._network.fourier_inputs] * 2]
        of_seen, steps = self._to_inputs
        run(steps)
        own, of_sines, of_cosines = of_seen.split_with_sizes(widths, dim=-1)
        if count := widths[1]:
            _, sines, cosines = self._seen[0].split_with_sizes(widths, dim=-1)
            own[..., :count] += kernels.FOURIER_FREQUENCY * (
                of_sines * cosines - of_cosines * sines
            )
        return own.clone()

    @cached_property
    def _to_inputs(self) -> tuple[Tensor, list[Step]]:
        """The gradient of what the first layer sees, and what works it out."""
        inputs, of_seen = self._network.sizes[0], torch.empty_like(self._seen[0])
        at_first = self._kept[0][0] if self._kept else self._seen[-1]
        steps = [kernels.product(at_first, self._layers[0][0].mT, None, of_seen)]
        if self._has_skip:
            own, matrix = of_seen[..., :inputs], self._layers[-1][0][:, -inputs:]
            steps.append(kernels.product(self._seen[-1], matrix.mT, own, own))
        return of_seen, steps


class WithGradient(torch.autograd.Function):
    """Shows the passes to autograd, for one first derivative. After that they are `spare`."""

    @staticmethod
    def forward(
        context: Any, passes: Passes, spare: list[Passes], x: Tensor, *weights: Tensor
    ) -> Tensor:
        """Takes each layer's matrix and bias too."""
        context.passes, context.spare = passes, spare
        if any(context.needs_input_grad[3:]) and not passes.found:
            found = [x.new_empty((len(x), *each.shape[1:])) for each in weights]
            passes.found = [*zip(found[::2], found[1::2], strict=True)]
        return passes.forward(x)

    @staticmethod
    def backward(context: Any, gradients: Tensor) -> tuple[Tensor | None, ...]:
        """See `torch.autograd.Function`."""
        passes, context.passes, wanted = context.passes, None, context.needs_input_grad
        assert passes and not torch.is_grad_enabled(), "That takes `Plain` layers."
        passes.backward(gradients)
        of_x = passes.input_gradient() if wanted[2] else None
        found = [each.clone() for layer in passes.found for each in layer]
        context.spare.append(passes)
        return None, None, of_x, *(found or [None] * len(wanted[3:]))
