"""Faults, on real Ray processes."""

import os
import re
import signal
import time

import pytest
from ray.cluster_utils import Cluster

from rllib_mbmpo.errors import MBMPOWarning, TrainingError
from rllib_mbmpo.storage.checkpoint import Checkpoint
from tests.helpers import assert_same_arrays, small_config
from tests.toy_envs import Faulty, Point, steps_taken


def faulty(tmp_path, fault=None, at=(), delay=0.0, **settings):
    options = {"log": tmp_path / "log", "fault": fault, "at": at, "delay": delay}
    return small_config(Faulty, env_config=options, **settings)


def data(algo):
    return algo.get_state()["mbmpo"].part("data/")


def runner_pids(algo):
    return algo.env_runner_group.foreach_env_runner(lambda _: os.getpid(), local_env_runner=False)


def wait_for_runners(algo, count):
    deadline = time.monotonic() + 120
    while len(runner_pids(algo)) < count:
        assert time.monotonic() < deadline
        algo.env_runner_group.probe_unhealthy_env_runners(timeout_seconds=1)
        time.sleep(0.5)


@pytest.fixture
def undisturbed(build):
    algo = build(small_config())
    algo.train()
    return data(algo)


def test_a_runner_that_dies_in_a_call_is_charged_and_its_episode_redone(
    build, tmp_path, undisturbed
):
    algo = build(faulty(tmp_path, "die", [4], num_env_runners=2, journal=False))
    with pytest.warns(MBMPOWarning, match="was lost"):
        result = algo.train()
    assert_same_arrays(data(algo), undisturbed)
    faults = result["fault_tolerance"]
    assert (faults["num_runners_lost"], faults["num_jobs_redone"]) == (1, 1)
    assert (result["num_env_steps_sampled_lifetime"], result["num_env_steps_lost_lifetime"]) == (
        30,
        10,
    )
    assert 30 < steps_taken(tmp_path / "log") <= result["num_real_steps_lifetime"] == 40


@pytest.mark.thorough
def test_the_cap_holds_when_calls_are_lost(build, tmp_path):
    algo = build(faulty(tmp_path, "die", [9], num_env_runners=1, max_real_steps=35))
    with pytest.warns(MBMPOWarning, match="was lost"):
        result = algo.train()
    assert result["done"] and result["num_real_steps_lifetime"] == 35
    # The journal has kept all but the step in flight.
    assert (steps_taken(tmp_path / "log"), result["num_env_steps_sampled_lifetime"]) == (35, 34)


@pytest.mark.slow
@pytest.mark.thorough
def test_runners_killed_while_idle_cost_nothing_and_come_back_with_fresh_weights(build):
    algo, calm = build(small_config(num_env_runners=1)), build(small_config())
    for lost, wait in enumerate([True, False], start=1):
        algo.train()
        os.kill(*runner_pids(algo), signal.SIGKILL)
        if wait:
            wait_for_runners(algo, 1)
        with pytest.warns(MBMPOWarning, match="was lost"):
            result = algo.train()
        assert result["fault_tolerance"]["num_runners_lost"] == lost
        assert result["num_env_steps_lost_lifetime"] == 0
    for _ in range(4):
        calm.train()
    assert_same_arrays(data(algo), data(calm))


def test_a_runner_that_dies_while_imagining_changes_nothing(build, tmp_path):
    driver, flag = os.getpid(), tmp_path / "died"

    def reward(obs, action, after):
        if os.getpid() != driver and not flag.exists():
            flag.touch()
            os._exit(1)
        return -abs(after[:, 0])

    algo, calm = (build(small_config(reward_fn=reward, num_env_runners=n)) for n in (1, 0))
    with pytest.warns(MBMPOWarning, match="was lost"):
        assert algo.train()["fault_tolerance"]["num_jobs_redone"] == 1
    calm.train()
    assert algo.compute_single_action([1.0]) == calm.compute_single_action([1.0])


