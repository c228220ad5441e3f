"""Rollouts inside the ensemble, and adaptation on them, for many tasks in one tensor pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional as F

from rllib_mbmpo.core.seeding import torch_generator
from rllib_mbmpo.core.settings import MetaSettings
from rllib_mbmpo.core.trajectories import Batch, Rollouts
from rllib_mbmpo.dynamics.model import LearnedModel
from rllib_mbmpo.maml.advantages import above_rounding, advantages, beside_siblings, standardise
from rllib_mbmpo.maml.critic import Critic
from rllib_mbmpo.maml.objective import bounded_step
from rllib_mbmpo.maml.policy import Policy


@dataclass(frozen=True)
class ImaginationJob:
    """One meta-step's sampling for some of the tasks.

    Attributes:
        policy: The meta-policy.
        critic: Its critic.
        tasks: The ids of the tasks to do, [T].
        num_tasks: How many there are in all.
        starts: Real states to start from, [T, R, S].
        outside: The real exogenous entries that followed them, [T, R, H, X].
        seed: Decides all noise. A task gets the same noise whichever job it is part of.
        settings: Lengths, counts and rates.
        rollouts: Which of each task's to do. A job that adapts does them all.
    """

    policy: Policy
    critic: Critic
    tasks: Tensor
    num_tasks: int
    starts: Tensor
    outside: Tensor
    seed: int
    settings: MetaSettings
    rollouts: slice | None = None

    def split(self, count: int) -> list[ImaginationJob]:
        """Shares the work out, in order, over at most `count` jobs.

        An inner step needs all rollouts of its task. Without one, they divide more evenly than tasks.
        """
        if not self.settings.inner_adaptation_steps:
            group = self.settings.rollouts_per_start
            groups = self.starts.shape[1] // group
            count = min(count, groups)
            ends = pairwise(group * (groups * index // count) for index in range(count + 1))
            return [replace(self, rollouts=slice(*pair)) for pair in ends]
        count = min(count, len(self.tasks))
        shares = zip(
            *(x.tensor_split(count) for x in (self.tasks, self.starts, self.outside)), strict=True
        )
        return [
            replace(self, tasks=t.clone(), starts=s.clone(), outside=x.clone())
            for t, s, x in shares
        ]


@dataclass(frozen=True)
class MetaBatch:
    """The outcome of an `ImaginationJob`.

    Attributes:
        batches: One per inner step, then the post-adaptation one.
        returns: Before and after adaptation, of rollouts from the same start states, [T, R, 2].
    """

    batches: list[Batch]
    returns: Tensor

    @classmethod
    def join(cls, parts: Sequence[MetaBatch]) -> MetaBatch:
        """Undoes `ImaginationJob.split`."""
        axis = 0 if len(parts[0].batches) > 1 else 1
        stages = zip(*(part.batches for part in parts), strict=True)
        batches = [Batch.join(stage, axis) for stage in stages]
        batches = [_standardised(batches[0])] if axis else batches
        return cls(batches, torch.cat([part.returns for part in parts], axis))


def draw_noise(
    policy: Policy,
    model: LearnedModel,
    shape: tuple[int, int, int],
    generator: torch.Generator,
    group: int = 1,
) -> Tensor:
    """Draws the noise of the policy and of the members for `shape` = (T, R, H).

    Each run of `group` rollouts meets the same luck, so that their actions alone set them apart.
    """
    tasks, count, length = shape
    luck = model.noise((tasks, count // group, length), generator).repeat_interleave(group, dim=1)
    return torch.cat([policy.head.noise(shape, generator), luck], dim=-1)


@torch.no_grad()
def imagine(
    model: LearnedModel,
    policy: Policy,
    weights: Tensor,
    tasks: Tensor,
    starts: Tensor,
    noise: Tensor,
    max_uncertainty: float | None = None,
    outside: Tensor | None = None,
) -> Rollouts:
    """Rolls each task's policy out in its member, number `task % model.size`.

    Args:
        model: Predicts what follows each action.
        policy: The network.
        weights: Each task's policy weights, [T, P]; or [1, P] for all.
        tasks: Task ids, [T].
        starts: First states, [T, R, S].
        noise: From `draw_noise`, [T, R, H, ...]. Its H is the rollouts' length.
        max_uncertainty: A rollout is truncated with the step at which its uncertainty passes this.
        outside: The exogenous entries to replay, [T, R, H, X].
    """
    head, views, encode = policy.head, policy.unpack(weights), policy.encoder.forward
    action_noise, model_noise = noise.tensor_split([head.width], dim=-1)
    step_noises, outputs, samples = action_noise.unbind(2), [], []

    def act(state: Tensor, step: int) -> Tensor:
        outputs.append(policy.outputs(views, encode(state)))
        samples.append(head.sample(outputs[-1], views.log_std, step_noises[step]))
        return head.to_env(samples[-1], policy.window.last_action(state))

    doubting = max_uncertainty is not None
    paths = model.roll_out(
        tasks % model.size, starts, act, len(step_noises), model_noise, doubting, outside
    )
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


@torch.no_grad()
def to_batch(
    rollouts: Rollouts, weights: Tensor, job: ImaginationJob, model: LearnedModel
) -> Batch:
    """Adds log-probabilities, advantages and value targets to rollouts sampled with `weights`."""
    policy, settings = job.policy, job.settings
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
    return batch if job.rollouts else _standardised(batch)  # A share's waits for the others.


def _standardised(batch: Batch) -> Batch:
    gains = above_rounding(batch.advantages, batch.value_targets * batch.mask)
    return replace(batch, advantages=standardise(gains, batch.mask))


def imagine_and_adapt(job: ImaginationJob, model: LearnedModel) -> MetaBatch:
    """Imagines with the meta-policy, adapts to each task, and imagines again."""
    policy, settings, generator = job.policy, job.settings, torch_generator(job.seed)
    inner_count = min(settings.inner_rollouts_per_task, job.starts.shape[1])
    counts = [inner_count] * settings.inner_adaptation_steps + [job.starts.shape[1]]
    weights = policy.weights.detach()
    batches: list[Batch] = []
    returns = []
    for count in counts:
        if batches:
            weights = weights.expand(len(job.tasks), -1)
            weights, batches[-1] = bounded_step(policy, weights, batches[-1], settings.inner_lr)
        shape = (job.num_tasks, count, settings.rollout_length)
        noise = draw_noise(policy, model, shape, generator, settings.rollouts_per_start)
        own, trust = job.rollouts or slice(count), settings.max_uncertainty
        noise = noise[:, own].to(weights.device).index_select(0, job.tasks)
        starts, outside = job.starts[:, own], job.outside[:, own]
        rollouts = imagine(model, policy, weights, job.tasks, starts, noise, trust, outside)
        batches.append(to_batch(rollouts, weights, job, model))
        returns.append(rollouts.returns()[:, : counts[0]])
    return MetaBatch(batches, torch.stack([returns[0], returns[-1]], dim=-1))
