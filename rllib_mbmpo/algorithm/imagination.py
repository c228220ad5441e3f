"""Rollouts inside the ensemble, for many tasks in one tensor pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rllib_mbmpo.algorithm.batches import Batch, Rollouts
from rllib_mbmpo.algorithm.critic import (
    Critic,
    above_rounding,
    advantages,
    beside_siblings,
    standardise,
)
from rllib_mbmpo.algorithm.policy import Policy
from rllib_mbmpo.config.settings import MetaSettings
from rllib_mbmpo.data.buffer import ReplayBuffer
from rllib_mbmpo.data.seeds import torch_generator
from rllib_mbmpo.model.learned_model import LearnedModel


@dataclass(frozen=True)
class ImaginationJob:
    """One meta-step's sampling, or a share of it.

    Attributes:
        policy: The meta-policy.
        context: Adapts it to each task, [T, C].
        critic: Its critic.
        starts: Real states to start from, [T, R, S].
        outside: The real exogenous entries that followed them, [T, R, H, X].
        seed: Decides all noise. A rollout gets the same noise whichever share it is part of.
        settings: Lengths, counts and rates.
        rollouts: Which of each task's to do.
    """

    policy: Policy
    context: Tensor
    critic: Critic
    starts: Tensor
    outside: Tensor
    seed: int
    settings: MetaSettings
    rollouts: slice = field(default_factory=lambda: slice(None))

    def split(self, count: int) -> list[ImaginationJob]:
        """Shares the rollouts out, in order, over at most `count` jobs."""
        group = self.settings.rollouts_per_start
        groups = self.starts.shape[1] // group
        count = min(count, groups)
        ends = pairwise(group * (groups * index // count) for index in range(count + 1))
        return [replace(self, rollouts=slice(*pair)) for pair in ends]


@dataclass(frozen=True)
class MetaBatch:
    """The outcome of an `ImaginationJob`: its steps, and what became of each rollout.

    Attributes:
        batch: The steps.
        returns: The sum of the env's rewards, [T, R].
        last_states: [T, R, S].
        goes_on: Whether the episode has not ended there, [T, R].
    """

    batch: Batch
    returns: Tensor
    last_states: Tensor
    goes_on: Tensor

    @classmethod
    def join(cls, parts: Sequence[MetaBatch]) -> MetaBatch:
        """Undoes `ImaginationJob.split`, and gives each task's advantages mean 0 and std 1."""
        batch = Batch.join([part.batch for part in parts])
        gains = above_rounding(batch.advantages, batch.value_targets * batch.mask)
        batch = replace(batch, advantages=standardise(gains, batch.mask))
        rest = ((part.returns, part.last_states, part.goes_on) for part in parts)
        return cls(batch, *(torch.cat(each, dim=1) for each in zip(*rest, strict=True)))


