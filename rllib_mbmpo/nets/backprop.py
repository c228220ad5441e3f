"""A network's gradient without autograd, whose bookkeeping outweighs a small network's arithmetic."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from rllib_mbmpo.nets.custom import Network
from rllib_mbmpo.nets.networks import ACTIVATIONS, MLP, product

aten = torch.ops.aten
# From the gradient after an activation, its input and its output, to the gradient before it.
BACKWARDS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "elu": lambda g, x, _: aten.elu_backward.default(g, 1, 1, 1, False, x),
    "hardswish": lambda g, x, _: aten.hardswish_backward.default(g, x),
    "relu": lambda g, _, y: aten.threshold_backward.default(g, y, 0),
    "silu": lambda g, x, _: aten.silu_backward.default(g, x),
    "swish": lambda g, x, _: aten.silu_backward.default(g, x),
    "tanh": lambda g, _, y: aten.tanh_backward.default(g, y),
}
NORM_EPSILON = 1e-5  # That of `F.layer_norm`.
Backward = Callable[[Tensor], Tensor]


def differentiable(
    network: Network, weights: Tensor
) -> Callable[[Tensor], tuple[Tensor, Backward]]:
    """Returns what works as a `Backprop` does, for any network."""
    return (
        Backprop(network, weights)
        if isinstance(network, MLP)
        else partial(by_autograd, network, weights)
    )


def by_autograd(network: Network, weights: Tensor, inputs: Tensor) -> tuple[Tensor, Backward]:
    """Is the plain form of `Backprop`."""
    with torch.inference_mode(False), torch.enable_grad():
        own = weights.detach().requires_grad_()
        outputs = network(network.unpack(own), inputs.clone())
    return outputs.detach(), lambda gradients: torch.autograd.grad(outputs, own, gradients)[0]


class Backprop:
    """Differentiates a stack of `weights` [K, P] again and again, while they change in place."""

    def __init__(self, network: MLP, weights: Tensor) -> None:
        self._network, self._layers = network, network.unpack(weights.detach())
        # The inputs that skip ahead need no gradient.
        widths = zip(self._layers[1:], network.sizes[1:], strict=False)
        self._transposes = [matrix[:, :width].mT for (matrix, _), width in widths]

    def __call__(self, inputs: Tensor) -> tuple[Tensor, Backward]:
        """Returns the outputs for `inputs` [K, N, I], and what maps their gradient to the weights'."""
        with self._network.kernels(inputs):
            outputs, backward = self._forward(inputs)

        def quickly_backward(gradients: Tensor) -> Tensor:
            with self._network.kernels(inputs):
                return backward(gradients)

        return outputs, quickly_backward

    def _forward(self, inputs: Tensor) -> tuple[Tensor, Backward]:
        network, hidden, norms = self._network, [], []
        name, seen, adding = (
            network.activation,
            [network.with_fourier_features(inputs)],
            network.adding,
        )
        for (matrix, bias), adds in zip(self._layers, adding, strict=False):
            summed = product(seen[-1], matrix).add_(bias)
            if network.layer_norm:
                summed, through_norm = _standardised(summed)
                norms.append(through_norm)
            output = ACTIVATIONS[name](summed)
            hidden.append((summed, output))
            seen.append(seen[-1] + output if adds else output)
        if network.skip and hidden:
            seen[-1] = torch.cat([seen[-1], inputs], dim=-1)

        def backward(gradients: Tensor) -> Tensor:
            pieces: list[Tensor] = []
            passed = None  # What goes round a layer that adds to its input.
            for index in reversed(range(len(seen))):
                pieces[:0] = product(seen[index].mT, gradients).flatten(1), gradients.sum(1)
                if index:
                    # With one output this is an outer product, at which BLAS is slow.
                    times = torch.mul if gradients.shape[-1] == 1 else torch.bmm
                    gradients = times(gradients, self._transposes[index - 1])
                    gradients = gradients if passed is None else gradients.add_(passed)
                    passed = gradients if adding[index - 1] else None
                    gradients = BACKWARDS[name](gradients, *hidden[index - 1])
                    gradients = norms[index - 1](gradients) if norms else gradients
            return torch.cat(pieces, dim=1)

        matrix, bias = self._layers[-1]
        return product(seen[-1], matrix).add_(bias), backward


def _standardised(summed: Tensor) -> tuple[Tensor, Backward]:
    """Is `F.layer_norm`, in half its time on a CPU. It overwrites `summed`."""
    width = summed.shape[-1]
    centred = summed.sub_(summed.sum(-1, keepdim=True), alpha=1 / width).contiguous()
    lengths = torch.linalg.vector_norm(centred, dim=-1, keepdim=True)
    scale = lengths.square_().div_(width).add_(NORM_EPSILON).rsqrt_()
    return centred * scale, partial(_through_norm, centred, scale)


def _through_norm(centred: Tensor, scale: Tensor, gradients: Tensor) -> Tensor:
    moments, wanted = (torch.zeros_like(scale), scale), [True, False, False]
    found: Tensor = aten.native_layer_norm_backward.default(
        gradients, centred, centred.shape[-1:], *moments, None, None, wanted
    )[0]
    return found
