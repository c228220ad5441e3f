"""Imagines whole episodes, whose return can be set beside that of real ones."""

from dataclasses import replace

import numpy as np

from rllib_mbmpo.algorithm.agent import Agent
from rllib_mbmpo.algorithm.imagination import imagine
from rllib_mbmpo.data.buffer import ReplayBuffer
from rllib_mbmpo.data.seeds import torch_generator
from rllib_mbmpo.model.learned_model import LearnedModel, Paths


def imagined_episodes(
    model: LearnedModel, agent: Agent, buffer: ReplayBuffer, length: int, seed: int
) -> Paths:
    """Imagines the last five real episodes anew, with each adapted policy and its noise."""
    tasks, generator = len(agent.adapted), torch_generator(seed)
    rows = np.tile(buffer.episode_starts[-5:], tasks)
    shape = (tasks, len(rows) // tasks, length)
    noises = model.ensemble.noise(shape, generator), agent.policy.head.noise(shape, generator)
    real = buffer.states(rows, model.window), buffer.exogenous(rows, length, model.window)
    starts, exogenous = (x.unflatten(0, shape[:2]) for x in real)
    model = replace(model, bonus=None, costs=None)
    return imagine(model, agent.policy, agent.adapted, starts, exogenous, *noises)[0]
