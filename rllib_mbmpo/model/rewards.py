"""Reads the rewards as their author meant them: past an outlier, an offset, or a cheap end."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from rllib_mbmpo.data.episodes import Transitions

MIN_ROWS = 50
OUTLYING, TAMED = 100.0, 1.0  # In ranges of the ordinary rewards, beyond them.
REPEATED = 3
OFFSET = 10.0  # In standard deviations of the rewards.
RARE = 3.0  # Likewise.


def reward_bounds(steps: Transitions) -> tuple[float, float]:
    """Returns where rewards are clipped. A value far beyond the others counts in full only at an
    episode's end, or once it has come `REPEATED` times: until then it may be a glitch.
    """
    rewards, bounds = steps.reward[~steps.terminated], [-np.inf, np.inf]
    if len(rewards) >= MIN_ROWS:
        ordered = np.partition(rewards, [REPEATED - 1, -REPEATED])
        low, high = ordered[REPEATED - 1], ordered[-REPEATED]
        if 0 < OUTLYING * (high - low) < low - rewards.min():
            bounds[0] = low - TAMED * (high - low)
        if 0 < OUTLYING * (high - low) < rewards.max() - high:
            bounds[1] = high + TAMED * (high - low)
    return float(bounds[0]), float(bounds[1])


def tamed(steps: Transitions, bounds: tuple[float, float]) -> np.ndarray:
    """Returns the rewards that are learned from."""
    return np.where(steps.terminated, steps.reward, steps.reward.clip(*bounds))


def reward_offset(steps: Transitions, present: float) -> float:
    """Returns what is taken off each reward. Where nothing terminates, that changes no policy."""
    if steps.terminated.any():
        return 0.0
    middle, std = np.median(steps.reward), tamed(steps, reward_bounds(steps)).std()
    return float(middle) if 0 < OFFSET * std < abs(middle - present) else present


class Failure(NamedTuple):
    """An episode that ends with a reward `below` this is taken to go on, and to `cost` so much a step."""

    below: float = 0.0
    cost: float = 0.0


def poor_reward(steps: Transitions) -> float:
    """Returns the lower quartile of the rewards before an end, or 0 if that is a gain."""
    return min(0.0, float(np.quantile(steps.reward[~steps.terminated], 0.25)))


def failure_cost(steps: Transitions) -> Failure:
    """Keeps a failure from being the cheapest way out.

    That is needed where rewards are costs, and episodes end among the worst of them. An end's own
    penalty is trusted to do it, unless no step ever gains anything.
    """
    ends = np.flatnonzero(steps.terminated)
    if len(ends) < REPEATED or len(steps) < 2 * len(ends) or steps.reward.mean() >= 0:
        return Failure()
    last, before = np.median(steps.reward[ends]), np.median(steps.reward[ends - 1])
    poor = poor_reward(steps)
    has_penalty = last <= 3 * before
    if last >= poor or (has_penalty and steps.reward.max() > 0):
        return Failure()
    return Failure(float(last / 2), -float(poor if has_penalty else last))


def rare_rewards(rewards: np.ndarray) -> np.ndarray:
    """Says which of `rewards` stand out above the rest, as a sparse goal's do."""
    return np.asarray(rewards > rewards.mean() + RARE * rewards.std())


def sparsity(rewards: np.ndarray) -> float:
    """Returns the share of `rewards` that are the very least of them."""
    return float(np.mean(rewards == rewards.min()))
