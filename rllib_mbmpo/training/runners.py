"""Where episodes and imagination run: the interface, and its form without Ray."""

from __future__ import annotations

import traceback
from typing import Protocol

from rllib_mbmpo.dynamics.model import LearnedModel
from rllib_mbmpo.env.jobs import Episode, EpisodeJob
from rllib_mbmpo.env.runner import EpisodeRunner
from rllib_mbmpo.env.simulator import Simulator
from rllib_mbmpo.maml.imagination import ImaginationJob, MetaBatch, imagine_share
from rllib_mbmpo.training.counters import Counters


class Runners(Protocol):
    """Somewhere to run jobs. Each job brings its weights and seeds."""

    @property
    def simulator(self) -> Simulator:
        """What is known about their env."""

    @property
    def built(self) -> Simulator | None:
        """The same, or None if no env has been needed so far."""

    def available(self) -> int:
        """Returns how many episodes can run side by side now; at least 1."""

    def run_episodes(self, jobs: list[EpisodeJob]) -> list[Episode | None]:
        """Runs that many jobs or fewer. None stands for one whose runner was lost."""

    def imagine(self, job: ImaginationJob, model: LearnedModel) -> MetaBatch:
        """Does one meta-step's sampling."""

    def count_faults(self, counters: Counters) -> None:
        """Adds the losses since the last call to `counters`."""

    def prepare(self) -> None:
        """Opens their envs."""

    def release(self) -> None:
        """Closes those that can be built again. The next episode does that."""

    def close(self) -> None:
        """Closes their envs."""


class LocalRunners:
    """Runs every job in this process."""

    def __init__(self, runner: EpisodeRunner) -> None:
        self._runner = runner

    @property
    def simulator(self) -> Simulator:
        """What is known about the env."""
        return self._runner.simulator

    @property
    def built(self) -> Simulator | None:
        """The same, if it has been built."""
        return self._runner.built

    def available(self) -> int:
        """There is one env."""
        return 1

    def run_episodes(self, jobs: list[EpisodeJob]) -> list[Episode | None]:
        """Runs the job."""
        try:
            return [self._runner.run(job) for job in jobs]
        except Exception:  # The env could not be built again, so it took no step.
            return [Episode(self.simulator.no_steps(), error=traceback.format_exc())]

    def imagine(self, job: ImaginationJob, model: LearnedModel) -> MetaBatch:
        """Does all tasks at once."""
        return MetaBatch.join([imagine_share(job, model)])

    def count_faults(self, counters: Counters) -> None:
        """Adds nothing: this process cannot be lost and go on."""

    def prepare(self) -> None:
        """Opens the env."""
        self._runner.open()

    def release(self) -> None:
        """Closes the env, if it can be built again."""
        self._runner.release()

    def close(self) -> None:
        """Closes the env."""
        self._runner.close()
