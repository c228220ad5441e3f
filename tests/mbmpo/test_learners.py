"""Remote learners, on real Ray processes."""

import os
import threading
import time

import numpy as np
import pytest

from rllib_mbmpo import Trainer
from rllib_mbmpo.errors import InputError, MBMPOWarning, TrainingError
from tests.helpers import arrays_of, small, small_config
from tests.toy_envs import Point

PARTS = (
    "dynamics.ensemble.weights",
    "agent.policy.weights",
    "agent.critic.weights",
    "agent.adapted",
)


def assert_same_weights(first, second):
    for name in PARTS:
        np.testing.assert_allclose(
            first[f"state/{name}"], second[f"state/{name}"], atol=1e-3, err_msg=name
        )


@pytest.mark.parametrize(("runners", "learners"), [(2, 0), (0, 2), (2, 2)])
def test_a_seed_gives_the_same_weights_wherever_the_work_is_done(build, runners, learners):
    here = Trainer(Point, **small())
    algo = build(small_config(num_env_runners=runners, num_learners=learners))
    here.train(), algo.train()
    assert_same_weights(arrays_of(algo.trainer), arrays_of(here))


def test_a_lost_learner_changes_nothing_and_comes_back(build, ray_cluster, tmp_path):
    def noting(prediction, target):
        (tmp_path / str(os.getpid())).touch()
        return (prediction.mean - target.value).abs().sum(-1)

    algo = build(small_config(num_learners=2, model_loss=noting))
    before = algo.get_state()
    algo.train()
    undisturbed, workers = arrays_of(algo.trainer), os.listdir(tmp_path)
    assert len(workers) == 2 and str(os.getpid()) not in workers
    algo.set_state(before)
    os.kill(int(workers[0]), 9)
    with pytest.warns(MBMPOWarning, match="Learner . was lost"):
        assert algo.train()["fault_tolerance"]["num_learners_lost"] == 1
    assert_same_weights(arrays_of(algo.trainer), undisturbed)

    deadline = time.monotonic() + 120
    while not set(os.listdir(tmp_path)) - {*workers, str(os.getpid())}:
        assert time.monotonic() < deadline
        time.sleep(1)
        assert algo.train()["fault_tolerance"]["num_learners_lost"] == 1


def test_physics_that_cannot_be_sent_is_named_before_any_step(build):
    lock = threading.Lock()
    with pytest.raises(InputError, match="dynamics_fn cannot be sent"):
        build(small_config(num_learners=1, dynamics_fn=lambda obs, _: obs + lock.locked()))


def test_a_learner_class_is_refused(build):
    class Mine(small_config().get_default_learner_class()):
        pass

    with pytest.raises(InputError, match=r"learner_class.*policy_loss"):
        build(small_config().learners(learner_class=Mine))


def test_a_learner_that_cannot_start_ends_the_build_and_a_late_stop_starts_no_ray(no_ray, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('This node lacks a package.')")
    options = {"address": "local", "num_cpus": 2, "include_dashboard": False}
    no_ray.init(**options)
    algo = small_config(num_learners=1).build_algo()
    no_ray.shutdown()
    algo.stop()
    assert not no_ray.is_initialized()

    no_ray.init(**options, runtime_env={"env_vars": {"PYTHONPATH": str(tmp_path)}})
    with pytest.raises(TrainingError, match=r"(?s)learner cannot start.*lacks a package"):
        small_config(num_learners=1).build_algo()
