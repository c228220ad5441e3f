"""The first action in service, a frozen sensor, and what the ONNX graph says of itself."""

import json

import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box

from rllib_mbmpo import Trainer, load_policy
from rllib_mbmpo.cli.export import export
from tests.helpers import small

MOVE = 0.05


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A checkpoint of a plant that runs on, its guarded graph, and where its valve stands."""
    folder, rng = tmp_path_factory.mktemp("plant"), np.random.default_rng(0)
    spaces = {"observation_space": Box(-5, 5, (2,)), "action_space": Box(-1, 1, (1,))}
    names = {"obs_names": ["level", "coarse"], "action_names": ["valve"]}
    with Trainer(**small(max_action_change=MOVE, history_length=1, **spaces, **names)) as trainer:
        level, reading = 0.0, np.zeros(2)
        for _ in range(300):
            level = 0.9 * level + 0.1 * (valve := trainer.act(reading)[0])
            reading = np.array([level + rng.normal(0, 0.01), round(level, 1)])
            trainer.observe(reading, -abs(level))
        trainer.learn()
        trainer.save(folder / "run")
    export(str(folder / "run"), folder / "policy.onnx", fallback=True)
    return folder / "run", onnxruntime.InferenceSession(folder / "policy.onnx"), valve


def first_step(graph, **more):
    state = np.zeros((2, graph.get_inputs()[1].shape[1]), np.float32)
    given = {"obs": np.zeros((2, 2)), "fallback_action": [[0.7], [0.7]], "state": state} | more
    return graph.run(["action"], {name: np.float32(x) for name, x in given.items()})[0][:, 0]


def test_a_first_move_counts_from_the_readback_the_fallback_or_the_last_action(served):
    folder, _, valve = served
    assert load_policy(folder)([0, 0]) == pytest.approx([valve], abs=MOVE)
    assert load_policy(folder, [0.7])([0, 0]) == pytest.approx([0.7], abs=MOVE)
    first = load_policy(folder, [0.7])([0, 0], applied_action=[-0.7])
    assert first == pytest.approx([-0.7], abs=MOVE)


def test_the_graph_takes_the_applied_action_if_there_is_one(served):
    _, graph, _ = served
    assert first_step(graph) == pytest.approx([0.7, 0.7], abs=MOVE)
    given = first_step(graph, applied_action=[[-0.7], [np.nan]])
    assert given == pytest.approx([-0.7, 0.7], abs=MOVE)


def test_the_graph_names_its_entries_and_explains_each_port(served):
    about = {k: json.loads(v) for k, v in served[1].get_modelmeta().custom_metadata_map.items()}
    assert (about["obs_names"], about["action_names"]) == (["level", "coarse"], ["valve"])
    ports = "obs state fallback_action applied_action action next_state status"
    assert list(about["ports"]) == ports.split()


@pytest.mark.parametrize(
    ("levels", "status"),
    [
        (np.full(30, 0.0123), "nan: level"),
        (np.append(np.full(30, 0.0123), 0.02), "ok"),
        (0.0123 + 0.01 * 0.5 ** np.arange(60), "ok"),
    ],
    ids=["frozen", "thawed", "settled"],
)
def test_a_noisy_sensor_that_freezes_is_dead_and_a_coarse_one_is_not(served, levels, status):
    policy = load_policy(served[0], fallback=[0.0])
    for level in levels:
        policy([level, 0.0])
    assert policy.status == status
