"""Keeps one env for episode after episode, in whichever process."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from rllib_mbmpo.core.settings import Settings
from rllib_mbmpo.env import interrupts
from rllib_mbmpo.env.episodes import Step, run_episode
from rllib_mbmpo.env.jobs import Episode, EpisodeJob
from rllib_mbmpo.env.simulator import Simulator
from rllib_mbmpo.env.watchdog import Watchdog


class EpisodeRunner:
    """Builds its env on first use, times its calls, and replaces it after a failure if asked to."""

    def __init__(
        self, make: Callable[[], Simulator], settings: Settings, expendable: bool = False
    ) -> None:
        """`expendable` says whether this process may be ended to get out of a hung call."""
        self._make, self._settings, self._expendable = make, settings, expendable
        self.built: Simulator | None = None
        self.is_open = self._has_failed = False
        self._paused: tuple[int, int] | None = None

    @property
    def simulator(self) -> Simulator:
        """What is known about the env. That still holds while the env is closed."""
        return self.built or self.open()

    def open(self) -> Simulator:
        """Builds the env, unless one is open."""
        if self.built is None or not self.is_open:
            self.built, self.is_open = self._make(), True
        return self.built

    def run(
        self,
        job: EpisodeJob,
        observer: Callable[[Step], None] | None = None,
        permit: Callable[[], None] = interrupts.check,
    ) -> Episode:
        """Runs one real episode, as `run_episode` does. Raises if the env cannot be built."""
        if job.start and self._paused != (job.seed, job.start.step):  # It is another env by now.
            return Episode(self.simulator.no_steps())
        self._paused = None
        if self._has_failed and self._settings.restart_failed_sub_environments:
            with suppress(Exception):  # It has failed once already, and that error is reported.
                self.close()
        watchdog = Watchdog(self._settings.sample_timeout_s, self._expendable)
        episode = run_episode(self.open(), job, watchdog, observer, permit)
        self._has_failed = episode.error is not None
        self._paused = episode.paused_at and (job.seed, episode.paused_at.step)
        return episode

    def release(self) -> None:
        """Closes the env for now, to free its connection. An instance could not be built again."""
        if self.built is not None and not self.built.is_instance:
            self.close()

    def close(self) -> None:
        """Closes the env. The next episode builds a new one."""
        if self.built is not None and self.is_open:
            self.is_open, self._paused = False, None
            self.built.close()
