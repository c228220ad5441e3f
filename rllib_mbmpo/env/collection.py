"""Decides which real episodes to run, within the cap, and what becomes of one that fails."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from rllib_mbmpo.control.blending import Blending
from rllib_mbmpo.control.limits import violated
from rllib_mbmpo.data.progress import Score
from rllib_mbmpo.data.seeds import Purpose, derive_seed
from rllib_mbmpo.env import interrupts
from rllib_mbmpo.env.jobs import Episode, EpisodeJob, recover, write_episode
from rllib_mbmpo.env.recorder import Journal, Recorder
from rllib_mbmpo.env.runners import Runners
from rllib_mbmpo.errors import InputError, TrainingError, warn
from rllib_mbmpo.holdings import Holdings

LEAST_SHARE = 0.25


class Collector:
    """Takes real steps for a run, within its `max_real_steps`.

    Attributes:
        is_stepping: Whether the journal may hold steps that the ledger still lacks.
        paused_at: The steps so far of an episode that is waiting for a round of learning, or 0.
        down_units: The fleet's units that have failed in the present collection.
    """

    def __init__(self, held: Holdings, journal: Journal, recorder: Recorder) -> None:
        self._held, self._journal, self._recorder = held, journal, recorder
        self._failures_in_a_row = self._losses_in_a_row = 0
        self.is_stepping, self.paused_at, self.down_units = False, 0, list[str]()

    def collect(self, runners: Runners) -> Iterator[float]:
        """Adds whole episodes to the buffer until there are `train_batch_size` new steps.

        A round starts only as many episodes as are sure to be needed. So less than one horizon is
        collected beyond the target, nothing is thrown away, and the runner count changes nothing.

        Yields:
            Whenever it is time to learn: the share of a whole update that the new steps are worth.
        """
        held, dataset, self.down_units = self._held, self._held.ledger.dataset, []
        fitted, learned_at = held.state.dynamics.findings.fitted_rows, None
        has_new_log = dataset.rows.logs.last_size > fitted  # A new log replaces this collection.
        goal = 0 if has_new_log else fitted + held.settings.train_batch_size
        while (missing := min(goal - len(dataset), held.budget)) > 0:
            horizon, every = _horizon(runners), held.values().learn_every
            dataset.check_room(int(missing))
            jobs: list[EpisodeJob] = []
            # A runner keeps its paused env, so episodes that may pause run one at a time.
            while len(jobs) * horizon < (1 if _pause(every, horizon) else missing):
                jobs.append(job := self._training_job(jobs, horizon, every))
            episodes = self._run(runners, jobs)
            while 0 in episodes and (position := episodes[0].paused_at):
                self.paused_at = position.step
                yield 1.0
                every, learned_at = held.values().learn_every, len(dataset)
                left = int(min(horizon - position.step, held.budget))
                last = position.driver.controller
                baseline = last.rule.baseline if last and isinstance(last.rule, Blending) else None
                controller = held.state.explorer(
                    held.ledger, held.settings, job.number, job.unit, baseline
                )
                job = replace(
                    job, max_steps=left, controller=controller, pause_after=_pause(every, left)
                )
                episodes = self._run(runners, [replace(job, start=position)])
        self.paused_at = 0
        if learned_at is None:
            yield 1.0
        elif new_steps := len(dataset) - learned_at:
            yield min(1.0, max(LEAST_SHARE, new_steps / every))

    def _training_job(self, planned: list[EpisodeJob], horizon: int, every: int) -> EpisodeJob:
        held, unit = self._held, self._next_unit(planned)
        number = held.ledger.account.episodes_started + len(planned)
        allowance = int(min(horizon, held.budget - len(planned) * horizon))
        controller = held.state.explorer(
            held.ledger, held.settings, number, unit, held.real_baseline()
        )
        job = EpisodeJob(
            derive_seed(held.settings.seed, Purpose.EPISODE, number), allowance, controller
        )
        return self._on(unit, replace(job, number=number, pause_after=_pause(every, allowance)))

    def _units(self) -> list[str]:
        """Returns the units that can take steps. Outside a fleet, that is ""."""
        units = self._held.settings.environment.units
        if units == {}:
            raise InputError("units is empty, so there is nothing to step. Name a unit there.")
        return [name for name in units or [""] if name not in self.down_units]

    def _next_unit(self, planned: list[EpisodeJob]) -> str:
        """Returns the unit with the fewest steps, stored and planned."""
        buffer, steps = self._held.buffer(), Counter[str]()
        for regime, count in zip(buffer.regimes, np.bincount(buffer.row_regimes), strict=False):
            steps[regime.unit] = count  # Steps from before a drift do not count.
        for job in planned:
            steps[job.unit] += job.max_steps
        return min(self._units(), key=steps.__getitem__)

    def _on(self, unit: str, job: EpisodeJob) -> EpisodeJob:
        return replace(
            job, unit=unit, unit_config=(self._held.settings.environment.units or {}).get(unit)
        )

    def evaluate(self, runners: Runners) -> list[Score]:
        """Runs the meta-policy for `evaluation_duration` episodes, or as many as surely fit the cap.

        A fleet's units take turns, and each gets at least one.

        Returns:
            The score of each complete episode.
        """
        held, settings = self._held, self._held.settings
        self.down_units = []
        options, units = settings.evaluation_config or {}, self._units()
        count = max(settings.evaluation_duration, len(units))
        horizon, jobs = options.get("horizon") or _horizon(runners), []
        length = held.episode_length(
            options.get("horizon") or runners.simulator.stated_horizon, horizon
        )
        for index in range(int(min(count * length, held.budget)) // length):
            number = held.ledger.account.evaluation_episodes + index
            seed = derive_seed(settings.seed, Purpose.EVALUATE, number + 1)
            seed = seed if options.get("seed") is None else options["seed"] + index
            unit, limit = units[index % len(units)], options.get("horizon")
            controller = held.controller(unit, seed if options.get("explore") else None)
            job = EpisodeJob(seed, horizon, controller, limit, number, is_evaluation=True)
            jobs.append(self._on(unit, job))
        if len(jobs) < count:
            warn(
                f"max_real_steps={settings.max_real_steps} leaves room for only {len(jobs)} of "
                f"{count} evaluation episodes."
            )
        return [
            Score(float(e.transitions.reward.sum()), len(e.transitions), jobs[i].unit, e.success)
            for i, e in self._run(runners, jobs).items()
            if e.complete
        ]

    def _run(self, runners: Runners, jobs: list[EpisodeJob]) -> dict[int, Episode]:
        """Runs the jobs in waves, and books their episodes in the jobs' order whatever happens."""
        if not jobs:
            return {}
        self._journal.begin()
        done, lost = dict[int, Episode](), list[Episode]()
        self.is_stepping = True
        try:
            self._run_side_by_side(runners, jobs, done, lost)
        finally:
            with interrupts.held(firmly=True):
                self._book([*lost, *(done[index] for index in sorted(done))], jobs[0].is_evaluation)
                self.is_stepping = False
        self._journal.begin()  # In case its folder has gone meanwhile.
        self._held.watch()
        return dict(sorted(done.items()))

    def _book(self, episodes: list[Episode], is_evaluation: bool) -> None:
        ledger = self._held.ledger
        for episode in episodes:
            for record in episode.records:
                ledger.book(record)
            self._recorder.is_behind |= bool(episode.records) and not episode.is_journalled
            if is_evaluation:  # `watch` counts the violations of stored steps.
                reached = episode.transitions.next_obs
                ledger.monitor.violations += int(
                    violated(self._held.state.window.obs, reached).sum()
                )

    def _run_side_by_side(
        self,
        runners: Runners,
        jobs: list[EpisodeJob],
        done: dict[int, Episode],
        lost: list[Episode],
    ) -> None:
        """Fills `done`, by each job's place. An attempt that brought no step is `lost`, and redone."""
        tolerance = self._held.settings.num_consecutive_env_runner_failures_tolerance
        losses: Counter[int] = Counter()
        while pending := [
            i for i, job in enumerate(jobs) if i not in done and job.unit not in self.down_units
        ]:
            interrupts.check()
            left = self._held.budget - sum(each.num_steps for each in (*done.values(), *lost))
            wave, share = {}, self._held.state.agent.record.share
            for index in pending[: runners.available()]:
                if (allowance := int(min(jobs[index].max_steps, left))) > 0:
                    file = self._journal.new_file()
                    wave[index] = replace(
                        jobs[index], max_steps=allowance, journal=file, share=share
                    )
                    left -= allowance
            if not wave:
                return
            outcomes: list[Episode | None] = [None] * len(wave)
            try:
                outcomes = runners.run_episodes([*wave.values()])
            finally:  # Also if that call never returned.
                with interrupts.held(firmly=True):
                    self._take_in(wave, outcomes, done, lost)
            for (index, job), episode in zip(wave.items(), outcomes, strict=True):
                if episode is not None:
                    self._review(episode, job.unit)
                elif job.unit and losses[index]:
                    self._set_aside(job.unit, "two runners died on it")
                losses[index] += episode is None
            self._losses_in_a_row = 0 if any(outcomes) else self._losses_in_a_row + 1
            if max([self._losses_in_a_row, *losses.values()]) >= tolerance:
                raise TrainingError(
                    f"{tolerance} runners died on the same episode, or one after another. The env "
                    "probably crashes, or hangs in native code for longer than sample_timeout_s: see "
                    "their logs."
                )

    def _take_in(
        self,
        wave: dict[int, EpisodeJob],
        outcomes: list[Episode | None],
        done: dict[int, Episode],
        lost: list[Episode],
    ) -> None:
        """Files each job's episode under `done`. If its runner was lost, the journal's steps stand in."""
        no_steps = self._held.ledger.dataset.rows.steps[:0]
        for (index, job), outcome in zip(wave.items(), outcomes, strict=True):
            episode = outcome or recover(job, no_steps)
            if outcome or len(episode.transitions):
                done[index] = episode
            else:
                lost.append(episode)
            if job.journal and not (episode.is_journalled or job.journal.exists()):
                with suppress(TrainingError):  # The journal then starts anew from the books.
                    write_episode(job.journal, episode)
                    episode.is_journalled = True

    def _set_aside(self, unit: str, problem: str) -> None:
        """Goes on without a unit until the next iteration, unless it is the last."""
        self.down_units.append(unit)
        if not self._units():
            raise TrainingError(f"Every unit is down. The last was {unit!r}:\n{problem}")
        warn(f"The unit {unit!r} is down, and the others go on: {problem.strip().splitlines()[-1]}")

    def _review(self, episode: Episode, unit: str) -> None:
        settings = self._held.settings
        if episode.interrupted:
            raise interrupts.pending() or KeyboardInterrupt
        if not (episode.error or episode.bad_value):
            self._failures_in_a_row = 0
            return
        if unit and (episode.error or not len(episode.transitions)):
            self._set_aside(unit, episode.error or episode.bad_value or "")
            return
        if episode.error and not settings.restart_failed_sub_environments:
            episode.check()
        # An episode that fails late still brings data, and training can go on like that.
        self._failures_in_a_row = 0 if len(episode.transitions) else self._failures_in_a_row + 1
        if self._failures_in_a_row >= settings.num_consecutive_env_runner_failures_tolerance:
            raise TrainingError(
                f"{self._failures_in_a_row} episodes in a row failed before their first usable "
                f"step.\n{episode.error or episode.bad_value}"
            )
        if episode.error:
            warn(f"The env failed and was replaced: {episode.error.strip().splitlines()[-1]}")
        else:
            warn(f"{episode.bad_value}. That step is left out of the data, and ends its episode.")


def _pause(every: int, left: int) -> int | None:
    """Returns the steps until the next pause, unless the episode ends soon after it anyway."""
    return every if every and left >= 1.5 * every else None


def _horizon(runners: Runners) -> int:
    if not runners.simulator.has_env:
        raise InputError(
            "There is no env to step, only its spaces. Give env; or take the steps yourself with "
            "act() and observe(), and call learn()."
        )
    return runners.simulator.horizon
