"""A user's env together with all that we work out about it."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, TimeLimit

from rllib_mbmpo.config.privacy import refuse_withheld
from rllib_mbmpo.config.settings import EnvSettings
from rllib_mbmpo.data.episodes import Transitions
from rllib_mbmpo.data.plant import KnownFunctions
from rllib_mbmpo.data.seeds import seeded_globals
from rllib_mbmpo.data.spaces import FlatSpace
from rllib_mbmpo.env.functions import UserFunction, disagreements, find_method, takes
from rllib_mbmpo.env.interrupts import exit_as_error
from rllib_mbmpo.env.making import (
    Creator,
    Env,
    PlainContext,
    SpacesOnly,
    adapted,
    find_creator,
    layers,
)
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.model.prior import Physics

DEFAULT_HORIZON = 1_000
TRIED_ROWS = 37  # Unlikely to be the width of anything.
OLD_GYM = (
    "{} follows the old Gym interface. It must subclass gymnasium.Env, with "
    "reset(self, *, seed=None, options=None) returning (obs, info), and step(self, action) returning "
    "(obs, reward, terminated, truncated, info)."
)


class Simulator:
    """Builds the env and inspects it, without stepping it.

    Attributes:
        obs: The observation's flat form.
        action: The action's flat form.
        horizon: The most steps of an episode.
        horizon_source: Where that number came from.
        reward: The user's reward function, or None if the reward is learned.
        termination: The user's termination function, or None if termination is learned.
        notes: What the user should be told.
        is_instance: Whether the env was given as an object.
        is_lent: Whether that object is the user's own.
    """

    def __init__(
        self,
        settings: EnvSettings,
        creator: Creator | None = None,
        context: Mapping[str, Any] | None = None,
        is_copy: bool = False,
        seed: int | None = None,
        unit_config: Mapping[str, Any] | None = None,
    ) -> None:
        """Builds the env that `settings` describe.

        Args:
            settings: The env or its spaces, and what is known about it.
            creator: Builds it, if its name is known only in another process.
            context: The `env_config`, with RLlib's attributes.
            is_copy: Whether an env instance in `settings` is this process's copy of the user's.
            seed: For the global generators, while the env is being built.
            unit_config: What a fleet's unit adds to `env_config`.
        """
        self.env_config: Any = PlainContext(settings.env_config) if context is None else context
        if unit_config:
            if settings.env is None or isinstance(settings.env, gym.Env):
                raise InputError(
                    "A unit's dict is added to env_config, so env must be a class, a function or an id."
                )
            self.env_config = copy(self.env_config)
            self.env_config.update(unit_config)
        refuse_withheld(self.env_config)
        seeding = nullcontext() if seed is None else seeded_globals(seed)
        with seeding, exit_as_error("The env's constructor"):
            self.env = _checked((creator or creator_of(settings))(self.env_config))
        self.is_instance = self.env is settings.env
        self.is_lent = self.is_instance and not is_copy
        self._is_unit = settings.units is not None
        self._limit, self._adaptations = settings.horizon, ExitStack()
        try:
            self._inspect(settings)
        except BaseException:
            self.close()
            raise
        if not self.is_lent:
            self._adaptations.enter_context(adapted(self.env, self._limit))

    def _inspect(self, settings: EnvSettings) -> None:
        self.obs = FlatSpace(self.env.observation_space, "obs", settings.obs_names)
        self.action = FlatSpace(self.env.action_space, "action", settings.action_names)
        self.check_spaces(settings.observation_space, settings.action_space, "The config")
        self.notes = [
            f"{type(layer).__name__} keeps changing what its numbers mean, so no model can learn them. "
            "Remove it: MB-MPO scales observations and rewards by itself."
            for layer in layers(self.env)
            if isinstance(layer, NormalizeObservation | NormalizeReward)
            and layer.update_running_mean
        ]
        self._untried = {
            "reward": not settings.reward_fn,
            "termination": not settings.termination_fn,
        }
        self.horizon, self.horizon_source = self._find_horizon(settings.horizon)
        flats = (self.obs, self.action, self.obs)
        self.reward = self._function(settings.reward_fn, "reward_fn", "reward", flats, np.float32)
        self.termination = self._function(
            settings.termination_fn, "termination_fn", "done", flats[2:], np.bool_
        )
        self._goal_reward = None if self.reward or self._is_unit else self._find_goal_reward(flats)
        self.reward = self.reward or self._goal_reward
        if settings.dynamics_fn:
            Physics(settings.dynamics_fn)(*(torch.zeros(2, len(s.columns)) for s in flats[:2]))

    def _find_goal_reward(self, flats: tuple[FlatSpace, ...]) -> UserFunction | None:
        if all(column.goal_of is None for column in self.obs.columns):
            return None
        compute, _ = find_method(self.env, "compute_reward", 3)
        if compute is None:
            return None

        def reward(_obs: Any, _action: Any, reached: Any) -> Any:
            return compute(reached["achieved_goal"], reached["desired_goal"], {})

        return UserFunction(reward, "The env's compute_reward()", flats, np.float32, self.in_use)

    def pass_over_failing(self, real: Transitions) -> list[str]:
        """Stops using an env's `reward` or `done` that fails on `real` steps. Returns the warnings.

        Such a method has another purpose, and only shares the name. A goal env's
        `compute_reward` must also give the real rewards, since a wrapper may have changed those.
        """
        steps, notes = real[np.arange(TRIED_ROWS) % len(real)], []
        arguments = {
            "reward": (steps.obs, steps.action, steps.next_obs),
            "termination": (steps.next_obs,),
        }
        for role in [role for role, is_untried in self._untried.items() if is_untried]:
            function, self._untried[role] = getattr(self, role), False
            try:
                function and function.on_rows(*arguments[role])
            except Exception as error:
                setattr(self, role, None)
                notes.append(
                    f"{function.name} fails on a batch of steps, so the {role} is learned instead: "
                    f"{type(error).__name__}: {error}"
                )
        goal = self._goal_reward
        if goal and self.reward is goal and disagreements(goal, None, real):
            self.reward = None
            notes.append(f"{goal.name} does not give the real rewards, so those are learned.")
        return notes

    def check_spaces(self, observation_space: Any, action_space: Any, owner: str) -> None:
        """Refuses spaces of `owner` that are not the env's. None stands for any."""
        for name, given in [
            ("observation_space", observation_space),
            ("action_space", action_space),
        ]:
            if given is not None and given != (own := getattr(self.env, name)):
                raise InputError(f"{owner} has the {name} {given}, but the env has {own}.")

    def in_use(self, horizon: int | None = None) -> AbstractContextManager[None]:
        """Adapts the env for one episode or call. Afterwards the user's instance is as it was."""
        return adapted(self.env, horizon or self._limit)

    @property
    def known(self) -> KnownFunctions:
        """The reward and termination that need not be learned."""
        return KnownFunctions(self.reward, self.termination)

    @property
    def stated_horizon(self) -> int | None:
        """The horizon, unless it is only our default."""
        return None if self.horizon_source == "the default" else self.horizon

    @property
    def has_env(self) -> bool:
        """Whether there is anything to step."""
        return not isinstance(self.env, SpacesOnly)

    def within_space(self, action: Any) -> Any:
        """Brings `action` into the env's present action space, which it may have replaced."""
        space = self.env.action_space
        if space is self.action.space or space.contains(action):
            return action
        narrowed = FlatSpace(space, "action")
        if len(narrowed.columns) == len(self.action.columns):
            if space.contains(action := narrowed.unflatten(self.action.flatten(action), clip=True)):
                return action
        raise InputError(
            f"The env's action_space has changed from {self.action.space} to {space}. Keep one space, "
            "and rule out classes with an action_mask in the observation."
        )

    def no_steps(self) -> Transitions:
        """Returns an empty table of this env's steps."""
        return Transitions.zeros(0, len(self.obs.columns), len(self.action.columns))

    def _find_horizon(self, horizon: int | None) -> tuple[int, str]:
        if horizon is not None:
            return horizon, "the horizon setting"
        stated = [(getattr(e, "_max_episode_steps", None), e) for e in layers(self.env)]
        limits = [
            (limit, "TimeLimit" if isinstance(layer, TimeLimit) else "_max_episode_steps")
            for limit, layer in stated
        ]
        limits.append((getattr(self.env.spec, "max_episode_steps", None), "the env's spec"))
        if known := [(int(n), source) for n, source in limits if n and 0 < n < np.inf]:
            return min(known, key=lambda pair: pair[0])
        if self.has_env:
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
        flats: tuple[FlatSpace, ...],
        dtype: type[np.generic],
    ) -> UserFunction | None:
        if given is not None:
            if not takes(given, len(flats)):
                wanted = "(obs, action, next_obs)" if len(flats) > 1 else "(next_obs)"
                raise InputError(f"{option} must be a function of {wanted}, but is {given!r}.")
            return UserFunction(given, option, flats, dtype)
        if self._is_unit:  # A unit's method may rest on that unit's own constants.
            return None
        found, note = find_method(self.env, method, len(flats))
        if note:
            self.notes.append(f"{note} It is learned instead.")
        label = f"The env's {method}()"
        return UserFunction(found, label, flats, dtype, self.in_use) if found else None

    def close(self) -> None:
        """Releases the env, unless it is the user's own instance."""
        if not self.is_lent:
            with self.in_use(), exit_as_error("The env's close()"):
                self.env.close()
        self._adaptations.close()


