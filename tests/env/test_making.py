import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit, TransformReward

from rllib_mbmpo import check_env
from rllib_mbmpo.env.mbmpo_env import (
    CartPoleWrapper,
    HalfCheetahWrapper,
    HopperWrapper,
    PendulumWrapper,
    Walker2dWrapper,
)
from rllib_mbmpo.errors import InputError
from tests.helpers import Run, simulator_of, small
from tests.toy_envs import Endless, Faulty, Point, WrappedCartPole, steps_taken


class TakesConfig(Point):
    def __init__(self, config):
        self.g = config.get("g", 10)


class TakesOptionalConfig(Point):
    def __init__(self, env_config=None):
        self.g = env_config.get("g", 10)


class TakesKeyword(Point):
    def __init__(self, g=10):
        self.g = g


class TakesAnyKeyword(Point):
    def __init__(self, **options):
        self.g = options.get("g", 10)


class NeedsKeyword(Point):
    def __init__(self, mass):
        self.mass = mass


class Wraps(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)


def creator(whatever):
    return TakesConfig(whatever)


gym.register("TakesConfig-v0", TakesConfig, max_episode_steps=7)
ENVS = [
    TakesConfig,
    TakesOptionalConfig,
    TakesKeyword,
    TakesAnyKeyword,
    creator,
    "Pendulum-v1",
    "TakesConfig-v0",
    "tests.env.test_making:TakesConfig-v0",
    "tests.env.test_making.TakesKeyword",
    "tests.env.test_making:TakesKeyword",
    "ray.rllib.examples.env.mbmpo_env.PendulumWrapper",
]


@pytest.mark.parametrize("env", ENVS)
def test_env_config_reaches_any_usual_constructor(env):
    assert simulator_of(env).env.unwrapped.g == 10
    assert simulator_of(env, {"g": 3}).env.unwrapped.g == 3


def test_a_wrapper_gets_the_env_that_is_named():
    assert simulator_of(Wraps, {"env": "Pendulum-v1"}).horizon == 200


@pytest.mark.parametrize(
    ("env", "config", "message"),
    [
        ("Pendulun-v1", {}, "Did you mean 'Pendulum-v1'"),
        ("no_such.Env", {}, "Cannot import"),
        (TakesKeyword, {"gg": 1}, "Did you mean 'g'"),
        (Point, {"g": 1}, "no arguments"),
        (NeedsKeyword, {}, "needs 'mass'"),
        (Wraps, {}, "needs an env to wrap"),
        (lambda: 3, {}, "must be a gymnasium.Env"),
        (3, {}, "does not describe an env"),
    ],
)
def test_a_bad_env_is_explained(env, config, message):
    with pytest.raises(InputError, match=message):
        simulator_of(env, config)


def test_the_episode_limit_comes_from_any_source():
    assert simulator_of("CartPole-v1").horizon == 500
    assert simulator_of(lambda: TimeLimit(Endless(), 33)).horizon == 33
    assert simulator_of(Point).horizon == 10
    assert len(Run("Pendulum-v1", horizon=250).fit().buffer) == 250


def test_the_configs_function_beats_the_envs_method_which_beats_learning():
    def reward(obs, action, next_obs):
        return obs[:, 0]

    assert simulator_of(PendulumWrapper, reward_fn=reward).reward.function is reward
    assert simulator_of(lambda: Wraps(PendulumWrapper())).reward.function.__name__ == "reward"
    assert simulator_of("Pendulum-v1").reward is None


def test_what_only_shares_the_name_is_not_taken_for_a_function():
    class HasFlags(Point):
        reward, done = 1.0, True

    assert simulator_of(HasFlags).known == (None, None)
    assert simulator_of(lambda: TransformReward(Point(), abs)).reward is None
    scaled = simulator_of(lambda: TransformReward(PendulumWrapper(), abs))
    assert scaled.reward is None and "TransformReward wraps it" in scaled.notes[0]


def test_a_2023_wrapper_sees_the_inner_envs_attributes():
    obs = np.array([[0, 0, 0, 0], [3, 0, 0, 0]])
    assert simulator_of(WrappedCartPole).reward.on_rows(obs, obs[:, :1], obs).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("wrapper", "config"),
    [
        (PendulumWrapper, {}),
        (CartPoleWrapper, {}),
        (CartPoleWrapper, {"sutton_barto_reward": True}),
        (HopperWrapper, {}),
        (Walker2dWrapper, {"exclude_current_positions_from_observation": False}),
        (HalfCheetahWrapper, {}),
    ],
)
def test_the_wrappers_functions_agree_with_step(wrapper, config):
    run = Run(wrapper, small(train_batch_size=2000), config)
    run.collect()
    data, simulator = run.buffer.data, run.simulator
    assert simulator.horizon == gym.spec(wrapper.env_id).max_episode_steps
    np.testing.assert_array_equal(simulator.termination.on_rows(data.next_obs), data.terminated)
    if simulator.reward:
        given = simulator.reward.on_rows(data.obs, data.action, data.next_obs)
        np.testing.assert_allclose(given, data.reward, atol=2e-5)


def test_a_mujoco_wrapper_names_the_missing_extra(monkeypatch):
    monkeypatch.setitem(__import__("sys").modules, "mujoco", None)
    with pytest.raises(InputError, match=r"rllib-mbmpo\[mujoco\]"):
        HopperWrapper()


def test_check_env_says_what_is_used_and_what_is_learned(capsys):
    report = check_env(WrappedCartPole)
    assert report.ok and capsys.readouterr().out.strip() == str(report)
    assert report.facts["Reward"] == "The env's reward() is used"
    assert report.facts["Termination"] == "learned from real steps"
    assert "it gives 0 where step() gave 1" in report.warnings[0]


def test_check_env_finds_what_is_wrong(tmp_path):
    class OldStyle(Point):
        def step(self, action):
            return self.x, 0.0, False, {}

    def problem(env, config=None, **options):
        return check_env(env, config, **options).errors[0]

    assert "must return (obs, reward, terminated, truncated, info)" in problem(OldStyle)
    assert "returned shape (200, 1)" in problem(Point, reward_fn=lambda obs, action, after: obs)
    assert "must be a function of (next_obs)" in problem(Point, termination_fn=lambda a, b: a)
    config = {"log": tmp_path / "log", "fault": "raise", "at": [3]}
    assert "the valve is stuck" in problem(Faulty, config)
    assert check_env(Faulty, config, steps=0).ok and steps_taken(tmp_path / "log") == 3
    wrong = check_env("CartPole-v1", termination_fn=lambda obs: obs[:, 0] > 99)
    assert "misses" in wrong.warnings[0]
