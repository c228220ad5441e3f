"""Checks what Tune does not: that a stop key will come, and that a mutated setting is in range."""

import math
from collections.abc import Collection, MutableMapping
from numbers import Real
from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.tune.result import AUTO_RESULT_KEYS

from rllib_mbmpo.config.declaring import Declaration
from rllib_mbmpo.config.options import FLAT, NESTED
from rllib_mbmpo.diagnostics.results import ENTRIES, result_keys
from rllib_mbmpo.errors import InputError, suggestion, warn
from rllib_mbmpo.legacy import RENAMED_KEYS
from rllib_mbmpo.mbmpo.validation import settings_of

TUNE_KEYS = (*AUTO_RESULT_KEYS, "done", "experiment_tag")
IS_CLONE = "__is_clone__"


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
        keys = [key for key in keys if not key.startswith(ENTRIES)]  # These depend on the env.
        check_result_keys(keys, result_keys(settings_of(config)))


def adopt_mutation(config: MutableMapping[str, Any]) -> None:
    """Brings a mutated trial's settings back within their ranges, and marks it as a clone."""
    config[IS_CLONE] = True
    groups = [(config, FLAT), *((config.get(key) or {}, NESTED[key]) for key in NESTED)]
    for values, declared in groups:
        for key, value in values.items():
            declaration = declared.get(RENAMED_KEYS.get(key, key))
            if declaration and isinstance(value, Real) and not isinstance(value, bool):
                if (nearest := _nearest(declaration, float(value))) != value:
                    warn(f"The mutation {key}={value} is out of range, so it becomes {nearest}.")
                    values[key] = nearest


def _nearest(declaration: Declaration, value: float) -> float:
    schema = declaration.adapter.json_schema()
    schema = schema.get("anyOf", [schema])[0]
    if schema.get("type") == "integer":
        value = round(value)
    nearest = min(max(value, schema.get("minimum", -math.inf)), schema.get("maximum", math.inf))
    return float(nearest) if schema.get("type") != "integer" else int(nearest)
