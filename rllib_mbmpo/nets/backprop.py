"""A network's gradient without autograd, whose bookkeeping outweighs a small network's arithmetic."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from rllib_mbmpo.nets.custom import Network
from rllib_mbmpo.nets.networks import MLP
from rllib_mbmpo.nets.passes import Passes

Backward = Callable[[Tensor], Tensor]
Differentiable = Callable[[Tensor], tuple[Tensor, Backward]]


def differentiable(network: Network, weights: Tensor) -> Differentiable:
    """Prepares for many passes with a stack of `weights` [K, P], which may change in place.

    Returns:
        What maps inputs [K, N, I] to the outputs, and to what maps their gradient to the weights'.
        That serves once, before the next pass, and may overwrite the gradient that it gave last.
    """
    if not (isinstance(network, MLP) and network.has_passes(weights)):
        return partial(by_autograd, network, weights)
    gradient = torch.empty_like(weights, requires_grad=False)
    layers, found = network.unpack(weights.detach()), network.unpack(gradient)

    @cache
    def bound_to(shape: torch.Size) -> Passes:
        passes = Passes(network, layers, weights.new_empty(shape), keeps=True)
        passes.found = found
        return passes

    def forward(inputs: Tensor) -> tuple[Tensor, Backward]:
        passes = bound_to(inputs.shape)

        def backward(gradients: Tensor) -> Tensor:
            passes.backward(gradients)
            return gradient

        return passes.forward(inputs), backward

    return forward


def by_autograd(network: Network, weights: Tensor, inputs: Tensor) -> tuple[Tensor, Backward]:
    """Is the plain form of such a pass."""
    with torch.inference_mode(False), torch.enable_grad():
        own = weights.detach().requires_grad_()
        outputs = network(network.unpack(own), inputs.clone())
    return outputs.detach(), lambda gradients: torch.autograd.grad(outputs, own, gradients)[0]
