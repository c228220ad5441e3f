"""Reads the rewards as their author meant them: past a freak value, an offset, or a cheap end."""

from __future__ import annotations

import numpy as np

from rllib_mbmpo.core.trajectories import Transitions

MIN_ROWS = 50
FREAK, TAMED = 100.0, 1.0  # In ranges of the ordinary rewards, beyond them.
REPEATED = 3
OFFSET = 10.0  # In spreads of the rewards.
RARE = 3.0  # Likewise.


def reward_bounds(steps: Transitions) -> tuple[float, float]:
    """Returns where rewards are clipped. A value far beyond the others counts in full only at an
    episode's end, or once it has come `REPEATED` times: until then it may be a glitch.
    """
    rewards, bounds = steps.reward[~steps.terminated], [-np.inf, np.inf]
    if len(rewards) >= MIN_ROWS:
        ordered = np.partition(rewards, [REPEATED - 1, -REPEATED])
        low, high = ordered[REPEATED - 1], ordered[-REPEATED]
        if 0 < FREAK * (high - low) < low - rewards.min():
            bounds[0] = low - TAMED * (high - low)
        if 0 < FREAK * (high - low) < rewards.max() - high:
            bounds[1] = high + TAMED * (high - low)
    return float(bounds[0]), float(bounds[1])


def tamed(steps: Transitions, bounds: tuple[float, float]) -> np.ndarray:
    """Returns the rewards that are learned from."""
    return np.where(steps.terminated, steps.reward, steps.reward.clip(*bounds))


def reward_offset(steps: Transitions, present: float) -> float:
    """Returns what is taken off each reward. Where nothing terminates, that changes no policy."""
    if steps.terminated.any():
        return 0.0
    middle, spread = np.median(steps.reward), tamed(steps, reward_bounds(steps)).std()
    return float(middle) if 0 < OFFSET * spread < abs(middle - present) else present


def reward_after_end(steps: Transitions) -> float:
    """Returns the reward per step that a terminated episode is taken to go on with.

    That is 0, unless rewards are costs, and episodes end among the worst of them with no penalty.
    Such an end is a failure, and would be the cheapest way out.
    """
    ends = np.flatnonzero(steps.terminated)
    if len(ends) < REPEATED or len(steps) < 2 * len(ends) or steps.reward.mean() >= 0:
        return 0.0
    last, before = np.median(steps.reward[ends]), np.median(steps.reward[ends - 1])
    is_failure = last < min(0.0, np.quantile(steps.reward[~steps.terminated], 0.25))
    return float(last) if is_failure and last > 3 * before else 0.0


def rare_rewards(rewards: np.ndarray) -> np.ndarray:
    """Says which of `rewards` stand out above the rest, as a sparse goal's do."""
    return np.asarray(rewards > rewards.mean() + RARE * rewards.std())


def is_sparse(rewards: np.ndarray) -> bool:
    """Says whether most `rewards` are the very least of them."""
    return bool(np.median(rewards) == rewards.min())
