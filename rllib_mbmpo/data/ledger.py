"""All that real steps change in a run. Fresh steps and journalled ones are booked by the same code."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rllib_mbmpo.data.buffer import Regime, ReplayBuffer
from rllib_mbmpo.data.dataset import Dataset
from rllib_mbmpo.data.episodes import Transitions
from rllib_mbmpo.data.journal import Record
from rllib_mbmpo.data.progress import Score

IN_SERVICE = 2.0


@dataclass
class PendingAction:
    """What `act` last returned, until `observe` says what came of it.

    Attributes:
        obs: What it was chosen for, flat.
        action: The action, flat.
        explore: Whether it was chosen for training.
        may_lapse: Whether the next `act` may give it up. The user has been told of it by then.
    """

    obs: list[float]
    action: list[float]
    explore: bool
    may_lapse: bool = False


@dataclass(slots=True)
class Account:
    """The lifetime counts of real steps and episodes. Episode counts also number the seeds.

    Attributes:
        longest_truncated: The most steps of an episode that did not terminate.
        scores: The scores of the episodes that no result has reported yet.
        actuators: Each unit's last action in the user's own loop, while that plant runs on.
        pending: Each unit's action there that awaits `observe`.
    """

    sampled_steps: int = 0
    evaluation_steps: int = 0
    lost_steps: int = 0
    episodes: int = 0
    episodes_started: int = 0
    evaluation_episodes: int = 0
    env_errors: int = 0
    non_finite_steps: int = 0
    longest_truncated: int = 0
    scores: list[Score] = field(default_factory=list)
    actuators: dict[str, list[float]] = field(default_factory=dict)
    pending: dict[str, PendingAction] = field(default_factory=dict)

    @property
    def real_steps(self) -> int:
        """All that counts against `max_real_steps`."""
        return self.sampled_steps + self.evaluation_steps + self.lost_steps


class Alarm(NamedTuple):
    """Drift of these `entries` of the observation, from a `row` on."""

    row: int
    entries: list[int]


@dataclass(slots=True)
class Monitor:
    """The violations, drift alarms and control shares that were seen in the incoming steps.

    Attributes:
        watched_rows: How many rows `control.drift.watch` has checked.
        violations: The real steps that broke a limit, those of evaluation included.
        alarms: Each drift that was found.
        regimes: The regimes of a fleet's units. A regime and its code have the same index.
        shares: The rows at which the policy's share of the control changed, with that share. None
            stands for a log, and `IN_SERVICE` for the policy alone and without any perturbation.
    """

    watched_rows: int = 0
    violations: int = 0
    alarms: list[Alarm] = field(default_factory=list)
    regimes: list[Regime] = field(default_factory=list)
    shares: list[list[Any]] = field(default_factory=list)

    def note_share(self, row: int, share: float | None) -> None:
        """Notes the policy's share of the real actions from `row` on."""
        if not self.shares or self.shares[-1][1] != share:
            self.shares.append([row, share])

    @property
    def drift_row(self) -> int:
        """Where a single plant last changed, or 0. A fleet has its `regimes` instead."""
        return self.alarms[-1].row if self.alarms and not self.regimes else 0

    @property
    def latest_regimes(self) -> dict[str, int]:
        """Each unit's present place in `regimes`."""
        return {regime.unit: index for index, regime in enumerate(self.regimes)}


@dataclass(frozen=True)
class Ledger:
    """The real steps, their counts, and the violations and drift seen in them. Learning only reads."""

    dataset: Dataset
    account: Account = field(default_factory=Account)
    monitor: Monitor = field(default_factory=Monitor)

    def budget(self, cap: int | None) -> float:
        """Returns the real steps that may still be taken."""
        return math.inf if cap is None else max(0, cap - self.account.real_steps)

    def book(self, record: Record) -> None:
        """Updates the steps and their counts by one `record`. `env.recorder.Recorder` lists its keys."""
        account, unit = self.account, record.get("unit", "")
        if record.get("answers"):  # First, so that no interrupt lets the step be observed twice.
            account.pending.pop(unit, None)
        if record.get("begun"):
            account.pending[unit] = PendingAction(**record["begun"])
        if "episode" in record:
            name = "evaluation_episodes" if record["evaluation"] else "episodes_started"
            setattr(account, name, max(getattr(account, name), record["episode"] + 1))
            account.actuators.pop(unit, None)
        if "share" in record:
            self.monitor.note_share(len(self.dataset), record["share"])
        if "step" in record:
            self._book_step(record, unit)
        for name, count in record.get("counts", {}).items():
            setattr(account, name, getattr(account, name) + count)

    def _book_step(self, record: Record, unit: str) -> None:
        account, dataset, step = self.account, self.dataset, record["step"]
        begins = bool(record.get("reset")) or not dataset.position_at(step.obs, unit)
        dataset.extend(Transitions.of_rows([step]), unit, begins)
        account.sampled_steps += 1
        account.episodes_started += begins and not record.get("reset")
        account.actuators.pop(unit, None)
        if record.get("runs_on"):
            account.actuators[unit] = step.action.tolist()
        if step.terminated or step.truncated:
            rewards = dataset.rows.column("reward")[dataset.episode_until(len(dataset) - 1)]
            account.episodes += 1
            account.scores.append(
                Score(float(rewards.sum()), len(rewards), unit, record.get("success"))
            )
            if not step.terminated:
                account.longest_truncated = max(account.longest_truncated, len(rewards))

    def steps_of(self, unit: str | None = None) -> Transitions:
        """Returns one unit's steps, or else all, with each episode in one piece."""
        buffer = ReplayBuffer(self.dataset.rows)
        return buffer.in_episodes(np.arange(len(buffer)) if unit is None else buffer.rows_of(unit))
