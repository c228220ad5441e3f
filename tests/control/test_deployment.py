import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces

from rllib_mbmpo import load_policy
from rllib_mbmpo.control.onnx_export import export_onnx
from rllib_mbmpo.control.serving import LoadedPolicy
from rllib_mbmpo.data.dataset import Logs
from rllib_mbmpo.errors import InputError
from tests.helpers import Run, python, small
from tests.toy_envs import BOX, SPACES, AnySpaces

LSTM = {"use_lstm": True, "lstm_use_prev_action": True, "lstm_use_prev_reward": True}
MEMORIES = {"none": small(), "history": small(history_length=3), "lstm": small(network=LSTM)}


def leaves(flat, batch):
    rows, start = flat.flatten(batch, flat.batch_size(batch)), 0
    for _, leaf in flat.leaves:
        part = rows[:, start : (start := start + int(np.prod(leaf.shape)))].reshape(-1, *leaf.shape)
        yield part.astype(np.float32 if isinstance(leaf, spaces.Box) else np.int64)


@pytest.mark.parametrize(
    ("name", "memory"),
    [(name, "none") for name in SPACES] + [("dict", "history"), ("tuple", "lstm"), ("box", "lstm")],
)
def test_load_policy_and_onnx_act_like_the_trained_policy(tmp_path, name, memory):
    space = SPACES[name]
    run = Run(lambda: AnySpaces(space, space), MEMORIES[memory]).trained()
    obs, action = run.simulator.obs, run.simulator.action
    original, policy = (
        LoadedPolicy(run.held.controller(), obs, action),
        load_policy(run.saved(tmp_path)),
    )
    ports, _ = export_onnx(policy.controller, obs, action, Logs(), tmp_path / "policy.onnx")
    inputs = [name for name in ports if not name.startswith("applied_")]
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    state = np.zeros((5, original.controller.memory_width), dtype=np.float32)
    for step in range(6):
        batch = obs.unflatten(np.stack([obs.flatten(space.sample()) for _ in range(5)]))
        rewards = np.linspace(-step, step, 5, dtype=np.float32)
        expected = original(batch, prev_reward=rewards)
        np.testing.assert_equal(policy(batch, prev_reward=rewards), expected)
        outputs = session.run(
            None, dict(zip(inputs, [*leaves(obs, batch), state, rewards], strict=False))
        )
        for got, wanted in zip(outputs, leaves(action, expected), strict=False):
            np.testing.assert_allclose(got, wanted, atol=1e-5, rtol=0)
        state = outputs[-1]
    policy.reset()
    assert space.contains(policy(space.sample()))


def test_stepping_by_hand_sees_the_states_that_training_saw(tmp_path):
    run = Run(settings=MEMORIES["lstm"]).trained(2)
    policy, data = load_policy(run.saved(tmp_path)), run.buffer.data
    with torch.no_grad():
        expected = run.agent.policy(run.buffer.states(np.arange(10, 20), run.window))
    for row in range(10, 20):
        action = policy(
            data.obs[row], data.reward[row - 1], data.action[row - 1] if row > 10 else None
        )
        np.testing.assert_allclose(action, expected[row - 10], atol=1e-6)
    assert expected.std() > 1e-3


def test_a_box_policy_has_one_float_input_with_a_free_batch_axis(tmp_path):
    folder = Run(lambda: AnySpaces(SPACES["column"], BOX)).trained().saved(tmp_path)
    served = load_policy(folder)
    export_onnx(served.controller, served.obs, served.action, Logs(), tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    assert [(x.type, x.shape) for x in session.get_inputs()] == [("tensor(float)", ["batch", 2, 1])]
    assert session.get_outputs()[0].name == "action"


def test_load_policy_needs_neither_ray_nor_pickle_nor_the_env(tmp_path):
    code = """
import sys
from rllib_mbmpo import load_policy
sys.addaudithook(lambda event, _: event == "pickle.find_class" and sys.exit("read a pickle"))
print(load_policy(sys.argv[1])([0.5]).shape, "ray" in sys.modules, "tests.toy_envs" in sys.modules)
"""
    assert python(code, Run().trained().saved(tmp_path)).strip() == "(1,) False False"


def test_bad_input_is_named(tmp_path):
    policy = load_policy(Run(settings=MEMORIES["lstm"]).trained().saved(tmp_path))
    with pytest.raises(InputError, match="obs should fit Box"):
        policy([1.0, 2.0])
    with pytest.raises(InputError, match="obs holds NaN"):
        policy([np.nan])
    policy([1.0])
    with pytest.raises(InputError, match="prev_reward"):
        policy([1.0])
    with pytest.raises(InputError, match="does not exist"):
        load_policy(tmp_path / "nowhere")
