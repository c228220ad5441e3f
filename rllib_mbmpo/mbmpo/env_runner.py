"""The env runner. It keeps an env and nothing else: every job brings its weights and seeds."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import ray
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env import INPUT_ENV_SINGLE_SPACES, INPUT_ENV_SPACES
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.env_runner import EnvRunner
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from rllib_mbmpo import ray_hooks
from rllib_mbmpo.algorithm.imagination import ImaginationJob, MetaBatch, imagine_share
from rllib_mbmpo.control.controller import Controller
from rllib_mbmpo.control.exploration import Random
from rllib_mbmpo.data.plant import KnownFunctions
from rllib_mbmpo.env.jobs import Episode, EpisodeJob
from rllib_mbmpo.env.making import Creator
from rllib_mbmpo.env.runners import EpisodeRunner
from rllib_mbmpo.env.simulator import Simulator
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.mbmpo.callbacks import EpisodeCallbacks, OneEnv, RunnersEnv
from rllib_mbmpo.mbmpo.leases import Permit
from rllib_mbmpo.mbmpo.validation import settings_of
from rllib_mbmpo.model.learned_model import LearnedModel
from rllib_mbmpo.state import State

NO_LIMIT = 2**62


def make_simulator(
    creator: Creator,
    config: Any,
    worker_index: int = 0,
    unit_config: Mapping[str, Any] | None = None,
) -> Simulator:
    """Builds the env that `config` describes."""
    context = EnvContext(config.env_config, worker_index, num_workers=config.num_env_runners)
    is_copy = worker_index > 0 or config.get("__owns_env__")
    seed = config.get("__run_seed__")
    return Simulator(
        settings_of(config).environment, creator, context, bool(is_copy), seed, unit_config
    )


class MBMPOEnvRunner(EnvRunner):
    """Collects real episodes, and imagines and adapts for its share of the tasks.

    Attributes:
        incarnation: Differs after a restart, which Ray would not tell us about.
        controller_for: Gives `sample` the meta-policy, with the noise of a seed or without any.
    """

    def __init__(self, *, config: Any, env_creator: Creator, **kwargs: Any) -> None:
        with ray_hooks.seeding_plainly():
            super().__init__(config=config, **kwargs)
        self.incarnation = uuid.uuid4().hex
        self._callbacks = EpisodeCallbacks(self)
        self.controller_for: Callable[[int | None], Controller] | None = None
        self._sampled = MetricsLogger(stats_cls_lookup=config.stats_cls_lookup, root=False)
        self._seeds = np.random.default_rng([config.get("__run_seed__") or 0, self.worker_index])
        self._creator, self._adopted = env_creator, list[Simulator]()
        self.episodes = EpisodeRunner(self._make, settings_of(config), self.worker_index > 0)

    def _make(self, unit_config: Mapping[str, Any]) -> Simulator:
        """Builds the env. That happens on first use, where a failure can be sent to the driver."""
        if self._adopted:
            simulator = self._adopted.pop()
        else:
            simulator = make_simulator(self._creator, self.config, self.worker_index, unit_config)
        self.env, shown = RunnersEnv(simulator.env), OneEnv(simulator.env)
        self._callbacks.call("environment_created", env=shown, env_context=simulator.env_config)
        return simulator

    def make_env(self) -> None:
        """Builds the env anew from `self.config`, as a curriculum does after changing that."""
        was_open, config = self.episodes.is_open, self.config
        if isinstance(self.config.env, gym.Env):
            raise InputError(
                "make_env() cannot build an env instance again. Give a class or a function."
            )
        self.episodes.close()
        self.episodes.open().check_spaces(config.observation_space, config.action_space, "The run")
        if not was_open:  # This env was built only to be described; remote runners step their own.
            self.episodes.release()

    @property
    def simulator(self) -> Simulator:
        """What is known about the env."""
        return self.episodes.simulator

    def adopt(self, simulator: Simulator) -> None:
        """Takes `simulator` as its first env."""
        if self.config.units:  # The open env may belong to any unit.
            simulator.close()
        else:
            self._adopted.append(simulator)
        self.prepare()

    def prepare(self, _: None = None) -> bool:
        """Builds the env now."""
        return self.episodes.open() is not None

    def release(self, _: None = None) -> bool:
        """Closes the env until the next episode."""
        self.episodes.release()
        return True

    def run(self, job: EpisodeJob, leases: Sequence[str] = ()) -> tuple[Episode, Any]:
        """Runs one real episode while `leases` hold. Returns it, and what the callbacks logged."""
        try:
            observer = self._callbacks.observe if self._callbacks.are_any else None
            episode = self.episodes.run(job, observer, Permit(leases))
        except SystemExit:  # This process has been told to end.
            self.episodes.close()
            raise
        return episode, self.metrics.reduce()

    def sample(
        self,
        *,
        num_timesteps: int | None = None,
        num_episodes: int | None = None,
        explore: bool | None = None,
        random_actions: bool = False,
        force_reset: bool = False,
    ) -> list[SingleAgentEpisode]:
        """Runs whole episodes with the meta-policy, by default one, for a custom evaluation.

        These episodes are not stored. The arguments are RLlib's, and every episode begins with a reset.
        """
        if self.controller_for is None:
            raise InputError("A remote runner has the policy only in a custom_evaluation_function.")
        episodes: list[SingleAgentEpisode] = []
        while len(episodes) < (num_episodes or 1) or sum(map(len, episodes)) < (num_timesteps or 0):
            seed = int(self._seeds.integers(2**31))
            controller = self.controller_for(seed if explore else None)
            if random_actions:
                controller = Controller(controller.window, Random(controller.window, seed))
            job = EpisodeJob(seed, NO_LIMIT, controller)
            self.episodes.run(job, self._callbacks.observe).check()
            episodes.append(episode := self._callbacks.episode)
            for name, value in (("return", episode.get_return()), ("len", len(episode))):
                for how in ("mean", "min", "max"):
                    self._sampled.log_value(f"episode_{name}_{how}", value, reduce=how)
            self._sampled.log_value("num_episodes", 1, reduce="sum")
            self._sampled.log_value("num_env_steps_sampled", len(episode), reduce="sum")
        return episodes

    def get_metrics(self) -> Any:
        """Returns what `sample` and the callbacks have logged since the last call."""
        return self.metrics.reduce() | self._sampled.reduce()

    def take_state(self, state: State) -> bool:
        """Lets `sample` act with the meta-policy of `state`."""
        self.controller_for = partial(state.controller, None)
        return True

    def imagine(
        self, job: ImaginationJob, shared: ray.ObjectRef[LearnedModel], are_used: Sequence[bool]
    ) -> MetaBatch:
        """Imagines the job's rollouts, with the reward and termination functions of this runner's env."""
        model = ray.get(shared)
        choices = zip(self.simulator.known, model.known, are_used, strict=True)
        known = KnownFunctions._make(own if is_used else sent for own, sent, is_used in choices)
        return imagine_share(job, replace(model, known=known))

    def get_spaces(self) -> dict[str, Any]:
        """Returns the spaces that the driver found, under the keys that RLlib looks for."""
        spaces = (self.config.observation_space, self.config.action_space)
        return dict.fromkeys([INPUT_ENV_SPACES, INPUT_ENV_SINGLE_SPACES, DEFAULT_MODULE_ID], spaces)

    def get_state(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Returns nothing: a runner has no state to lose."""
        return {}

    def set_state(self, state: dict[str, Any]) -> None:
        """Takes nothing, so RLlib's own syncing cannot leave stale weights here."""

    def assert_healthy(self) -> None:
        """Does nothing: a runner that answers is healthy. `prepare` tries out its env."""

    def stop(self) -> None:
        """Closes the env."""
        self.episodes.close()
