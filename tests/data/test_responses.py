import gymnasium as gym
import numpy as np
import pytest

from rllib_mbmpo.data.columns import Column
from rllib_mbmpo.data.episodes import Transitions
from rllib_mbmpo.data.responses import Response, responses

STEPS = 400
ACTIONS = np.random.default_rng(0).uniform(-1, 1, STEPS)


def response(readings, rewards=0 * ACTIONS, actions=ACTIONS):
    obs, is_last = np.array(readings, float)[:, None], np.arange(STEPS) == STEPS - 1
    steps = Transitions(obs[:-1], actions[:, None], rewards, obs[1:], is_last & False, is_last)
    return responses(steps, (Column(),), (Column(),))[0]


@pytest.mark.parametrize("delay", [0, 3, 15])
def test_the_effect_on_a_noisy_lag_is_found(delay):
    levels, rng = [0.0], np.random.default_rng(1)
    for action in np.append(np.zeros(delay), ACTIONS)[:STEPS]:
        levels.append(0.8 * levels[-1] + 0.2 * action + rng.normal(0, 0.01))
    assert response(levels) == Response(varies=True, has_effect=True)


@pytest.mark.parametrize("seed", range(3))
def test_a_hidden_velocity_does_not_hide_the_effect(seed):
    env, actions = gym.make("Pendulum-v1"), np.random.default_rng(seed).uniform(-2, 2, (200, 2))
    first, _ = env.reset(seed=seed)
    obs = np.array([first, *(env.step(action[:1])[0] for action in actions)])[:, :2]
    is_last = np.arange(200) == 199
    steps = Transitions(obs[:-1], actions, np.zeros(200), obs[1:], is_last & False, is_last)
    torque, loose = responses(steps, (Column(),) * 2, (Column(),) * 2)
    assert torque.has_effect and not loose.has_effect


@pytest.mark.parametrize("width", [16, 24])
def test_with_many_readings_and_few_steps_only_the_real_effect_is_found(width):
    rng, is_last = np.random.default_rng(0), np.arange(100) == 99
    changes, actions = rng.normal(size=(101, width)), rng.normal(size=(100, 4))
    changes[1:, 0] += 2 * actions[:, 0]
    obs = changes.cumsum(0)
    steps = Transitions(obs[:-1], actions, np.zeros(100), obs[1:], is_last & False, is_last)
    found = responses(steps, (Column(),) * width, (Column(),) * 4)
    assert [each.has_effect for each in found] == [True, False, False, False]


def test_a_clock_shows_no_effect_unless_the_reward_does():
    clock = np.arange(STEPS + 1)
    assert response(clock) == Response(varies=True, has_effect=False)
    assert response(clock, rewards=ACTIONS) == Response(varies=True, has_effect=True)


def test_nothing_is_said_of_an_action_that_follows_from_the_observation():
    levels = np.append(ACTIONS, 0)
    assert response(levels, actions=-ACTIONS / 2) == Response(varies=False)
