"""Model-based meta-policy optimisation (MB-MPO) for Ray RLlib.

Importing this package registers "MBMPO" with Tune. Ray and torch load when they are first needed.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rllib_mbmpo import ray_hooks

if TYPE_CHECKING:
    from rllib_mbmpo.algorithm.objective import policy_loss
    from rllib_mbmpo.diagnostics.check import check_env
    from rllib_mbmpo.loading import load_model, load_policy
    from rllib_mbmpo.mbmpo import MBMPO, MBMPOConfig
    from rllib_mbmpo.model.loss import model_loss
    from rllib_mbmpo.trainer import Trainer

__all__ = [
    "MBMPO",
    "MBMPOConfig",
    "Trainer",
    "check_env",
    "load_model",
    "load_policy",
    "model_loss",
    "policy_loss",
]
__version__ = "0.4.0"

_HOMES = {
    "MBMPO": "mbmpo",
    "MBMPOConfig": "mbmpo",
    "Trainer": "trainer",
    "check_env": "diagnostics.check",
    "load_model": "loading",
    "load_policy": "loading",
    "model_loss": "model.loss",
    "policy_loss": "algorithm.objective",
}

ray_hooks.register_algorithm()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
