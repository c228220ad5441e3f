"""What a runner is asked for and gives back, and how the journal holds such an episode."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from rllib_mbmpo.algorithm.exploration import Controller
from rllib_mbmpo.data.episodes import Transition, Transitions
from rllib_mbmpo.data.journal import JournalFile, Record, finished, read_records, step_of

TRAINING, EVALUATION = "training", "evaluation"
BEGUN = {"begun": 1}
EARLIER_FAULT = "The episode ended on a fault, in a process that is gone."


class Position(NamedTuple):
    """Where a paused episode stands: its observation [O], its state [1, S], and so on."""

    obs: np.ndarray
    state: Tensor
    step: int
    controller: Controller


@dataclass(frozen=True)
class EpisodeJob:
    """All that a runner needs for one episode.

    Attributes:
        seed: For the env's reset, and for the global generators.
        max_steps: The most calls to `step()`.
        controller: Picks the actions.
        horizon: The episode's limit, if not the simulator's.
        number: Its place among the run's training or evaluation episodes.
        is_evaluation: Whether its steps are only counted, and not learned from.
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
        num_steps: The calls to `step()` that ended, one that failed included.
        lost_steps: 1 if a call was cut off in flight.
        complete: Whether the env or the horizon ended it, so that its return is meaningful.
        bad_value: Describes the NaN or infinity that ended it early.
        error: The traceback of the exception that ended it early.
        interrupted: Whether Ctrl-C or another signal ended it.
        paused_at: Where it stands, if it was left open.
        continues: Whether it began where an earlier job had paused.
    """

    transitions: Transitions
    num_steps: int = 0
    lost_steps: int = 0
    complete: bool = False
    bad_value: str | None = None
    error: str | None = None
    interrupted: bool = False
    paused_at: Position | None = None
    continues: bool = False


@dataclass
class EpisodeWriter:
    """Journals one job's episode. Of an evaluation it keeps only that each step was taken."""

    file: JournalFile
    kind: str

    @classmethod
    def of(cls, job: EpisodeJob) -> EpisodeWriter | None:
        """Begins the job's file; unless it has none, or this node does not see its folder."""
        if job.journal is None or not job.journal.parent.is_dir():
            return None
        writer = cls(JournalFile(job.journal), EVALUATION if job.is_evaluation else TRAINING)
        header = {"kind": writer.kind, "number": job.number, "continues": bool(job.start)}
        writer.file.write(header | ({"unit": job.unit} if job.unit else {}))
        return writer

    def begin_step(self) -> None:
        """Notes that a step is about to be taken, so that it is counted even if it never returns."""
        self.file.write(BEGUN)

    def add(self, row: Transition) -> None:
        """Appends a step."""
        if self.kind == TRAINING:
            self.file.write_step(row)
        else:
            self.file.write({"evaluated": 1})

    def finish(self, episode: Episode) -> None:
        """Appends how it ended."""
        if not self.file.is_closed:
            faults = {"error": bool(episode.error), "bad_value": bool(episode.bad_value)}
            counts = {"end": episode.num_steps, "lost": episode.lost_steps}
            self.file.finish({**counts, **faults, "paused": bool(episode.paused_at)})


def is_journalled(job: EpisodeJob) -> bool:
    """Says whether the job's file has been begun, where this process can see it."""
    return job.journal is not None and (job.journal.exists() or finished(job.journal).exists())


def write_episode(job: EpisodeJob, episode: Episode) -> None:
    """Journals at once an episode whose runner could not."""
    if writer := EpisodeWriter.of(job):
        steps = episode.transitions
        for row in map(Transition._make, zip(*vars(steps).values(), strict=True)):
            truncated = bool(row.truncated and episode.complete)
            writer.add(row._replace(terminated=bool(row.terminated), truncated=truncated))
        writer.finish(episode)


def recover(job: EpisodeJob, no_steps: Transitions) -> Episode | None:
    """Returns as much of a lost job's episode as the journal has, or None if it has no file."""
    paths: list[Path] = [] if job.journal is None else [job.journal, finished(job.journal)]
    found = [path for path in paths if path.exists()]
    return episode_of(read_records(found[0]), no_steps) if found else None


def episode_of(records: list[Record], no_steps: Transitions) -> Episode:
    """Rebuilds an episode. If its end is missing, a step that was in flight counts as lost."""
    if not records:
        return Episode(no_steps)
    header, *steps = (record for record in records if record != BEGUN)
    end = steps.pop() if steps and "end" in steps[-1] else None
    episode = Episode(no_steps, num_steps=len(steps), continues=header["continues"])
    if steps and header["kind"] == TRAINING:
        rows = [step_of(record, no_steps.obs.shape[1]) for record in steps]
        episode.complete = rows[-1].terminated or rows[-1].truncated
        if not (rows[-1].terminated or (end and end["paused"])):
            rows[-1] = rows[-1]._replace(truncated=True)
        episode.transitions = Transitions.of_rows(rows)
    if end is None:
        return replace(episode, lost_steps=int(records[-1] == BEGUN))
    episode.error = EARLIER_FAULT if end["error"] else None
    episode.bad_value = EARLIER_FAULT if end["bad_value"] else None
    return replace(episode, num_steps=end["end"], lost_steps=end["lost"])
