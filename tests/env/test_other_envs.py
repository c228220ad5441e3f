"""The defaults on envs as other people write them."""

import math
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from benchmarks.tasks import TASKS
from rllib_mbmpo import Trainer, load_model, load_policy
from rllib_mbmpo.config.settings import MetaSettings
from rllib_mbmpo.control.noise import Draws, coloured
from rllib_mbmpo.data.columns import Column
from rllib_mbmpo.errors import MBMPOWarning
from rllib_mbmpo.nets.actions import ActionHead
from tests.helpers import SMALL_CONFIG, Run, arrays_of, assert_same_arrays, small, small_config
from tests.toy_envs import AnySpaces, Faulty, Point

LONG = small(learn_every=10, horizon=44)


def test_a_long_episode_pauses_to_learn_and_stays_one_episode(tmp_path):
    run = Run(Point, LONG, journal=tmp_path)
    result, data = run.train(), run.buffer.data
    assert (run.findings.fits, len(data)) == (4, 44)
    assert np.flatnonzero(data.truncated).tolist() == [43]
    assert (data.obs[1:] == data.next_obs[:-1]).all()
    assert result["episode_reward_mean"] == pytest.approx(data.reward.sum())
    resumed = Run.load(tmp_path, Point)
    assert_same_arrays(vars(resumed.buffer.data), vars(data))
    assert resumed.ledger.account.episodes == 1


def test_a_remote_runner_pauses_too(build):
    algo = build(small_config(**LONG, num_env_runners=1))
    assert algo.train()["episode_len_mean"] == 44
    ours, theirs = arrays_of(Run(Point, LONG).trained()), arrays_of(algo.trainer)
    np.testing.assert_allclose(ours["data/next_obs"], theirs["data/next_obs"], atol=1e-3)


def test_an_env_that_fails_after_a_pause_loses_no_step(tmp_path):
    config = {"log": tmp_path / "log", "fault": "raise", "at": [15]}
    run = Run(Faulty, LONG, config, restart_failed_sub_environments=True)
    with pytest.warns(MBMPOWarning, match="valve is stuck"):
        assert run.train()["num_env_steps_sampled_lifetime"] == 59
    assert np.flatnonzero(run.buffer.data.truncated).tolist() == [13, 57]


@pytest.mark.parametrize(
    ("given", "every"), [({}, 100), ({"train_batch_size": 50}, 0), ({"learn_every": 0}, 0)]
)
def test_it_is_off_for_those_who_say_so(given, every):
    assert Run(Point, given).settings.learn_every == every


def test_settings_follow_the_task_unless_they_were_given(tmp_path):
    def walker():
        return AnySpaces(spaces.Box(-1, 1, (20,)), spaces.Box(-1, 1, (4,)))

    quick = {"num_maml_steps": 1, "dynamics_model": {"train_steps": 2}, "horizon": 500}
    run = Run(walker, quick, max_real_steps=20, max_log_std=-0.5)
    chosen, settings = run.train()["chosen_settings"], run.settings
    assert settings.meta.max_log_std == -0.5 and "max_log_std" not in chosen
    assert f"gamma={settings.meta.gamma:.4}" in chosen
    assert settings.dynamics.fcnet_hiddens > Run(Point, quick).settings.dynamics.fcnet_hiddens
    loaded = Run.load(run.save(tmp_path), walker, gamma=0.5)
    loaded.learn()
    assert (loaded.settings.meta.gamma, loaded.settings.meta.max_log_std) == (0.5, -0.5)
    assert settings.meta.optimism > 0.99
    assert Run(walker, quick, limits={0: (-1, 1)}).settings.meta.optimism == 0


@pytest.mark.parametrize("task", ["raw-angle-pendulum", "wrapped-angle-pendulum"])
def test_a_raw_angle_is_found_and_seen_as_a_point_on_a_circle(task, tmp_path):
    run = Run(
        TASKS[task].make, small(dynamics={"train_steps": 150}, history_length=1), seed=100
    ).trained(2)
    assert run.settings.environment.angles == {0: 2 * math.pi}
    policy, model = load_policy(run.save(tmp_path)), load_model(tmp_path)
    assert policy([3.0, 1.0]) == pytest.approx(policy([3.0 - 2 * math.pi, 1.0]), abs=1e-4)
    assert math.sin(model.predict([3.1, 4.0], [[0.0]]).mean[0, 0]) == pytest.approx(-0.16, abs=0.05)


@pytest.mark.parametrize("task", ["pendulum", "cartpole", "mountaincar", "acrobot"])
def test_other_entries_are_not_taken_for_angles(task):
    run = Run(TASKS[task].make, small(train_batch_size=400)).fit()
    assert not run.settings.environment.angles


class Odd(Point):
    def __init__(self, offset=0.0, freak=0.0):
        self.offset, self.freak, self.steps = offset, freak, 0

    def step(self, action):
        obs, reward, *rest = super().step(action)
        self.steps += 1
        return obs, reward + self.offset + self.freak * (self.steps == 7), *rest


