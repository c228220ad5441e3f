import numpy as np
import pytest
import torch

from rllib_mbmpo.errors import MBMPOWarning
from rllib_mbmpo.nets.networks import MLP
from rllib_mbmpo.nets.optimisers import Adam, PreconditionedAdam
from rllib_mbmpo.storage.migrations import migrated_arrays
from tests.helpers import Run, small


def error_on_correlated_inputs(make_optimiser):
    generator, network = torch.Generator().manual_seed(0), MLP((6, 6))
    hidden = torch.randn(2, 200, 6, generator=generator)
    inputs = hidden[..., :1] + 0.05 * hidden
    weights = network.initial(2, generator).requires_grad_()
    optimiser = make_optimiser(weights, network.block_shapes)
    for step in range(300):
        loss = (network(network.unpack(weights), inputs) - hidden).square().mean()
        (gradient,) = torch.autograd.grad(loss, weights)
        optimiser.step(weights, gradient, 0.3 * (1 - step / 300))
        optimiser.track(gradient, step)
    return loss.item()


def test_fits_correlated_inputs_far_better_than_adam():
    plain = error_on_correlated_inputs(lambda weights, _: Adam(weights))
    assert error_on_correlated_inputs(PreconditionedAdam) < plain / 10


def test_a_diverged_fit_is_undone_with_its_axes():
    run = Run(settings=small(dynamics={"lr": 100.0, "train_steps": 120}))
    with pytest.warns(MBMPOWarning, match="diverged"):
        run.fit()
    assert run.dynamics.optimiser.steps == 120
    assert all(tensor.isfinite().all() for tensor in run.agent.state_dict().values())


def test_the_axes_of_a_wide_layer_grow_in_proportion_to_its_width():
    def stored_numbers(inputs):
        optimiser = PreconditionedAdam(torch.zeros(1, inputs * 4), [(inputs, 4)])
        return sum(buffer.numel() for buffer in optimiser.buffers())

    assert stored_numbers(4_000) < 4.1 * stored_numbers(1_000)


def test_a_stored_optimiser_with_unsplit_wide_axes_starts_afresh():
    kept = {"state/narrow.axes.0.basis": np.eye(9), "state/ensemble.weights": np.ones(3)}
    wide = {"state/wide.axes.0.basis": np.eye(300), "state/wide.first": np.ones(3)}
    assert migrated_arrays(kept | wide).keys() == kept.keys()
