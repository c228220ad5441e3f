"""What an env needs changed while we use it. Every change is undone afterwards."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import gymnasium as gym
from gymnasium.wrappers import TimeLimit

from rllib_mbmpo.env.making import Env, layers


@contextmanager
def adapted(env: Env, horizon: int | None) -> Iterator[None]:
    """Moves the time limit to `horizon`, and lets 2023 wrappers read the inner env's attributes."""
    with ExitStack() as undo:
        for layer in layers(env):
            kind: type = type(layer)
            if horizon is not None and isinstance(layer, TimeLimit):
                undo.callback(setattr, layer, "_max_episode_steps", layer._max_episode_steps)
                layer._max_episode_steps = horizon
            is_users = isinstance(layer, gym.Wrapper) and not kind.__module__.startswith(
                "gymnasium."
            )
            if is_users and not hasattr(kind, "__getattr__"):
                undo.callback(setattr, layer, "__class__", kind)
                layer.__class__ = _forwarding(kind)
        yield


@cache
def _forwarding(kind: type) -> type:
    """Returns a subclass that forwards attributes, as every wrapper did before Gymnasium 1.0."""

    def from_inner(wrapper: gym.Wrapper[Any, Any, Any, Any], name: str) -> Any:
        if name.startswith("_") or name == "env":
            raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")
        return wrapper.env.get_wrapper_attr(name)

    def set_wrapper_attr(wrapper: Any, name: str, value: Any, **options: Any) -> Any:
        """Gymnasium's would find the name on the wrapper, and so never reach the inner env."""
        forwarding, wrapper.__class__ = type(wrapper), kind
        try:
            return wrapper.set_wrapper_attr(name, value, **options)
        finally:
            wrapper.__class__ = forwarding

    methods = {"__getattr__": from_inner, "set_wrapper_attr": set_wrapper_attr}
    return type(kind.__name__, (kind,), methods)
