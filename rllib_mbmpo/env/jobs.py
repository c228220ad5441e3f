"""What a runner is asked for, and what it gives back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rllib_mbmpo.control.controller import Controller, Driver
from rllib_mbmpo.data.episodes import Transitions
from rllib_mbmpo.data.journal import JournalFile, Record, finished, read_records, with_step
from rllib_mbmpo.env.recorder import with_lost_step
from rllib_mbmpo.errors import TrainingError

PAID = ("sampled_steps", "evaluation_steps", "lost_steps")


class Position(NamedTuple):
    """Where a paused episode stands: its observation [O], the next step's number, and its history."""

    obs: np.ndarray
    step: int
    driver: Driver


@dataclass(frozen=True)
class EpisodeJob:
    """All that a runner needs for one episode.

    Attributes:
        seed: For the env's reset, and for the global generators.
        max_steps: The most calls to `step()`.
        controller: Picks the actions.
        horizon: The episode's limit, if not the simulator's.
        number: The episode's place among the run's training or evaluation episodes.
        is_evaluation: Whether its steps are only counted, and not learned from.
        share: The policy's share of its actions, beside the baseline's.
        journal: The file that gets each step as it is taken.
        pause_after: The steps after which the episode is left open, for a later job.
        start: Where the last job left it. The env is then not reset.
        unit: The name of a fleet's unit.
        unit_config: What that adds to `env_config`.
    """

    seed: int
    max_steps: int
    controller: Controller
    horizon: int | None = None
    number: int = 0
    is_evaluation: bool = False
    share: float = 0.0
    journal: Path | None = None
    pause_after: int | None = None
    start: Position | None = None
    unit: str = ""
    unit_config: Mapping[str, Any] | None = None


@dataclass
class Episode:
    """The outcome of an `EpisodeJob`.

    Attributes:
        transitions: The usable steps.
        records: All that happened, for the ledger. See `Recorder`.
        is_journalled: Whether the job's file has all of those records.
        complete: Whether the env or the horizon ended it, so that its return is meaningful.
        success: The last info's `is_success` or `success`, as 0 or 1.
        bad_value: Describes the NaN or infinity that ended it early.
        error: The traceback of the exception that ended it early.
        interrupted: Whether Ctrl-C or another signal ended it.
        paused_at: Where it stands, if it was left open.
    """

    transitions: Transitions
    records: list[Record] = field(default_factory=list)
    is_journalled: bool = False
    complete: bool = False
    success: float | None = None
    bad_value: str | None = None
    error: str | None = None
    interrupted: bool = False
    paused_at: Position | None = None

    @property
    def num_steps(self) -> int:
        """The calls to `step()` that it has paid for, also one that failed or was cut off."""
        counts = [record["counts"] for record in self.records if "counts" in record]
        paid = sum(each.get(name, 0) for each in counts for name in PAID)
        return paid + sum("step" in record for record in self.records)

    def check(self, name: str = "A real episode") -> None:
        """Raises what has ended the episode early, if anything has."""
        if self.interrupted:
            raise KeyboardInterrupt
        if problem := self.error or self.bad_value:
            raise TrainingError(f"{name} failed.\n{problem}")


def write_episode(path: Path, episode: Episode) -> None:
    """Journals at once an episode whose runner could not see the journal's folder."""
    file = JournalFile(path)
    for record in episode.records:
        file.write(record)
    file.finish()


def recover(job: EpisodeJob, no_steps: Transitions) -> Episode:
    """Returns as much of a lost job's episode as the journal has.

    Without a file nobody knows how far the job got, so its whole allowance counts as lost.
    """
    paths = [job.journal, finished(job.journal)] if job.journal else []
    if not (found := [path for path in paths if path.exists()]):
        return Episode(no_steps, [{"counts": {"lost_steps": job.max_steps}}])
    records = [with_step(record, no_steps.obs.shape[1]) for record in read_records(found[0])]
    steps = [record["step"] for record in records if "step" in record]
    return Episode(Transitions.of_rows(steps) if steps else no_steps, with_lost_step(records), True)