def draw_noise(
    policy: Policy,
    model: LearnedModel,
    shape: tuple[int, ...],
    generator: torch.Generator,
    group: int = 1,
) -> Tensor:
    """Draws the noise of the policy and of the members for `shape` = (T, R, H).

    Each run of `group` rollouts meets common random numbers, so that their actions alone set them apart.
    """
    tasks, count, length = shape
    model_noise = model.noise((tasks, count // group, length), generator).repeat_interleave(
        group, dim=1
    )
    return torch.cat([policy.head.noise(shape, generator), model_noise], dim=-1)


@torch.no_grad()
def imagine(
    model: LearnedModel,
    policy: Policy,
    weights: Tensor,
    starts: Tensor,
    noise: Tensor,
    outside: Tensor | None = None,
    max_uncertainty: float | None = None,
) -> Rollouts:
    """Rolls each task's policy out in its member, number `task % model.size`.

    Args:
        model: Predicts what follows each action.
        policy: The network.
        weights: Each task's policy weights, [T, P]; or [1, P] for all.
        starts: First states, [T, R, S].
        noise: From `draw_noise`, [T, R, H, ...]. Its H is the rollouts' length.
        outside: The exogenous entries to replay, [T, R, H, X].
        max_uncertainty: A rollout is truncated with the step at which its uncertainty passes this.
    """
    head, views, encode = policy.head, policy.unpack(weights), policy.encoder.forward
    action_noise, model_noise = noise.tensor_split([head.width], dim=-1)
    step_noises, outputs, samples = action_noise.unbind(2), [], []

    def act(state: Tensor, step: int) -> Tensor:
        outputs.append(policy.outputs(views, encode(state)))
        samples.append(head.sample(outputs[-1], views.log_std, step_noises[step]))
        return head.to_env(samples[-1], policy.window.last_action(state))

    members = torch.arange(len(starts), device=starts.device) % model.size
    doubting = max_uncertainty is not None
    paths = model.roll_out(members, starts, act, len(step_noises), model_noise, doubting, outside)
    valid = paths.valid
    if max_uncertainty is not None:
        valid = valid & (F.pad(paths.uncertainty[..., :-1], (1, 0)) <= max_uncertainty)
    return Rollouts(
        states=paths.states,
        features=policy.encoder(paths.states),
        samples=torch.stack(samples, dim=2),
        outputs=torch.stack(outputs, dim=2),
        rewards=paths.rewards,
        bonus=paths.bonus,
        terminated=paths.terminated,
        valid=valid,
        uncertainty=paths.uncertainty,
    )


def imagine_from(
    buffer: ReplayBuffer,
    rows: np.ndarray,
    model: LearnedModel,
    policy: Policy,
    weights: Tensor,
    noise: Tensor,
    max_uncertainty: float | None = None,
) -> Rollouts:
    """Is `imagine` from the real `rows` [T, R], with what followed them there."""
    starts, outside = (
        part.unflatten(0, rows.shape).to(model.device)
        for part in (
            buffer.states(rows.ravel(), model.window),
            buffer.outside(rows.ravel(), noise.shape[2], model.window),
        )
    )
    return imagine(model, policy, weights, starts, noise.to(model.device), outside, max_uncertainty)


@torch.no_grad()
def imagine_share(job: ImaginationJob, model: LearnedModel) -> MetaBatch:
    """Imagines with the adapted policies, and adds log-probabilities, advantages and value targets.

    `MetaBatch.join` finishes the work, even of one share.
    """
    policy, settings, own = job.policy, job.settings, job.rollouts
    weights = policy.with_context(policy.weights, job.context)
    shape = (len(weights), job.starts.shape[1], settings.rollout_length)
    noise = draw_noise(policy, model, shape, torch_generator(job.seed), settings.rollouts_per_start)
    starts, noise, outside = (x[:, own].to(model.device) for x in (job.starts, noise, job.outside))
    rollouts = imagine(model, policy, weights, starts, noise, outside, settings.max_uncertainty)
    limits = model.value_range(rollouts.rewards, rollouts.bonus, settings.gamma)
    values = job.critic(rollouts.features).clamp(*limits)
    gains = advantages(
        model.gains(rollouts.rewards, rollouts.terminated, settings.gamma) + rollouts.bonus,
        values,
        rollouts.terminated,
        rollouts.valid,
        settings.gamma,
        settings.lambda_,
    )
    mask, samples = rollouts.valid.flatten(1).to(values.dtype), rollouts.samples.flatten(1, 2)
    log_std = policy.unpack(weights).log_std
    relative = beside_siblings(gains, rollouts.valid, settings.rollouts_per_start)
    targets = (gains + values[..., :-1]).flatten(1)
    batch = Batch(
        features=rollouts.features[:, :, :-1].flatten(1, 2),
        samples=samples,
        log_probs=policy.head.log_prob(rollouts.outputs.flatten(1, 2), log_std, samples),
        advantages=relative.flatten(1),
        value_targets=targets,
        mask=mask,
    )
    goes_on = rollouts.valid[..., -1] & ~rollouts.terminated[..., -1]
    last_states = rollouts.states[:, :, -1].clone()
    return MetaBatch(batch, rollouts.returns(), last_states, goes_on)
