"""Remote learners, on real Ray processes."""

import os
import time
from functools import partial

import numpy as np
import psutil
import pytest
import ray

from rllib_mbmpo import Trainer
from rllib_mbmpo.data.counters import Counters
from rllib_mbmpo.errors import MBMPOWarning
from rllib_mbmpo.mbmpo.remote_learners import start_learners
from tests.helpers import arrays_of, assert_same_arrays, small, small_config
from tests.toy_envs import Point


def test_two_learners_fit_as_none_do_and_a_lost_one_changes_nothing(build, ray_cluster):
    plain = {"precondition": False}  # Which would magnify the rounding.
    here = Trainer(Point, **small(dynamics=plain))
    config = small_config(num_maml_steps=5).training(dynamics_model=plain)
    algo = build(config.learners(num_learners=2))
    learners = algo.trainer._loop.learners
    actors = [other.actor for other in learners.others]
    here.train(), algo.train()
    expected, found = (arrays_of(t)["agent/ensemble.weights"] for t in (here, algo.trainer))
    np.testing.assert_allclose(found, expected, atol=1e-3)
    assert learners.traffic > 0

    before = algo.get_state()
    assert algo.train()["fault_tolerance"]["num_learners_lost"] == 0
    undisturbed = arrays_of(algo.trainer)
    algo.set_state(before)
    update = algo.trainer._loop.update_meta_policy

    def kill_and_update(rollouts, step):
        if step == 0:
            with pytest.raises(ray_cluster.exceptions.RayActorError):
                ray_cluster.get(actors[0].__ray_call__.remote(lambda _: os._exit(1)))
        update(rollouts, step)

    algo.trainer._loop.update_meta_policy = kill_and_update
    with pytest.warns(MBMPOWarning, match="Learner 1 was lost"):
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
            ray_cluster.get(actors[0].__ray_ready__.remote())


def test_a_learner_opens_no_port_beside_those_of_any_actor(ray_cluster):
    def ports(actor):
        process = psutil.Process(ray.get(actor.__ray_call__.remote(lambda _: os.getpid())))
        return [c for c in process.net_connections() if c.status == psutil.CONN_LISTEN]

    learners, plain = start_learners(1), ray.remote(num_cpus=0)(Counters).remote()
    try:
        assert learners.start([partial(pow, 2, 5)])() == [32] and learners.traffic
        assert len(ports(learners.others[0].actor)) == len(ports(plain))
    finally:
        learners.close()
        ray.kill(plain)
