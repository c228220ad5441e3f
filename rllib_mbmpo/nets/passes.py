"""An `MLP`'s forward and backward pass on the CPU, as lists of kernels that are bound to their memory.

Binding takes longer than a small pass does, so a loop binds once. `MLP.plain` defines the result.
"""

from __future__ import annotations

from collections.abc import Sequence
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
    """

    def __init__(self, network: Layout, layers: Layers, like: Tensor, keeps: bool = False) -> None:
        self._network, self._layers, self.shape = network, layers, like.shape
        inputs, count, is_normed = network.sizes[0], network.fourier_inputs, network.layer_norm
        # What each layer sees, and the outputs.
        widths = [*(width for width, _ in network.shapes), network.sizes[-1]]
        self._seen = seen = [like.new_empty((*like.shape[:2], width)) for width in widths]
        self._kept: list[list[Tensor]] = []
        self._forward: list[Step] = []
        self._backward: list[Step] = []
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

    def backward(self, gradients: Tensor, found: Layers) -> None:
        """Takes those of the last outputs, and writes the layers' to `found`, which may be empty.

        It must be the same in each call.
        """
        self._seen[-1].copy_(gradients)
        self._backward = self._backward or self._bind_backward(found)
        run(self._backward)

    def _bind_backward(self, found: Layers) -> list[Step]:
        network, steps, gradients = self._network, list[Step](), self._seen[-1]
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
        inputs, count = self._network.sizes[0], self._network.fourier_inputs
        at_first, seen = self._kept[0][0] if self._kept else self._seen[-1], self._seen[0]
        kernels.product(at_first, self._layers[0][0].mT, None, found := torch.empty_like(seen))()
        own, of_sines, of_cosines = found.split_with_sizes([inputs, count, count], dim=-1)
        if count:
            _, sines, cosines = seen.split_with_sizes([inputs, count, count], dim=-1)
            own[..., :count] += kernels.FOURIER_FREQUENCY * (
                of_sines * cosines - of_cosines * sines
            )
        if self._has_skip:
            kernels.product(self._seen[-1], self._layers[-1][0][:, -inputs:].mT, own, own)()
        return own


class WithGradient(torch.autograd.Function):
    """Shows the passes to autograd, for one first derivative."""

    @staticmethod
    def forward(context: Any, network: Layout, x: Tensor, *weights: Tensor) -> Tensor:
        """Takes each layer's matrix and bias."""
        context.passes = Passes(network, _paired(weights), x, keeps=True)
        context.save_for_backward(x, *weights)
        return context.passes.forward(x)

    @staticmethod
    def backward(context: Any, gradients: Tensor) -> tuple[Tensor | None, ...]:
        """Uses the passes up."""
        (x, *weights), wanted = context.saved_tensors, context.needs_input_grad
        passes, context.passes = context.passes, None
        assert passes and not torch.is_grad_enabled(), "That takes `Plain` layers."
        found = [x.new_empty((len(x), *w.shape[1:])) for w in weights] if any(wanted[2:]) else []
        passes.backward(gradients, _paired(found))
        return (
            None,
            passes.input_gradient() if wanted[1] else None,
            *(found or [None] * len(weights)),
        )


def _paired(tensors: Sequence[Tensor]) -> Layers:
    return [*zip(tensors[::2], tensors[1::2], strict=True)]