def creator_of(settings: EnvSettings) -> Creator:
    """Returns what builds the env of `settings`, or a stand-in for it from their spaces."""
    if settings.env is not None:
        return find_creator(settings.env)
    if settings.observation_space is None or settings.action_space is None:
        raise InputError(
            "No env is set. Give env; or observation_space and action_space, to learn from a log "
            "with max_real_steps=0 or in a loop of your own."
        )
    return partial(_spaces_only, settings.observation_space, settings.action_space)


def _spaces_only(obs: gym.Space[Any], action: gym.Space[Any], _: Mapping[str, Any]) -> SpacesOnly:
    return SpacesOnly(obs, action)


def _checked(env: Any) -> Env:
    inner = getattr(env, "unwrapped", env)
    bases = {base.__name__ for base in (*type(env).__mro__, *type(inner).__mro__)}
    if bases & {"VectorEnv", "VecEnv"}:
        raise InputError(
            f"{type(env).__name__} is a vector env, and MB-MPO needs a single one. Give what builds "
            "one of its envs; num_env_runners steps several side by side."
        )
    if bases & {"MultiAgentEnv", "ParallelEnv", "AECEnv"}:
        raise InputError(
            f"{type(inner).__name__} is a multi-agent env, and MB-MPO trains a single agent. Wrap "
            "it as one gymnasium.Env whose observation and action cover all agents."
        )
    if hasattr(inner, "step") and callable(reset := getattr(inner, "reset", None)):
        # A wrapper may make up for what its inner env lacks, unless it is one of Gymnasium's.
        resets = [e.reset for e in layers(env) if not type(e).__module__.startswith("gymnasium.")]
        named = inspect.signature(next(iter(resets), reset)).parameters
        takes_seed = "seed" in named or any(p.kind is p.VAR_KEYWORD for p in named.values())
        if not (takes_seed and isinstance(env, gym.Env)):
            raise InputError(OLD_GYM.format(type(inner).__name__))
    if not isinstance(env, gym.Env):
        raise InputError(f"The env must be a gymnasium.Env, but is {env!r:.200}.")
    for name in ("observation_space", "action_space"):
        if not isinstance(getattr(env, name, None), gym.Space):
            raise InputError(f"{type(inner).__name__} must set self.{name} to a Gymnasium space.")
    return env


def without_env(
    settings: EnvSettings, obs: FlatSpace, action: FlatSpace, horizon: int | None
) -> EnvSettings:
    """Returns `settings` with the env's spaces and time limit in its place: enough to learn."""
    return replace(
        settings,
        env=None,
        env_config={},
        units=settings.units and {name: {} for name in settings.units},
        observation_space=obs.space,
        action_space=action.space,
        horizon=settings.horizon or horizon,
    )
