"""Remote learners, on real Ray processes."""

import socket
import time

import numpy as np
import pytest

from rllib_mbmpo import Trainer
from rllib_mbmpo.errors import MBMPOWarning, TrainingError
from rllib_mbmpo.mbmpo import remote_learners
from tests.helpers import arrays_of, assert_same_arrays, small, small_config
from tests.toy_envs import Point


def test_two_learners_equal_none_and_a_lost_one_changes_nothing(build, ray_cluster):
    plain = {"precondition": False}  # Which would magnify the rounding.
    here = Trainer(Point, **small(dynamics=plain, critic_lr=1e-7))  # As would the critic's.
    algo = build(
        small_config(critic_lr=1e-7).training(dynamics_model=plain).learners(num_learners=2)
    )
    learners = algo.trainer._loop.learners
    actors = [other.actor for other in learners.others]
    here.train(), algo.train()
    for name in ("ensemble.weights", "policy.weights", "adapted"):
        expected, found = (arrays_of(t)[f"agent/{name}"] for t in (here, algo.trainer))
        np.testing.assert_allclose(found, expected, atol=1e-3, err_msg=name)
    assert learners.traffic > 0

    before = algo.get_state()
    assert algo.train()["fault_tolerance"]["num_learners_lost"] == 0
    undisturbed = arrays_of(algo.trainer)
    algo.set_state(before)
    update = algo.trainer._loop.update_meta_policy

    def kill_and_update(rollouts, step):
        if step == 0:
            ray_cluster.kill(actors[1], no_restart=False)
            ray_cluster.wait([learners.others[1]._serving])
        update(rollouts, step)

    algo.trainer._loop.update_meta_policy = kill_and_update
    with pytest.warns(MBMPOWarning, match="Learner 2 was lost"):
        assert algo.train()["fault_tolerance"]["num_learners_lost"] == 1
    assert_same_arrays(arrays_of(algo.trainer), undisturbed)

    del algo.trainer._loop.update_meta_policy
    deadline = time.monotonic() + 120
    while len(learners.links) < 2:
        assert time.monotonic() < deadline
        time.sleep(1)
        assert algo.train()["fault_tolerance"]["num_learners_lost"] == 1

    algo.stop()
    with pytest.raises(ray_cluster.exceptions.RayActorError):
        while time.monotonic() < deadline:
            ray_cluster.get(actors[0].listen.remote())


def test_a_learner_serves_only_the_holder_of_its_token(ray_cluster):
    learner = remote_learners.RemoteLearner()
    address, _ = ray_cluster.get(learner._listening)
    with socket.create_connection(address, 30) as stranger:
        stranger.sendall(bytes(remote_learners.TOKEN_BYTES))
        learners = remote_learners.Learners([learner], are_remote=True)
        assert learners.start([int])() == [0] and learners.traffic > 0
        assert stranger.recv(1) == b""
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address, 30)
    learners.close()


def test_a_closed_port_is_named_at_the_start(ray_cluster, monkeypatch):
    def refuse(*_):
        raise TimeoutError("timed out")

    monkeypatch.setattr(socket, "create_connection", refuse)
    with pytest.raises(TrainingError, match=r"Cannot reach the learner at .*timed out"):
        remote_learners.start_learners(1)
