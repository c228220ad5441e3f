"""Remote learners, on real Ray processes."""

import pickle
import time

import numpy as np
import pytest
import torch

from rllib_mbmpo import Trainer
from rllib_mbmpo.errors import MBMPOWarning
from rllib_mbmpo.mbmpo.packing import pack
from tests.helpers import arrays_of, assert_same_arrays, small, small_config
from tests.toy_envs import Point


def test_two_learners_equal_none_and_a_lost_one_changes_nothing(build, ray_cluster):
    plain = {"precondition": False}  # Which would magnify the rounding.
    here = Trainer(Point, **small(dynamics=plain))
    algo = build(small_config().training(dynamics_model=plain).learners(num_learners=2))
    pool = algo.trainer._loop.learners
    here.train(), algo.train()
    for name in ("ensemble.weights", "policy.weights", "critic.weights", "adapted"):
        expected, found = (arrays_of(t)[f"agent/{name}"] for t in (here, algo.trainer))
        np.testing.assert_allclose(found, expected, atol=2e-4, err_msg=name)
    assert pool.traffic > 0

    before = algo.get_state()
    assert algo.train()["fault_tolerance"]["num_learners_lost"] == 0
    undisturbed = arrays_of(algo.trainer)
    algo.set_state(before)
    update = algo.trainer._loop.update_meta_policy

    def kill_and_update(rollouts, step):
        if step == 0:
            ray_cluster.kill(pool.actors[1], no_restart=False)
        update(rollouts, step)

    algo.trainer._loop.update_meta_policy = kill_and_update
    with pytest.warns(MBMPOWarning, match="Learner 2 was lost"):
        assert algo.train()["fault_tolerance"]["num_learners_lost"] == 1
    assert_same_arrays(arrays_of(algo.trainer), undisturbed)

    del algo.trainer._loop.update_meta_policy
    deadline = time.monotonic() + 120
    while pool._absent:
        assert time.monotonic() < deadline
        time.sleep(1)
        assert algo.train()["fault_tolerance"]["num_learners_lost"] == 1

    actors = list(pool.actors)
    algo.stop()
    with pytest.raises(ray_cluster.exceptions.RayActorError):
        while time.monotonic() < deadline:
            ray_cluster.get(actors[0].ping.remote())


def test_a_view_travels_without_the_rest_of_its_storage():
    weights = torch.nn.Parameter(torch.randn(100, 1_000))
    packed = pack({"row": weights.detach()[3], "bias": torch.nn.Parameter(torch.ones(2))})
    copy = pickle.loads(packed)
    assert len(packed) < 5_000
    assert torch.equal(copy["row"].add_(1), weights[3] + 1) and copy["bias"].requires_grad
