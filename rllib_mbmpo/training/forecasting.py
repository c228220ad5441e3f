"""What the models expect of the next real episodes."""

from dataclasses import replace

import torch

from rllib_mbmpo.core.seeding import Purpose, derive_seed, torch_generator
from rllib_mbmpo.dynamics.constraints import violated
from rllib_mbmpo.dynamics.model import LearnedModel
from rllib_mbmpo.maml.imagination import draw_noise, imagine
from rllib_mbmpo.training.agent import Agent

MAX_FORECAST_STEPS = 1_000


def forecast(agent: Agent, model: LearnedModel, horizon: int) -> tuple[float, float]:
    """Imagines whole episodes with the adapted policies.

    Returns:
        Their mean return, and the share of their steps that break a limit.
    """
    seed = derive_seed(agent.seed, Purpose.DIAGNOSE, agent.counters.fits)
    rows, count = agent.buffer.episode_starts[-5:], len(agent.adapted)
    shape = (count, len(rows), min(horizon, MAX_FORECAST_STEPS))
    starts = agent.buffer.states(rows, agent.window).expand(count, -1, -1).to(agent.device)
    outside = agent.buffer.outside(rows, shape[2], agent.window).expand(*shape, -1).to(agent.device)
    noise = draw_noise(agent.policy, model, shape, torch_generator(seed)).to(agent.device)
    model, tasks = replace(model, shaping=None), torch.arange(count, device=agent.device)
    rollouts = imagine(model, agent.policy, agent.adapted, tasks, starts, noise, outside)
    reached = agent.window.latest(rollouts.states[:, :, 1:])[rollouts.valid].cpu().numpy()
    broken = violated(agent.window.obs, reached).sum() / max(1, len(reached))
    return rollouts.returns().mean().item(), float(broken)
