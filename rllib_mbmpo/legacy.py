"""Everything that translates the 2023 version's names, and the reasons for what has no effect."""

from collections.abc import Mapping
from typing import Any

from rllib_mbmpo.errors import InputError

TUNE_NAMES = ("MBMPO", "rllib-contrib-mbmpo")

_OLD_ENV_MODULES = ("ray.rllib.examples.env.mbmpo_env.", "ray.rllib.examples.envs.mbmpo_env.")

RENAMED_KEYS = {
    "create_env_on_driver": "create_env_on_local_worker",
    "custom_resources_per_worker": "custom_resources_per_env_runner",
    "delay_between_worker_restarts_s": "delay_between_env_runner_restarts_s",
    "evaluation_num_episodes": "evaluation_duration",
    "evaluation_num_workers": "evaluation_num_env_runners",
    "ignore_worker_failures": "ignore_env_runner_failures",
    "lambda": "lambda_",
    "max_num_worker_restarts": "max_num_env_runner_restarts",
    "metrics_smoothing_episodes": "metrics_num_episodes_for_smoothing",
    "num_consecutive_worker_failures_tolerance": "num_consecutive_env_runner_failures_tolerance",
    "num_cpus_for_driver": "num_cpus_for_main_process",
    "num_cpus_for_local_worker": "num_cpus_for_main_process",
    "num_cpus_per_worker": "num_cpus_per_env_runner",
    "num_envs_per_worker": "num_envs_per_env_runner",
    "num_gpus_per_learner_worker": "num_gpus_per_learner",
    "num_gpus_per_worker": "num_gpus_per_env_runner",
    "num_learner_workers": "num_learners",
    "num_rollout_workers": "num_env_runners",
    "num_sgd_iter": "num_epochs",
    "num_workers": "num_env_runners",
    "recreate_failed_workers": "restart_failed_env_runners",
    "validate_workers_after_construction": "validate_env_runners_after_construction",
    "worker_health_probe_timeout_s": "env_runner_health_probe_timeout_s",
    "worker_restore_timeout_s": "env_runner_restore_timeout_s",
}

RENAMED_RESULTS = {
    "episode_len_mean": "env_runners/episode_len_mean",
    "episode_reward_max": "env_runners/episode_return_max",
    "episode_reward_mean": "env_runners/episode_return_mean",
    "episode_reward_min": "env_runners/episode_return_min",
    "episodes_total": "env_runners/num_episodes_lifetime",
    "evaluation/episode_reward_mean": "evaluation/env_runners/episode_return_mean",
    "evaluation/sampler_results/episode_reward_mean": "evaluation/env_runners/episode_return_mean",
    "info/num_env_steps_sampled": "num_env_steps_sampled_lifetime",
    "info/num_steps_sampled": "num_env_steps_sampled_lifetime",
    "num_env_steps_sampled": "num_env_steps_sampled_lifetime",
    "sampler_results/episode_len_mean": "env_runners/episode_len_mean",
    "sampler_results/episode_reward_max": "env_runners/episode_return_max",
    "sampler_results/episode_reward_mean": "env_runners/episode_return_mean",
    "sampler_results/episode_reward_min": "env_runners/episode_return_min",
    "timesteps_total": "num_env_steps_sampled_lifetime",
}

_OWN_CRITIC = "the critic has its own optimiser and scales its targets; see critic_lr"
_IN_BOUNDS = "actions are always scaled and clipped to the action space"
_WHOLE_EPISODES = "whole episodes are collected; see train_batch_size"
_ONE_STACK = "MB-MPO always runs on the new API stack"
_NO_KL = "the inner step is bounded in length instead; see inner_lr"
_OWN_STEPS = "see maml_optimizer_steps"