class Tripping(Point):
    """Unstable, and it trips at 3 with no penalty."""

    _max_episode_steps = 50

    def step(self, action):
        self.x = 1.1 * self.x
        obs, reward, *_ = super().step(action)
        return obs, reward, bool(abs(obs[0]) > 3), False, {}


def test_costs_that_a_failure_stops_are_named():
    with pytest.warns(MBMPOWarning, match="rewards favour ending"):
        Run(Tripping, small(train_batch_size=300)).train()


@pytest.mark.parametrize(
    ("env", "said"),
    [
        (lambda: Odd(offset=1e4), None),
        (lambda: Odd(freak=-1e6), "far beyond all others"),
    ],
)
def test_misleading_rewards_are_seen_through(env, said, recwarn):
    sizes = {"train_batch_size": 150, "num_maml_steps": 25, "rollouts_per_task": 16}
    run = Run(env, small(dynamics={"train_steps": 100}, lr=0.01, **sizes)).trained(2)
    actions = run.agent.policy(torch.tensor([[-2.5], [-1.0], [1.0], [2.5]]))[:, 0]
    assert (actions * torch.tensor([1, 1, -1, -1]) > 0.5).all()
    assert said is None or any(said in str(warning.message) for warning in recwarn)


def test_a_time_limit_that_is_called_terminated_is_a_truncation():
    class Clock(Odd):
        def step(self, action):
            obs, reward, *_ = super().step(action)
            return obs, reward, self.steps % 10 == 0, False, {}

    data = Run(Clock).fit().buffer.data
    assert (data.terminated.sum(), data.truncated.sum()) == (0, 3)


def test_pink_noise_keeps_its_variance_and_its_direction():
    pink = coloured(torch.randn(256, 500, generator=torch.manual_seed(0)), 1.0)
    assert pink.square().mean() == pytest.approx(1, abs=0.05)
    assert (pink[1:] * pink[:-1]).mean() > 0.6


def test_a_new_scaling_leaves_the_policy_as_it_was():
    trainer = Trainer(Point, **SMALL_CONFIG)
    trainer.train()
    before = trainer.act([1.0], explore=False)
    trainer._run.held.settings = replace(trainer._run.held.settings, meta=MetaSettings(lr=1e-12))
    trainer.train()
    assert trainer.act([1.0], explore=False) == pytest.approx(before, abs=1e-6)


class Switch(Point):
    """The second entry is 1 while the action is positive, and else 0; but it is declared a number."""

    def __init__(self):
        super().__init__()
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))

    def reset(self, **options):
        obs, info = super().reset(**options)
        return np.append(obs, 0).astype(np.float32), info

    def step(self, action):
        obs, *rest = super().step(action)
        return np.append(obs, action[0] > 0).astype(np.float32), *rest


def test_a_two_valued_entry_keeps_to_its_values_in_imagination():
    run = Run(Switch).fit()
    starts = torch.tensor([[0.0, 1.0], [0.0, 0.4]]).expand(3, -1, -1)
    noise = run.model.ensemble.noise((3, 2, 8), torch.Generator().manual_seed(0))
    paths = run.model.roll_out(starts, lambda s, _: 0 * s[..., :1] - 1, 8, noise)
    assert set(paths.states[:, 0, :, 1].flatten().tolist()) == {0.0, 1.0}
    assert len(paths.states[:, 1, 1, 1].unique()) == 3  # Another value shows that it is no flag.


def test_a_separate_network_learns_a_reward_that_depends_on_the_next_observation():
    dynamics = {"train_steps": 150}
    run = Run(settings=small(dynamics=dynamics), train_batch_size=200).fit()
    ensemble, state, action = run.ensemble, torch.ones(2, 1), torch.zeros(2, 1)
    outputs = ensemble.outputs_of_all(state, action)[0]
    near, far = ensemble.reward(
        ensemble.outcome(outputs, state, action, torch.tensor([[0.8], [1.2]]))
    )
    assert run.report.reward_error < 0.02 and near > far


def test_coloured_noise_keeps_each_classs_chance_but_holds_a_choice_longer():
    head, logits = (
        ActionHead((Column(low=0, high=2, classes=3),)),
        torch.tensor([0.6, 0.3, 0.1]).log(),
    )
    repeats = []
    for colour in (0.0, 1.0):
        draws = Draws(head, 0, colour)
        chosen = (torch.cat([draws.at(step) for step in range(30_000)]) + logits).argmax(1)
        assert (chosen.bincount() / len(chosen)).tolist() == pytest.approx(
            [0.6, 0.3, 0.1], abs=0.03
        )
        repeats.append((chosen.diff() == 0).float().mean())
    assert repeats[0] < 0.5 and repeats[1] > 0.65
