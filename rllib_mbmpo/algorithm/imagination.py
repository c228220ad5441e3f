"""Rollouts of the policy inside the ensemble, for many tasks in one tensor pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.algorithm.agent import Agent
from rllib_mbmpo.algorithm.batches import Batch
from rllib_mbmpo.algorithm.critic import Critic, advantages, beside_siblings, centred, standardise
from rllib_mbmpo.algorithm.policy import Policy
from rllib_mbmpo.config.settings import MetaSettings
from rllib_mbmpo.data.buffer import ReplayBuffer
from rllib_mbmpo.data.seeds import torch_generator
from rllib_mbmpo.model.learned_model import LearnedModel, Paths
from rllib_mbmpo.nets.replay import Replay

SIBLINGS = 4  # Rollouts that share a start state and the members' noise.


@dataclass(frozen=True)
class ImaginationJob:
    """One meta-step's sampling, or a share of it.

    Attributes:
        policy: The meta-policy.
        context: Adapts it to each task, [T, C].
        critic: Values the rollouts' states.
        reward_centre: The mean reward, which the critic's values leave out; see `centred`.
        starts: The states to start from, [T, R, S].
        exogenous: The real exogenous entries that followed them, [T, R, H, X].
        seed: Decides all noise. A rollout gets the same noise whichever share it is part of.
        settings: The discount and the advantages' lambda.
        replay: Runs the round's jobs on a GPU.
        rollouts: Which of each task's rollouts to do.
    """

    policy: Policy
    context: Tensor
    critic: Critic
    reward_centre: float
    starts: Tensor
    exogenous: Tensor
    seed: int
    settings: MetaSettings
    replay: Replay = field(default_factory=Replay)
    rollouts: slice = field(default_factory=lambda: slice(None))

    def split(self, count: int) -> list[ImaginationJob]:
        """Shares the rollouts out, in order, over at most `count` jobs."""
        groups = self.starts.shape[1] // SIBLINGS
        count = min(count, groups)
        ends = pairwise(SIBLINGS * (groups * index // count) for index in range(count + 1))
        return [replace(self, rollouts=slice(*pair)) for pair in ends]


@dataclass(frozen=True)
class MetaBatch:
    """The outcome of an `ImaginationJob`: its steps, and what became of each rollout.

    Attributes:
        batch: The steps.
        returns: The sum of the env's rewards, [T, R].
        last_states: [T, R, S].
        goes_on: Whether the episode has not terminated there, [T, R].
    """

    batch: Batch
    returns: Tensor
    last_states: Tensor
    goes_on: Tensor

    @classmethod
    def join(cls, parts: Sequence[MetaBatch]) -> MetaBatch:
        """Concatenates the shares of one job, and gives each task's advantages mean 0 and std 1."""
        batch = Batch.join([part.batch for part in parts])
        batch = replace(batch, advantages=standardise(batch.advantages, batch.mask))
        rest = ((part.returns, part.last_states, part.goes_on) for part in parts)
        return cls(batch, *(torch.cat(each, dim=1) for each in zip(*rest, strict=True)))


@torch.no_grad()
def imagine(
    model: LearnedModel,
    policy: Policy,
    weights: Tensor,
    starts: Tensor,
    exogenous: Tensor,
    model_noise: Tensor,
    action_noise: Tensor | None = None,
) -> tuple[Paths, Tensor, Tensor]:
    """Rolls each task's policy out in its member, number `task % model.size`.

    Args:
        model: Predicts what follows each action.
        policy: The network.
        weights: Each task's policy weights, [T, P].
        starts: First states, [T, R, S].
        exogenous: The entries to replay, [T, R, H, X]. Its H is the rollouts' length.
        model_noise: From `Ensemble.noise`, [T, R, H, ...].
        action_noise: From `ActionHead.noise`, [T, R, H, D]. Without it, the policy is deterministic.

    Returns:
        The paths; and the policy's outputs [T, R, H, D] and draws [T, R, H, A] along them.
    """
    head, views, device = policy.head, policy.unpack(weights), model.device
    length, outputs, samples = exogenous.shape[2], [], []
    noises = [None] * length if action_noise is None else action_noise.to(device).unbind(2)

    def act(state: Tensor, step: int) -> Tensor:
        outputs.append(policy.outputs(views, policy.encoder.forward(state)))
        samples.append(head.sample(outputs[-1], views.log_std, noises[step]))
        return head.to_env(samples[-1], policy.window.last_action(state))

    members = torch.arange(len(starts), device=device) % model.size
    paths = model.roll_out(starts, act, length, model_noise, exogenous, members)
    return paths, torch.stack(outputs, dim=2), torch.stack(samples, dim=2)


@torch.no_grad()
def imagine_share(job: ImaginationJob, model: LearnedModel) -> MetaBatch:
    """Imagines with the adapted policies, and adds log-probabilities, advantages and value targets.

    `MetaBatch.join` finishes the work, even of one share.
    """
    generator = torch_generator(job.seed)
    tasks, count, length, _ = job.exogenous.shape
    # Siblings meet common random numbers, so that their actions alone set them apart.
    common = model.ensemble.noise((tasks, count // SIBLINGS, length), generator)
    action_noise = job.policy.head.noise((tasks, count, length), generator)
    inputs = (job.starts, job.exogenous, common.repeat_interleave(SIBLINGS, 1), action_noise)
    own = [each[:, job.rollouts].to(model.device, non_blocking=True) for each in inputs]
    replay = Replay() if model.runs_user_code else job.replay
    return replay(partial(_scored_rollouts, job, model), job.context, *own)


def _scored_rollouts(
    job: ImaginationJob, model: LearnedModel, context: Tensor, *inputs: Tensor
) -> MetaBatch:
    policy, gamma = job.policy, job.settings.gamma
    weights = policy.with_context(policy.weights, context)
    paths, outputs, samples = imagine(model, policy, weights, *inputs)
    features, valid = policy.encoder(paths.states), paths.valid
    values = job.critic(features)
    rewards = centred(paths.rewards, paths.terminated, job.reward_centre, gamma) + paths.bonus
    estimates = advantages(rewards, values, paths.terminated, valid, gamma, job.settings.lambda_)
    outputs, samples = outputs.flatten(1, 2), samples.flatten(1, 2)
    batch = Batch(
        features=features[:, :, :-1].flatten(1, 2),
        samples=samples,
        log_probs=policy.head.log_prob(outputs, policy.unpack(weights).log_std, samples),
        advantages=beside_siblings(estimates, valid, SIBLINGS).flatten(1),
        value_targets=(estimates + values[..., :-1]).flatten(1),
        mask=valid.flatten(1).to(values.dtype),
    )
    goes_on = valid[..., -1] & ~paths.terminated[..., -1]
    return MetaBatch(batch, paths.rewards.sum(-1), paths.states[:, :, -1].clone(), goes_on)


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
