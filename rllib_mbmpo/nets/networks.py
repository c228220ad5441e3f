"""Networks as pure functions of a stack of flat weight vectors.

Weights have shape [K, P]: K ensemble members or tasks, each with P numbers. One batched call
evaluates all K, and a gradient step on all layers is one tensor operation.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from itertools import chain

import torch
from torch import Tensor
from torch.nn import functional as F

from rllib_mbmpo.nets import kernels
from rllib_mbmpo.nets.passes import Layers, Layout, Passes, WithGradient

# Each gets a fresh tensor, and may overwrite it.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "elu": F.elu,
    "hardswish": F.hardswish,
    "relu": torch.relu_,
    "silu": F.silu,
    "swish": F.silu,
    "tanh": torch.tanh,
}


class Plain(Layers):
    """Layers for torch's own operations, whose gradient can be differentiated again."""


class Reused(Layers):
    """Layers for one loop, whose calls take up the passes that earlier ones have left `spare`.

    Other views of the same weights may share that list.
    """

    def __init__(self, layers: Layers, spare: list[Passes] | None = None) -> None:
        super().__init__(layers)
        self.spare = [] if spare is None else spare


class MLP(Layout):
    """Draws, views and evaluates weights of that layout."""

    @cached_property
    def _pieces(self) -> list[int]:
        return [n for i, o in self.shapes for n in (i * o, o)]

    @cached_property
    def _is_narrow(self) -> bool:
        return max(self.sizes) <= kernels.WIDEST

    def has_passes(self, *tensors: Tensor) -> bool:
        """Says whether `Passes` can serve these inputs and weights."""
        return self._is_narrow and kernels.serves(*tensors)

    def with_fourier_features(self, x: Tensor) -> Tensor:
        """Returns what the first layer sees of the inputs `x`."""
        if not self.fourier_inputs:
            return x
        phases = x[..., : self.fourier_inputs] * kernels.FOURIER_FREQUENCY
        return torch.cat([x, phases.sin(), phases.cos()], dim=-1)

    @property
    def num_weights(self) -> int:
        """P, the length of one weight vector."""
        return sum(self._pieces)

    def initial(self, count: int, generator: torch.Generator, last_gain: float = 1.0) -> Tensor:
        """Draws `count` independent weight vectors, [count, P]."""
        weights = torch.randn(count, self.num_weights, generator=generator)
        layers = self.unpack(weights)
        for matrix, bias in layers:
            matrix /= math.sqrt(matrix.shape[1])
            bias *= 0.1
        matrix, bias = layers[-1]
        matrix *= last_gain
        bias.zero_()
        return weights

    def unpack(self, weights: Tensor) -> Layers:
        """Views `weights` [K, P] as a matrix [K, I, O] and a bias [K, 1, O] per layer."""
        pieces = weights.split_with_sizes(self._pieces, dim=1)
        return [
            (pieces[2 * n].view(-1, *shape), pieces[2 * n + 1].unsqueeze(1))
            for n, shape in enumerate(self.shapes)
        ]

    def blocks(self, weights: Tensor) -> list[Tensor]:
        """Views `weights` [K, P] as one block [K, I + 1, O] per layer, whose last row is the bias."""
        shapes = [(i + 1, o) for i, o in self.shapes]
        pieces = weights.split_with_sizes([i * o for i, o in shapes], dim=1)
        return [piece.view(-1, *shape) for piece, shape in zip(pieces, shapes, strict=True)]

    def __call__(self, layers: Layers, x: Tensor) -> Tensor:
        """Maps `x` [K, N, I] to [K, N, O]. A stack of one network serves any leading axes."""
        if layers[0][0].shape[0] == 1 and (x.dim() != 3 or x.shape[0] != 1):
            return self(layers, x.reshape(1, -1, x.shape[-1])).view(*x.shape[:-1], self.sizes[-1])
        if isinstance(layers, Plain) or not self.has_passes(x, layers[0][0]):
            return self.plain(layers, x)
        spare, keeps = layers.spare if isinstance(layers, Reused) else [], torch.is_grad_enabled()
        if not spare or (passes := spare.pop()).kind != (x.shape, keeps):
            passes = Passes(self, layers, x, keeps)
        if keeps:
            outputs: Tensor = WithGradient.apply(passes, spare, x, *chain(*layers))
            return outputs
        spare.append(passes)
        return passes.forward(x)

    def plain(self, layers: Layers, x: Tensor) -> Tensor:
        """Is the network in torch's own operations: for a GPU, an export and second derivatives."""
        activation, inputs, x = ACTIVATIONS[self.activation], x, self.with_fourier_features(x)
        for (matrix, bias), adds in zip(layers, self.adding, strict=False):
            y = torch.baddbmm(bias, x, matrix)
            y = activation(F.layer_norm(y, y.shape[-1:]) if self.layer_norm else y)
            x = x + y if adds else y
        if self.skip and self.adding:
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
