"""Settings as a checkpoint holds them: plain values, and only the names of anything else."""

import ast
from collections.abc import Mapping
from typing import Any

import numpy as np

from rllib_mbmpo.config.options import NESTED, as_options
from rllib_mbmpo.config.privacy import masked, revealed
from rllib_mbmpo.config.settings import Settings
from rllib_mbmpo.config.sources import anchored
from rllib_mbmpo.env.making import name_of

# The spaces are stored by themselves. The others describe a machine, not the run.
NOT_STORED = ("observation_space", "action_space", "num_gpus")
FUNCTIONS = ("reward_fn", "termination_fn", "baseline", "dynamics_fn", "policy_loss", "model_loss")
# The user's code without which the networks cannot be built.
POLICY_CODE = "model['custom_model']"
NETWORK_CODE = ("dynamics_fn", "dynamics_model['custom_model']", POLICY_CODE)
# These settings are stored as Python literals, since JSON would change tuples and non-text keys.
LITERALS = ("angles", "limits", "valid", "track", "units", "env_config", "evaluation_config")
# These may hold a secret or a local path.
PRIVATE = ("units", "env_config", "evaluation_config", "initial_data", "journal")


def to_stored(settings: Settings) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns the options that JSON can hold; and for each other option, the name of its code."""
    options, code = {}, {}
    for key, value in as_options(settings).items():
        if key in NOT_STORED:
            continue
        if key in NESTED and (custom := value.pop("custom_model")):
            code[f"{key}['custom_model']"] = name_of(custom)
        if key == "units" and (foreign := _foreign_parts(value)):  # The names keep it a fleet.
            code[key], value = ", ".join(dict.fromkeys(foreign)), {name: {} for name in value}
        value = anchored(value) if key == "initial_data" else value
        value = masked({key: value})[key] if key in PRIVATE else value
        if foreign := _foreign_parts(value):
            if key != "initial_data":  # A log's steps are stored, so the log is not needed again.
                code[key] = ", ".join(dict.fromkeys(foreign))
        else:
            options[key] = repr(_builtin(value)) if key in LITERALS else value
    return options, code


def from_stored(options: Mapping[str, Any]) -> dict[str, Any]:
    """Restores the options that `to_stored` gave. Any function that they name is left out."""
    plain = {key: value for key, value in options.items() if key not in FUNCTIONS}
    plain |= {key: plain[key] | {"custom_model": None} for key in NESTED if key in plain}
    plain = {k: ast.literal_eval(v) if k in LITERALS else v for k, v in plain.items()}
    return {k: revealed(v) if k in PRIVATE else v for k, v in plain.items()}


def _foreign_parts(value: Any) -> list[str]:
    """Names whatever in `value` has no Python literal."""
    if isinstance(value, dict):
        return _foreign_parts([*value.items()])
    if type(value) in (list, tuple):
        return [name for item in value for name in _foreign_parts(item)]
    value = value.item() if isinstance(value, np.generic) else value
    if type(value) is float:
        return [] if np.isfinite(value) else [repr(value)]
    return [] if value is None or type(value) in (bool, int, str) else [name_of(value)]


def _builtin(value: Any) -> Any:
    if isinstance(value, dict):
        return dict(_builtin([*value.items()]))
    if type(value) in (list, tuple):
        return type(value)(map(_builtin, value))
    return value.item() if isinstance(value, np.generic) else value
