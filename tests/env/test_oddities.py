"""Envs and programs that differ from the textbook's, and must still give the right model."""

import re
import warnings

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium import spaces

from rllib_mbmpo import check_env, load_model, load_policy
from rllib_mbmpo.cli.yaml_files import parse_flag
from rllib_mbmpo.diagnostics.results import flattened
from rllib_mbmpo.errors import InputError, MBMPOWarning
from rllib_mbmpo.nets.optimisers import Adam
from tests.helpers import Run, arrays_of, assert_same_arrays, small
from tests.toy_envs import BOX, AnySpaces, Follower, Point, sluggish

FITTED = small(train_batch_size=400, num_maml_steps=1, dynamics={"train_steps": 200})


def test_names_in_another_order_than_a_dicts_keys_are_refused():
    env = AnySpaces(spaces.Dict(speed=spaces.Discrete(2), angle=spaces.Discrete(2)), BOX)
    env.observation_space = spaces.Dict(dict(env.observation_space.items()))
    with pytest.raises(InputError, match=r"gives 'Speed .m/s.' to the entry 'angle'"):
        Run(env, obs_names=["Speed [m/s]", "Angle"])
    result = Run(env, obs_names=["angle [°]", "speed [m/s]"]).train()
    assert list(result["dynamics"]["entries"]) == ["angle", "speed_m_s"]
    assert all(re.fullmatch(r"[\w./ -]+", key) for key in flattened(Run().train()))


def test_labelled_input_is_read_by_its_labels(tmp_path):
    run = Run(Follower, obs_names=["level", "target"]).trained()
    policy, swapped = load_policy(run.save(tmp_path)), pd.Series({"Target": 1, "x": 9, "level": -1})
    assert policy(swapped) == run.act(swapped, explore=False) == policy([-1, 1]) != policy([1, -1])
    assert policy(pd.DataFrame([swapped] * 3)) == pytest.approx(policy([[-1, 1]] * 3))
    with pytest.raises(InputError, match="'target' out of its place"):
        policy(pd.Series({"target": 1, "height": -1}))


def test_an_env_that_resets_itself_and_answers_in_tensors():
    class Restarting(Point):
        def step(self, action):
            obs, reward, *_ = super().step(action)
            reward = torch.tensor([reward], requires_grad=True)
            if abs(obs[0]) < 0.3:
                return self.reset()[0], reward, True, False, {"final_obs": obs}
            return torch.tensor(obs), reward, False, False, {}

    data = Run(Restarting, train_batch_size=100).fit().buffer.data
    assert data.terminated.any() and np.allclose(
        data.next_obs, (data.obs + data.action / 2).clip(-5, 5), atol=1e-6
    )


def test_an_action_without_effect_is_named_and_a_late_one_is_not():
    class TwoValves(Point):
        action_space, waiting = spaces.Box(-1, 1, (2,)), (0.0,) * 5
        _max_episode_steps = 50

        def step(self, action):
            late, *self.waiting = (*self.waiting, action[1])
            self.x = np.float32(0.8 * self.x + 0.3 * late + 0.05 * self.np_random.normal())
            return self.x, -abs(self.x[0]), False, False, {}

    names = {"action_names": ["loose", "late"]}
    (message,) = check_env(TwoValves, **names, verbose=False).warnings
    with pytest.warns(MBMPOWarning, match="^loose changed neither"):
        Run(TwoValves, FITTED, **names).train()
    assert message.startswith("loose changed neither")


def test_set_wrapper_attr_passes_through_a_users_wrapper():
    env = type("Outer", (gym.Wrapper,), {})(type("Inner", (gym.Wrapper,), {})(Follower()))
    run = Run(lambda: env)
    env.set_wrapper_attr("leak", 0.5)
    assert run.simulator.env.unwrapped.leak == env.leak == 0.5


def test_unbounded_whole_numbers_stay_so_in_a_checkpoint(tmp_path):
    run = Run(AnySpaces(BOX, spaces.Box(0, np.inf, (1,), np.int32))).trained()
    assert run.buffer.data.action.max() < 10
    assert load_policy(run.save(tmp_path))([0, 0]) == run.act([0, 0], explore=False)


def test_actions_keep_to_a_space_that_has_narrowed():
    run = Run(env := Point()).trained()
    env.action_space = spaces.Box(-0.1, 0.1, (1,))
    assert np.abs(run.trained().buffer.data.action[30:]).max() == np.float32(0.1)


def test_a_vector_env_is_named():
    (error,) = check_env(gym.make_vec("CartPole-v1", 2), verbose=False).errors
    assert "is a vector env" in error


