import torch

from rllib_mbmpo.algorithm.critic import (
    Critic,
    advantages,
    beside_siblings,
    centred,
    standardise,
)
from rllib_mbmpo.config.settings import NetworkSettings

REWARDS, VALUES = torch.tensor([1.0, 2.0, 4.0]), torch.tensor([1.0, 2.0, 6.0, 8.0])
NO, ALL = torch.zeros(3, dtype=torch.bool), torch.ones(3, dtype=torch.bool)


def test_a_cut_rollout_bootstraps():
    # The deltas are 1, 3 and 2.
    assert advantages(REWARDS, VALUES, NO, ALL, 0.5, 0.5).tolist() == [1.875, 3.5, 2.0]
    assert advantages(REWARDS, VALUES, NO, ALL, 0.5, 0.0).tolist() == [1.0, 3.0, 2.0]


def test_a_terminated_rollout_neither_bootstraps_nor_sees_later_steps():
    terminated, valid = torch.tensor([False, True, False]), torch.tensor([True, True, False])
    assert advantages(REWARDS, VALUES, terminated, valid, 0.5, 1.0).tolist() == [1.0, 0.0, 0.0]


def test_the_baseline_holds_only_other_valid_rollouts_of_the_same_start():
    gains = torch.tensor([1.0, 3.0, 0.0, 10.0, 20.0, 60.0]).view(1, 6, 1)
    result = beside_siblings(gains, gains > 0, group=3).flatten()
    assert result[[0, 1, 3, 4, 5]].tolist() == [-2.0, 2.0, -30.0, -15.0, 45.0]
    assert torch.equal(beside_siblings(gains, gains > 0, group=1), gains)


def test_standardising_ignores_masked_steps():
    result = standardise(torch.tensor([[1.0, 3.0, 99.0]]), torch.tensor([[1.0, 1.0, 0.0]]))
    assert result.tolist() == [[-1.0, 1.0, 0.0]]


def test_centring_shifts_every_return_by_the_same_constant():
    discounts, going_on = 0.9 ** torch.arange(300), torch.zeros(300, dtype=torch.bool)
    rewards = torch.rand(300, generator=torch.Generator().manual_seed(0))
    for length in (1, 7, 300):
        terminated = going_on[:length].index_fill(0, torch.tensor(length - 1), length < 300)
        shifts = rewards[:length] - centred(rewards[:length], terminated, centre=2.0, gamma=0.9)
        torch.testing.assert_close(shifts @ discounts[:length], torch.tensor(20.0))


def test_rescaling_the_critic_keeps_its_values():
    critic, features = Critic(2, NetworkSettings(), torch.Generator()), torch.randn(5, 2)
    critic.rescale(torch.tensor([1.0, 2.0]), torch.ones(2))
    before = critic(features)
    critic.rescale(torch.tensor([-50.0, 200.0, 1e6]), torch.tensor([1.0, 1.0, 0.0]))
    assert 30 < critic.scale < 50
    torch.testing.assert_close(critic(features), before, atol=1e-4, rtol=0)
