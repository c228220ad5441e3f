"""Books real steps into the buffer and the counters, whether they are fresh or from the journal."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np

from rllib_mbmpo.data.buffer import RealBuffer
from rllib_mbmpo.data.counters import Counters, Progress, Score
from rllib_mbmpo.data.episodes import Transition, Transitions
from rllib_mbmpo.env.jobs import Episode

MOST_WAITING = 200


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
    """The part of a run's state that real steps change.

    Attributes:
        waiting: A fleet's newest steps of the user's own loop, by unit. Units take turns there, and
            the buffer needs each episode in one piece.
    """

    buffer: RealBuffer
    counters: Counters
    progress: Progress
    waiting: dict[str, list[Transition]] = field(default_factory=dict)

    def add_episode(self, episode: Episode, is_evaluation: bool, unit: str = "") -> None:
        """Books an episode that a runner took."""
        counters = self.counters
        counters.actuators.pop(unit, None)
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
        if len(episode.transitions):
            self.buffer.add(episode.transitions, counters.unit_index(unit))
        if episode.complete:
            rewards = self.buffer.data.reward[first:]
            self._score(Score(float(rewards.sum()), len(rewards), unit))

    def count_start(self, number: int, is_evaluation: bool) -> None:
        """Notes that episode `number` has run, so that its seed is not used again."""
        counters = self.counters
        if is_evaluation:
            counters.evaluation_episodes = max(counters.evaluation_episodes, number + 1)
        else:
            counters.episodes_started = max(counters.episodes_started, number + 1)

    def stored_steps(self, unit: str) -> Transitions:
        """Returns the buffer's open episode, if it is of `unit`."""
        steps = self.buffer.data[self.buffer.open_rows]
        return (
            steps[:0]
            if unit and len(steps) and self.counters.units[self.buffer.units[-1]] != unit
            else steps
        )

    def continues(self, obs: np.ndarray, unit: str = "") -> bool:
        """Says whether the unit's open episode, if there is one, has come to `obs`."""
        waiting = self.waiting.get(unit)
        reached = [waiting[-1].next_obs] if waiting else self.stored_steps(unit).next_obs
        return len(reached) > 0 and np.array_equal(reached[-1], obs)

    def length_at(self, obs: np.ndarray, unit: str = "") -> int:
        """Returns the steps so far of the episode that a step from `obs` belongs to."""
        if unit:
            return int(self.counters.tallies.get(unit, [0, 0])[1])
        return len(self.stored_steps(unit)) * self.continues(obs)

    def add_step(self, row: Transition, is_cut: bool = False, unit: str = "") -> None:
        """Books a step of the user's own loop, in the open episode or as a new one's first.

        `is_cut` says that the horizon has truncated the episode, while the plant runs on.
        """
        counters, has_ended = self.counters, row.terminated or row.truncated
        counters.actuators[unit] = row.action.tolist()
        if row.terminated or (row.truncated and not is_cut):
            del counters.actuators[unit]
        counters.episodes_started += not self.length_at(row.obs, unit)
        if not self.continues(row.obs, unit):
            self._store(unit)
            if len(self.stored_steps(unit)):
                self.buffer.end_episode()
        first = self.buffer.open_rows.start
        self.waiting.setdefault(unit, []).append(row)
        if has_ended or not unit or len(self.waiting[unit]) >= MOST_WAITING:
            self._store(unit)
        counters.sampled_steps += 1
        counters.unfitted_steps += 1
        if unit:
            gain, length = counters.tallies.pop(unit, [0.0, 0])
            if has_ended:
                self._score(Score(gain + row.reward, int(length) + 1, unit))
            else:
                counters.tallies[unit] = [gain + row.reward, length + 1]
        elif has_ended:
            rewards = self.buffer.data.reward[first:]
            self._score(Score(float(rewards.sum()), len(rewards)))

    def settle(self) -> None:
        """Moves all waiting steps into the buffer."""
        for unit in list(self.waiting):
            self._store(unit)

    def _store(self, unit: str) -> None:
        if rows := self.waiting.pop(unit, None):
            self.buffer.add(Transitions.of_rows(rows), self.counters.unit_index(unit))

    def _score(self, score: Score) -> None:
        self.counters.episodes += 1
        if not self.buffer.data.terminated[-1]:
            self.counters.longest_truncated = max(self.counters.longest_truncated, score.length)
        self.progress.new_episodes.append(score)
