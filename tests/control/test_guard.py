import numpy as np
import onnxruntime
import pytest

from rllib_mbmpo import load_policy
from rllib_mbmpo.cli.export import export
from rllib_mbmpo.errors import InputError
from tests.helpers import Run, small
from tests.toy_envs import Follower, sluggish

READINGS = {
    "ok": [0.0, 0.1],
    "nan: level": [np.nan, 0.1],
    "nan: target": [0.0, np.inf],
    "out_of_range: target": [0.0, 7.0],
    "limit: level": [0.95, 0.1],
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    plant = {"limits": {"level": (None, 0.6)}, "max_action_change": 0.25, "baseline": sluggish}
    settings = small(
        obs_names=["level", "target"], train_batch_size=400, dynamics={"train_steps": 100}
    )
    return Run(Follower, settings, **plant).trained().saved(tmp_path_factory.mktemp("guarded"))


def test_the_fallback_acts_at_once_in_python_and_in_onnx_alike(saved, tmp_path):
    export(saved, tmp_path / "policy.onnx", fallback=True)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    policy, actions = load_policy(saved, fallback=[-1.0]), []
    state = np.zeros((1, session.get_inputs()[1].shape[1]), np.float32)
    for status, code in zip([*READINGS, "ok"], [0, 1, 1, 2, 3, 3], strict=True):
        applied = np.float32([[np.nan if actions else 0.0]])
        actions.append(policy(READINGS[status], applied_action=applied[0])[0])
        inputs = {"obs": np.float32([READINGS[status]]), "fallback_action": np.float32([[-1]])}
        action, state, given = session.run(
            None, inputs | {"state": state, "applied_action": applied}
        )
        # After a limit, the fallback keeps control for a while.
        assert (policy.status, given[0]) == ("limit: level" if code == 3 else status, code)
        assert action[0, 0] == pytest.approx(actions[-1], abs=1e-5)
    assert np.diff(actions)[:3] == pytest.approx([-0.25] * 3, abs=1e-5)
    assert np.abs(np.diff(actions)).max() <= 0.25


def test_a_function_gets_the_last_good_reading(saved):
    seen = []
    policy = load_policy(saved, fallback=lambda obs: seen.append(obs.tolist()) or [0.0])
    for obs in ([np.nan, np.nan], [0.25, 0.5], [50.0, 0.5], [np.nan, 0.75]):
        policy(obs)
    assert np.isfinite(seen[0]).all() and seen[1:] == [[50.0, 0.5], [0.25, 0.75]]


@pytest.mark.parametrize("fallback", [None, [0.0]])
def test_it_takes_over_from_manual_mode_without_a_bump(saved, fallback):
    policy = load_policy(saved, fallback)
    for manual in (0.9, -0.9):
        assert abs(policy([0.0, 0.0], applied_action=[manual])[0] - manual) <= 0.25


def test_a_bad_fallback_is_named(saved):
    with pytest.raises(InputError, match="fallback gave no action"):
        load_policy(saved, fallback=[0.0, 1.0])
    with pytest.warns(Warning, match="fallback gave NaN"):
        policy = load_policy(saved, fallback=lambda _: [np.nan])
        assert policy([np.nan, 0.0], applied_action=[0.5]) == 0.5
