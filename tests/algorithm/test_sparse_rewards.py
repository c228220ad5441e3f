"""What leads to a rare reward is fitted and practised more than its share."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from rllib_mbmpo.model.fitting import with_rare_steps
from tests.helpers import Run, small

PRIZE_STEP, LENGTH = 40, 50


class Clock(gym.Env):
    """Shows its step, among idle entries. One step earns a bonus, beside `noise` on all."""

    observation_space = spaces.Box(-np.inf, np.inf, (5,))
    action_space = spaces.Box(-1, 1, (1,))
    _max_episode_steps = LENGTH

    def __init__(self, noise=0.0):
        self.noise = noise

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs = np.zeros(5, np.float32)
        return self.obs, {}

    def step(self, action):
        is_prize = self.obs[0] == PRIZE_STEP
        self.obs = self.obs + np.float32([1, action[0] + 20 * is_prize, 0, 0, 0])
        return self.obs, is_prize + self.noise * self.np_random.normal(), False, False, {}


def share_before_the_prize(noise):
    run = Run(Clock, small(), {"noise": noise}).trained().fit()
    steps = torch.cat([run.steps.job().starts[..., 0] for _ in range(50)])
    return ((steps >= PRIZE_STEP - 5) & (steps < PRIZE_STEP)).float().mean().item()


def test_rollouts_start_before_a_reward_that_stands_out_and_not_before_noise():
    assert share_before_the_prize(noise=0.01) > 2 * share_before_the_prize(noise=1.0)


def test_a_rare_reward_is_repeated_in_the_fit():
    def repeats(noise):
        buffer = Run(Clock, small(train_batch_size=400), {"noise": noise}).fit().buffer
        return with_rare_steps(buffer, np.arange(400), np.random.default_rng(0))[400:]

    assert set(repeats(noise=0.01) % LENGTH) == {PRIZE_STEP, LENGTH - 1}  # And the terminal step.


def test_a_draw_before_a_row_stays_in_its_episode():
    buffer = Run(Clock, small()).trained(2).buffer
    rows = buffer.draw_before(np.array([10, 52]), 500, 4, np.random.default_rng(0))
    assert set(rows) == {6, 7, 8, 9, 50, 51}