def test_a_clock_and_an_angle_are_forecast_across_their_seams(tmp_path):
    class Dial(Point):
        observation_space = spaces.Box(np.float32([0, 0]), np.float32([1, 5]))
        _max_episode_steps = 100

        def reset(self, **options):
            self.state = np.array([super().reset(**options)[0][0] % 1, 0])
            return self.state, {}

        def step(self, action):
            turn = 0.03 + 0.02 * action[0] + 0.002 * self.np_random.normal()
            self.state = (self.state + np.array([turn, 0.5])) % [1, 12]
            return self.state, 0.0, False, False, {}

    run = Run(Dial, FITTED).trained()
    assert run.settings.environment.angles == {0: 1, 1: 12}
    model = load_model(run.save(tmp_path))
    band = model.predict([0.97, 11.0], np.zeros((3, 1)))
    assert (
        band.mean[-1] == pytest.approx([0.06, 0.5], abs=0.01)
        and (band.high - band.low).max() < 0.05
    )
    (env := model.as_env()).reset(seed=0, options={"obs": [0.5, 8.0]})
    assert env.step([0.0])[0][1] == pytest.approx(8.5)  # Past the space's bound, as the plant goes.


@pytest.mark.parametrize("chance", [0.01, 0.1])
def test_the_chance_of_an_end_is_learned_as_it_is(chance):
    class Brittle(Point):
        def step(self, action):
            return *super().step(action)[:2], self.np_random.random() < chance, False, {}

    run = Run(Brittle, FITTED, train_batch_size=1500).fit()
    data = run.buffer.data
    starts, actions = (
        torch.tensor(x[None]).float().repeat(1, 8, 1) for x in (data.obs, data.action)
    )
    noise = run.model.ensemble.noise((1, starts.shape[1], 1), torch.Generator().manual_seed(0))
    paths = run.model.roll_out(starts, lambda *_: actions, 1, noise, members=torch.tensor([0]))
    assert paths.terminated.float().mean() == pytest.approx(data.terminated.mean(), rel=0.3)


def test_a_new_set_point_is_no_drift_and_an_alarm_wears_off():
    class Held(Follower):
        _max_episode_steps = 200

        def step(self, action):
            self.state = np.float32(
                [0.9 * self.state[0] + 0.1 * action[0] - self.leak, self.state[1]]
            )
            return self.state, -abs(self.state[0] - self.state[1]), False, False, {}

    run = Run(env := Held(), FITTED, train_batch_size=200).trained(4)
    assert not run.ledger.monitor.alarms and env.leak == 0
    run.findings.stale_rows = 600  # As after a false alarm.
    assert run.trained().findings.stale_rows == 0


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, "float64"])
def test_torchs_global_modes_change_nothing(tmp_path, mode):
    def trained():
        run = Run(
            Follower, baseline=sluggish, limits={0: (None, 3)}, max_action_change=0.5
        ).trained(2)
        load_model(run.save(tmp_path)).predict([0, 0], [[0]])
        load_policy(tmp_path, fallback=sluggish)([0, 0])
        return arrays_of(run)

    with warnings.catch_warnings(action="ignore"):
        plain = trained()
        if mode != "float64":
            return assert_same_arrays(mode()(trained)(), plain)
        torch.set_default_dtype(torch.float64)
        try:
            assert_same_arrays(trained(), plain)
            assert torch.get_default_dtype() == torch.float64
        finally:
            torch.set_default_dtype(torch.float32)


def test_an_optimisers_state_lies_on_the_device_of_its_weights():
    assert {state.device.type for state in Adam(torch.zeros(1, 3, device="meta")).buffers()} == {
        "meta"
    }


def test_yaml_keeps_a_time_as_text_and_asks_about_a_bare_word():
    parsed = parse_flag(
        "--config", "{use_gae: no, env_config: {lap: 1:30.5, land: 'no', lit: true}}"
    )
    assert parsed == {
        "use_gae": False,
        "env_config": {"lap": "1:30.5", "land": "no", "lit": True},
    }
    spelled = parse_flag("--env-config", "{on: 1e-3, a: None, b: 'None', c: !!python/tuple [1]}")
    assert spelled == {"on": 0.001, "a": None, "b": "None", "c": [1]}
    doubtful = ("env_config: {modes: [off]}", "units: {a: {heater: on}}")
    for flag, text in [*(("--config", text) for text in doubtful), ("--env-config", "land: no")]:
        with pytest.raises(InputError, match="may be a word or a truth value"):
            parse_flag(flag, text)
