"""Learning disturbs nothing that runs a live plant, and each unit of a fleet is judged by itself."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

from rllib_mbmpo import load_model, load_policy
from rllib_mbmpo.control.shield import worst_excess
from rllib_mbmpo.errors import InputError, MBMPOWarning
from tests.helpers import Run, arrays_of, small
from tests.toy_envs import Point

pytestmark = pytest.mark.filterwarnings("ignore::rllib_mbmpo.errors.MBMPOWarning")
SPACES = {"observation_space": Box(-np.inf, np.inf, (1,), float), "action_space": Box(-1, 1, (1,))}
CALLS = {"count": 0}


def new_run(**settings):
    return Run(None, small(**SPACES | {"history_length": 1, "journal": False} | settings))


def run_on(run, steps, rest=0.0, gain=0.3, start=0.0, **unit):
    levels = [rest + start]
    for _ in range(steps):
        push = gain * float(run.act([levels[-1]], **unit)[0])
        levels.append(rest + 0.85 * (levels[-1] - rest) + push)
        run.observe([levels[-1]], -abs(levels[-1] - rest), **unit)
    return np.array(levels)


def counting_in_a_global(obs):
    CALLS["count"] += 1
    return -0.1 * obs


def test_imagination_leaves_a_baselines_closure_and_globals_alone():
    seen = []

    def baseline(obs):
        seen.append(obs)
        return counting_in_a_global(obs)

    run_on(run := new_run(baseline=baseline), 30)
    before = len(seen), CALLS["count"]
    run.learn()
    assert (len(seen), CALLS["count"]) == before


def test_a_baseline_whose_state_cannot_be_copied_is_refused():
    class Shared:
        integral = 0.0

        def __call__(self, obs):
            Shared.integral += 0.01
            return [Shared.integral % 1]

    run_on(run := new_run(baseline=Shared()), 30)
    with pytest.raises(InputError, match="state where it cannot be copied"):
        run.learn()


@pytest.mark.parametrize("gain", [0.3, -0.3])
def test_random_steps_turn_back_from_a_limit(gain):
    free, limited = (run_on(new_run(limits=x), 250, gain=gain) for x in (None, {0: (-0.5, None)}))
    assert (limited < -0.5).mean() < 0.1 < (free < -0.5).mean()


@pytest.mark.parametrize("guard", [{"limits": {0: (-9, 9)}}, {"baseline": lambda obs: [0.0]}, {}])
def test_only_an_unguarded_plant_waits_for_learning_in_mid_episode(guard):
    assert (Run(Point, guard).settings.learn_every == 0) == bool(guard)


@torch.no_grad()
def test_the_check_of_limits_rounds_a_relay_as_training_does():
    run = new_run(limits={0: (None, 0.99)}, dynamics={"train_steps": 150})
    for _ in range(100):
        run.observe([float(run.act([0.0])[0] > 0)], 0.0, truncated=True)
    with torch.enable_grad():
        run.learn()
    actions = torch.linspace(-1, 1, 50)[:, None]
    assert len(worst_excess(run.ensemble, 0 * actions, actions).unique()) == 2


def test_the_trim_holds_while_an_operator_overrules_the_policy():
    run_on(run := new_run(track={0: 0.0}), 60)
    run.learn()
    asked = []
    for _ in range(20):
        asked.append(run.act([0.02], explore=False)[0])
        run.observe([0.02], applied_action=[-np.sign(asked[-1])])
    assert np.ptp(asked[2:]) < 1e-6


def test_a_tracking_reward_is_never_written_over_a_given_zero():
    run = new_run(track={0: 0.0})
    for reward in [0.0] * 30 + [-1.0] * 5:
        run.observe(run.act([0.3]), reward)
        if len(run.buffer) == 30:
            run.learn()
    run.learn()
    assert arrays_of(run)["data/reward"].tolist() == [0.0] * 30 + [-1.0] * 5


def test_readings_that_float32_cannot_tell_apart_are_refused():
    run_on(run := new_run(), 60, rest=3e9)
    with pytest.raises(InputError, match="obs"):
        run.learn()


def test_other_physics_is_not_taken_for_the_runs_own(tmp_path):
    run_on(run := new_run(dynamics_fn=lambda obs, action: 0.85 * obs + 0.3 * action), 40)
    run.learn()
    run.save(tmp_path)
    load_model(tmp_path, dynamics_fn=lambda obs, action: 0.3 * action + obs * 0.85)
    with pytest.raises(InputError, match="dynamics_fn"):
        load_model(tmp_path, dynamics_fn=lambda obs, action: 0.6 * obs + 0.3 * action)


def test_a_units_guard_has_that_units_range(tmp_path):
    run = new_run(units={"low": {}})
    for unit, rest in (("low", 5.0), ("high", 190.0)):
        run_on(run, 70, rest, unit=unit)
    run.learn()
    policy = load_policy(run.save(tmp_path), fallback=[0.0], unit="low")
    for reading, status in ((5.0, "ok"), (190.0, "out_of_range")):
        policy([reading])
        assert policy.status.startswith(status)


def test_a_units_drift_is_announced_within_a_few_dozen_steps():
    run = new_run(units={"a": {}}, dynamics={"train_steps": 100})
    level = run_on(run, 300, unit="a")[-1]
    run.learn()
    with pytest.warns(MBMPOWarning, match="Drift"):
        run_on(run, 60, gain=-0.3, start=level, unit="a")


def test_the_one_of_two_actuators_that_does_nothing_is_named():
    run = new_run(action_space=Box(-1, 1, (2,)), action_names=["heater", "fan"])
    run_on(run, 200)
    with pytest.warns(MBMPOWarning, match="fan") as said:
        run.learn()
    assert not [each for each in said if "heater" in str(each.message)]


def test_the_set_point_of_an_angle_is_an_angle():
    spaces = {"observation_space": Box(0, 360, (2,)), "angles": {0: 360}, "track": {0: "obs[1]"}}
    encoder = new_run(**spaces).agent.policy.encoder
    encoder.calibrate(360 * torch.rand(50, 2))
    torch.testing.assert_close(
        *encoder(torch.tensor([[10.0, 0.0], [10.0, 360.0]])), atol=1e-4, rtol=0
    )
