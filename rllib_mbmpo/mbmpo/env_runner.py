"""The env runner. It keeps an env and nothing else: every call brings its weights and seeds."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import ray
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env import INPUT_ENV_SINGLE_SPACES, INPUT_ENV_SPACES
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.env_runner import EnvRunner
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils import force_list

from rllib_mbmpo.dynamics.model import LearnedModel
from rllib_mbmpo.env.episodes import Step
from rllib_mbmpo.env.jobs import Episode, EpisodeJob
from rllib_mbmpo.env.making import Creator
from rllib_mbmpo.env.runner import EpisodeRunner
from rllib_mbmpo.env.simulator import Simulator
from rllib_mbmpo.maml.imagination import ImaginationJob, MetaBatch, imagine_and_adapt
from rllib_mbmpo.mbmpo.leases import Permit
from rllib_mbmpo.mbmpo.validation import settings_of

EPISODE_EVENTS = ("episode_created", "episode_start", "episode_step", "episode_end", "sample_end")


def make_simulator(creator: Creator, config: Any, worker_index: int = 0) -> Simulator:
    """Builds the env that `config` describes."""
    context = EnvContext(config.env_config, worker_index, num_workers=config.num_env_runners)
    is_copy = worker_index > 0 or config.get("__owns_env__")
    seed = config.get("__run_seed__")
    return Simulator(settings_of(config).environment, creator, context, bool(is_copy), seed)


class MBMPOEnvRunner(EnvRunner):
    """Collects real episodes, and imagines and adapts for its share of the tasks.

    Attributes:
        incarnation: Differs after a restart, which Ray would not tell us about.
    """

    def __init__(self, *, config: Any, env_creator: Creator, **kwargs: Any) -> None:
        super().__init__(config=config, **kwargs)
        self.incarnation = uuid.uuid4().hex
        self._callbacks = [kind() for kind in force_list(config.callbacks_class)]
        self._is_observed = any(type(c) is not RLlibCallback for c in self._callbacks) or any(
            getattr(config, f"callbacks_on_{event}") for event in EPISODE_EVENTS
        )
        self._creator, self._adopted = env_creator, list[Simulator]()
        self.episodes = EpisodeRunner(self._make, settings_of(config), self.worker_index > 0)

    def _make(self) -> Simulator:
        """Builds the env. That happens on first use, where a failure can be sent to the driver."""
        if self._adopted:
            simulator = self._adopted.pop()
        else:
            simulator = make_simulator(self._creator, self.config, self.worker_index)
        self.env = simulator.env
        self._call_back("environment_created", env=self.env, env_context=simulator.env_config)
        return simulator

    @property
    def simulator(self) -> Simulator:
        """What is known about the env."""
        return self.episodes.simulator

    def adopt(self, simulator: Simulator) -> None:
        """Takes `simulator` as its first env."""
        self._adopted.append(simulator)
        self.prepare()

    def prepare(self, _: None = None) -> bool:
        """Builds the env now."""
        return self.episodes.open() is not None

    def release(self, _: None = None) -> bool:
        """Closes the env until the next episode."""
        self.episodes.release()
        return True

    def _call_back(self, event: str, **arguments: Any) -> None:
        make_callback(
            f"on_{event}",
            self._callbacks,
            getattr(self.config, f"callbacks_on_{event}"),
            kwargs={"env_runner": self, "metrics_logger": self.metrics, **arguments},
        )

    def sample(self, job: EpisodeJob, leases: Sequence[str] = ()) -> tuple[Episode, Any]:
        """Runs one real episode while `leases` hold. Returns it, and what the callbacks logged."""
        try:
            observer = self._observe if self._is_observed else None
            episode = self.episodes.run(job, observer, Permit(leases))
        except SystemExit:  # This process has been told to end.
            self.episodes.close()
            raise
        return episode, self.metrics.reduce()

    def _observe(self, step: Step) -> None:
        """Mirrors the episode in RLlib's own type, for the user's callbacks."""
        where = {"env": self.env, "env_index": 0, "rl_module": None}
        if step.action is None:
            spaces = self.simulator.obs.space, self.simulator.action.space
            self._episode = SingleAgentEpisode(observation_space=spaces[0], action_space=spaces[1])
            self._call_back("episode_created", episode=self._episode, **where)
            self._episode.add_env_reset(step.obs, step.info)
            self._call_back("episode_start", episode=self._episode, **where)
            return
        ends = {"terminated": step.terminated, "truncated": step.truncated}
        self._episode.add_env_step(step.obs, step.action, step.reward, step.info, **ends)
        self._call_back("episode_step", episode=self._episode, **where)
        if self._episode.is_done:
            self._call_back("episode_end", episode=self._episode, prev_episode_chunks=[], **where)
            self._call_back("sample_end", samples=[self._episode])

    def imagine(self, job: ImaginationJob, shared: ray.ObjectRef[LearnedModel]) -> MetaBatch:
        """Does one meta-step's sampling for the job's tasks, with this env's own functions."""
        return imagine_and_adapt(job, replace(ray.get(shared), known=self.simulator.known))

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
        """Passes: answering is all that a runner needs to do. `prepare` tries its env."""

    def stop(self) -> None:
        """Closes the env."""
        self.episodes.close()
