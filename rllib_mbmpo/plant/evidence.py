"""What the real steps show: what each controller has earned, and how far the models stray from them."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.data.episodes import as_float
from rllib_mbmpo.model.learner import ModelLearner
from rllib_mbmpo.model.rollouts import LearnedModel
from rllib_mbmpo.model.scoring import evenly, stretches_from
from rllib_mbmpo.nets.actions import ActionHead
from rllib_mbmpo.plant.limits import violated

# Student's t at 97.5%, by degrees of freedom.
_T = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 6: 2.45, 10: 2.23, 15: 2.13, 30: 2.04, 120: 1.98}
BLOCK_STEPS = 100
REPLAYS = 64
# Feedback hides part of a model's error. But without it, no model can follow an unstable plant.
HIDDEN_BY_FEEDBACK = 3.0


def mean_interval(values: np.ndarray) -> list[float]:
    """Returns the mean of independent `values` and its 95% interval, which one value leaves open."""
    mean, count = float(values.mean()), len(values)
    if count < 2:
        return [mean, -np.inf, np.inf]
    half = float(
        np.interp(count - 1, list(_T), list(_T.values())) * values.std(ddof=1) / count**0.5
    )
    return [mean, mean - half, mean + half]


Act = Callable[[Tensor], Tensor]  # From states [N, S] to actions [N, A].
Intervals = dict[str, list[float]]


def real_figures(learner: ModelLearner, share: float | None) -> tuple[Intervals, int]:
    """Sums up the stored steps since the last drift in which the policy had `share`; None is a log."""
    data, stretches = learner.buffer.data, learner.counters.stretches
    stops, rows = [first for first, _ in stretches[1:]] + [len(data)], np.zeros(0, dtype=int)
    for (first, own), stop in zip(stretches, stops, strict=False):
        if own == share:
            rows = np.append(rows, np.arange(max(first, learner.counters.drift_row), stop))
    if not len(rows):
        return {}, 0
    before = np.maximum(rows - 1, learner.buffer.first_rows(rows))
    steps = {
        "reward": data.reward[rows],
        "violations": violated(learner.window.obs, data.next_obs[rows]),
        "move": np.abs(data.action[rows] - data.action[before]).mean(1),
    }
    count = max(1, len(rows) // BLOCK_STEPS)
    means = {k: np.array([b.mean() for b in np.array_split(v, count)]) for k, v in steps.items()}
    return {name: mean_interval(values) for name, values in means.items()}, len(rows)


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
def replay_misses(learner: ModelLearner, model: LearnedModel, policy: Act, length: int) -> Misses:
    """Replays up to `length` steps, as they were and with the policy correcting for the difference."""
    buffer, window, device, size = learner.buffer, learner.window, learner.device, model.size
    rows = evenly(buffer.sound(np.arange(learner.counters.stale_rows, len(buffer))), REPLAYS)
    later, is_real = stretches_from(buffer, rows, length)
    is_real &= ~np.isin(later, buffer.spoilt_rows).cumsum(1).astype(bool)
    steps, states = buffer.data[later.ravel()], buffer.states(later.ravel(), window).to(device)
    parts = [as_float(x).to(device) for x in (steps.obs, steps.action, steps.next_obs)]
    earned = model.known.reward(*parts) if model.known.reward else as_float(steps.reward).to(device)
    states, taken, reached, earned, usual = (
        x.unflatten(0, later.shape) for x in (states, *parts[1:], earned, policy(states))
    )
    outside = buffer.outside(rows, length, window).expand(size, -1, -1, -1).to(device)
    is_category = torch.tensor([bool(column.classes) for column in window.action], device=device)

    head = ActionHead(window.action).to(device)

    def as_it_was(_: Tensor, step: int) -> Tensor:
        return taken[:, step].expand(size, -1, -1)

    def corrected(state: Tensor, step: int) -> Tensor:
        own = policy(state.flatten(0, 1)).unflatten(0, (size, -1))
        change = own - usual[:, step]
        wanted = torch.where(is_category & (change != 0), own, taken[:, step] + change)
        return head.limited(wanted, None)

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
