"""Limits, moves, the baseline, exogenous entries and drift."""

import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from rllib_mbmpo import load_model
from rllib_mbmpo.data.columns import Column
from rllib_mbmpo.diagnostics.report import render
from rllib_mbmpo.errors import InputError, MBMPOWarning
from rllib_mbmpo.nets.actions import ActionHead
from tests.helpers import Run, small, small_config
from tests.toy_envs import SPACES, AnySpaces, Follower, Point, sluggish

LEARNING = small(
    train_batch_size=200,
    num_maml_steps=25,
    rollouts_per_task=16,
    rollout_length=10,
    gamma=0.9,
    lr=0.01,
    dynamics={"train_steps": 150},
    obs_names=["level", "target"],
    exogenous=["target"],
    reward_fn=Follower.cost,
)


def moves(data):
    return np.abs(np.diff(data.action, axis=0))[~(data.terminated | data.truncated)[:-1]]


@given(st.floats(-1e4, 1e4), st.floats(1e-3, 1e3), st.floats(-1e5, 1e5))
def test_a_move_holds_exactly_in_any_precision(last, largest, wanted):
    head = ActionHead((Column(-1e4, 1e4, max_change=largest),))
    action = head.limited(torch.tensor([wanted]), torch.tensor([last, 1.0])).item()
    assert abs(action - last) <= largest
    assert action == pytest.approx(
        np.clip(wanted, max(-1e4, last - largest), min(1e4, last + largest)), abs=0.01
    )


class Overriding(Point):
    def step(self, action):
        applied = np.minimum(action, 0.1)
        return *super().step(applied)[:-1], {"applied_action": applied}


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"baseline": lambda obs: -np.sign(obs)},
        {"history_length": 2},
        {"model": {"use_lstm": True}},
    ],
)
def test_moves_count_from_the_applied_action_which_is_what_is_stored(more):
    data = Run(Overriding, small(max_action_change=0.2, **more)).trained(2).buffer.data
    assert data.action.max() == np.float32(0.1) and 0.1 < moves(data).max() <= 0.2
    np.testing.assert_allclose(data.next_obs, (data.obs + 0.5 * data.action).clip(-5, 5), atol=1e-6)


def test_in_the_own_loop_a_move_is_limited_across_a_gap():
    run, applied = Run(Point, small(max_action_change=0.05)), np.float32([0.9])
    run.act([0.0])
    for step in range(10):
        run.observe([1.0], 0.0, applied_action=applied)
        applied, before = run.act([1.0 + step % 2]), applied
        assert abs(applied - before) <= 0.05


def test_a_limit_is_kept_and_violations_are_counted():
    def highest(**more):
        run = Run(Follower, LEARNING, baseline=sluggish, **more).trained(2)
        reached = run.buffer.data.next_obs[:, 0]
        state = torch.tensor([[0.0, 1.0]])
        for _ in range(15):
            state[:, :1] += 0.3 * run.agent.policy(state).detach()
        return state[0, 0].item(), run.ledger.monitor.violations, (reached > 0.5).sum()

    level, counted, real = highest(limits={"level": (None, 0.5)})
    assert 0.1 < level < 0.5 < highest()[0] and counted == real > 0


def test_a_cost_makes_moves_smaller():
    def mean_move(cost):
        run = Run(Follower, LEARNING, action_change_cost=cost).trained(2)
        state = torch.tensor([[-0.3, 0.3, -0.5, 1.0], [0.3, -0.3, 0.5, 1.0]])
        return (run.agent.policy(state)[:, 0] - state[:, 2]).abs().mean().item()

    assert mean_move(5.0) < 0.5 * mean_move(1e-6)


def test_exogenous_entries_are_replayed_and_no_action_moves_them(tmp_path):
    run = Run(Follower, LEARNING).fit()
    buffer, model = run.buffer, load_model(run.save(tmp_path))
    assert [model.predict([0, 0.5], [[a]] * 3).mean[-1, 1] for a in (-1, 1)] == [0.5, 0.5]
    outside = buffer.exogenous(np.array([35]), 10, run.window)
    starts = buffer.states(np.array([35]), run.window)[None]
    paths = run.model.roll_out(starts, lambda states, _: states[..., :1], 10, exogenous=outside)
    assert (
        paths.states[0, 0, 1:, 1].tolist()
        == buffer.data.next_obs[[*range(35, 40)] + [39] * 5, 1].tolist()
    )


def report(run):
    return render(run.held, run._run.progress, "the plant", "here")


def test_the_baseline_acts_first_and_a_better_policy_takes_over(tmp_path):
    run = Run(Follower, LEARNING, baseline=sluggish, excitation=0.04)
    assert run.train()["baseline"]["policy_share"] == 0.5
    data = run.buffer.data
    assert 0.03 < (data.action - [sluggish(obs) for obs in data.obs]).std() < 0.1
    first, (second, third) = data.reward.mean(), (run.train()["baseline"] for _ in range(2))
    assert (second["policy_share"], third["is_beaten"]) == (1.0, 1)
    assert run.buffer.data.reward[-200:].mean() > 0.6 * first
    assert "The policy is better" in (page := report(run)) and "real, 200 steps" in page
    with pytest.raises(InputError, match="baseline="):
        Run.load(run.save(tmp_path), Follower, reward_fn=Follower.cost).train()


