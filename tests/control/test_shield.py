"""What keeps real steps within the limits while a run learns."""

import pytest
import torch

from rllib_mbmpo.control.baseline import Baseline
from rllib_mbmpo.control.blending import Blending, Excitation
from rllib_mbmpo.control.shield import safest, worst_excess
from tests.helpers import Run, small
from tests.toy_envs import Lag

LIMIT, DELAY = 1.0, 4


@pytest.fixture(scope="module")
def run():
    settings = small(train_batch_size=600, dynamics={"train_steps": 200}, history_length=6)
    return Run(Lag, settings, {"delay": DELAY}, limits={0: (None, LIMIT)}).trained()


def flat_out(state, *_):
    return torch.ones(len(state), 1)


def peak(run, act):
    """Returns the highest level of an episode in which `act` maps states to actions."""
    env, window = Lag(delay=DELAY), run.window
    state, levels = window.start(torch.tensor(env.reset(seed=3)[0])[None]), []
    for step in range(40):
        with torch.no_grad():
            action = act(state, step)
        obs = torch.tensor(env.step(action[0].numpy())[0])[None]
        state = window.shift(state, action, torch.zeros(1), obs)
        levels.append(env.level)
    return max(levels)


@torch.no_grad()
def test_a_limit_shows_from_afar_through_a_dead_time(run):
    state = run.window.start(torch.tensor([[-0.5, 0.0]]))
    held = [worst_excess(run.ensemble, state, torch.tensor([[pump]])) for pump in (1.0, 0.2)]
    assert held[0] > 0 > held[1]


def test_a_reckless_policy_retreats_in_time_and_no_further_than_it_must(run):
    def shielded(state, _):
        return safest(run.ensemble, run.agent.policy.head, state, flat_out(state), flat_out)

    assert 0 < peak(run, shielded) < LIMIT < 1.9 < peak(run, lambda state, _: flat_out(state))


@pytest.mark.parametrize("share", [0.0, 1.0])
def test_only_a_policy_that_shares_control_overrules_the_baseline(run, share, monkeypatch):
    monkeypatch.setattr(run.agent.policy, "forward", flat_out)
    baseline = Baseline(lambda obs: [1.0], run.held.obs, run.held.action)
    moves = Excitation(run.agent.policy, 0.02, [], seed=0)
    controller = Blending(baseline, run.agent.policy, share, moves, run.ensemble, seed=0)
    assert (peak(run, lambda state, step: controller(state, 0.0, step)) < LIMIT) == bool(share)


def test_exploration_is_checked_without_a_baseline_too(run):
    explorers = [
        run.state.explorer(run.ledger, run.settings, episode, "", None).rule for episode in range(3)
    ]
    for level, is_careful in [(2.0, True), (-2.0, False)]:
        state = run.window.start(torch.tensor([[level, 0.0]]))
        assert (len({each(state, 0.0, 0).item() for each in explorers}) == 1) == is_careful


@torch.no_grad()
def test_recent_misses_count_only_towards_a_limit(run):
    state, action = run.window.start(torch.tensor([[0.2, 0.0]])), torch.tensor([[0.2]])
    away, none, towards = (
        worst_excess(run.ensemble, state, action, bias=torch.tensor([[miss, 0.0]]))
        for miss in (-0.3, 0.0, 0.3)
    )
    assert away == none < 0 < towards
