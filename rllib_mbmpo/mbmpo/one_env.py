"""Shows the user's env both as itself and as a vector of one, which is what RLlib's runners have."""

from operator import itemgetter
from typing import Any

import gymnasium as gym


class OneEnv(gym.Wrapper[Any, Any, Any, Any]):
    """Passes all else on to the env."""

    num_envs = 1

    @property
    def envs(self) -> list[gym.Env[Any, Any]]:
        """The env, in a list."""
        return [self.env]

    def get_sub_environments(self) -> list[gym.Env[Any, Any]]:
        """The 2023 form of `envs`."""
        return self.envs

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any]:
        """Calls a method of the env, or reads an attribute."""
        found = self.env.get_wrapper_attr(name)
        return (found(*args, **kwargs) if callable(found) else found,)

    get_attr = call

    def set_attr(self, name: str, values: Any) -> None:
        """Sets an attribute of the env, given one value or a list of one."""
        self.env.set_wrapper_attr(name, values[0] if isinstance(values, list | tuple) else values)

    def __getattr__(self, name: str) -> Any:
        if name == "env":
            raise AttributeError(name)
        return getattr(self.env, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_own = name == "env" or name in vars(self) or "_cached_spec" not in vars(self)
        (super().__setattr__ if is_own else self.env.__setattr__)(name, value)


class RunnersEnv(OneEnv):
    """A runner's `env`. RLlib's scripts look for `envs` in its `unwrapped` too."""

    @property
    def unwrapped(self) -> Any:
        """A stand-in for the innermost env."""
        return _Unwrapped(self.env)


class _Unwrapped:
    """Stands for the innermost env, even to `isinstance`, and adds `envs` without changing it."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        vars(self)["_outer"] = env

    __class__ = property(lambda self: type(self._outer.unwrapped))

    def __getattr__(self, name: str) -> Any:
        inner = self._outer.unwrapped
        vector = {"envs": [self._outer], "num_envs": 1}
        return getattr(inner, name, vector[name]) if name in vector else getattr(inner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._outer.unwrapped, name, value)

    def __eq__(self, other: object) -> bool:
        return bool(other == self._outer.unwrapped)

    def __hash__(self) -> int:
        return hash(self._outer.unwrapped)

    def __repr__(self) -> str:
        return repr(self._outer.unwrapped)

    def __reduce_ex__(self, protocol: object) -> Any:
        return itemgetter(0), ([self._outer.unwrapped],)
