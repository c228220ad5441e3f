"""What a run has counted and reported so far. A checkpoint holds both."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np


@dataclass(slots=True)
class Counters:
    """Lifetime counts. Those of episodes and draws also number the random streams."""

    sampled_steps: int = 0
    evaluation_steps: int = 0
    lost_steps: int = 0
    logged_steps: int = 0
    imagined_steps: int = 0
    unfitted_steps: int = 0
    fitted_rows: int = 0
    episode_limit: int = 0
    clock_length: int = 0  # A time limit that the env reports as a termination.
    longest_truncated: int = 0

    episodes: int = 0
    episodes_started: int = 0
    evaluation_episodes: int = 0
    fits: int = 0
    updates: int = 0
    fit_draws: int = 0
    imagine_draws: int = 0
    update_draws: int = 0
    weights_draws: int = 0

    runners_lost: int = 0
    learners_lost: int = 0
    jobs_redone: int = 0
    env_errors: int = 0
    non_finite_steps: int = 0
    fits_undone: int = 0
    updates_undone: int = 0
    failed_updates_in_a_row: int = 0

    is_collected: bool = False  # Whether a log stands in for the next collection.
    log_period: float = 0.0
    log_units: dict[str, str] = field(default_factory=dict)
    watched_rows: int = 0
    violations: int = 0
    reported_violations: int = 0
    drift_alarms: int = 0
    drift_row: int = 0
    stale_rows: int = 0  # The first rows, if they are of a plant that has changed since.
    drifting: list[int] = field(default_factory=list)  # Entries with an alarm since the last fit.
    policy_share: float = 0.0  # Of the real actions, beside the baseline's.
    outliers: list[int] = field(default_factory=list)  # Stored rows with a dead reading.
    # The last action of the user's own loop, while that runs, by unit. Outside a fleet, that is "".
    actuators: dict[str, list[float]] = field(default_factory=dict)
    tallies: dict[str, list[float]] = field(
        default_factory=dict
    )  # A unit's return and length so far.
    # The name of each unit that has steps. After drift a name comes again, for the changed plant.
    units: list[str] = field(default_factory=list)
    unlike_units: list[str] = field(default_factory=list)
    down_units: list[str] = field(default_factory=list)  # Those that failed in the last collection.
    searched_rows: int = 0  # The stored steps when a history was last looked for.
    delay: int | None = None
    stretches: list[list[Any]] = field(default_factory=list)  # First rows, and that share or None.

    is_shaped: bool = False
    has_new_goal: bool = False  # Whether the policy learns from another reward than the stored one.
    best_return: float | None = None  # Of the real episodes under `Averaging.best`.
    reward_offset: float = 0.0
    left_open: list[str] = field(default_factory=list)  # Labels the settings that we choose.
    advised: list[str] = field(default_factory=list)  # The topics that the user has been told of.

    def unit_index(self, name: str) -> int:
        """Returns a unit's latest place in `units`, and gives a new one its place."""
        if name and name not in self.units:
            self.units.append(name)
        return len(self.units) - 1 - self.units[::-1].index(name) if name else 0

    def steps_of(self, unit: str, stored: np.ndarray) -> np.ndarray:
        """Says which rows are a unit's, given each one's place in `units`."""
        return np.isin(stored, [index for index, name in enumerate(self.units) if name == unit])

    def own_length(self, horizon: int) -> int:
        """Returns how long an env that states no limit has let its episodes run, or else `horizon`."""
        return max(self.longest_truncated, self.clock_length) or horizon

    @property
    def real_steps(self) -> int:
        """All that counts against `max_real_steps`."""
        return self.sampled_steps + self.evaluation_steps + self.lost_steps


class Score(NamedTuple):
    """The return and length of a complete episode."""

    gain: float
    length: int
    unit: str = ""


class Comparison(NamedTuple):
    """The policy beside the baseline, in the models. Each figure is a mean and its 95% interval.

    Attributes:
        verdict: "better", "worse" or "unclear".
        reason: Why.
        gain: The policy's, per step.
        policy: Its reward, violations and move, per step.
        baseline: The same of the baseline.
        steps: The length of each imagined run.
        real_gain: The same on the plant, once both have taken real steps.
    """

    verdict: str
    reason: str
    gain: list[float]
    policy: dict[str, list[float]]
    baseline: dict[str, list[float]]
    steps: int
    real_gain: list[float] | None = None


@dataclass(slots=True)
class Progress:
    """What later results and the report build on.

    Attributes:
        iteration: How many have ended.
        time_total_s: The seconds that they took.
        history: The numbers of each result, under flat keys.
        recent_episodes: Those that the last training return averaged.
        new_episodes: Those that have ended since.
        evaluation: The latest evaluation's result, under flat keys.
        comparison: The latest one with the baseline.
    """

    iteration: int = 0
    time_total_s: float = 0.0
    history: list[dict[str, Any]] = field(default_factory=list)
    recent_episodes: list[Score] = field(default_factory=list)
    new_episodes: list[Score] = field(default_factory=list)
    evaluation: dict[str, Any] | None = None
    comparison: Comparison | None = None


def numbers(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Keeps what a checkpoint can hold of a result."""
    return {key: value for key, value in flat.items() if isinstance(value, int | float)}
