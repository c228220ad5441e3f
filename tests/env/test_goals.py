"""Goal envs, and batches that are paid at their end."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict

from tests.helpers import JUDGED, Run, small
from tests.toy_envs import Point

PLANE = Box(-9, 9, (2,), np.float64)


class Reach(gym.Env):
    """Is paid only within 0.1 of a goal that random steps do not find."""

    observation_space = Dict(observation=PLANE, achieved_goal=PLANE, desired_goal=PLANE)
    action_space, _max_episode_steps = Box(-1, 1, (2,)), 25

    def compute_reward(self, achieved, desired, info):
        return -1.0 * (np.linalg.norm(achieved - desired, axis=-1) > 0.1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = np.zeros(2), self.np_random.choice([-0.8, 0.8], 2)
        return self.step(np.zeros(2))[0], {}

    def step(self, action):
        self.place = self.place + 0.08 * action
        obs = {"observation": 0.08 * action, "achieved_goal": self.place, "desired_goal": self.goal}
        reward = self.compute_reward(self.place, self.goal, {})
        return obs, reward, False, False, {"is_success": reward == 0}


def test_a_sparse_goal_is_learned_with_no_wiring():
    run = Run(Reach, JUDGED)
    first, *_, last = (run.train() for _ in range(3))
    assert first["env_runners"]["success_rate"] == 0
    assert last["evaluation"]["env_runners"]["success_rate"] >= 0.9


def test_a_compute_reward_that_misses_the_real_rewards_is_not_used():
    run = Run(lambda: gym.wrappers.TransformReward(Reach(), lambda reward: reward - 1))
    with pytest.warns(Warning, match="compute_reward.. does not give the real rewards"):
        run.train()
    assert run.simulator.reward is None


def test_an_env_that_reports_no_success_has_no_rate():
    assert np.isnan(Run().train()["env_runners"]["success_rate"])


@pytest.mark.parametrize("name", ["Pendulum", "gymnasium.envs:Pendulum", "gymnasium:Pendulum-v1"])
def test_an_id_may_name_a_module_and_leave_out_its_version(name):
    assert Run(name).simulator.env.spec.id == "Pendulum-v1"


class Batch(Point):
    """Shows its clock, and is paid only at its end."""

    observation_space, _max_episode_steps = Box(-20, 20, (2,)), None

    def reset(self, **options):
        self.clock = 0
        return np.append(super().reset(**options)[0], 0), {}

    def step(self, action):
        obs, reward, *_ = super().step(action)
        self.clock += 1
        return np.append(obs, self.clock), reward * (self.clock == 10), self.clock == 10, False, {}


@pytest.mark.parametrize("horizon", [10, 50])
def test_an_end_by_a_clock_that_is_observed_is_a_true_one(horizon):
    run = Run(Batch, small(train_batch_size=100, horizon=horizon)).trained()
    assert run.buffer.terminal_rows.tolist() == [*range(9, 100, 10)]
