"""Holds the models against the real plant over a long span, by replaying what was really done."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.core.trajectories import as_float
from rllib_mbmpo.dynamics.model import LearnedModel
from rllib_mbmpo.dynamics.scoring import evenly, stretches_from
from rllib_mbmpo.training.agent import Agent

REPLAYS = 64
# Feedback hides part of a model's error. But without it, no model can follow an unstable plant.
HIDDEN_BY_FEEDBACK = 3.0


class Misses(NamedTuple):
    """How far replays of real actions stray from what really followed.

    Attributes:
        reward: The mean error of a step's reward, less the noise that the first step has too.
        obs: What nine in ten errors of each entry stay within, under the policy's feedback, [O].
        span: The steps of the longest replay.
    """

    reward: float
    obs: np.ndarray
    span: int


@torch.no_grad()
def replay_misses(agent: Agent, model: LearnedModel, length: int) -> Misses:
    """Replays up to `length` steps, as they were and with the policy correcting for the difference."""
    buffer, window, device, size = agent.buffer, agent.window, agent.device, model.size
    rows = evenly(buffer.sound(np.arange(agent.counters.stale_rows, len(buffer))), REPLAYS)
    later, is_real = stretches_from(buffer, rows, length)
    is_real &= ~np.isin(later, buffer.spoilt_rows).cumsum(1).astype(bool)
    steps, states = buffer.data[later.ravel()], buffer.states(later.ravel(), window).to(device)
    parts = [as_float(x).to(device) for x in (steps.obs, steps.action, steps.next_obs)]
    earned = model.known.reward(*parts) if model.known.reward else as_float(steps.reward).to(device)
    states, taken, reached, earned, usual = (
        x.unflatten(0, later.shape) for x in (states, *parts[1:], earned, agent.policy(states))
    )
    outside = buffer.outside(rows, length, window).expand(size, -1, -1, -1).to(device)
    is_category = torch.tensor([bool(column.classes) for column in window.action], device=device)

    def as_it_was(_: Tensor, step: int) -> Tensor:
        return taken[:, step].expand(size, -1, -1)

    def corrected(state: Tensor, step: int) -> Tensor:
        own = agent.policy(state.flatten(0, 1)).unflatten(0, (size, -1))
        change = own - usual[:, step]
        wanted = torch.where(is_category & (change != 0), own, taken[:, step] + change)
        return agent.policy.head.limited(wanted, None)

    errors = []
    for act in (as_it_was, corrected):
        members, starts = torch.arange(size, device=device), states[:, 0].expand(size, -1, -1)
        paths = model.roll_out(members, starts, act, length, outside=outside)
        counts = paths.valid & torch.from_numpy(is_real).to(device)
        misses = (paths.rewards - earned).abs().nan_to_num()
        errors.append(float(misses[counts].mean() - misses[..., 0].median()))
    strays = model.ensemble.difference(window.latest(paths.states[:, :, 1:]), reached).abs()
    return Misses(
        max(0.0, min(errors[0], HIDDEN_BY_FEEDBACK * errors[1])),
        np.quantile(strays[counts].cpu().numpy(), 0.9, axis=0) if counts.any() else window.valid[1],
        int(is_real.sum(1).max()),
    )
