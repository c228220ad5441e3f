"""Replays real actions in every member, to see how far predictions drift from what happened."""

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.dynamics.buffer import RealBuffer, as_float
from rllib_mbmpo.dynamics.ensemble import Ensemble


@torch.no_grad()
def replay(
    ensemble: Ensemble, buffer: RealBuffer, rows: np.ndarray, length: int
) -> tuple[Tensor, Tensor]:
    """Predicts `length` steps from each of `rows`, feeding each member its own predictions.

    Returns:
        The predicted observations [E, N, length, O] and the real ones [N, length, O].
    """
    window, members = ensemble.window, ensemble.members()
    steps = buffer.data[rows[:, None] + np.arange(length)]
    actions = as_float(steps.action).expand(ensemble.size, -1, -1, -1)
    state, predicted = buffer.states(rows, window).expand(ensemble.size, -1, -1), []
    for action in actions.unbind(2):
        outputs = ensemble(members, state, action)
        predicted.append(ensemble.next_obs(outputs, state))
        state = window.shift(state, action, ensemble.reward(outputs), predicted[-1])
    return torch.stack(predicted, dim=2), as_float(steps.next_obs)


def segment_starts(buffer: RealBuffer, longest: int) -> tuple[np.ndarray, int]:
    """Returns a length of at most `longest`, and all rows with that many steps left in their episode."""
    starts, stops = buffer.data.episode_bounds()
    length = min(longest, int((stops - starts).max()))
    steps_left = stops.repeat(stops - starts) - np.arange(len(buffer))
    return np.flatnonzero(steps_left >= length), length
