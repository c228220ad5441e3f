"""Turns the config that the user asked for into the one that RLlib is given."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import gymnasium as gym
import ray
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.tune import register_env

from rllib_mbmpo import ray_hooks
from rllib_mbmpo.config.options import FLAT, check_data_source, warn_without_effect
from rllib_mbmpo.config.settings import EVALUATION_KEYS
from rllib_mbmpo.env.making import SHARED_PREFIX, find_creator
from rllib_mbmpo.errors import warn
from rllib_mbmpo.mbmpo import live_objects, resources, validation
from rllib_mbmpo.mbmpo.config import MBMPOConfig

# RLlib would act on these, though we say that they have no effect.
OVERRULED = (
    "create_local_env_runner",
    "delay_between_env_runner_restarts_s",
    "enable_env_runner_and_connector_v2",
    "enable_rl_module_and_learner",
    "evaluation_parallel_to_training",
    "exploration_config",
    "ignore_env_runner_failures",
    "input_",
    "num_aggregator_actors_per_learner",
    "num_cpus_per_learner",
    "torch_compile_learner",
)


def as_config(given: Any, env: Any = None) -> MBMPOConfig:
    """Returns a checked, unfrozen copy of a config object, its saved state or a dict."""
    if isinstance(given, Mapping) and "class" in given:
        given = MBMPOConfig.from_state(given)
    if isinstance(given, MBMPOConfig):
        config: MBMPOConfig = given.copy(copy_frozen=False)
    else:
        options = given.to_dict() if isinstance(given, AlgorithmConfig) else given
        config = MBMPOConfig().update_from_dict(options or {})
    if env is not None:
        config.environment(env)
    check_data_source(validation.settings_of(config))
    return config


def for_rllib(requested: MBMPOConfig) -> MBMPOConfig:
    """Returns a copy with which RLlib's own set-up does what we promise."""
    config: MBMPOConfig = requested.copy(copy_frozen=False)
    defaults, settings = vars(MBMPOConfig()), validation.settings_of(config)
    config.__dict__.update({name: defaults[name] for name in OVERRULED})
    for name, declared in FLAT.items():  # RLlib needs 2 runners to be 2, not 2.0.
        if isinstance(value := vars(config)[name], Real):
            setattr(config, name, declared.checked(value))
    if config.num_env_runners or config.evaluation_num_env_runners:
        live_objects.refuse_left_out(live_objects.picklable(vars(config)))
    if config.num_learners:
        sent = {key: vars(config)[key] for key in ("dynamics_fn", "dynamics_model", "model_loss")}
        live_objects.refuse_left_out(live_objects.picklable(sent))
    # An env instance that could be copied is ours to close. Otherwise it is the user's own.
    config.__dict__["__owns_env__"] = config.env is not requested.env
    gpus = config.num_gpus_per_learner or config.num_gpus
    if gpus > 1:
        warn(f"MB-MPO uses one GPU, so it reserves 1 instead of {gpus:g}.")
    config.num_gpus = config.num_gpus_per_learner = min(gpus, 1)
    if gpus and config.num_learners:
        warn_without_effect({"num_learners": "one GPU does their work"})
        config.num_learners = 0
    options = {k: v for k, v in (config.evaluation_config or {}).items() if k in EVALUATION_KEYS}
    # A custom function steps the env by itself, so that env must have the horizon.
    if settings.evaluates_elsewhere or ("horizon" in options and config.custom_evaluation_function):
        options |= {"__own_env__": True, "env_config": settings.evaluation_env.env_config}
    config.evaluation_config = options or None
    return config


def for_trial(given: Any) -> MBMPOConfig:
    """Returns the config whose resources a trial reserves. Runs on the driver."""
    config = for_rllib(as_config(given))
    if isinstance(config.env, str) and config.env in gym.registry:
        # The trial's process knows nothing of what the user's script has registered.
        register_env(SHARED_PREFIX + config.env, find_creator(config.env))
    if config.shrink_to_cluster and ray.is_initialized():
        if changes := resources.shrunk(config, resources.whole_cluster(), in_trial=True):
            warn(resources.describe(config, changes))
            config.update_from_dict(changes)
    return config


def _start_or_join() -> None:
    if ray_hooks.would_join(None):
        ray.init()
        if address := ray_hooks.joined_cluster():
            warn(f"This run uses the Ray cluster at {address}, which was running already.")
        return
    # It is the dashboard's server that asks a cloud's metadata address where it runs.
    with ray_hooks.on_this_machine(), ray_hooks.without_idle_daemons():
        ray.init(include_dashboard=False)


def shrink_for_this_process(config: MBMPOConfig) -> None:
    """Lowers the resources in `config` to what is there. Starts Ray if it is not running."""
    if not ray.is_initialized():
        _start_or_join()
    if config.shrink_to_cluster:
        changes = resources.shrunk_for_this_process(config)
        # A trial's reservation was shrunk, and that was announced, by the driver.
        if changes and not ray.util.get_current_placement_group():
            warn(resources.describe(config, changes))
        config.update_from_dict(changes)
