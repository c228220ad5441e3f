"""A policy that the models find worse is not deployed, and learning goes on from it all the same."""

import gymnasium as gym
import numpy as np
import pytest
import torch

from rllib_mbmpo import load_policy, loop
from tests.helpers import Run, small
from tests.toy_envs import Point

ABLE = {"dynamics": {"train_steps": 100}, "num_maml_steps": 10, "lr": 0.02}


def learning_weights(run):
    return run.agent.policy.weights + run.agent.averaging.lead


def misled(run):
    """Turns the learning policy's actions round, and takes an iteration too timid to mend that."""
    with torch.no_grad():
        lead, own = map(run.agent.policy.unpack, (run.agent.averaging.lead, learning_weights(run)))
        for part, present in zip(lead.layers[-1], own.layers[-1], strict=True):
            part -= 2 * present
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
    loaded = Run.load(run.save(tmp_path), Point, lr=0.02)
    assert torch.equal(learning_weights(loaded), learning_weights(run))
    assert torch.equal(loaded.agent.averaging.mean_lead, run.agent.averaging.mean_lead)
    with (
        torch.no_grad()
    ):  # Now the deployed policy does nothing, and the learning one is the good one.
        loaded.agent.averaging.lead.copy_(loaded.agent.policy.weights)
        loaded.agent.policy.weights.zero_()
    assert not loaded.train()["imagination"]["is_held_back"]
    assert loaded.act([1.5], explore=False) < -0.1


def test_neither_learning_nor_the_mean_is_affected(monkeypatch):
    def trained(verdicts):
        monkeypatch.setattr(loop, "trial", lambda *_: (verdicts.pop(0), False))
        run = Run(Point, small(average_over=8)).trained()
        run.agent.policy_state.updates = 1_000
        return run.trained(3)

    plain, held = trained([False] * 3), trained([True, True, False])
    torch.testing.assert_close(learning_weights(held), learning_weights(plain))
    torch.testing.assert_close(held.agent.policy.weights, plain.agent.policy.weights)


@pytest.mark.parametrize(
    ("cap", "most_wait", "expected"),
    [(None, 1_000, [30, 60]), (55, 1_000, [30, 55]), (None, 20, [20, 30, 50, 60])],
)
def test_the_trial_waits_for_the_end_of_an_episode_but_not_for_long(
    monkeypatch, cap, most_wait, expected
):
    class Long(Point):
        _max_episode_steps = 30

    run, rows = Run(Long, small(learn_every=10, max_real_steps=cap)), []
    monkeypatch.setattr(loop, "MOST_WAIT", most_wait)
    monkeypatch.setattr(loop, "trial", lambda a, *_: (bool(rows.append(len(a.buffer))), False))
    run.trained(2)
    assert rows == expected and not run.agent.averaging.lead.any()


@pytest.mark.parametrize(("is_real", "is_imagined"), [(True, True), (True, False), (False, True)])
def test_a_run_goes_back_to_its_best_policy_if_env_and_models_find_ground_lost(
    is_real, is_imagined
):
    run = Run(Point, small(**ABLE)).trained(3)
    averaging, policy = run.agent.averaging, run.agent.policy
    with torch.no_grad():
        averaging.best.copy_(policy.weights)
        averaging.forget()
        for part in policy.unpack(policy.weights).layers[-1] if is_imagined else ():
            part.neg_()
    run.agent.policy_state.best_return = 0.0 if is_real else -1e9
    run.change_meta(lr=1e-9)
    assert run.train()["imagination"]["has_gone_back"] == (is_real and is_imagined)
    assert (run.act([1.5], explore=False) < 0) == (is_real or not is_imagined)


def test_the_trial_charges_for_moves():
    class Indifferent(gym.RewardWrapper):
        def reward(self, reward):
            return 1e-3 * reward

    def is_setback(cost):
        run = Run(Indifferent(Point()), small(**ABLE, action_change_cost=cost)).trained().fit()
        policy = run.agent.policy
        with torch.no_grad():  # The former policy keeps still. The new one is -10 x, clipped.
            run.agent.averaging.former.zero_()
            policy.weights.zero_()
            (first, _), (last, _) = policy.unpack(policy.weights).layers
            first[0, 0, :2], last[0, :2, 0] = torch.tensor([1, -1]), torch.tensor([-10, 10])
        assert np.abs(run.act([1.5], explore=False)) == 1
        return loop.trial(run.agent, run.model, 10).is_setback

    assert is_setback(1.0) and not is_setback(0.0)
