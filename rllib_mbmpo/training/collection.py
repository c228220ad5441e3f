"""Decides which real episodes to run, and accounts for every real step."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from rllib_mbmpo.core.seeding import Purpose, derive_seed
from rllib_mbmpo.env.episodes import Episode, EpisodeJob
from rllib_mbmpo.errors import InputError, TrainingError, warn
from rllib_mbmpo.training.agent import Agent
from rllib_mbmpo.training.counters import Progress, Score
from rllib_mbmpo.training.runners import Runners


class Collector:
    """Takes real steps for an agent, within its `max_real_steps`."""

    def __init__(self, agent: Agent, progress: Progress) -> None:
        self._agent, self._progress = agent, progress
        self._failures_in_a_row = 0

    def collect(self, runners: Runners) -> None:
        """Adds whole episodes to the buffer until there are `train_batch_size` new steps.

        A round starts only as many episodes as are sure to be needed. So less than one horizon is
        collected beyond the target, nothing is thrown away, and the runner count changes nothing.
        """
        agent, counters = self._agent, self._agent.counters
        while (
            missing := min(agent.settings.train_batch_size - counters.unfitted_steps, agent.budget)
        ) > 0:
            horizon = _horizon(runners)
            agent.buffer.check_room(int(missing))
            jobs: list[EpisodeJob] = []
            while len(jobs) * horizon < missing:
                number = counters.episodes_started + len(jobs)
                allowance = int(min(horizon, agent.budget - len(jobs) * horizon))
                seed = derive_seed(agent.seed, Purpose.EPISODE, number)
                jobs.append(EpisodeJob(seed, allowance, agent.explorer(number)))
            counters.episodes_started += len(jobs)
            results: dict[int, Episode] = {}
            try:
                self._run(runners, jobs, results, is_evaluation=False)
            finally:
                for index in sorted(results):
                    self._store(results[index])

    def evaluate(self, runners: Runners) -> list[Score]:
        """Runs the meta-policy for `evaluation_duration` episodes, or as many as surely fit the cap.

        Returns:
            The score of each complete episode.
        """
        agent, settings, counters = self._agent, self._agent.settings, self._agent.counters
        options, count = settings.evaluation_config or {}, settings.evaluation_duration
        horizon, jobs = options.get("horizon") or _horizon(runners), []
        for index in range(int(min(count * horizon, agent.budget)) // horizon):
            counters.evaluation_episodes += 1
            seed = derive_seed(agent.seed, Purpose.EVALUATE, counters.evaluation_episodes)
            seed = seed if options.get("seed") is None else options["seed"] + index
            controller = agent.meta_policy(seed if options.get("explore") else None)
            jobs.append(EpisodeJob(seed, horizon, controller, options.get("horizon")))
        if len(jobs) < count:
            warn(
                f"max_real_steps={settings.max_real_steps} leaves room for only {len(jobs)} of "
                f"{count} evaluation episodes."
            )
        results: dict[int, Episode] = {}
        self._run(runners, jobs, results, is_evaluation=True)
        return [_score(results[index]) for index in sorted(results) if results[index].complete]

    def _store(self, episode: Episode) -> None:
        self._agent.buffer.add(episode.transitions)
        self._agent.counters.unfitted_steps += len(episode.transitions)
        if episode.complete:
            self._agent.counters.episodes += 1
            self._progress.new_episodes.append(_score(episode))

    def _run(
        self,
        runners: Runners,
        jobs: list[EpisodeJob],
        results: dict[int, Episode],
        is_evaluation: bool,
    ) -> None:
        """Fills `results` by job index. A lost job is charged its allowance and run again."""
        agent, counters, pending = self._agent, self._agent.counters, list(range(len(jobs)))
        tolerance = agent.settings.num_consecutive_env_runner_failures_tolerance
        losses: Counter[int] = Counter()
        while pending and agent.budget > 0:
            wave, left = {}, agent.budget
            for index in pending[: runners.available()]:
                if left > 0:
                    allowance = int(min(jobs[index].max_steps, left))
                    wave[index] = replace(jobs[index], max_steps=allowance)
                    left -= allowance
            # Charged in advance, so that the cap holds even if this call never returns.
            counters.lost_steps += sum(job.max_steps for job in wave.values())
            outcomes = dict(zip(wave, runners.run_episodes([*wave.values()]), strict=True))
            for index, episode in outcomes.items():
                if episode is None:
                    losses[index] += 1
                    continue
                counters.lost_steps -= wave[index].max_steps
                if is_evaluation:
                    counters.evaluation_steps += episode.num_steps
                else:
                    counters.sampled_steps += episode.num_steps
                results[index] = episode
                pending.remove(index)
            for episode in filter(None, outcomes.values()):
                self._review(episode)
            if max(losses.values(), default=0) >= tolerance:
                raise TrainingError(
                    f"{tolerance} runners died on the same episode. The env probably crashes, "
                    "or hangs in native code for longer than sample_timeout_s: see their logs."
                )

    def _review(self, episode: Episode) -> None:
        settings, counters = self._agent.settings, self._agent.counters
        if episode.interrupted:
            raise KeyboardInterrupt
        if not (episode.error or episode.bad_value):
            self._failures_in_a_row = 0
            return
        counters.env_errors += bool(episode.error)
        counters.non_finite_steps += not episode.error
        if episode.error and not settings.restart_failed_sub_environments:
            raise TrainingError(f"A real episode failed.\n{episode.error}")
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


def _horizon(runners: Runners) -> int:
    if not runners.simulator.has_env:
        raise InputError(
            "There is no env to step, only its spaces. Give env; or take the steps yourself with "
            "act() and observe(), and call learn()."
        )
    return runners.simulator.horizon


def _score(episode: Episode) -> Score:
    return Score(float(episode.transitions.reward.sum()), len(episode.transitions))
