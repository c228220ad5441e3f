"""Networks as pure functions of a stack of flat weight vectors.

Weights have shape [K, P]: K ensemble members or tasks, each with P numbers. One batched call
evaluates all K, and a gradient step on all layers is one tensor operation.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Layers = list[tuple[Tensor, Tensor]]  # A matrix [K, I, O] and a bias [K, 1, O] for each layer.
FOURIER_FREQUENCY = 1.5  # In radians per unit of a standardised input.
# An activation is given a temporary tensor, so it may work in place.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "elu": F.elu,
    "hardswish": F.hardswish,
    "relu": torch.relu_,
    "silu": F.silu,
    "swish": F.silu,
    "tanh": torch.tanh,
}


def derived(values: Any, dtype: torch.dtype | None = None) -> Tensor:
    """Returns a buffer that follows from the spaces: it moves with its module, and is not saved."""
    return nn.Buffer(torch.as_tensor(values, dtype=dtype), persistent=False)


@dataclass(frozen=True)
class MLP:
    """A fully connected network with a linear last layer.

    Attributes:
        sizes: The widths, from the input to the output.
        activation: A key of `ACTIVATIONS`.
        skip: Whether the last layer sees the network's input beside the last hidden layer.
        layer_norm: Whether hidden layers are standardised, which bounds the output far from the data.
        residual: Whether a hidden layer adds to the one before it, if that is as wide.
        fourier_inputs: The first layer also sees a sine and a cosine of this many leading inputs.
    """

    sizes: tuple[int, ...]
    activation: str = "silu"
    skip: bool = False
    layer_norm: bool = False
    residual: bool = False
    fourier_inputs: int = 0

    @cached_property
    def shapes(self) -> list[tuple[int, int]]:
        """The shape of each layer's matrix."""
        *hidden, (inputs, outputs) = pairwise(
            (self.sizes[0] + 2 * self.fourier_inputs, *self.sizes[1:])
        )
        return [*hidden, (inputs + self.sizes[0] * bool(self.skip and hidden), outputs)]

    @property
    def block_shapes(self) -> list[tuple[int, int]]:
        """A weight vector is one block for each layer: its matrix, and its bias as a last row."""
        return [(inputs + 1, outputs) for inputs, outputs in self.shapes]

    @cached_property
    def _pieces(self) -> list[int]:
        return [n for i, o in self.shapes for n in (i * o, o)]

    @property
    def num_weights(self) -> int:
        """P, the length of one weight vector."""
        return sum(self._pieces)

    def initial(self, count: int, generator: torch.Generator, last_scale: float = 1.0) -> Tensor:
        """Draws `count` independent weight vectors, [count, P]."""
        weights = torch.randn(count, self.num_weights, generator=generator)
        layers = self.unpack(weights)
        for matrix, bias in layers:
            matrix /= math.sqrt(matrix.shape[1])
            bias *= 0.1
        matrix, bias = layers[-1]
        matrix *= last_scale
        bias.zero_()
        return weights

    def unpack(self, weights: Tensor) -> Layers:
        """Views `weights` [K, P] as a matrix [K, I, O] and a bias [K, 1, O] per layer."""
        pieces = weights.split_with_sizes(self._pieces, dim=1)
        return [
            (pieces[2 * n].view(-1, *shape), pieces[2 * n + 1].unsqueeze(1))
            for n, shape in enumerate(self.shapes)
        ]

    def __call__(self, layers: Layers, x: Tensor) -> Tensor:
        """Maps `x` [K, N, I] to [K, N, O]. A stack of one network serves any leading axes."""
        if layers[0][0].shape[0] == 1 and (x.dim() != 3 or x.shape[0] != 1):
            return self(layers, x.reshape(1, -1, x.shape[-1])).view(*x.shape[:-1], self.sizes[-1])
        activation, inputs = ACTIVATIONS[self.activation], x
        if self.fourier_inputs:
            phases = x[..., : self.fourier_inputs] * FOURIER_FREQUENCY
            x = torch.cat([x, phases.sin(), phases.cos()], dim=-1)
        for depth, (matrix, bias) in enumerate(layers[:-1]):
            y = torch.baddbmm(bias, x, matrix)
            y = activation(F.layer_norm(y, y.shape[-1:]) if self.layer_norm else y)
            x = x + y if self.residual and depth and x.shape[-1] == y.shape[-1] else y
        if self.skip and len(layers) > 1:
            x = torch.cat([x, inputs], dim=-1)
        matrix, bias = layers[-1]
        return torch.baddbmm(bias, x, matrix)


def lstm_summary(gates: tuple[Tensor, Tensor], frames: list[Tensor]) -> Tensor:
    """Runs an LSTM from a zero state over `frames`, each [K, N, I], and returns its last output.

    Args:
        gates: One layer that maps a frame and the previous output, I + H wide, to 4 * H gates.
        frames: The sequence, oldest first.
    """
    matrix, bias = gates
    matrix, size = matrix.expand(len(frames[0]), -1, -1), matrix.shape[2] // 4
    hidden = cell = torch.zeros_like(frames[0][..., :1]).expand(-1, -1, size)
    for frame in frames:
        out = torch.baddbmm(bias, torch.cat([frame, hidden], dim=-1), matrix)
        write, keep, show = torch.sigmoid(out[..., size:]).split(size, dim=-1)
        cell = keep * cell + write * torch.tanh(out[..., :size])
        hidden = show * torch.tanh(cell)
    return hidden
