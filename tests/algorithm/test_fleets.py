"""Pumps that are wired opposite ways round, so that no one policy serves all."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest

from examples.oven import Oven
from rllib_mbmpo import Trainer, load_model, load_policy
from rllib_mbmpo.errors import InputError, MBMPOWarning
from rllib_mbmpo.model import identification
from tests.helpers import Run, arrays_of, assert_same_arrays, rllib, small, small_config
from tests.toy_envs import Lag, errors_of

UNITS = {"a": {"gain": 1.0}, "b": {"gain": -1.0}, "c": {"gain": 0.7}, "d": {"gain": -0.7}}
SPACES = {"observation_space": Lag.observation_space, "action_space": Lag.action_space}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    run = Run(Lag, {"units": UNITS, "exogenous": [1]})
    results = [run.train() for _ in range(3)]
    assert min(unit["num_steps"] for unit in results[-1]["units"].values()) >= 120
    return run.saved(tmp_path_factory.mktemp("fleet") / "saved")


def settled_error(policy, gain):
    return np.mean([errors_of(policy, Lag(gain), seed=seed)[15:] for seed in range(3)])


@pytest.mark.parametrize("unit", UNITS)
def test_each_unit_has_its_policy_and_its_model(saved, unit):
    gain = UNITS[unit]["gain"]
    assert settled_error(load_policy(saved, unit=unit), gain) < 0.2
    level = load_model(saved, unit=unit).predict([0, 0], [[0.5]]).mean[0, 0]
    assert level == pytest.approx(0.2 * gain, abs=0.03)


@pytest.mark.parametrize("gain", [0.85, -0.85])
def test_with_no_unit_the_policy_adapts_as_it_runs_in_onnx_too(saved, gain, tmp_path):
    policy = load_policy(saved)
    assert settled_error(policy, gain) < 0.2
    assert rllib("export", saved, "-o", tmp_path / "p.onnx").returncode == 0
    session, env = onnxruntime.InferenceSession(tmp_path / "p.onnx"), Lag(gain)
    obs, state = env.reset(seed=0)[0], np.zeros((1, session.get_inputs()[1].shape[1]), np.float32)
    policy.reset()
    for _ in range(10):
        action, state = session.run(None, {"obs": obs[None], "state": state})
        np.testing.assert_allclose(action[0], policy(obs), atol=2e-3)
        obs = env.step(action[0])[0]


def test_a_new_unit_needs_few_steps_and_the_others_stay_good(saved, tmp_path):
    new = {"units": {"e": {"gain": -0.85}}, "horizon": 10, "train_batch_size": 10}
    trainer = Trainer.load(saved, Lag, journal=False, **new)
    units = trainer.train()["units"]
    assert (units["e"]["num_steps"], units["e"]["is_unlike_fleet"]) == (10, 0)
    folder = trainer.save(tmp_path)
    for unit, gain in [("e", -0.85), ("a", 1.0)]:
        assert settled_error(load_policy(folder, unit=unit), gain) < 0.2


def test_a_unit_that_is_unlike_the_fleet_is_named(saved):
    trainer = Trainer.load(saved, Lag, journal=False, units={"e": {"load": 0.5}}, num_maml_steps=1)
    with pytest.warns(MBMPOWarning, match="'e' is unlike the fleet"):
        assert trainer.train()["units"]["e"]["is_unlike_fleet"]


def test_an_unknown_unit_is_refused(saved):
    with pytest.raises(InputError, match="It knows a, b, c, d"):
        load_policy(saved, unit="x")
    with pytest.raises(InputError, match="needs a fleet"):
        Run().act([0.0], unit="a")


def test_a_fleet_resumes_exactly(tmp_path):
    run = Run(Lag, small(units=UNITS)).trained()
    resumed = Trainer.load(run.save(tmp_path), Lag, journal=False)
    for each in (run, resumed):
        each.train()
    assert_same_arrays(arrays_of(run), arrays_of(resumed))


def test_units_take_turns_in_the_own_loop_and_the_journal_keeps_them_apart(tmp_path):
    run = Run(None, small(**SPACES, units={"a": {}, "b": {}}, journal=tmp_path))
    envs = {name: Lag(**UNITS[name]) for name in "ab"}
    seen = {name: env.reset(seed=0)[0] for name, env in envs.items()}
    for _ in range(15):
        actions = {name: run.act(obs, unit=name) for name, obs in seen.items()}
        for name, env in envs.items():
            seen[name], reward, *_ = env.step(actions[name])
            run.observe(seen[name], reward, unit=name)
    log = pd.DataFrame({"x": np.arange(9) / 9, "y": 0.0, "u": np.cos(range(9)), "reward": 0.0})
    assert run.add_data(log, obs=["x", "y"], action=["u"], unit="c") == 8
    run.close()
    units = Trainer.load(tmp_path).learn()["units"]
    assert {name: unit["num_steps"] for name, unit in units.items()} == {"a": 15, "b": 15, "c": 8}


class Breaking(Lag):
    def step(self, action):
        if self.gain < 0:
            raise ConnectionError("The line is down.")
        return super().step(action)


def test_a_unit_that_is_down_does_not_stop_the_others():
    run = Run(Breaking, small(units=UNITS, train_batch_size=160))
    with pytest.warns(MBMPOWarning, match="line is down"):
        units = run.train()["units"]
    assert [units[name]["is_down"] for name in UNITS] == [0, 1, 0, 1]
    assert units["a"]["num_steps"] + units["c"]["num_steps"] >= 160


def test_units_are_spread_over_rays_runners(build):
    config = small_config(Lag, units=UNITS, train_batch_size=160).env_runners(num_env_runners=2)
    units = build(config).train()["units"]
    assert [unit["num_steps"] for unit in units.values()] == [40] * 4


def test_members_with_a_history_are_judged_with_the_codes_that_they_have_learned(monkeypatch):
    judged_with, error = [], identification.forecast_error

    def noting(ensemble, buffer, rows):
        judged_with.append(buffer.codes)
        return error(ensemble, buffer, rows)

    monkeypatch.setattr(identification, "forecast_error", noting)
    units = {"weak": {"gain": 0.6, "dead_time": 3}, "strong": {"gain": 1.1}}
    settings = small(train_batch_size=200, horizon=100, dynamics={"train_steps": 150})
    run = Run(Oven, settings, units=units, exogenous=[1], history_length=None).fit()
    assert run.window.length > 1
    assert run.buffer.codes.equal(judged_with[-1]) and not run.buffer.codes.equal(judged_with[0])
