"""Books real steps into the buffer and the counters, whether they are fresh or from the journal."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from rllib_mbmpo.data.buffer import RealBuffer
from rllib_mbmpo.data.counters import Counters, Progress, Score
from rllib_mbmpo.data.episodes import Transition, Transitions
from rllib_mbmpo.env.jobs import Episode


class Journal(Protocol):
    """Hands out the files in which steps are kept as they are taken."""

    def begin(self) -> None:
        """Makes sure that the state which the next steps follow is on disk."""

    def new_file(self) -> Path | None:
        """Returns a name that sorts after all earlier ones, or None if nothing is journalled."""


class NoJournal:
    """Keeps nothing."""

    def begin(self) -> None:
        """Does nothing."""

    def new_file(self) -> Path | None:
        """Has none."""
        return None


@dataclass(frozen=True)
class Ledger:
    """The part of a run's state that real steps change."""

    buffer: RealBuffer
    counters: Counters
    progress: Progress

    def add_episode(self, episode: Episode, is_evaluation: bool) -> None:
        """Books an episode that a runner took."""
        counters = self.counters
        counters.actuator = None
        counters.lost_steps += episode.lost_steps
        counters.env_errors += bool(episode.error)
        counters.non_finite_steps += bool(episode.bad_value)
        if not (episode.continues and len(episode.transitions)):
            self.buffer.end_episode()
        first = self.buffer.open_rows.start
        if is_evaluation:
            counters.evaluation_steps += episode.num_steps
            return
        counters.sampled_steps += episode.num_steps
        counters.unfitted_steps += len(episode.transitions)
        self.buffer.add(episode.transitions)
        if episode.complete:
            self._score(self.buffer.data.reward[first:])

    def count_start(self, number: int, is_evaluation: bool) -> None:
        """Notes that episode `number` has run, so that its seed is not used again."""
        counters = self.counters
        if is_evaluation:
            counters.evaluation_episodes = max(counters.evaluation_episodes, number + 1)
        else:
            counters.episodes_started = max(counters.episodes_started, number + 1)

    def continues(self, obs: np.ndarray) -> bool:
        """Says whether the open episode, if there is one, has come to `obs`."""
        reached = self.buffer.data.next_obs[self.buffer.open_rows]
        return len(reached) > 0 and np.array_equal(reached[-1], obs)

    def add_step(self, row: Transition, is_cut: bool = False) -> None:
        """Books a step of the user's own loop, in the open episode or as a new one's first.

        `is_cut` says that the horizon has truncated the episode, while the plant runs on.
        """
        has_stopped = row.terminated or (row.truncated and not is_cut)
        self.counters.actuator = None if has_stopped else row.action.tolist()
        if not self.continues(row.obs):
            self.buffer.end_episode()
            self.counters.episodes_started += 1
        first = self.buffer.open_rows.start
        self.buffer.add(Transitions.of_rows([row]))
        self.counters.sampled_steps += 1
        self.counters.unfitted_steps += 1
        if row.terminated or row.truncated:
            self._score(self.buffer.data.reward[first:])

    def _score(self, rewards: np.ndarray) -> None:
        self.counters.episodes += 1
        if not self.buffer.data.terminated[-1]:
            self.counters.longest_truncated = max(self.counters.longest_truncated, len(rewards))
        self.progress.new_episodes.append(Score(float(rewards.sum()), len(rewards)))
