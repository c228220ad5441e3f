"""Recognises a policy that spends what it has at an episode's start, and then stalls."""

import numpy as np

from rllib_mbmpo.data.buffer import RealBuffer

EPISODES = 3
LEAST_VIEWS = 4  # In an episode. In a shorter one, the discount hides little.
LEAST_GAIN = 1 / 3  # In spreads of the episode's rewards.
MOST_LASTING = 0.25  # Of that gain.


def gains_only_early(buffer: RealBuffer, gamma: float) -> bool:
    """Says whether the newest episodes all beat the first one within the discount's view alone.

    That view is their first 1 / (1 - `gamma`) steps. Where episodes terminate, the answer is no.
    """
    stops = np.append(buffer.episode_starts[1:], len(buffer))
    is_whole = stops <= buffer.open_rows.start
    starts, stops = buffer.episode_starts[is_whole], stops[is_whole]
    if len(starts) <= EPISODES or len(buffer.terminal_rows) or gamma == 1:
        return False
    episodes = [buffer.data.reward[starts[i] : stops[i]] for i in (0, *range(-EPISODES, 0))]
    view = round(1 / (1 - gamma))
    if min(map(len, episodes)) < LEAST_VIEWS * view:
        return False
    early, late, spread = np.transpose(
        [(r[:view].mean(), r[view:].mean(), r.std()) for r in episodes]
    )
    # What the first episode's start lacked by chance, or must lack, is no gain.
    early_gain, late_gain = early[1:] - max(early[0], late[0]), late[1:] - late[0]
    is_early = (early_gain > LEAST_GAIN * spread[1:]) & (late_gain < MOST_LASTING * early_gain)
    return bool(is_early.all())
