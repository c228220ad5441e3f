"""Reads one part of a checkpoint, for use without the trainer."""

from typing import Any

import torch

from rllib_mbmpo.algorithm.agent import Agent
from rllib_mbmpo.algorithm.policy import Policy
from rllib_mbmpo.data.window import Window
from rllib_mbmpo.deploy.actor import Actor, LoadedPolicy
from rllib_mbmpo.deploy.fallback import GuardedPolicy
from rllib_mbmpo.deploy.guard import Guard
from rllib_mbmpo.deploy.model import LoadedModel
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.model.rollouts import LearnedModel
from rllib_mbmpo.model.scoring import held_out_rows, known_misses
from rllib_mbmpo.nets.kernels import own_torch_modes
from rllib_mbmpo.storage.checkpoint import Checkpoint, PathLike
from rllib_mbmpo.storage.locations import checkpoint_at


@own_torch_modes()
def load_actor(path: PathLike) -> Actor:
    """Reads the policy alone from a checkpoint or a run's folder."""
    with checkpoint_at(path) as folder:
        checkpoint = Checkpoint.read(folder, prefixes=("agent/policy.",))
    (obs, action), settings = checkpoint.spaces(), checkpoint.settings
    window = Window.of(obs.columns, action.columns, settings)
    policy = Policy(window, settings.network, torch.Generator())
    arrays = checkpoint.part("agent/policy.")
    policy.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})
    return Actor(policy, obs, action)


def load_policy(path: PathLike, fallback: Any = None) -> LoadedPolicy:
    """Loads a trained policy. Starts no Ray, needs no env class and reads no pickle.

    Args:
        path: A checkpoint, or a run's folder, whose newest checkpoint is taken.
        fallback: A function of the observation, or a constant action. It acts on a dead reading, on
            one outside the range seen, and where a limit is about to be crossed.
    """
    if fallback is None:
        return LoadedPolicy(load_actor(path))
    return GuardedPolicy(load_guard(path), fallback)


@own_torch_modes()
def load_guard(path: PathLike) -> Guard:
    """Reads the policy with all that it takes to guard it."""
    agent = _fitted_agent(path)
    return Guard(
        Actor(agent.policy, agent.obs, agent.action),
        LearnedModel(agent.ensemble),
        agent.buffer.data,
    )


def _fitted_agent(path: PathLike) -> Agent:
    with checkpoint_at(path) as folder:
        agent = Checkpoint.read(folder).agent()
    if not agent.counters.fits:
        raise InputError(
            f"The run in {path} has not fitted its models yet. Call train() or learn()."
        )
    return agent


@own_torch_modes()
def load_model(path: PathLike) -> LoadedModel:
    """Loads the learned plant. Starts no Ray, needs no env class and reads no pickle.

    Args:
        path: A checkpoint, or a run's folder, whose newest checkpoint is taken.
    """
    agent = _fitted_agent(path)
    model, buffer = (
        LearnedModel(agent.ensemble, terminal_rewards=agent.terminal_rewards()),
        agent.buffer,
    )
    held_out = held_out_rows(buffer, agent.settings.dynamics)
    misses = known_misses(model, buffer, agent.calibration, held_out)
    starts, stops = buffer.data.episode_bounds()
    horizon = agent.counters.episode_limit or int((stops - starts).max())  # Format 1 lacks it.
    return LoadedModel(model, (agent.obs, agent.action), misses, buffer.data.obs[starts], horizon)