@pytest.mark.slow
@pytest.mark.thorough
def test_a_lost_node_and_with_it_all_runners(no_ray):
    cluster = Cluster(
        initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False}
    )
    try:
        node = cluster.add_node(num_cpus=2)
        no_ray.init(address=cluster.address)
        algo, calm = small_config(num_env_runners=2).build_algo(), small_config().build_algo()
        assert algo.train()["fault_tolerance"]["num_healthy_workers"] == 2
        cluster.remove_node(node)
        with pytest.warns(MBMPOWarning, match="was lost"):
            faults = algo.train()["fault_tolerance"]
        assert (faults["num_runners_lost"], faults["num_healthy_workers"]) == (2, 0)
        calm.train(), calm.train()
        assert data(algo)["action"] == pytest.approx(data(calm)["action"], abs=1e-5)
        algo.stop()  # Must not wait for runners that can never come back.
    finally:
        no_ray.shutdown()
        cluster.shutdown()


@pytest.mark.parametrize("runners", [0, 2])
def test_an_env_error_reaches_the_driver_and_no_step_is_lost(build, tmp_path, runners):
    algo = build(faulty(tmp_path, "raise", [15], num_env_runners=runners))
    with pytest.raises(TrainingError, match=r"(?s)toy_envs.py.*the valve is stuck") as caught:
        algo.train()
    taken = steps_taken(tmp_path / "log")
    assert len(data(algo)["reward"]) == taken - 1
    rescued = re.search(r"saved in (\S+)", caught.value.__notes__[-1])[1]
    assert_same_arrays(Checkpoint.read(rescued).part("data/"), data(algo))
    result = algo.train()
    assert result["num_env_steps_sampled_lifetime"] == steps_taken(tmp_path / "log") < 41
    assert result["fault_tolerance"]["num_runners_lost"] == 0


def test_a_failed_env_is_replaced_on_request(build, tmp_path):
    made = []
    config = faulty(tmp_path, "raise", [15], restart_failed_sub_environments=True)
    algo = build(config.callbacks(on_environment_created=lambda env, **_: made.append(env)))
    with pytest.warns(MBMPOWarning, match="replaced: ZeroDivisionError"):
        result = algo.train()
    assert result["fault_tolerance"]["num_env_errors"] == 1 and made[0] is not made[1]
    assert result["num_env_steps_sampled_lifetime"] == steps_taken(tmp_path / "log") == 35


def test_an_env_that_cannot_be_built_on_a_runner_is_reported(build):
    driver = os.getpid()

    def make():
        assert os.getpid() == driver, "no licence here"
        return Point()

    with pytest.raises(TrainingError, match=r"(?s)Making the env.*no licence here"):
        build(small_config(make, num_env_runners=1))


@pytest.mark.parametrize("runners", [0, 1])
def test_a_hung_simulator_times_out_but_a_slow_one_does_not(build, tmp_path, runners):
    algo = build(
        faulty(tmp_path, "hang", [14], delay=0.25, sample_timeout_s=2, num_env_runners=runners)
    )
    with pytest.raises(TrainingError, match="did not answer within sample_timeout_s=2"):
        algo.train()
    assert len(data(algo)["reward"]) == 13


@pytest.mark.slow
@pytest.mark.thorough
def test_a_runner_hung_in_native_code_is_ended(build, tmp_path, undisturbed):
    settings = {"sample_timeout_s": 1, "num_env_runners": 1, "journal": False}
    algo = build(faulty(tmp_path, "hang natively", [4], **settings))
    with pytest.warns(MBMPOWarning, match="was lost"):
        algo.train()
    assert_same_arrays(data(algo), undisturbed)


@pytest.mark.thorough
def test_an_env_that_kills_every_runner_stops_training(build, tmp_path):
    config = faulty(tmp_path, "die", "always", num_env_runners=1)
    algo = build(config.fault_tolerance(num_consecutive_env_runner_failures_tolerance=1))
    with pytest.warns(MBMPOWarning), pytest.raises(TrainingError, match="died on the same episode"):
        algo.train()
