"""A user's env together with all that we work out about it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.wrappers import TimeLimit

from rllib_mbmpo.env.functions import UserFunction, find_method, takes
from rllib_mbmpo.env.making import Creator, Env, SpacesOnly, forward_attributes, layers
from rllib_mbmpo.env.spaces import Codec
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.imagination import Rules
from rllib_mbmpo.trajectories import Transitions

DEFAULT_HORIZON = 1_000


class Simulator:
    """Builds the env and inspects it, without stepping it.

    Attributes:
        obs: The observation's flat form.
        action: The action's flat form.
        horizon: The most steps of an episode.
        horizon_source: Where that number came from.
        reward: The user's reward function, or None if the reward is learned.
        termination: The same for termination.
        notes: What the user should be told.
    """

    def __init__(
        self,
        creator: Creator,
        env_config: Mapping[str, Any],
        horizon: int | None = None,
        reward_fn: Callable[..., Any] | None = None,
        termination_fn: Callable[..., Any] | None = None,
    ) -> None:
        self.env_config = env_config
        self.env = _checked(creator(env_config))
        self.obs = Codec(self.env.observation_space, "obs")
        self.action = Codec(self.env.action_space, "action")
        self.notes: list[str] = []
        self.horizon, self.horizon_source = self._find_horizon(horizon)
        codecs = (self.obs, self.action, self.obs)
        self.reward = self._function(reward_fn, "reward_fn", "reward", codecs, np.float32)
        self.termination = self._function(
            termination_fn, "termination_fn", "done", codecs[2:], np.bool_
        )
        forward_attributes(self.env)

    @property
    def rules(self) -> Rules:
        """The known reward and termination, as imagination takes them."""
        return Rules(self.reward, self.termination)

    def no_steps(self) -> Transitions:
        """Returns an empty table of this env's steps."""
        return Transitions.zeros(0, len(self.obs.columns), len(self.action.columns))

    def _find_horizon(self, horizon: int | None) -> tuple[int, str]:
        time_limits = [layer for layer in layers(self.env) if isinstance(layer, TimeLimit)]
        if horizon is not None:
            for layer in time_limits:
                layer._max_episode_steps = horizon
            return horizon, "the horizon setting"
        stated = [(getattr(e, "_max_episode_steps", None), e) for e in layers(self.env)]
        limits = [
            (limit, "TimeLimit" if layer in time_limits else "_max_episode_steps")
            for limit, layer in stated
        ]
        limits.append((getattr(self.env.spec, "max_episode_steps", None), "the env's spec"))
        if known := [(int(n), source) for n, source in limits if n and 0 < n < np.inf]:
            return min(known, key=lambda pair: pair[0])
        if not isinstance(self.env, SpacesOnly):
            self.notes.append(
                f"The env states no episode limit, so episodes are cut after {DEFAULT_HORIZON:,} "
                "steps. Set `horizon` to choose another."
            )
        return DEFAULT_HORIZON, "the default"

    def _function(
        self,
        given: Callable[..., Any] | None,
        option: str,
        method: str,
        codecs: tuple[Codec, ...],
        dtype: type[np.generic],
    ) -> UserFunction | None:
        if given is not None:
            if not callable(given) or not takes(given, len(codecs)):
                wanted = "(obs, action, next_obs)" if len(codecs) > 1 else "(next_obs)"
                raise InputError(f"{option} must be a function of {wanted}, but is {given!r}.")
            return UserFunction(given, option, codecs, dtype)
        found, note = find_method(self.env, method, len(codecs))
        if note:
            self.notes.append(f"{note} It is learned instead.")
        return UserFunction(found, f"The env's {method}()", codecs, dtype) if found else None

    def close(self) -> None:
        """Releases the env."""
        self.env.close()


def _checked(env: Any) -> Env:
    inner = getattr(env, "unwrapped", env)
    bases = {base.__name__ for base in type(inner).__mro__}
    if bases & {"MultiAgentEnv", "ParallelEnv", "AECEnv"}:
        raise InputError(
            f"{type(inner).__name__} is a multi-agent env, and MB-MPO trains a single agent. Wrap "
            "it as one gymnasium.Env whose observation and action cover all agents."
        )
    if not isinstance(env, gym.Env):
        raise InputError(f"The env must be a gymnasium.Env, but is {env!r:.200}.")
    for name in ("observation_space", "action_space"):
        if not isinstance(getattr(env, name, None), gym.Space):
            raise InputError(f"{type(inner).__name__} must set self.{name} to a Gymnasium space.")
    return env
