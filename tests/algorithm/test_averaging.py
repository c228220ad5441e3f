"""The policy that users get is a mean of the one that learns, unless the models find that worse."""

import math

import gymnasium as gym
import pytest
import torch
from rllib_mbmpo.algorithm.selection import earns_less

from rllib_mbmpo import load_policy
from tests.helpers import Run, small
from tests.toy_envs import Point

ABLE = {"dynamics": {"train_steps": 100}, "num_maml_steps": 10, "lr": 0.02}


def misled(run):
    """Turns the learning policy's actions round, and takes an iteration too timid to mend that."""
    for weights in (run.agent.learning, run.agent.average):
        for part in run.agent.policy.unpack(weights).layers[-1]:
            part.neg_()
    run.change_meta(lr=1e-9)
    return run.train()["imagination"]["is_held_back"]


@pytest.mark.parametrize("hold_back", [True, False])
def test_a_worse_policy_is_not_deployed(tmp_path, hold_back):
    run = Run(Point, small(**ABLE, hold_back=hold_back)).trained(2)
    assert run.act([1.5], explore=False) < -0.1
    assert misled(run) == hold_back
    assert (load_policy(run.save(tmp_path))([1.5]) < -0.1) == hold_back


def test_a_restored_run_has_both_policies_and_deploys_a_better_one(tmp_path):
    run = Run(Point, small(**ABLE)).trained(2)
    assert misled(run)
    loaded = Run.load(run.save(tmp_path), Point)
    assert torch.equal(loaded.agent.learning, run.agent.learning)
    good = loaded.agent.policy.weights.detach().clone()
    loaded.agent.policy.weights.detach().copy_(loaded.agent.learning)
    loaded.agent.learning.copy_(good), loaded.agent.average.copy_(good)
    assert not loaded.train()["imagination"]["is_held_back"]
    assert loaded.act([1.5], explore=False) < -0.1


def test_what_is_deployed_does_not_change_what_is_learned():
    def trained(**settings):
        run = Run(Point, small(**settings)).trained()
        run.agent.record.updates = 1_000  # Or the run's youth would shorten the mean.
        return run.trained(3).agent

    plain, averaged = trained(average_over=0, hold_back=False), trained(average_over=8)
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


def test_the_comparison_charges_for_moves():
    class Indifferent(gym.RewardWrapper):
        def reward(self, reward):
            return 1e-3 * reward

    def is_setback(cost):
        run = Run(Indifferent(Point()), small(**ABLE, action_change_cost=cost)).trained().fit()
        pair, policy = torch.zeros(2, run.agent.learning.shape[1]), run.agent.policy
        # The second policy keeps still. The first is -10 x, clipped.
        (first, _), (last, _) = policy.unpack(pair[:1]).layers
        first[0, 0, :2], last[0, :2, 0] = torch.tensor([1, -1]), torch.tensor([-10, 10])
        return earns_less(run.model, policy, pair, run.buffer, horizon=10, seed=0)

    assert is_setback(1.0) and not is_setback(0.0)
