"""What a run has reported so far, and what its later results build on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

MOST_RESULTS = 200


class Score(NamedTuple):
    """The return and length of a complete episode, and its success if the env has reported that."""

    episode_return: float
    length: int
    unit: str = ""
    success: float | None = None


class Comparison(NamedTuple):
    """The policy beside the baseline, in the models. Each figure is a mean and its 95% interval.

    Attributes:
        verdict: "better", "worse" or "unclear".
        reason: Why.
        gain: The policy's, per step.
        policy: The policy's reward, violations and move, per step.
        baseline: The baseline's reward, violations and move, per step.
        steps: The length of each imagined run.
        real_gain: The policy's gain on the plant, once both controllers have taken real steps.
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
        history: The numbers of earlier results, under flat keys. See `remember`.
        recent_episodes: The episodes that the last training return averaged.
        evaluation: The latest evaluation's result, under flat keys.
        comparison: The latest one with the baseline.
        faults: Counts the runners and learners that were lost, and the jobs that were redone.
        reported_violations: The broken limits up to the last result.
        advised: The topics that the user has been told of.
    """

    iteration: int = 0
    time_total_s: float = 0.0
    history: list[dict[str, Any]] = field(default_factory=list)
    recent_episodes: list[Score] = field(default_factory=list)
    evaluation: dict[str, Any] | None = None
    comparison: Comparison | None = None
    faults: dict[str, int] = field(default_factory=dict)
    reported_violations: int = 0
    advised: list[str] = field(default_factory=list)

    def remember(self, result: Mapping[str, Any]) -> None:
        """Adds `result` to the history, which is thinned out evenly so that it stays bounded."""
        history = [*self.history, {**result, "training_iteration": self.iteration}]
        while len(history) > MOST_RESULTS:
            gaps = np.array([each["training_iteration"] for each in history])
            del history[1 + int((gaps[2:] - gaps[:-2]).argmin())]
        self.history = history


def numbers(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Keeps what a checkpoint can hold of a result."""
    return {key: value for key, value in flat.items() if isinstance(value, int | float)}
