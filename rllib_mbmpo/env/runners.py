"""Where episodes and imagination run: the interface, and its form without Ray."""

import traceback
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Protocol

from rllib_mbmpo.algorithm.imagination import ImaginationJob, MetaBatch
from rllib_mbmpo.config.settings import Settings
from rllib_mbmpo.env import interrupts
from rllib_mbmpo.env.episodes import Step, run_episode
from rllib_mbmpo.env.interrupts import Watchdog
from rllib_mbmpo.env.jobs import Episode, EpisodeJob
from rllib_mbmpo.env.simulator import Simulator
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.learning import imagine_here
from rllib_mbmpo.model.learned_model import LearnedModel


class EpisodeRunner:
    """The `Runners` of one process and one env.

    It builds that env on first use, times its calls, and replaces it after a failure if asked to.
    """

    def __init__(
        self,
        make: Callable[[Mapping[str, Any]], Simulator],
        settings: Settings,
        expendable: bool = False,
    ) -> None:
        """Builds nothing yet.

        Args:
            make: Builds the env, given what a unit adds to `env_config`.
            settings: The run's settings.
            expendable: Whether this process may be ended to get out of a hung call.
        """
        self._make, self._settings, self._expendable = make, settings, expendable
        self.built: Simulator | None = None
        self.faults = Counter[str]()
        self.is_open = self._has_failed = False
        self._paused: tuple[int, int] | None = None
        self._unit: str | None = None

    @property
    def simulator(self) -> Simulator:
        """The env's spaces and known functions, which stay available while the env is closed."""
        return self.built or self.open()

    def open(self) -> Simulator:
        """Builds the env, unless one is open."""
        if self.built is not None and self.is_open:
            return self.built
        *spare, last = (self._settings.environment.units or {"": {}}).items()
        for unit, config in spare:  # Any unit of a fleet will do, and some may be down.
            with suppress(Exception):
                return self._open(unit, config)
        return self._open(*last)

    def _open(self, unit: str, config: Mapping[str, Any]) -> Simulator:
        if self.built is None or not self.is_open or unit != self._unit:
            self.close()
            former, self.built = self.built, self._make(config)
            self.is_open, self._unit = True, unit
            if former and unit:
                try:
                    self.built.check_spaces(former.obs.space, former.action.space, "The fleet")
                except InputError:
                    self.close()
                    self.built = former
                    raise
        return self.built

    def run(
        self,
        job: EpisodeJob,
        observer: Callable[[Step], None] | None = None,
        permit: Callable[[], None] = interrupts.check,
    ) -> Episode:
        """Runs one real episode, as `run_episode` does. Raises if the env cannot be built."""
        if job.start and self._paused != (job.seed, job.start.step):  # The env has been reset.
            return Episode(self.simulator.no_steps())
        self._paused = None
        if self._has_failed and (self._settings.restart_failed_sub_environments or job.unit):
            with suppress(Exception):  # The env has failed already, and that error is reported.
                self.close()
        watchdog = Watchdog(self._settings.sample_timeout_s, self._expendable)
        simulator = self._open(job.unit, job.unit_config or {}) if job.unit else self.open()
        episode = run_episode(simulator, job, watchdog, observer, permit)
        self._has_failed = episode.error is not None
        self._paused = episode.paused_at and (job.seed, episode.paused_at.step)
        return episode

    def available(self) -> int:
        """Returns 1, since there is one env."""
        return 1

    def run_episodes(self, jobs: list[EpisodeJob]) -> list[Episode | None]:
        """Runs the job."""
        try:
            return [self.run(job) for job in jobs]
        except Exception:  # The env could not be built again, so it took no step.
            return [Episode(self.simulator.no_steps(), error=traceback.format_exc())]

    def imagine(self, job: ImaginationJob, model: LearnedModel) -> MetaBatch:
        """Imagines one meta-step's rollouts in this process."""
        interrupts.check()
        return imagine_here(job, model)

    def release(self) -> None:
        """Closes the env for now, to free its connection. An instance could not be built again."""
        if self.built is not None and not self.built.is_instance:
            self.close()

    def close(self) -> None:
        """Closes the env. The next episode builds a new one."""
        if self.built is not None and self.is_open:
            self.is_open, self._paused = False, None
            self.built.close()


class Runners(Protocol):
    """Somewhere to run jobs. Each job brings its weights and seeds.

    Attributes:
        faults: Counts the lost runners and redone jobs that no result has reported yet.
    """

    faults: Counter[str]

    @property
    def simulator(self) -> Simulator:
        """What is known about the runners' env."""

    @property
    def built(self) -> Simulator | None:
        """The simulator, or None if no env has been needed so far."""

    def available(self) -> int:
        """Returns how many episodes can run side by side now; at least 1."""

    def run_episodes(self, jobs: list[EpisodeJob]) -> list[Episode | None]:
        """Runs at most `available()` jobs. A job whose runner was lost gives None."""

    def imagine(self, job: ImaginationJob, model: LearnedModel) -> MetaBatch:
        """Imagines one meta-step's rollouts."""

    def open(self) -> object:
        """Builds the runners' envs."""

    def release(self) -> None:
        """Closes the envs that can be built again. The next episode rebuilds its env."""

    def close(self) -> None:
        """Closes the runners' envs."""
