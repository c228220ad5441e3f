"""Reads the settings out of a config, and judges the RLlib settings that are not among them."""

from typing import Any

from rllib_mbmpo import legacy
from rllib_mbmpo.config import options
from rllib_mbmpo.config.options import FLAT, NESTED, refuse_unknown
from rllib_mbmpo.config.settings import Settings
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.mbmpo.live_objects import refuse_left_out
from rllib_mbmpo.mbmpo.rl_module import MBMPOLearner

# RLlib's own settings that take effect, and attributes that are not settings.
USED = frozenset(
    """_given _retired algo_class callbacks_class custom_evaluation_function
    custom_resources_for_main_process custom_resources_per_env_runner env_runner_cls
    evaluation_duration_unit framework_str in_evaluation local_gpu_idx log_level log_sys_usage
    max_num_env_runner_restarts num_gpus_per_env_runner num_gpus_per_learner placement_strategy
    policies simple_optimizer stats_cls_lookup validate_env_runners_after_construction""".split()
)


def same(a: Any, b: Any) -> bool:
    """Compares two values of a setting, which may be anything."""
    return a is b or (a == b) is True


def settings_of(config: Any) -> Settings:
    """Checks an `MBMPOConfig`, and returns its settings."""
    defaults, values = type(config)(), dict(vars(config))
    refuse_unknown(
        "The config", [key for key in values if not key.startswith("__")], vars(defaults)
    )
    refuse_left_out(values)
    values["model"] = legacy.current_model(config.model)
    for key in NESTED:
        refuse_unknown(key, values[key], vars(defaults)[key])
    _refuse_unsupported(config)
    if (size := config.given_batch_size_per_learner()) is not None:
        name = "train_batch_size_per_learner"
        values["train_batch_size"] = FLAT["train_batch_size"].checked(size, name)
    return options.parse(values)


def _refuse_unsupported(config: Any) -> None:
    legacy.check_framework(config.framework_str)
    if config.has_custom_module():
        raise InputError(
            "An RLModule cannot be adapted per task. Give a plain torch.nn.Module as "
            "model={'custom_model': ...} instead."
        )
    if config.learner_class is not MBMPOLearner:
        raise InputError(
            "A learner_class cannot be used, since RLlib's flat batches have no task axis. To change "
            "what is minimised, give policy_loss or model_loss."
        )
    if config.is_multi_agent:
        raise InputError("MB-MPO trains a single agent. Remove the multi-agent settings.")
    if config.evaluation_duration_unit != "episodes":
        raise InputError(
            f"evaluation_duration_unit must be 'episodes', but is "
            f"{config.evaluation_duration_unit!r}: a cut episode has no return to report."
        )


def _changed(config: Any) -> dict[str, Any]:
    """Returns the settings that differ from their defaults; of a nested dict, only those keys."""
    defaults, values = vars(type(config)()), vars(config)
    compared = [key for key in defaults if key not in NESTED and key not in USED]
    changed = {key: values[key] for key in compared if not same(values[key], defaults[key])}
    for key in NESTED:
        changed[key] = {k: v for k, v in values[key].items() if not same(v, defaults[key].get(k))}
    return changed | {"model": legacy.current_model(changed["model"])}


def given_by_user(config: Any) -> set[str]:
    """Labels the settings that the user set, by a method or by assignment."""
    values = options.labelled(options.as_options(settings_of(config)))
    given = {*config._given, *options.labels(_changed(config))}
    return given - {label for label in options.AUTOMATIC if values[label] is None}


def without_effect(config: Any) -> dict[str, str]:
    """Returns each setting that the user changed and we do not use, with the reason."""
    changed, used = _changed(config), {*FLAT, *NESTED, *config.INTERNAL}
    names = [key for key in changed if key not in used and not _is_supported_callback(key)]
    names += config._retired
    for key, declared in NESTED.items():
        names += [f"{key}[{k!r}]" for k in changed[key] if k not in declared]
    reasons = {name: legacy.REASONS.get(name, "MB-MPO has no use for it") for name in names}
    return reasons | options.overruled(settings_of(config))


def _is_supported_callback(key: str) -> bool:
    return key.startswith("callbacks_on_") and "offline" not in key