def test_a_policy_that_is_no_better_does_not_take_over():
    run = Run(Follower, LEARNING, baseline=lambda obs: (obs[1:] - obs[:1]) / 0.3, num_maml_steps=1)
    assert run.train()["baseline"]["policy_share"] == 0
    assert "Keep the baseline" in report(run)


def test_a_log_with_no_moves_cannot_tell():
    log = pd.DataFrame(
        {"level": np.random.default_rng(0).normal(0, 0.01, 300), "target": 0, "u": 0}
    )
    run = Run(Follower, LEARNING, baseline=sluggish, initial_data={"path": log, "action": "u"})
    assert run.train()["baseline"]["is_beaten"] == 0
    assert "cannot tell: the data does not show the effect of action[0]" in report(run)


def test_drift_raises_an_alarm_for_its_entry_and_the_models_follow(tmp_path):
    env = Follower()
    run = Run(env, LEARNING, num_maml_steps=1).trained(2)
    assert run.train()["drift"] == {"alarm": 0, "num_alarms_lifetime": 0}
    env.leak = 0.1
    with pytest.warns(MBMPOWarning, match=r"since stored step 600.*level \(-0.\d+ a step\)"):
        result = run.train()
    assert result["drift"]["alarm"] == result["dynamics"]["entries"]["level"]["drift"] == 1
    predicted = load_model(run.save(tmp_path)).predict([0.0, 0.0], [[0.0]]).mean[0, 0]
    assert predicted == pytest.approx(-0.1, abs=0.03)


def test_leaving_the_declared_space_is_no_drift():
    class Rising(Follower):
        _max_episode_steps, steps = 200, 0

        def step(self, action):
            self.steps += 1
            return np.float32([self.steps / 20, 0.0]), 0.0, False, False, {}

        def reset(self, **_):
            return np.float32([self.steps / 20, 0.0]), {}

    run = Run(Rising(), LEARNING, num_maml_steps=1, learn_every=0, history_length=1)
    assert not run.trained(3).ledger.monitor.alarms


class Ledge(Follower):
    """Steps of one episode each. Past a level of 5, the level drops."""

    _max_episode_steps, start = 1, 0.0

    def reset(self, **options):
        self.state = super().reset(**options)[0] + np.float32([self.start, 0])
        self.leak = 5.0 * (self.state[0] > 5)
        return self.state, {}


def test_a_surprise_far_from_all_data_is_no_drift():
    env = Ledge()
    run = Run(env, LEARNING, num_maml_steps=1).trained(2)
    env.start = 7.0
    result = run.train()
    assert result["dynamics"]["entries"]["level"]["error"] > 3
    assert result["drift"]["alarm"] == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"limits": {"levl": (0, 1)}}, "limits names 'levl'.*Did you mean 'level'"),
        ({"limits": {"level": (1, 0)}}, "no .low, high. range"),
        ({"limits": {"level": (9, None)}}, "can never keep"),
        ({"limits": {"level": 1}}, "limits must be a dict from entry"),
        ({"limits": {0: (0, 1), "level": (0, 2)}}, "level twice"),
        ({"limits": {"target": (0, 1)}}, "which is exogenous"),
        ({"exogenous": [0, 1]}, "nothing to control"),
        ({"max_action_change": [1, 2]}, "has 2 number"),
        ({"max_action_change": 0}, "max_action_change must be"),
        ({"baseline": "tests.toy_envs.absent"}, "baseline must be.*cannot be imported"),
    ],
)
def test_impossible_settings_are_refused_by_name(settings, message):
    with pytest.raises(InputError, match=message):
        Run(Follower, LEARNING | settings)


def test_a_category_has_no_largest_move():
    with pytest.raises(InputError, match="which is a category"):
        Run(lambda: AnySpaces(SPACES["box"], spaces.Discrete(2)), small(max_action_change=1))


def test_it_all_works_on_a_remote_runner_and_survives_a_restore(build, tmp_path):
    plant = {
        "limits": {0: [None, 2]},
        "max_action_change": 0.2,
        "exogenous": [1],
        "learn_every": 10,
    }
    algo = build(
        small_config(Follower, baseline="tests.toy_envs.sluggish", num_env_runners=1, **plant)
    )
    assert algo.train()["baseline"]["policy_share"] in (0, 0.5, 1)
    again = build(small_config(Follower))
    again.restore_from_path(algo.save_to_path(tmp_path))
    again.train()
    assert moves(again.trainer._run.held.buffer().data).max() <= 0.2
