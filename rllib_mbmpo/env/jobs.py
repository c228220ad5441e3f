"""What a runner is asked for, and what it gives back."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from rllib_mbmpo.control.controllers import Controller
from rllib_mbmpo.core.trajectories import Transitions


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
