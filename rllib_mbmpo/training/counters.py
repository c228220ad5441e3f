"""What a run has counted and reported so far. A checkpoint holds both."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple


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
    jobs_redone: int = 0
    env_errors: int = 0
    non_finite_steps: int = 0
    fits_undone: int = 0
    updates_undone: int = 0
    failed_updates_in_a_row: int = 0

    is_collected: bool = False  # Whether a log stands in for the next collection.
    log_period: float = 0.0
    is_shaped: bool = False
    reward_offset: float = 0.0
    left_open: list[str] = field(default_factory=list)  # Labels the settings that we choose.
    told_about_reward: bool = False
    told_about_history: bool = False
    told_about_entries: bool = False
    told_about_ending: bool = False
    told_about_freak: bool = False

    @property
    def real_steps(self) -> int:
        """All that counts against `max_real_steps`."""
        return self.sampled_steps + self.evaluation_steps + self.lost_steps


class Score(NamedTuple):
    """The return and length of a complete episode."""

    gain: float
    length: int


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
    """

    iteration: int = 0
    time_total_s: float = 0.0
    history: list[dict[str, Any]] = field(default_factory=list)
    recent_episodes: list[Score] = field(default_factory=list)
    new_episodes: list[Score] = field(default_factory=list)
    evaluation: dict[str, Any] | None = None
