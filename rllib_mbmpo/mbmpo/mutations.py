"""Population-based training multiplies a setting without knowing its range."""

import math
from collections.abc import MutableMapping
from numbers import Real
from typing import Any

from rllib_mbmpo.core.declaring import Declaration
from rllib_mbmpo.core.options import FLAT, NESTED
from rllib_mbmpo.errors import warn
from rllib_mbmpo.legacy import RENAMED_KEYS

IS_CLONE = "__is_clone__"


def adopt_mutation(config: MutableMapping[str, Any]) -> None:
    """Brings a mutated trial's settings back within their ranges, and marks it as a clone."""
    config[IS_CLONE] = True
    groups = [(config, FLAT), *((config.get(key) or {}, NESTED[key]) for key in NESTED)]
    group = config.get("rollouts_per_start", FLAT["rollouts_per_start"].default)
    for values, declared in groups:
        for key, value in values.items():
            declaration = declared.get(RENAMED_KEYS.get(key, key))
            if declaration and isinstance(value, Real) and not isinstance(value, bool):
                step = group if key.endswith("rollouts_per_task") else 1
                if (nearest := _nearest(declaration, float(value), step)) != value:
                    warn(f"The mutation {key}={value} is out of range, so it becomes {nearest}.")
                    values[key] = nearest


def _nearest(declaration: Declaration, value: float, step: int) -> float:
    schema = declaration.adapter.json_schema()
    schema = schema.get("anyOf", [schema])[0]
    if schema.get("type") == "integer":
        value = step * max(step > 1, round(value / step))
    nearest = min(max(value, schema.get("minimum", -math.inf)), schema.get("maximum", math.inf))
    return float(nearest) if schema.get("type") != "integer" else int(nearest)
