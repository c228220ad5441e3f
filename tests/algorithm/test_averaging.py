"""The policy that users get is a mean of the one that learns."""

import math

import pytest
import torch

from tests.helpers import Run, small
from tests.toy_envs import Point


def test_what_is_deployed_does_not_change_what_is_learned():
    def trained(**settings):
        run = Run(Point, small(**settings)).trained()
        run.agent.record.updates = 1_000  # Or the run's youth would shorten the mean.
        return run.trained(3).agent

    plain, averaged = trained(average_over=0), trained(average_over=8)
    assert torch.equal(plain.policy.weights, plain.learning)
    assert (averaged.policy.weights - averaged.learning).abs().max() > 5e-3
    torch.testing.assert_close(averaged.learning, plain.learning, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("age", "reach"), [(1_000, 8), (80, 4)])
def test_the_mean_forgets_over_its_span_or_a_twentieth_of_the_run(age, reach):
    agent = Run().agent
    agent.record.updates = age
    agent.average.zero_()
    agent.end_round(steps=2, average_over=8)
    torch.testing.assert_close(agent.average, (1 - math.exp(-2 / reach)) * agent.policy.weights)
