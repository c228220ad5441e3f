"""Recognises, from the real rewards, a policy that gains at an episode's start and then stalls."""

import numpy as np

from rllib_mbmpo.data.buffer import RealBuffer

SPRINTS = 3
LEAST_VIEWS = 4  # In an episode. In a shorter one, the discount hides little.
LEAST_LEAD = 1 / 3  # Of the start's mean reward over the rest's, in spreads of the rewards.
MOST_LASTING = 0.5  # Of what the start has gained.
RECENT_EPISODES = 5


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


def idle_length(buffer: RealBuffer) -> int:
    """Returns the length of a recent episode that waited out its time limit; 0 if none did.

    Such an episode could have terminated. It earned in its first half, and nothing in its second.
    """
    if len(buffer.terminal_rows):
        for start, stop in _whole_episodes(buffer)[-RECENT_EPISODES:]:
            first, second = np.array_split(buffer.data.reward[start:stop], 2)
            if not buffer.data.terminated[stop - 1] and first.sum() > 0 >= second.sum():
                return int(stop - start)
    return 0
