from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from rllib_mbmpo.control.controllers import StepTests
from rllib_mbmpo.core.choosing import RATES, Facts, anew
from rllib_mbmpo.core.settings import Settings
from rllib_mbmpo.core.trajectories import Transitions
from rllib_mbmpo.data.buffer import RealBuffer
from rllib_mbmpo.data.stalling import Idling, find_idling, gains_only_early, has_breakdowns
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.training import agent as agent_module
from tests.helpers import Run, small
from tests.toy_envs import AnySpaces, Point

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
        ([SPRINT, FLAT, SPRINT, SPRINT, SPRINT], True),  # The first one was lucky.
        ([FLAT, SPRINT, SPRINT], False),
        ([FLAT, SPRINT, FLAT, SPRINT, SPRINT], False),
        ([FLAT] * 4, False),
        ([FLAT, *[(1, 0.7)] * 3], False),  # The gain lasts.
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


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        ([FLAT, SPRINT, (1, 1), SPRINT], True),
        ([FLAT, SPRINT, (1, 1), (1, 1)], False),  # Once may be chance.
        ([FLAT, *[(1, 0.5)] * 3], False),
        ([FLAT, *[(0, 1)] * 3], False),
        ([FLAT] * 6, False),
        ([FLAT, SPRINT, SPRINT, *[(1, 1)] * 4], False),
    ],
)
def test_a_breakdown_is_a_fall_back_that_lasts(levels, expected):
    assert has_breakdowns(episodes(*levels)) == expected


def test_breakdowns_lengthen_the_view_once_there_is_data_for_a_gait():
    def gamma(**facts):
        return anew(Settings(), Facts(20, False, 1_000, **facts), RATES).meta.gamma

    assert gamma(steps=9_000) == gamma(steps=4_000, breaks_down=True) == 0.98
    assert gamma(steps=9_000, breaks_down=True) == 0.995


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


def test_the_view_then_lengthens_unless_gamma_was_given(tmp_path):
    settings = small(dynamics={"train_steps": 100}, num_maml_steps=10, lr=0.02, learn_every=0)
    folder = Run(Stock, settings).trained(4).save(tmp_path)
    for given, gamma in [({}, 1 - 3 / 400), ({"gamma": 0.99}, 0.99)]:
        loaded = Run.load(folder, Stock, **given)
        loaded.learn()
        assert loaded.agent.settings.meta.gamma == pytest.approx(gamma)


@pytest.mark.parametrize(
    ("levels", "ended", "expected"),
    [
        ([FLAT, (3, -0.2)], [0], LENGTH),
        ([FLAT, (3, -0.2)], [], 0),  # There is no end to look for.
        ([FLAT, (3, -0.2)], [0, 1], 0),
        ([FLAT, (3, 1)], [0], 0),  # It pays to go on.
        ([FLAT, (-3, -0.2)], [0], 0),  # A regulator, whose rewards are costs.
        ([(3, -0.2), *[FLAT] * 5], [1, 2, 3, 4, 5], 0),
    ],
)
def test_an_episode_idles_if_it_earns_and_then_waits_for_the_clock(levels, ended, expected):
    steps, buffer = episodes(*levels).data, RealBuffer(1, 1)
    steps.terminated[[LENGTH * (index + 1) - 1 for index in ended]] = True
    buffer.add(steps)
    idling = find_idling(buffer)
    assert (idling.length if idling else 0) == expected


class Waiting(Point):
    """Pays at the start, and then costs. Only its first episode terminates."""

    _max_episode_steps, episodes = 100, 0

    def reset(self, **options):
        self.steps = 0
        return super().reset(**options)

    def step(self, action):
        self.steps += 1
        self.episodes += self.steps == 1
        ends = (self.episodes, self.steps) == (1, 10)
        return np.float32([0]), 1.0 if self.steps < 10 else -0.1, ends, False, {}


@pytest.mark.parametrize("learn_every", [0, 53])
def test_the_next_episode_then_holds_actions_in_its_second_half(learn_every):
    run = Run(Waiting, small(step_tests=True, learn_every=learn_every, max_log_std=-2)).trained(2)
    stretches = run.agent.buffer.data.action[-100:].reshape(20, 5)
    is_held = (np.ptp(stretches, axis=1) == 0) & (abs(stretches[:, 0]) < 1)
    assert np.flatnonzero(is_held).tolist() == [10, 12, 14, 16, 18]
    assert len(set(stretches[10::2, 0])) == 5


def test_a_hold_gives_way_outside_the_region_of_the_idling():
    usual = Run().agent.meta_policy()
    tests = StepTests(usual, Idling(100, np.array([-0.5]), np.array([0.5])), seed=0)
    for place, is_held in [(-0.6, False), (0.0, True), (0.6, False)]:
        state = torch.tensor([[place]])
        assert torch.equal(tests.act(state, 50), usual.act(state, 50)) != is_held


def test_idling_lengthens_the_rollouts_too():
    facts = Facts(8, False, 1_000, terminates=True)
    usual, patient = (anew(Settings(), replace(facts, was_myopic=x), RATES).meta for x in (0, 1))
    assert patient.rollout_length > 2 * usual.rollout_length and patient.gamma > 0.995 > usual.gamma


def test_step_tests_are_not_for_a_guarded_plant():
    def chosen(**given):
        env = AnySpaces(spaces.Box(-1, 1, (8,)), spaces.Box(-1, 1, (1,)))
        agent = Run(env, small(horizon=LENGTH), **given).agent
        steps = Transitions.zeros(3, 8, 1)
        steps.terminated[-1] = True
        agent.buffer.add(steps)
        agent.reconsider(LENGTH)
        return agent.settings.meta.step_tests

    assert chosen() and not chosen(step_tests=False)
    assert not chosen(limits={0: (-1, 1)}) and not chosen(baseline=lambda obs: [0.0])
    with pytest.raises(InputError, match="step_tests=True"):
        chosen(step_tests=True, baseline=lambda obs: [0.0])


@pytest.mark.parametrize(
    ("sign", "flag"),
    [
        ("gains_only_early", "was_myopic"),
        ("find_idling", "was_myopic"),
        ("has_breakdowns", "breaks_down"),
    ],
)
@pytest.mark.parametrize("poor", [0.0, np.inf])
def test_a_sign_is_remembered_unless_the_members_are_poor(monkeypatch, sign, flag, poor):
    monkeypatch.setattr(agent_module, "POOR", poor)
    with monkeypatch.context() as once:
        once.setattr(agent_module, sign, lambda *_: True)
        run = Run().trained()
    counters = run.trained().agent.counters
    assert getattr(counters, flag) == bool(poor)
    assert not (counters.was_myopic and counters.breaks_down)
