"""Turns a config into the core's settings, refusing bad values and naming those without effect."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import fields
from numbers import Integral, Real
from typing import Any, NamedTuple

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from rllib_mbmpo import legacy
from rllib_mbmpo.errors import InputError, suggestion
from rllib_mbmpo.networks import ACTIVATIONS
from rllib_mbmpo.settings import (
    SCHEDULED,
    DynamicsSettings,
    MetaSettings,
    NetworkSettings,
    Schedule,
    Settings,
)


class Range(NamedTuple):
    """The numbers that a setting takes."""

    whole: bool
    low: float
    high: float = math.inf
    optional: bool = False
    above_low: bool = False

    def check(self, name: str, value: Any) -> Any:
        """Returns `value` as a plain int or float, or refuses it."""
        if value is None and self.optional:
            return None
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        if is_number and math.isfinite(value) and self.low <= value <= self.high:
            is_whole = isinstance(value, Integral) or value == int(value)
            if (is_whole or not self.whole) and not (self.above_low and value == self.low):
                return int(value) if self.whole else float(value)
        wanted = "a whole number" if self.whole else "a number"
        wanted += f" {'above' if self.above_low else 'of at least'} {self.low:g}"
        wanted += f" and at most {self.high:,}" if self.high < math.inf else ""
        raise InputError(f"{name} must be {wanted}{' or None' * self.optional}, but is {value!r}.")


COUNT, COUNT_OR_ZERO = Range(True, 1), Range(True, 0)
POSITIVE, NOT_NEGATIVE, FRACTION = (
    Range(False, 0, above_low=True),
    Range(False, 0),
    Range(False, 0, 1),
)
NUMBERS = {
    "batch_size": Range(True, 1, 65_536),
    "clip_param": POSITIVE,
    "critic_lr": POSITIVE,
    "ensemble_size": Range(True, 1, 256),
    "entropy_coeff": NOT_NEGATIVE,
    "evaluation_duration": COUNT,
    "evaluation_interval": Range(True, 0, optional=True),
    "evaluation_num_env_runners": COUNT_OR_ZERO,
    "gamma": FRACTION,
    "grad_clip": POSITIVE._replace(optional=True),
    "history_length": Range(True, 1, 256),
    "horizon": Range(True, 1, optional=True),
    "inner_adaptation_steps": Range(True, 0, 32),
    "inner_lr": NOT_NEGATIVE,
    "inner_rollouts_per_task": COUNT,
    "kl_coeff": NOT_NEGATIVE,
    "kl_target": POSITIVE,
    "lambda_": FRACTION,
    "lr": POSITIVE,
    "lstm_cell_size": Range(True, 1, 4_096),
    "maml_optimizer_steps": COUNT,
    "max_real_steps": Range(True, 0, optional=True),
    "max_seq_len": Range(True, 2, 256),
    "metrics_num_episodes_for_smoothing": COUNT,
    "min_log_std": Range(False, -10, 2),
    "num_consecutive_env_runner_failures_tolerance": COUNT,
    "num_cpus_for_main_process": NOT_NEGATIVE,
    "num_cpus_per_env_runner": NOT_NEGATIVE,
    "num_env_runners": COUNT_OR_ZERO,
    "num_gpus": NOT_NEGATIVE,
    "num_maml_steps": COUNT,
    "num_minibatches": COUNT,
    "num_tasks": Range(True, 1, 100_000, optional=True),
    "reset_start_share": FRACTION,
    "rollout_length": Range(True, 1, 10_000),
    "rollouts_per_start": COUNT,
    "rollouts_per_task": COUNT,
    "sample_timeout_s": POSITIVE._replace(optional=True),
    "seed": Range(True, 0, 2**32 - 1, optional=True),
    "start_recency": Range(False, 1),
    "train_batch_size": COUNT,
    "train_epochs": COUNT,
    "train_steps": COUNT,
    "valid_split_ratio": Range(False, 0, 0.5),
    "weight_decay": NOT_NEGATIVE,
}
SCHEDULES = {f"{name}_schedule": name for name in SCHEDULED}
OTHER_CHECKED = (*SCHEDULES, "precondition_critic", "use_gae")

# Settings that take effect, beside those, and attributes that are not settings.
USED = frozenset(
    """_is_atari _is_frozen _learner_class _per_module_overrides _retired
    _train_batch_size_per_learner _validate_config action_space algo_class callbacks_class
    custom_evaluation_function custom_resources_for_main_process custom_resources_per_env_runner
    dynamics_model env env_config env_runner_cls env_runner_health_probe_timeout_s
    evaluation_config evaluation_duration_unit framework_str in_evaluation initial_data
    local_gpu_idx log_level log_sys_usage max_num_env_runner_restarts model
    num_gpus_per_env_runner num_gpus_per_learner observation_space placement_strategy policies
    restart_failed_env_runners restart_failed_sub_environments reward_fn shrink_to_cluster
    simple_optimizer stats_cls_lookup termination_fn
    validate_env_runners_after_construction""".split()
)
EVALUATION_KEYS = ("env", "env_config", "explore", "horizon", "seed")
LSTM_KEYS = ("lstm_cell_size", "max_seq_len", "lstm_use_prev_action", "lstm_use_prev_reward")


def same(a: Any, b: Any) -> bool:
    """Compares two values of a setting, which may be anything."""
    return a is b or (a == b) is True


def settings_of(config: AlgorithmConfig) -> Settings:
    """Checks `config`, and returns what the core needs of it."""
    defaults = type(config)()
    _refuse_unknown(
        "The config", [k for k in vars(config) if not k.startswith("__")], vars(defaults)
    )
    _refuse_unknown("model", config.model, defaults.model)
    _refuse_unknown("dynamics_model", config.dynamics_model, defaults.dynamics_model)
    _refuse_unsupported(config)
    values = {
        k: _checked(k, k, v) for k, v in vars(config).items() if k in (*NUMBERS, *OTHER_CHECKED)
    }
    if config._train_batch_size_per_learner is not None:
        name = "train_batch_size_per_learner"
        values["train_batch_size"] = COUNT.check(name, config._train_batch_size_per_learner)
    if not values["use_gae"]:
        values["lambda_"] = 1.0
    meta = MetaSettings(**{f.name: values[f.name] for f in fields(MetaSettings)})
    for name in ("rollouts_per_task", "inner_rollouts_per_task"):
        if values[name] % meta.rollouts_per_start:
            raise InputError(
                f"{name}={values[name]} must be a multiple of "
                f"rollouts_per_start={meta.rollouts_per_start}."
            )

    def nested(kind: type, name: str, given: Mapping[str, Any]) -> Any:
        given = {**getattr(defaults, name), **given}
        keys = [field.name for field in fields(kind)]
        return kind(**{key: _checked(key, f"{name}[{key!r}]", given[key]) for key in keys})

    plain = ("num_tasks", "history_length", "train_batch_size", "max_real_steps")
    return Settings(
        seed=values["seed"] or 0,
        dynamics=nested(DynamicsSettings, "dynamics_model", config.dynamics_model),
        network=nested(NetworkSettings, "model", legacy.current_model(config.model)),
        meta=meta,
        **{name: values[name] for name in plain},
    )


def _checked(key: str, name: str, value: Any) -> Any:
    if key in NUMBERS:
        return NUMBERS[key].check(name, value)
    if key == "fcnet_hiddens":
        if value is None and name.startswith("dynamics_model"):
            return None
        if not isinstance(value, list | tuple):
            raise InputError(f"{name} must be a list of layer widths, but is {value!r}.")
        return tuple(Range(True, 1, 8_192).check(f"Each of {name}", width) for width in value)
    if key in SCHEDULES:
        return None if value is None else _checked_schedule(name, value)
    if key == "fcnet_activation":
        if not isinstance(value, str) or value.lower() not in ACTIVATIONS:
            raise InputError(f"{name} must be one of {', '.join(ACTIVATIONS)}, but is {value!r}.")
        return value.lower()
    if value not in (True, False):
        raise InputError(f"{name} must be True or False, but is {value!r}.")
    return bool(value)


def _checked_schedule(name: str, value: Any) -> Schedule:
    points = value if isinstance(value, list | tuple) else ()
    if not points or not all(isinstance(p, list | tuple) and len(p) == 2 for p in points):
        raise InputError(f"{name} must be a list of [steps, value] pairs, but is {value!r}.")
    steps = [COUNT_OR_ZERO.check(f"Each step count of {name}", point[0]) for point in points]
    values = [NUMBERS[SCHEDULES[name]].check(f"Each value of {name}", point[1]) for point in points]
    if steps != sorted(set(steps)):
        raise InputError(f"The step counts of {name} must rise, but are {steps}.")
    return tuple(zip(steps, values, strict=True))


def _refuse_unknown(where: str, keys: Iterable[str], known: Mapping[str, Any]) -> None:
    for key in keys:
        if key not in known:
            hint = suggestion(key, [*known, *legacy.RENAMED_KEYS])
            raise InputError(f"{where} has no setting {key!r}.{hint}")


def _refuse_unsupported(config: AlgorithmConfig) -> None:
    if config.framework_str != "torch":
        raise InputError(f"framework must be 'torch', but is {config.framework_str!r}.")
    if config.is_multi_agent:
        raise InputError("MB-MPO trains a single agent. Remove the multi-agent settings.")
    if config.model.get("custom_model") or config._rl_module_spec is not None:
        raise InputError(
            "A custom model or RLModule cannot be adapted per task. Shape the built-in policy with "
            "model={'fcnet_hiddens': [...], 'use_lstm': ...} instead."
        )
    if not legacy.is_built_in_ensemble(custom := config.dynamics_model.get("custom_model")):
        raise InputError(
            f"dynamics_model['custom_model'] is {custom!r}, but only the built-in ensemble works. "
            "Shape it with ensemble_size and fcnet_hiddens."
        )
    if config.evaluation_duration_unit != "episodes":
        raise InputError(
            f"evaluation_duration_unit must be 'episodes', but is "
            f"{config.evaluation_duration_unit!r}: a cut episode has no return to report."
        )
    if not isinstance(config.initial_data, str | None):
        raise InputError(
            f"initial_data must be a path, but is a {type(config.initial_data).__name__}."
        )
    if config.max_real_steps == 0 and config.initial_data is None:
        raise InputError("max_real_steps=0 leaves nothing to learn from. Give initial_data too.")
    if config.max_real_steps == 0 and config.evaluation_interval:
        raise InputError(
            "Evaluation takes real steps, which max_real_steps=0 forbids. Set evaluation_interval "
            "to None, and use `rllib evaluate` afterwards."
        )


def without_effect(config: AlgorithmConfig) -> dict[str, str]:
    """Returns each setting that the user changed and we do not use, with the reason."""
    defaults = type(config)()
    names = [
        key
        for key, default in vars(defaults).items()
        if not (key in (*USED, *NUMBERS, *OTHER_CHECKED) or _is_supported_callback(key))
        and not same(vars(config)[key], default)
    ]
    names += config._retired
    network = [field.name for field in fields(NetworkSettings)]
    model = {k: v for k, v in config.model.items() if not same(v, defaults.model[k])}
    names += [f"model[{key!r}]" for key in legacy.current_model(model) if key not in network]
    if not config.dynamics_model.get("normalize_data", True):
        names.append("dynamics_model['normalize_data']")
    reasons = {name: legacy.REASONS.get(name, "MB-MPO has no use for it") for name in names}
    if not config.model.get("use_lstm"):
        reasons |= {f"model[{key!r}]": "it needs use_lstm" for key in LSTM_KEYS if key in model}
    for schedule, name in SCHEDULES.items():
        if vars(config)[schedule] and not same(vars(config)[name], vars(defaults)[name]):
            reasons[name] = f"{schedule} takes its place"
    only = f"only {', '.join(EVALUATION_KEYS)} can differ"
    extra = [key for key in config.evaluation_config or {} if key not in EVALUATION_KEYS]
    return reasons | {f"evaluation_config[{key!r}]": only for key in extra}


def _is_supported_callback(key: str) -> bool:
    return key.startswith("callbacks_on_") and "offline" not in key
