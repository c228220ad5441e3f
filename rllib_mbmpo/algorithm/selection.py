"""Judges policies by whole imagined episodes.

Meta-steps see short, noisy, discounted rollouts. A user sees whole episodes without noise, in which
a slow drift or a rare fall counts in full.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.algorithm.imagination import imagine
from rllib_mbmpo.algorithm.policy import Policy
from rllib_mbmpo.data.buffer import ReplayBuffer
from rllib_mbmpo.data.seeds import torch_generator
from rllib_mbmpo.model.learned_model import LearnedModel, Paths

ROLLOUTS, LONGEST = 40, 500  # Of each policy, over all members.
ROUNDING = 1e-4  # Of the returns. Equal policies differ by less.


def earns_less(
    model: LearnedModel, policy: Policy, pair: Tensor, buffer: ReplayBuffer, horizon: int, seed: int
) -> bool:
    """Says whether the first of two weight vectors, [2, P], trails the other by a standard error.

    Both run from the same real states, half of them an episode's first, with common random numbers.
    """
    shape = (model.size, max(2, ROLLOUTS // model.size), min(horizon, LONGEST))
    rows = buffer.draw_starts(shape[0] * shape[1], 1.0, 0.5, np.random.default_rng(seed))
    noise = model.ensemble.noise(shape, torch_generator(seed)).repeat(2, 1, 1, 1)
    # A penalty on disagreement stands for a risk. A bonus is no part of what the user wants.
    model = replace(model, bonus=model.bonus if model.bonus and model.bonus.weight < 0 else None)
    weights = pair.repeat_interleave(model.size, 0)
    paths = _episodes(model, policy, weights, buffer, np.tile(rows, 2), noise)
    first, second = ((paths.rewards + paths.bonus) * paths.valid).sum(-1).view(2, -1)
    std, lead = torch.std_mean(second - first)
    return bool(lead > std / len(first) ** 0.5 + ROUNDING * second.abs().mean())


def forecast(
    model: LearnedModel,
    policy: Policy,
    weights: Tensor,
    buffer: ReplayBuffer,
    horizon: int,
    seed: int,
) -> Paths:
    """Imagines the last five real episodes anew, with each of `weights` [T, P] and its noise."""
    rows, generator = buffer.episode_starts[-5:], torch_generator(seed)
    shape = (len(weights), len(rows), min(horizon, 2 * LONGEST))
    noises = model.ensemble.noise(shape, generator), policy.head.noise(shape, generator)
    model = replace(model, bonus=None, costs=None)
    return _episodes(model, policy, weights, buffer, np.tile(rows, len(weights)), *noises)


def _episodes(
    model: LearnedModel,
    policy: Policy,
    weights: Tensor,
    buffer: ReplayBuffer,
    rows: np.ndarray,
    *noises: Tensor,
) -> Paths:
    tasks, count, length, _ = noises[0].shape
    real = buffer.states(rows, model.window), buffer.exogenous(rows, length, model.window)
    starts, exogenous = (x.unflatten(0, (tasks, count)) for x in real)
    return imagine(model, policy, weights, starts, exogenous, *noises)[0]
