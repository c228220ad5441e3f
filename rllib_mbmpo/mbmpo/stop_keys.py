"""Refuses stop criteria that can never be met. Tune would warn once, and then run forever."""

from collections.abc import Collection

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.tune.result import AUTO_RESULT_KEYS

from rllib_mbmpo.errors import InputError, suggestion
from rllib_mbmpo.mbmpo.validation import settings_of
from rllib_mbmpo.training.results import ENTRIES, result_keys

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
        keys = [key for key in keys if not key.startswith(ENTRIES)]  # Only the env knows those.
        check_result_keys(keys, result_keys(settings_of(config)))