REASONS = {
    "_enable_learner_api": _ONE_STACK,
    "_enable_new_api_stack": _ONE_STACK,
    "_enable_rl_module_api": _ONE_STACK,
    "batch_mode": _WHOLE_EPISODES,
    "clip_actions": _IN_BOUNDS,
    "clip_rewards": "the critic adapts to any reward scale; clip in a wrapper if you must",
    "create_env_on_local_worker": "the main process always has an env",
    "create_local_env_runner": "the main process always has an env",
    "custom_vector_env": "imagined rollouts are batched inside the ensemble",
    "delay_between_env_runner_restarts_s": "a lost runner is restarted at once",
    "disable_env_checking": "the checks take no real steps, and always run",
    "dynamics_model['normalize_data']": "the models always standardise their data",
    "enable_connectors": _ONE_STACK,
    "enable_env_runner_and_connector_v2": _ONE_STACK,
    "enable_rl_module_and_learner": _ONE_STACK,
    "evaluation_parallel_to_training": "evaluation follows training, so that it is repeatable",
    "evaluation_sample_timeout_s": "sample_timeout_s covers evaluation too",
    "exploration_config": "exploration is the policy's own noise; see entropy_coeff",
    "explore": "training always explores; see evaluation_config and compute_single_action",
    "ignore_env_runner_failures": "a lost runner's work is always redone",
    "kl_coeff": _NO_KL,
    "kl_target": _NO_KL,
    "minibatch_size": _OWN_STEPS,
    "model['free_log_std']": "the standard deviation is always a free parameter",
    "model['vf_share_layers']": "the critic is always a network of its own",
    "no_done_at_end": "time-outs are never treated as terminations",
    "normalize_actions": _IN_BOUNDS,
    "num_envs_per_env_runner": "imagined rollouts are batched anyway; see rollouts_per_task",
    "num_epochs": _OWN_STEPS,
    "observation_filter": "the networks standardise their own inputs",
    "rollout_fragment_length": _WHOLE_EPISODES,
    "soft_horizon": "the env is reset after every episode",
    "vf_clip_param": _OWN_CRITIC,
    "vf_loss_coeff": _OWN_CRITIC,
}

# Keys that 2023 scripts read from these dicts, with the only values that hold today.
FORMER_DYNAMICS_MODEL: dict[str, Any] = {"normalize_data": True}
FORMER_MODEL: dict[str, Any] = {"free_log_std": True, "vf_share_layers": False}

# Keys of 2023 configs that today's RLlib no longer has, or refuses.
RETIRED_KEYS = frozenset(
    """_AlgorithmConfig__prior_exploration_config _disable_execution_plan_api _enable_learner_api
    _enable_new_api_stack _enable_rl_module_api always_attach_evaluation_results
    auto_wrap_old_gym_envs custom_vector_env enable_async_evaluation enable_connectors
    enable_env_runner_and_connector_v2 enable_rl_module_and_learner env_task_fn exploration_config
    kl_coeff kl_target
    no_done_at_end num_cpus_per_learner_worker policy_map_cache sample_async soft_horizon
    synchronize_filters timesteps_per_iteration vf_clip_param vf_loss_coeff worker_cls""".split()
)


class DynamicsEnsembleCustomModel:
    """Names the built-in ensemble in `dynamics_model["custom_model"]`, as 2023 scripts do."""


def current_env_path(name: str) -> str:
    """Rewrites the import path of one of Ray's former example envs to this package's version."""
    for module in _OLD_ENV_MODULES:
        name = name.replace(module, "rllib_mbmpo.env.mbmpo_env.")
    return name


def check_framework(framework: object) -> None:
    """Refuses TensorFlow, which the 2023 version never supported either."""
    if framework != "torch":
        raise InputError(f"framework must be 'torch', but is {framework!r}.")


def names_built_in(custom_model: object) -> bool:
    """Says whether a `custom_model` only names the built-in ensemble, as a class or by its path."""
    is_path = str(custom_model).rpartition(".")[2] == DynamicsEnsembleCustomModel.__name__
    return not custom_model or custom_model is DynamicsEnsembleCustomModel or is_path


def current_model(model: Mapping[str, Any]) -> dict[str, Any]:
    """Spells out the `model` dict's older shorthand for feeding back both action and reward."""
    model = dict(model)
    if model.pop("lstm_use_prev_action_reward", None) is True:
        model |= {"lstm_use_prev_action": True, "lstm_use_prev_reward": True}
    return model
