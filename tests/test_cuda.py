"""The CUDA path. These need a GPU, and no Ray."""

import numpy as np
import pytest
import torch

from rllib_mbmpo import Trainer, load_policy
from tests.helpers import JUDGED, Run, arrays_of, small, steps_to
from tests.toy_envs import SPACES, AnySpaces, Point

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

LSTM = {"use_lstm": True, "lstm_use_prev_action": True, "lstm_use_prev_reward": True}
CASES = {
    "plain": (Point, small()),
    "lstm": (Point, small(network=LSTM)),
    "functions": ("rllib_mbmpo.env.mbmpo_env.CartPoleWrapper", small(history_length=2)),
    "categories": (lambda: AnySpaces(SPACES["tuple"], SPACES["dict"]), small()),
    "probabilistic": (Point, small(dynamics={"probabilistic": True})),
}


@pytest.mark.parametrize("case", CASES)
def test_an_iteration_equals_the_cpus(case):
    on_cpu, on_gpu = (Run(*CASES[case], num_gpus=gpus).trained() for gpus in (0, 1))
    assert on_gpu.agent.device.type == "cuda"
    for name in ("agent/ensemble.weights", "agent/policy.weights"):
        assert np.median(np.abs(arrays_of(on_cpu)[name] - arrays_of(on_gpu)[name])) < 1e-4
    assert on_gpu.train()["training_iteration"] == 2


def test_a_run_moves_between_devices_and_acts_in_a_loop_of_the_users(tmp_path):
    settings = small(dynamics={"precondition": True})
    run = Run(Point, settings, num_gpus=1).trained()
    action = run.act([1.0], explore=False)
    run.observe([0.5], -0.5)
    assert load_policy(run.save(tmp_path))([1.0]) == pytest.approx(action, abs=1e-5)
    for gpus, device in [(0, "cpu"), (1, "cuda")]:
        loaded = Run.load(tmp_path, Point, num_gpus=gpus)
        assert (loaded.agent.device.type, loaded.train()["training_iteration"]) == (device, 2)


def test_it_solves_pendulum():
    assert steps_to(Trainer("Pendulum-v1", seed=7, num_gpus=1, **JUDGED), -200, 1_500) <= 1_500
