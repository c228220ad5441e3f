"""The policy that users get is a running mean of the one that learns."""

import math

import pytest
import torch

from rllib_mbmpo import load_policy
from tests.helpers import Run, small
from tests.toy_envs import Point


def old_run(average_over):
    """A run whose age does not shorten the mean."""
    run = Run(Point, small(average_over=average_over, hold_back=False)).trained()
    run.agent.policy_state.updates = 1_000
    return run


def learning_weights(run):
    return run.agent.policy.weights + run.agent.averaging.lead


def test_learning_goes_on_as_without_the_mean():
    # Each fit rescales the inputs of both sets of weights.
    plain, averaged = old_run(0).trained(3), old_run(8).trained(3)
    assert not plain.agent.averaging.lead.any() and averaged.agent.averaging.lead.abs().max() > 5e-3
    torch.testing.assert_close(
        learning_weights(averaged), plain.agent.policy.weights, atol=1e-3, rtol=0
    )
    torch.testing.assert_close(averaged.agent.adapted, plain.agent.adapted, atol=1e-3, rtol=0)


@pytest.mark.parametrize("age, reach", [(1_000, 8), (38, 4)])
def test_the_mean_forgets_over_its_span_or_a_tenth_of_the_run(age, reach):
    run = Run(Point, small(average_over=8, hold_back=False)).trained().fit()
    run.agent.policy_state.updates, before = age, run.agent.averaging._mean.clone()
    for step in range(2):
        run.loop.update_meta_policy(run.loop.imagine_adapted(step), step)
    expected = learning_weights(run).lerp(before, math.exp(-2 / reach))
    torch.testing.assert_close(run.agent.policy.weights, expected)
    assert not torch.allclose(expected, learning_weights(run))


def test_a_checkpoint_deploys_the_mean_and_resumes_the_learning_weights(tmp_path):
    run = old_run(8).trained(2)
    loaded = Run.load(run.save(tmp_path), Point)
    assert load_policy(tmp_path)([0.3]) == pytest.approx(run.act([0.3], explore=False))
    assert torch.equal(learning_weights(loaded), learning_weights(run))
    assert not torch.equal(loaded.agent.policy.weights, learning_weights(loaded))
