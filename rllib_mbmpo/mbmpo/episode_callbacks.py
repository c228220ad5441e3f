"""Shows real episodes to the user's callbacks, in the forms that RLlib has today and had in 2023."""

from __future__ import annotations

import inspect
from copy import deepcopy
from typing import Any

from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils import force_list

from rllib_mbmpo.env.episodes import Step
from rllib_mbmpo.mbmpo.one_env import OneEnv

EVENTS = ("episode_created", "episode_start", "episode_step", "episode_end", "sample_end")


class MirroredEpisode(SingleAgentEpisode):
    """RLlib's episode, with what callbacks of 2023 used of theirs."""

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
