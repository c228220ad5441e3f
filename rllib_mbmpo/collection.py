"""Decides which real episodes to run, and accounts for every real step."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Protocol

from rllib_mbmpo.agent import Agent
from rllib_mbmpo.env.episodes import Episode, EpisodeJob
from rllib_mbmpo.errors import TrainingError, warn
from rllib_mbmpo.maml.policy import Policy
from rllib_mbmpo.seeding import Purpose, derive_seed

SPENDING = ("sampled_steps", "evaluation_steps", "lost_steps")


class Runners(Protocol):
    """Somewhere to run episodes."""

    def available(self) -> int:
        """Returns how many episodes can run side by side now; at least 1."""

    def run_episodes(self, jobs: list[EpisodeJob]) -> list[Episode | None]:
        """Runs that many jobs or fewer. None stands for one whose runner was lost."""


@dataclass
class Collector:
    """Takes real steps for an agent, within its `max_real_steps`.

    Attributes:
        agent: Gives the policies, and receives the data and the counts.
        runners: Run the episodes.
        horizon: The most steps of an episode.
        survive_env_errors: Whether an exception in the env ends only its episode.
        tolerance: How many failures in a row stop training.
        finished: Return and length of the complete training episodes, for the caller to take.
    """

    agent: Agent
    runners: Runners
    horizon: int
    survive_env_errors: bool = False
    tolerance: int = 5
    finished: list[tuple[float, int]] = field(default_factory=list)
    _failures_in_a_row: int = 0

    @property
    def budget(self) -> float:
        """The real steps that may still be taken."""
        cap = self.agent.settings.max_real_steps
        return math.inf if cap is None else max(0, cap - real_steps(self.agent.counters))

    def collect(self) -> None:
        """Adds whole episodes to the buffer until there are `train_batch_size` new steps.

        A round starts only as many episodes as are sure to be needed. So less than one horizon is
        collected beyond the target, nothing is thrown away, and the runner count changes nothing.
        """
        agent, counters, policy = self.agent, self.agent.counters, self._cpu_policy()
        adapted = agent.adapted.cpu() if counters["updates"] else None
        while self.budget > 0:
            missing = agent.settings.train_batch_size - counters["unfitted_steps"]
            if missing <= 0:
                return
            agent.buffer.check_room(int(min(missing, self.budget)))
            jobs: list[EpisodeJob] = []
            while len(jobs) * self.horizon < min(missing, self.budget):
                number = counters["episodes_started"] + len(jobs)
                weights = None if adapted is None else adapted[[number % len(adapted)]]
                allowance = int(min(self.horizon, self.budget - len(jobs) * self.horizon))
                seed = derive_seed(agent.settings.seed, Purpose.EPISODE, number)
                jobs.append(EpisodeJob(seed, allowance, policy, weights))
            counters["episodes_started"] += len(jobs)
            results: dict[int, Episode] = {}
            try:
                self._run(jobs, "sampled_steps", results)
            finally:
                self._store(results[index] for index in sorted(results))

    def evaluate(
        self, count: int, first_seed: int | None, explore: bool
    ) -> list[tuple[float, int]]:
        """Runs the meta-policy for `count` episodes, or as many as surely fit the budget.

        Args:
            count: The episodes wanted.
            first_seed: Reset seeds count up from here. With None, each evaluation has new ones.
            explore: Whether the policy's noise is added.

        Returns:
            The return and length of each complete episode.
        """
        counters, policy = self.agent.counters, self._cpu_policy()
        jobs = []
        for index in range(int(min(count * self.horizon, self.budget)) // self.horizon):
            counters["evaluation_episodes"] += 1
            seed = derive_seed(
                self.agent.settings.seed, Purpose.EVALUATE, counters["evaluation_episodes"]
            )
            seed = seed if first_seed is None else first_seed + index
            jobs.append(EpisodeJob(seed, self.horizon, policy, policy.weights.detach(), explore))
        if len(jobs) < count:
            warn(
                f"max_real_steps={self.agent.settings.max_real_steps} leaves room for only "
                f"{len(jobs)} of {count} evaluation episodes."
            )
        results: dict[int, Episode] = {}
        self._run(jobs, "evaluation_steps", results)
        return [_score(results[index]) for index in sorted(results) if results[index].complete]

    def _cpu_policy(self) -> Policy:
        policy = self.agent.policy
        return policy if self.agent.device.type == "cpu" else deepcopy(policy).cpu()

    def _store(self, episodes: Iterable[Episode]) -> None:
        for episode in episodes:
            self.agent.buffer.add(episode.transitions)
            self.agent.counters["unfitted_steps"] += len(episode.transitions)
            if episode.complete:
                self.agent.counters["episodes"] += 1
                self.finished.append(_score(episode))

    def _run(self, jobs: list[EpisodeJob], counter: str, results: dict[int, Episode]) -> None:
        """Fills `results` by job index. A lost job is charged its allowance and run again."""
        counters, pending = self.agent.counters, list(range(len(jobs)))
        losses: Counter[int] = Counter()
        while pending and self.budget > 0:
            wave, left = {}, self.budget
            for index in pending[: self.runners.available()]:
                if left > 0:
                    wave[index] = replace(
                        jobs[index], max_steps=int(min(jobs[index].max_steps, left))
                    )
                    left -= wave[index].max_steps
            # Charged in advance, so that the cap holds even if this call never returns.
            counters["lost_steps"] += sum(job.max_steps for job in wave.values())
            outcomes = dict(zip(wave, self.runners.run_episodes([*wave.values()]), strict=True))
            for index, episode in outcomes.items():
                if episode is None:
                    losses[index] += 1
                    continue
                counters["lost_steps"] -= wave[index].max_steps
                counters[counter] += episode.num_steps
                results[index] = episode
                pending.remove(index)
            for episode in filter(None, outcomes.values()):
                self._review(episode)
            if max(losses.values(), default=0) >= self.tolerance:
                raise TrainingError(
                    f"{self.tolerance} runners died on the same episode. The env probably crashes, "
                    "or hangs in native code for longer than sample_timeout_s: see their logs."
                )

    def _review(self, episode: Episode) -> None:
        if episode.interrupted:
            raise KeyboardInterrupt
        if not (episode.error or episode.bad_value):
            self._failures_in_a_row = 0
            return
        self.agent.counters["env_errors" if episode.error else "non_finite_steps"] += 1
        if episode.error and not self.survive_env_errors:
            raise TrainingError(f"A real episode failed.\n{episode.error}")
        # An episode that fails late still brings data, and training can go on like that.
        self._failures_in_a_row = 0 if len(episode.transitions) else self._failures_in_a_row + 1
        if self._failures_in_a_row >= self.tolerance:
            raise TrainingError(
                f"{self.tolerance} episodes in a row failed before their first usable step.\n"
                f"{episode.error or episode.bad_value}"
            )
        if episode.error:
            warn(f"The env failed and was replaced: {episode.error.strip().splitlines()[-1]}")
        else:
            warn(f"{episode.bad_value}. That step is left out of the data, and ends its episode.")


def real_steps(counters: Counter[str]) -> int:
    """Returns all that counts against `max_real_steps`."""
    return sum(counters[name] for name in SPENDING)


def _score(episode: Episode) -> tuple[float, int]:
    return float(episode.transitions.reward.sum()), len(episode.transitions)
