"""Replays real actions in every member, to see how far predictions drift from what happened."""

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.core.trajectories import as_float
from rllib_mbmpo.data.buffer import RealBuffer
from rllib_mbmpo.dynamics.model import LearnedModel


@torch.no_grad()
def replay(
    model: LearnedModel, buffer: RealBuffer, rows: np.ndarray, length: int
) -> tuple[Tensor, Tensor]:
    """Predicts `length` steps from each of `rows`, feeding each member its own predictions.

    Returns:
        The predicted observations [E, N, length, O] and the real ones [N, length, O].
    """
    steps = buffer.data[rows[:, None] + np.arange(length)]
    actions = as_float(steps.action).expand(model.size, -1, -1, -1)
    starts = buffer.states(rows, model.window).expand(model.size, -1, -1)
    paths = model.roll_out(torch.arange(model.size), starts, lambda _, t: actions[:, :, t], length)
    return model.window.latest(paths.states[:, :, 1:]), as_float(steps.next_obs)


def segment_starts(buffer: RealBuffer, longest: int) -> tuple[np.ndarray, int]:
    """Returns a length of at most `longest`, and all rows with that many steps left in their episode."""
    starts, stops = buffer.data.episode_bounds()
    length = min(longest, int((stops - starts).max()))
    steps_left = stops.repeat(stops - starts) - np.arange(len(buffer))
    return np.flatnonzero(steps_left >= length), length
