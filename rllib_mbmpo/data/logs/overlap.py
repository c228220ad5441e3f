"""Finds the steps of a log that a run has not got yet."""

import numpy as np
import pandas as pd

from rllib_mbmpo.core.trajectories import Transitions


def _hashes(steps: Transitions, *more: np.ndarray) -> np.ndarray:
    """Leaves out the rewards, which another `reward_fn` changes."""
    values = (
        c.astype(np.float32) + 0.0 for a in (steps.obs, steps.action, steps.next_obs) for c in a.T
    )
    frame = pd.DataFrame(dict(enumerate([*values, *more])), copy=False)
    return np.asarray(pd.util.hash_pandas_object(frame, index=False)).view(np.int64)


def timed_keys(steps: Transitions, times: np.ndarray) -> np.ndarray:
    """Identifies each step by its time and its values."""
    return _hashes(steps, times.round(3))


def _untimed_keys(steps: Transitions, is_discrete: bool) -> np.ndarray:
    """Identifies each step by its values, and by how many equal ones came before it."""
    starts, stops = np.arange(len(steps)), np.arange(len(steps)) + 1
    if is_discrete:  # Such steps repeat by chance, so only whole episodes can be recognised.
        starts, stops = steps.episode_bounds()
    places = np.arange(len(steps)) - starts.repeat(stops - starts)
    keys = np.add.reduceat(_hashes(steps, places), starts)
    return np.repeat(keys + pd.Series(keys).groupby(keys).cumcount().to_numpy(), stops - starts)


def unseen(steps: Transitions, held: Transitions, is_discrete: bool) -> np.ndarray:
    """Says which of `steps`, which have no times, are not among `held`."""
    if not len(held):
        return np.ones(len(steps), dtype=bool)
    return ~np.isin(_untimed_keys(steps, is_discrete), _untimed_keys(held, is_discrete))


def only(steps: Transitions, is_kept: np.ndarray) -> Transitions:
    """Returns the kept steps, with an episode's end wherever the next one is missing."""
    if is_kept.all():
        return steps
    kept = steps[is_kept]
    kept.truncated[:] |= ~np.append(is_kept[1:], False)[is_kept] & ~kept.terminated
    return kept
