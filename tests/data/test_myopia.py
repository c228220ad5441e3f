import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from rllib_mbmpo.core.trajectories import Transitions
from rllib_mbmpo.data.buffer import RealBuffer
from rllib_mbmpo.data.myopia import gains_only_early
from tests.helpers import Run, small

GAMMA, VIEW, LENGTH = 0.95, 20, 200
FLAT, SPRINT = (0, 0), (1, 0)


def episodes(*levels, length=LENGTH):
    """Each of `levels` is an episode's mean reward within the view, and after it."""
    buffer, rng = RealBuffer(1, 1), np.random.default_rng(0)
    for early, late in levels:
        steps = Transitions.zeros(length, 1, 1)
        steps.reward[:] = rng.normal(np.where(np.arange(length) < VIEW, early, late), 0.3)
        steps.truncated[-1] = True
        buffer.add(steps)
    return buffer


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        ([FLAT, FLAT, SPRINT, SPRINT, SPRINT], True),
        ([FLAT, SPRINT, SPRINT], False),
        ([FLAT, SPRINT, FLAT, SPRINT, SPRINT], False),
        ([FLAT] * 4, False),
        ([FLAT, *[(1, 0.5)] * 3], False),  # The gain lasts.
        ([SPRINT] * 4, False),  # Every episode starts well, whatever is done.
        ([(-1, 0), *[FLAT] * 3], False),  # It has learned to settle sooner.
    ],
)
def test_only_a_learned_sprint_counts(levels, expected):
    assert gains_only_early(episodes(*levels), GAMMA) == expected


def test_an_open_episode_is_not_judged():
    buffer = episodes(FLAT, SPRINT, SPRINT, SPRINT)
    buffer.add(Transitions.zeros(5, 1, 1))
    assert gains_only_early(buffer, GAMMA)


def test_nothing_is_hidden_from_a_view_that_is_long_already():
    buffer = episodes(FLAT, SPRINT, SPRINT, SPRINT)
    assert not gains_only_early(buffer, 0.99) and not gains_only_early(buffer, 1.0)


class Stock(gym.Env):
    """A stock that grows back in proportion to its size, and pays for what is taken."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Box(-1, 1, (1,))
    _max_episode_steps = 400

    def reset(self, *, seed=None, options=None):
        self.stock = 1.0
        return np.float32([self.stock]), {}

    def step(self, action):
        taken = 0.02 * self.stock * max(0.0, float(action[0]))
        self.stock += 0.002 * self.stock * (1 - self.stock) - taken
        return np.float32([self.stock]), taken, False, False, {}


def test_the_view_then_spans_the_episode_unless_gamma_was_given(tmp_path):
    settings = small(dynamics={"train_steps": 100}, num_maml_steps=10, lr=0.02, learn_every=0)
    folder = Run(Stock, settings).trained(4).save(tmp_path)
    for given, gamma in [({}, 1 - 1 / 400), ({"gamma": 0.99}, 0.99)]:
        loaded = Run.load(folder, Stock, **given)
        loaded.learn()
        assert loaded.agent.settings.meta.gamma == gamma
