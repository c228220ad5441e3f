"""Refuses stop criteria that can never be met. Tune would warn once, and then run forever."""

import inspect
from collections.abc import Collection

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.tune.experiment import Trial
from ray.tune.result import AUTO_RESULT_KEYS

from rllib_mbmpo.errors import InputError, suggestion
from rllib_mbmpo.mbmpo.metrics import result_keys
from rllib_mbmpo.mbmpo.validation import settings_of

TUNE_KEYS = (*AUTO_RESULT_KEYS, "done", "experiment_tag")


def check_result_keys(keys: Collection[str], known: Collection[str]) -> None:
    """Refuses a key that no result holds."""
    for key in keys:
        if key not in known and key not in TUNE_KEYS and not key.startswith(("config/", "perf/")):
            hint = suggestion(key, [*known, *TUNE_KEYS])
            if key.startswith("evaluation/") and not any(
                k.startswith("evaluation/") for k in known
            ):
                hint = " Set evaluation_interval to get it."
            raise InputError(f"No result will hold the key {key!r}.{hint}")


def check_our_keys(keys: Collection[str], config: AlgorithmConfig) -> None:
    """Checks `keys` against what MB-MPO will report, unless the user's own code may add to that."""
    defaults = vars(type(config)())
    hooks = [name for name in defaults if name.startswith(("callbacks_", "custom_evaluation"))]
    if all(vars(config)[name] is defaults[name] for name in hooks):
        members = settings_of(config).dynamics.ensemble_size
        check_result_keys(keys, result_keys(members, evaluates=bool(config.evaluation_interval)))


def criteria_of_calling_trial() -> list[str]:
    """Returns the stop keys of the Tune trial that is asking for its resources, if one is.

    Tune hands an algorithm only its config, so the trial has to be found on the stack.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "create_placement_group_factory":
            trial = frame.f_locals.get("self")
            return list(trial.stopping_criterion) if isinstance(trial, Trial) else []
    return []
