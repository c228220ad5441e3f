import pytest
import torch

from rllib_mbmpo.nets.backprop import differentiable
from rllib_mbmpo.nets.networks import ACTIVATIONS, MLP, Plain, Reused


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
    by_hand = differentiable(network, weights)
    for _ in range(2):
        expected = network.plain(network.unpack(weights), inputs)
        outputs, backward = by_hand(inputs)
        torch.testing.assert_close(outputs, expected)
        (gradient,) = torch.autograd.grad(expected, weights, slopes)
        torch.testing.assert_close(backward(slopes), gradient, atol=1e-4, rtol=1e-5)
        weights.data -= 0.01 * gradient


@pytest.mark.parametrize("sizes", [(3, 2), (3, 20, 1), (3, 5, 5, 20, 20, 90)])
@pytest.mark.parametrize("extras", [{}, {"skip": True, "residual": True, "fourier_inputs": 2}])
def test_autograd_reaches_the_inputs_and_shared_weights_through_the_passes(sizes, extras):
    generator, network = torch.Generator().manual_seed(0), MLP(sizes, layer_norm=True, **extras)
    weights = network.initial(1, generator).requires_grad_()
    inputs = torch.randn(4, 3, 11, generator=generator).mT.requires_grad_()
    found = []
    for kind in (list, Plain):
        layers = kind((matrix.expand(4, -1, -1), bias) for matrix, bias in network.unpack(weights))
        found.append(torch.autograd.grad(network(layers, inputs).sin().sum(), [inputs, weights]))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


def test_spare_passes_give_the_gradient_of_an_unrolled_loop_again_and_again():
    generator = torch.Generator().manual_seed(0)
    network, spare = MLP((3, 8, 8, 3), skip=True, residual=True, fourier_inputs=2), []
    weights = network.initial(2, generator, last_gain=0.5).requires_grad_()
    for _ in range(3):
        found, first = [], torch.randn(2, 5, 3, generator=generator)
        for layers in (Reused(network.unpack(weights), spare), Plain(network.unpack(weights))):
            x = network(layers, network(layers, network(layers, first)))
            found += torch.autograd.grad(x.square().mean(), weights)
        torch.testing.assert_close(*found)
        assert len(spare) == 3
        weights.data -= 0.1 * found[0]


def test_a_second_derivative_through_the_passes_is_refused():
    network = MLP((3, 8, 2))
    weights = network.initial(1, torch.Generator().manual_seed(0)).requires_grad_()
    outputs = network(network.unpack(weights), torch.ones(1, 2, 3))
    with pytest.raises(AssertionError, match="Plain"):
        torch.autograd.grad(outputs.sum(), weights, create_graph=True)


@torch.no_grad()
def test_reused_layers_leave_earlier_outputs_alone_and_take_any_number_of_rows():
    generator, network = torch.Generator().manual_seed(0), MLP((3, 8, 2), skip=True)
    layers = Reused(network.unpack(network.initial(2, generator)))
    batches = [torch.randn(2, rows, 3, generator=generator) for rows in (5, 5, 1, 0, 9)]
    found = [network(layers, batch) for batch in batches]
    torch.testing.assert_close(found, [network.plain(layers, batch) for batch in batches])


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
