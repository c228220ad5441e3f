import pytest
import torch

from rllib_mbmpo.nets.backprop import Backprop
from rllib_mbmpo.nets.networks import ACTIVATIONS, MLP


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("sizes", [(3, 2), (3, 20, 1), (3, 5, 5, 5, 20, 20, 18)])
@pytest.mark.parametrize(
    "extras",
    [
        {},
        {"skip": True},
        {"layer_norm": True},
        {"skip": True, "residual": True, "fourier_inputs": 2},
    ],
)
def test_it_equals_autograd_while_the_weights_change(activation, sizes, extras):
    generator, network = torch.Generator().manual_seed(0), MLP(sizes, activation, **extras)
    weights = network.initial(2, generator).requires_grad_()
    inputs, slopes = (torch.randn(2, 7, n, generator=generator) for n in (sizes[0], sizes[-1]))
    by_hand = Backprop(network, weights)
    for _ in range(2):
        expected = network(network.unpack(weights), inputs)
        outputs, backward = by_hand(inputs)
        torch.testing.assert_close(outputs, expected)
        (gradient,) = torch.autograd.grad(expected, weights, slopes)
        torch.testing.assert_close(backward(slopes), gradient, atol=1e-4, rtol=1e-5)
        weights.data -= 0.01 * gradient


def test_a_stack_of_one_network_serves_every_task():
    generator, network = torch.Generator().manual_seed(0), MLP((3, 8, 2), layer_norm=True)
    weights, inputs = network.initial(1, generator), torch.randn(4, 5, 3, generator=generator)
    copies = network.unpack(weights.expand(4, -1))
    torch.testing.assert_close(network(network.unpack(weights), inputs), network(copies, inputs))


def test_a_residual_layer_that_is_silent_passes_its_input_on():
    generator = torch.Generator().manual_seed(0)
    deep, shallow = (MLP((3, *[8] * depth, 2), residual=True, fourier_inputs=2) for depth in (2, 1))
    first, middle, last = deep.unpack(deep.initial(1, generator))
    silent, inputs = tuple(0 * part for part in middle), torch.randn(1, 5, 3, generator=generator)
    torch.testing.assert_close(deep([first, silent, last], inputs), shallow([first, last], inputs))
