"""One test for each private part of Ray that we use. If one fails, Ray has changed that part."""

import logging
import os

import pytest
import torch
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from rllib_mbmpo import MBMPO, MBMPOConfig, ray_hooks
from rllib_mbmpo.errors import InputError
from tests.helpers import python, small_config
from tests.toy_envs import Point


@pytest.mark.parametrize("first", ["rllib_mbmpo", "ray.rllib, rllib_mbmpo"])
def test_tune_knows_the_name_whichever_is_imported_first(first):
    check = (
        "from ray.rllib.algorithms.registry import ALGORITHMS as A; print(A['MBMPO']()[0].__name__)"
    )
    assert python(f"import {first}; {check}").split()[-1] == "MBMPO"


def test_a_registered_env_is_found():
    tune.register_env("a point", lambda config: Point())
    assert isinstance(ray_hooks.registered_env("a point")({}), Point)
    assert ray_hooks.registered_env("no such env") is None


def test_tune_refuses_a_stop_key_that_no_result_will_hold(ray_cluster, tmp_path):
    stop = {"episode_reward_man": 0, "training_iteration": 1}
    run = tune.RunConfig(storage_path=str(tmp_path), stop=stop, verbose=0)
    with pytest.raises(InputError, match="Did you mean 'episode_reward_mean'"):
        tune.Tuner("MBMPO", param_space=small_config(), run_config=run).fit()


def test_free_resources_are_listed_by_node(ray_cluster):
    (node,) = ray_hooks.free_resources()
    assert node["memory"] == ray_cluster.available_resources()["memory"]


def test_a_runner_can_be_taken_out_of_service(build):
    group = build(small_config(num_env_runners=1)).env_runner_group
    ray_hooks.mark_unhealthy(group, 1)
    assert group.healthy_worker_ids() == []


def test_a_shared_value_reaches_another_process_and_can_be_deleted(ray_cluster):
    assert ray_hooks.share("key", "value")
    assert ray_cluster.get(ray_cluster.remote(ray_hooks.shared).remote("key")) == "value"
    assert ray_hooks.share("key", None) and ray_hooks.shared("key") is None


def test_rays_daemons_can_be_kept_out_of_our_process_group():
    from ray._private.services import start_ray_process

    with ray_hooks.daemons_in_their_own_groups():
        daemon = start_ray_process(["sleep", "60"], "raylet", fate_share=True).process
    assert os.getpgid(daemon.pid) == daemon.pid
    daemon.kill()


def test_a_local_ray_can_do_without_idle_daemons():
    program = """
import os, psutil, ray
from rllib_mbmpo import ray_hooks

with ray_hooks.without_idle_daemons():
    ray.init(address="local", num_cpus=1, include_dashboard=False)
scripts = {os.path.basename(w) for c in psutil.Process().children() for w in c.cmdline()}
print(sorted(scripts & {"dashboard.py", "log_monitor.py", "monitor.py"}))
"""
    assert python(program).strip().endswith("['log_monitor.py']")


def test_it_is_known_beforehand_whether_a_cluster_would_be_joined(monkeypatch):
    assert ray_hooks.would_join("127.0.0.1:6379") and not ray_hooks.would_join("local")
    for address, expected in [("auto", True), ("local", False)]:
        monkeypatch.setenv("RAY_ADDRESS", address)
        assert ray_hooks.would_join(None) == expected


def test_a_seed_reaches_torch_and_leaves_its_algorithms_alone(build):
    torch.use_deterministic_algorithms(False)
    build(small_config(seed=41))
    assert torch.initial_seed() == 41 and not torch.are_deterministic_algorithms_enabled()


def test_a_grid_is_counted_without_being_made():
    grid = {name: tune.grid_search(list(range(1000))) for name in "abc"}
    assert ray_hooks.count_variants({"config": grid}, 2) == 2 * 10**9


@pytest.mark.parametrize(
    ("hooks", "base"),
    [(ray_hooks.AlgorithmHooks, Algorithm), (ray_hooks.ConfigHooks, AlgorithmConfig)],
)
def test_each_override_has_something_to_override(hooks, base):
    private = [name for name in vars(hooks) if name.startswith("_") and not name.endswith("__")]
    assert private and all(hasattr(base, name) for name in private)


def test_the_algorithm_is_built_through_its_hooks_and_quietly(build, caplog):
    seen, logger = [], logging.getLogger("ray")
    config = small_config("tests.toy_envs.Point", evaluation_interval=1, history_length=2)
    config.callbacks(on_algorithm_init=lambda algorithm, **_: seen.append(algorithm.trainer))
    logger.addHandler(caplog.handler)
    try:
        algo = build(config)
    finally:
        logger.removeHandler(caplog.handler)
    assert "RLModuleConfig" not in caplog.text and "model=" not in caplog.text
    assert seen == [algo.trainer] and algo.eval_env_runner_group is None
    assert algo.config.model_config["settings"]["history_length"] == 2
    algo.set_clock(7, 1.5)
    assert (algo.iteration, algo.get_auto_filled_metrics()["time_total_s"]) == (7, 1.5)
    assert "mbmpo" not in algo.get_state(not_components="mbmpo")
    assert list(algo.get_state("learner_group/learner/rl_module")["learner_group"]["learner"]) == [
        "should_module_be_updated",
        "weights_seq_no",
        "rl_module",
    ]


def test_the_configs_private_attributes_mean_what_we_take_them_for():
    config = MBMPOConfig(algo_class=MBMPO)
    assert config.INTERNAL <= vars(AlgorithmConfig()).keys()
    assert config.attribute_for("framework") == "framework_str"
    assert config.given_batch_size_per_learner() is None and not config.has_custom_module()
    config.training(train_batch_size_per_learner=7).rl_module(rl_module_spec=RLModuleSpec())
    assert config.given_batch_size_per_learner() == 7 and config.has_custom_module()


def test_a_ray_that_we_start_stays_on_this_machine(no_ray, monkeypatch):
    from ray._private import ray_constants, services

    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(services, "node_ip_address_from_perspective", lambda *_: "outside")
    for name in ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_USAGE_STATS_ENABLED"):
        monkeypatch.delenv(name)
    with ray_hooks.on_this_machine():
        assert services.get_node_ip_address() == "127.0.0.1"
        assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
    assert services.get_node_ip_address() == "outside"


def test_a_trial_can_be_pointed_at_a_remote_checkpoint(tmp_path):
    from ray.tune.experiment import Trial

    trial = Trial("MBMPO", stub=True, restore_path="/only/here")
    ray_hooks.restore_from(trial, f"fsspec+local://{tmp_path}")
    assert (
        trial.checkpoint.path == str(tmp_path) and trial.checkpoint.filesystem.type_name != "local"
    )
