"""Shows the env and its episodes to the user's callbacks, in RLlib's forms of today and of 2023."""

import inspect
from copy import deepcopy
from operator import itemgetter
from typing import Any

import gymnasium as gym
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils import force_list

from rllib_mbmpo.env.episodes import Step

EVENTS = ("episode_created", "episode_start", "episode_step", "episode_end", "sample_end")


class OneEnv(gym.Wrapper[Any, Any, Any, Any]):
    """Shows one env to callbacks as a vector env of size 1. Other attributes are the env's own."""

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


class MirroredEpisode(SingleAgentEpisode):
    """RLlib's episode, with the attributes that callbacks of 2023 used."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.custom_metrics: dict[str, float] = {}
        self.hist_data: dict[str, list[Any]] = {}

    user_data = property(lambda self: self.custom_data)
    episode_id = property(lambda self: self.id_)
    length = property(lambda self: len(self))
    total_reward = property(lambda self: self.get_return())

    def last_observation_for(self, _: Any = None) -> Any:
        """Returns the newest observation."""
        return self.get_observations(-1)

    last_raw_obs_for = last_observation_for

    def last_info_for(self, _: Any = None) -> Any:
        """Returns the newest info."""
        return self.get_infos(-1)

    def last_action_for(self, _: Any = None) -> Any:
        """Returns the newest action."""
        return self.get_actions(-1)


class EpisodeCallbacks:
    """A runner's callbacks.

    Attributes:
        episode: The latest one that `observe` has seen.
    """

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._objects = [kind() for kind in force_list(runner.config.callbacks_class)]
        self.episode = MirroredEpisode()

    @property
    def are_any(self) -> bool:
        """Whether there is anyone to show an episode to."""
        functions = (getattr(self._runner.config, f"callbacks_on_{event}") for event in EVENTS)
        return any(type(c) is not RLlibCallback for c in self._objects) or any(functions)

    def call(self, event: str, **arguments: Any) -> None:
        """Calls `on_<event>`. An argument of 2023 goes only to a method that names it."""
        runner, name = self._runner, f"on_{event}"
        arguments |= {"env_runner": runner, "metrics_logger": runner.metrics}
        former = {"worker": runner, "base_env": runner.env, "policies": {}}
        for callback in self._objects:
            named = inspect.signature(getattr(callback, name)).parameters
            is_closed = all(p.kind is not p.VAR_KEYWORD for p in named.values())
            own = {k: v for k, v in arguments.items() if k in named or not is_closed}
            make_callback(
                name, [callback], kwargs=own | {k: v for k, v in former.items() if k in named}
            )
        make_callback(name, None, getattr(runner.config, f"callbacks_{name}"), kwargs=arguments)

    def observe(self, step: Step) -> None:
        """Mirrors one step, or the reset. The env may reuse its arrays, so they are copied."""
        env = OneEnv(self._runner.env.env)
        where = {"env": env, "env_index": 0, "rl_module": None}
        obs, info = deepcopy(step.obs), {k: _copied(v) for k, v in dict(step.info or {}).items()}
        if step.action is None:
            spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
            self.episode = MirroredEpisode(**spaces)
            self.call("episode_created", episode=self.episode, **where)
            self.episode.add_env_reset(obs, info)
            self.call("episode_start", episode=self.episode, **where)
            return
        ends = {"terminated": step.terminated, "truncated": step.truncated}
        self.episode.add_env_step(obs, step.action, step.reward, info, **ends)
        self.call("episode_step", episode=self.episode, **where)
        if self.episode.is_done:
            self.call("episode_end", episode=self.episode, prev_episode_chunks=[], **where)
            self.call("sample_end", samples=[self.episode])
            self._log_former_metrics()

    def _log_former_metrics(self) -> None:
        metrics = self._runner.metrics
        for name, value in self.episode.custom_metrics.items():
            for how in ("mean", "min", "max"):
                metrics.log_value(("custom_metrics", f"{name}_{how}"), float(value), reduce=how)
        for name, values in self.episode.hist_data.items():
            for value in values:
                metrics.log_value(("hist_stats", name), value, reduce="item_series")


def _copied(value: Any) -> Any:
    """Copies an array. An info may also hold things that cannot be copied."""
    return value.copy() if hasattr(value, "shape") and hasattr(value, "copy") else value
