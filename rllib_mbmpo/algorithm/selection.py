"""Tries the policy that a round has made against the deployed and the best one, in the newest models.

Meta-steps see short, noisy, discounted rollouts. A user sees whole episodes without noise, in which
a slow drift or a rare fall counts in full.
"""

from dataclasses import replace
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rllib_mbmpo.algorithm.agent import Agent
from rllib_mbmpo.algorithm.imagination import draw_noise, imagine_from
from rllib_mbmpo.data.buffer import ReplayBuffer
from rllib_mbmpo.data.seeds import Purpose, derive_seed, torch_generator
from rllib_mbmpo.model.learned_model import LearnedModel
from rllib_mbmpo.plant.limits import violated

ROLLOUTS, LONGEST = 40, 500  # Of each policy, over all members.
RESET_SHARE = 0.5
CLEARLY, SURELY = 1.0, 2.0  # In standard errors of a difference.
ROUNDING = 1e-4  # Of the gains. Equal policies differ by less.
RECENT_EPISODES = 3
MAX_FORECAST_STEPS = 1_000


class TrialOutcome(NamedTuple):
    """Whether the policy clearly earns less than the former one, and whether both do than the best."""

    is_setback: bool
    has_lost_ground: bool


def trial(agent: Agent, model: LearnedModel, horizon: int) -> TrialOutcome:
    """Compares the policy with `agent.averaging.former`, and keeps the record of the real returns.

    The policy that set the record takes part once all recent real episodes fall short of it. So ground
    counts as lost only if the env and the models agree: one may be unlucky, the other wrong.
    """
    averaging, state = agent.averaging, agent.policy_state
    recent = (
        [] if agent.settings.is_fleet else _recent_returns(agent.buffer)
    )  # Units' returns differ.
    if recent and (state.best_return is None or fmean(recent) >= state.best_return):
        state.best_return = fmean(recent)
        averaging.best.copy_(averaging.former)
    falls_short = bool(recent) and max(recent) < (state.best_return or 0.0)
    rivals = [agent.policy.weights.detach(), averaging.former, *[averaging.best] * falls_short]
    new, former, *best = episode_gains(agent, model, torch.cat(rivals), min(horizon, LONGEST))
    has_lost = falls_short and all(_earns_less(each, best[0], SURELY) for each in (new, former))
    return TrialOutcome(_earns_less(new, former, CLEARLY), has_lost)


@torch.no_grad()
def go_back(agent: Agent) -> None:
    """Deploys the policy that set the record, and learns on from it. A new record starts."""
    agent.policy.weights.copy_(agent.averaging.best)
    agent.adapted.copy_(agent.averaging.best)
    agent.averaging.forget()
    agent.policy_state.best_return = None


def _recent_returns(buffer: ReplayBuffer) -> list[float]:
    """Returns those of the last whole episodes, or none while there are too few."""
    bounds = np.append(buffer.episode_starts[-RECENT_EPISODES - 1 :], len(buffer))
    has_ended = buffer.data.terminated[-1] or buffer.data.truncated[-1]
    bounds = (bounds if has_ended else bounds[:-1])[-RECENT_EPISODES - 1 :]
    returns = [float(buffer.data.reward[start:stop].sum()) for start, stop in pairwise(bounds)]
    return returns if len(returns) == RECENT_EPISODES else []


def _earns_less(gains: Tensor, others: Tensor, errors: float) -> bool:
    std, lead = torch.std_mean(others - gains)
    return bool(lead > errors * std / len(gains) ** 0.5 + ROUNDING * others.abs().mean())


def episode_gains(agent: Agent, model: LearnedModel, weights: Tensor, length: int) -> Tensor:
    """Runs each of `weights` [W, P] from the same real states and with common random numbers; [W, N]."""
    seed = derive_seed(agent.seed, Purpose.TRIAL, agent.fit_state.fits)
    buffer, size, policy = agent.buffer, model.size, agent.policy
    count = max(2, ROLLOUTS // size)
    rows = buffer.draw_starts(size * count, 1.0, RESET_SHARE, np.random.default_rng(seed))
    noise = F.pad(model.noise((size, count, length), torch_generator(seed)), (policy.head.width, 0))
    rows, noise = (
        np.tile(rows.reshape(size, count), (len(weights), 1)),
        torch.cat([noise] * len(weights)),
    )
    # A penalty on disagreement stands for a risk. A bonus is no part of what the user wants.
    is_penalty = model.shaping is not None and model.shaping.weight < 0
    model = replace(model, optimism=None, shaping=model.shaping if is_penalty else None)
    paths = imagine_from(buffer, rows, model, policy, weights.repeat_interleave(size, 0), noise)
    gains = model.episode_gains(paths.rewards, paths.terminated) + paths.bonus
    return (gains * paths.valid).sum(-1).view(len(weights), -1)


def forecast(agent: Agent, model: LearnedModel, horizon: int) -> tuple[float, float]:
    """Imagines whole episodes with the adapted policies.

    Returns:
        Their mean return, and the share of their steps that break a limit.
    """
    seed = derive_seed(agent.seed, Purpose.DIAGNOSE, agent.fit_state.fits)
    rows = np.tile(agent.buffer.episode_starts[-5:], (len(agent.adapted), 1))
    shape, model = (*rows.shape, min(horizon, MAX_FORECAST_STEPS)), replace(model, shaping=None)
    noise = draw_noise(agent.policy, model, shape, torch_generator(seed))
    rollouts = imagine_from(agent.buffer, rows, model, agent.policy, agent.adapted, noise)
    reached = agent.window.latest(rollouts.states[:, :, 1:])[rollouts.valid].cpu().numpy()
    broken = violated(agent.window.obs, reached).sum() / max(1, len(reached))
    return rollouts.returns().mean().item(), float(broken)
