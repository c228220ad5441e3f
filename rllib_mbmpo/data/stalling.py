"""Recognises, from the real rewards, a policy that gains at an episode's start and then stalls."""

from typing import NamedTuple

import numpy as np

from rllib_mbmpo.data.buffer import RealBuffer

SPRINTS = 3
LEAST_VIEWS = 4  # In an episode. In a shorter one, the discount hides little.
LEAST_LEAD = 1 / 3  # Of the start's mean reward over the rest's, in spreads of the rewards.
MOST_LASTING = 0.5  # Of what the start has gained.
RECENT_EPISODES, BREAKDOWNS = 5, 2
PARTS, LEAST_PART = 10, 20  # Of an episode, and the steps of one.
MARGIN, SPREAD_ROWS = 0.5, 10_000  # Around an idling, in spreads of so many observations.


def _whole_episodes(buffer: RealBuffer) -> np.ndarray:
    """Returns the first row of each episode that has ended, and the row after its last, [N, 2]."""
    bounds = np.append(buffer.episode_starts, len(buffer))
    return np.column_stack([bounds[:-1], bounds[1:]])[bounds[1:] <= buffer.open_rows.start]


def gains_only_early(buffer: RealBuffer, gamma: float) -> bool:
    """Says whether the newest episodes have all gained on the first ones mainly at their start.

    That is the discount's view, 1 / (1 - `gamma`) steps. Where episodes terminate, the answer is no.
    """
    bounds = _whole_episodes(buffer)
    if len(bounds) <= SPRINTS or len(buffer.terminal_rows) or gamma == 1:
        return False
    rewards, view = buffer.data.reward, round(1 / (1 - gamma))
    episodes = [rewards[start:stop] for start, stop in (*bounds[:SPRINTS], *bounds[-SPRINTS:])]
    if min(map(len, episodes)) < LEAST_VIEWS * view:
        return False
    early, late, spread = np.transpose(
        [(r[:view].mean(), r[view:].mean(), r.std()) for r in episodes]
    )
    # Some envs start well whatever is done. One episode may do so by chance.
    given_lead = max(0.0, (early - late)[:SPRINTS].min())
    has_lead = early - late - given_lead > LEAST_LEAD * spread
    fades = late - late[0] < MOST_LASTING * (early - late[0])
    return bool((has_lead & fades)[SPRINTS:].all())


def has_breakdowns(buffer: RealBuffer) -> bool:
    """Says whether recent episodes did well for a while, and then fell back for good.

    That is a failure which the env does not call an end, such as a robot on its back.
    """
    bounds, rewards, count = _whole_episodes(buffer), buffer.data.reward, 0
    for start, stop in bounds[1:][-RECENT_EPISODES:]:
        if stop - start >= PARTS * LEAST_PART:
            gains = rewards[start:stop] - rewards[: bounds[0, 1]].mean()
            parts = np.array_split(gains, PARTS)
            best = max(parts, key=np.mean)
            count += best.mean() > best.std() and gains[-len(gains) // 4 :].mean() < best.mean() / 4
    return count >= BREAKDOWNS


class Idling(NamedTuple):
    """An episode's length, and the ends [O] of the region where it spent its second half."""

    length: int
    low: np.ndarray
    high: np.ndarray


def find_idling(buffer: RealBuffer) -> Idling | None:
    """Looks for the newest of the recent episodes that waited out its time limit.

    Such an episode could have terminated. It earned in its first half, and nothing in its second.
    """
    data, recent = buffer.data, _whole_episodes(buffer)[-RECENT_EPISODES:]
    for start, stop in recent[::-1] if len(buffer.terminal_rows) else ():
        middle = (start + stop) // 2
        first, second = data.reward[start:middle].sum(), data.reward[middle:stop].sum()
        if not data.terminated[stop - 1] and first > 0 >= second:
            seen, margin = data.obs[middle:stop], MARGIN * data.obs[-SPREAD_ROWS:].std(0)
            return Idling(int(stop - start), seen.min(0) - margin, seen.max(0) + margin)
    return None
