"""Tries the policy that a round has made against the deployed one, in the newest models.

Meta-steps see short, noisy, discounted rollouts. A user sees whole episodes without noise, in which
a slow drift or a rare fall counts in full.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.core.seeding import Purpose, derive_seed, torch_generator
from rllib_mbmpo.dynamics.model import LearnedModel
from rllib_mbmpo.maml.imagination import imagine
from rllib_mbmpo.training.agent import Agent

ROLLOUTS, LONGEST = 40, 500  # Of each policy, over all members.
RESET_SHARE = 0.5
CLEARLY = 1.0  # In standard errors of the difference.
WORTHWHILE = 0.05  # In spreads of the return over the starts.


class Verdict(NamedTuple):
    """Whether the policy clearly earns less than the former one, and whether it earns more."""

    is_setback: bool
    is_gain: bool


def trial(agent: Agent, model: LearnedModel, horizon: int) -> Verdict:
    """Compares the policy with `agent.averaging.former`."""
    pair = torch.cat([agent.averaging.former, agent.policy.weights.detach()])
    former, new = episode_gains(agent, model, pair, min(horizon, LONGEST))
    spread, gain = torch.std_mean(new - former)
    doubt = CLEARLY * spread / len(new) ** 0.5
    return Verdict(bool(gain < -doubt), bool(gain > doubt.maximum(WORTHWHILE * former.std())))


def episode_gains(agent: Agent, model: LearnedModel, weights: Tensor, length: int) -> Tensor:
    """Runs each of `weights` [W, P] from the same real states and with the same luck; [W, N]."""
    seed = derive_seed(agent.seed, Purpose.TRIAL, agent.counters.fits)
    buffer, size, device = agent.buffer, model.size, agent.device
    count = max(2, ROLLOUTS // size)
    rows = buffer.draw_starts(size * count, 1.0, RESET_SHARE, np.random.default_rng(seed))
    luck = model.noise((size * count, length), torch_generator(seed))
    starts, outside, noise = (
        torch.cat([part.unflatten(0, (size, count)).to(device)] * len(weights))
        for part in (
            buffer.states(rows, agent.window),
            buffer.outside(rows, length, agent.window),
            torch.nn.functional.pad(luck, (agent.policy.head.width, 0)),
        )
    )
    # A penalty on disagreement stands for a risk. A bonus is no part of what the user wants.
    is_penalty = model.shaping is not None and model.shaping.weight < 0
    model = replace(model, optimism=None, shaping=model.shaping if is_penalty else None)
    each, tasks = weights.repeat_interleave(size, 0), torch.arange(len(starts), device=device)
    paths = imagine(model, agent.policy, each, tasks, starts, noise, None, outside)
    gains = model.episode_gains(paths.rewards, paths.terminated) + paths.bonus
    return (gains * paths.valid).sum(-1).view(len(weights), -1)
