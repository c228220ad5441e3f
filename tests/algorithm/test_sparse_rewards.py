"""What leads to a rare reward is fitted and practised more than its share."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from rllib_mbmpo.algorithm import starts
from rllib_mbmpo.model import fitting
from rllib_mbmpo.model.fitting import hard_rows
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


def share_before_the_prize(run):
    steps = torch.cat([run.job().starts[..., 0] for _ in range(50)])
    return ((steps >= PRIZE_STEP - 5) & (steps < PRIZE_STEP)).float().mean().item()


@pytest.mark.parametrize(("noise", "share"), [(0, 0.25), (0.01, 0.25), (1.0, 0)])
def test_rollouts_start_before_a_reward_that_stands_out(monkeypatch, noise, share):
    monkeypatch.setattr(starts, "EARLY_SHARE", 0)
    settings = small(start_recency=1, reset_start_share=0, max_uncertainty=None)
    run = Run(Clock, settings, {"noise": noise}).trained().fit()
    assert share_before_the_prize(run) == pytest.approx(share + 0.1 * (1 - share), abs=0.07)


def test_a_step_that_the_members_miss_is_drawn_more_often():
    agent = Run(Clock, small()).trained(2).agent
    rows = hard_rows(agent.ensemble, agent.buffer, np.arange(100), 2_000, np.random.default_rng(0))
    assert (rows % LENGTH == PRIZE_STEP).mean() > 2.5 / LENGTH


def test_the_fit_then_comes_closer_to_it(monkeypatch):
    def miss(share):
        monkeypatch.setattr(fitting, "HARD_ROWS", share)
        run = Run(Clock, small(dynamics={"valid_split_ratio": 0})).trained(4)
        step, ensemble = run.agent.buffer.data[[PRIZE_STEP]], run.agent.ensemble
        obs, action = (torch.tensor(x, dtype=torch.float32) for x in (step.obs, step.action))
        reached = ensemble.next_obs(ensemble.outputs_of_all(obs, action), obs)
        return abs(reached[..., 1].mean().item() - step.next_obs[0, 1])

    assert miss(1.0) < 0.9 * miss(0.0)


def test_a_draw_before_a_row_stays_in_its_episode():
    buffer = Run(Clock, small()).trained(2).agent.buffer
    rows = buffer.draw_before(np.array([10, 52]), 500, 4, np.random.default_rng(0))
    assert set(rows) == {6, 7, 8, 9, 50, 51}
