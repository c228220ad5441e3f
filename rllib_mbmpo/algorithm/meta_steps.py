"""The meta-steps that follow one fit, and what each hands to the next."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.algorithm.agent import Agent
from rllib_mbmpo.algorithm.batches import Batch
from rllib_mbmpo.algorithm.imagination import ImaginationJob, MetaBatch
from rllib_mbmpo.algorithm.objective import PolicyLoss, adapt, meta_loss, policy_loss
from rllib_mbmpo.algorithm.policy import Policy
from rllib_mbmpo.algorithm.starts import Starts
from rllib_mbmpo.config.settings import MetaSettings, Settings
from rllib_mbmpo.data.seeds import Purpose, derive_seed, torch_generator
from rllib_mbmpo.errors import TrainingError, warn
from rllib_mbmpo.nets.optimisers import Adam, Descent, Learned, Rate
from rllib_mbmpo.nets.replay import Replay

MAX_FAILED_UPDATES, MINIBATCHES = 10, 4
INNER_ROLLOUTS = 6  # Each task's next inner step learns from this many rollouts.


class _Step(NamedTuple):
    """An outer step's metrics and minibatches, and the data and outcome of the inner step after it."""

    metrics: dict[str, Tensor]
    batches: list[Batch]
    adapted_on: Batch
    context: Tensor


class MetaSteps:
    """Trains an agent in place. Each inner step reuses rollouts of the meta-step before.

    Attributes:
        count: The number of meta-steps in this round.
        done: How many have been taken.
        before: The imagined steps for the next inner step. The first meta-step has none.
    """

    def __init__(self, agent: Agent, starts: Starts, settings: Settings, count: int) -> None:
        self._agent, self._starts, self._settings = agent, starts, settings
        self.count, self.done = count, 0
        self.before: Batch | None = None
        self._last: MetaBatch | None = None
        self._context = agent.policy.zero_context(
            len(agent.adapted), settings.meta.inner_parameters
        )
        replays = bool(settings.torch_compile_learner) and not settings.network.custom_model
        self._replay_rollouts = Replay(replays)
        self._replay_update = Replay(replays and not settings.policy_loss)
        critic = Learned(agent.critic.weights, agent.critic_optimiser, settings.meta.critic_lr)
        self._critic_descent = Descent(agent.critic.loss, critic, can_replay=replays)

    def _seed(self, purpose: Purpose) -> int:
        record = self._agent.record
        return derive_seed(self._settings.seed, purpose, record.updates + record.updates_undone)

    def job(self) -> ImaginationJob:
        """Plans the next step's rollouts."""
        agent, seed = self._agent, self._seed(Purpose.IMAGINE)
        starts, exogenous = self._starts.draw(self._last, np.random.default_rng(seed))
        networks = (agent.policy, self._context, agent.critic, agent.record.reward_centre)
        return ImaginationJob(
            *networks, starts, exogenous, seed, self._settings.meta, self._replay_rollouts
        )

    def update(self, sampled: MetaBatch) -> dict[str, float]:
        """Takes the outer step on `sampled`, and adapts anew. Returns no metrics if the step diverged.

        Over the second half of the steps the rate falls to 0, so that the policy which meets the
        real env is not a noisy one.
        """
        agent, after, meta = self._agent, sampled.batch, self._settings.meta
        record, present = agent.record, agent.state_dict()
        former = {name: tensor.clone() for name, tensor in present.items()}
        lr = after.mask.new_full((), meta.lr * min(1.0, 2 * (1 - self.done / self.count)))
        self.done, self._last = self.done + 1, sampled
        generator = torch_generator(self._seed(Purpose.UPDATE))
        order = torch.randperm(after.mask.shape[1], generator=generator)
        order = order.to(lr.device, non_blocking=True)
        step = self._replay_update(self._outer_step, self.before, after, order, lr)
        critic_losses = [self._critic_descent.step(batch) for batch in step.batches]
        metrics = step.metrics | {"vf_loss": critic_losses[-1]}
        # Any infinity or NaN makes this sum NaN, and it is quicker than `isfinite`.
        has_diverged = sum(tensor.mul(0).sum() for tensor in present.values()) != 0
        record.imagined_steps += int(after.mask.sum())
        if has_diverged:
            agent.load_state_dict(former)
            self._count_failure(after)
            return {}
        record.updates, record.failed_updates_in_a_row = record.updates + 1, 0
        self.before = step.adapted_on.map(torch.clone) if meta.inner_adaptation_steps else None
        self._context = step.context.clone()
        return dict(zip(metrics, torch.stack([*metrics.values()]).tolist(), strict=True))

    def _outer_step(self, before: Batch | None, after: Batch, order: Tensor, lr: Tensor) -> _Step:
        agent, policy, meta = self._agent, self._agent.policy, self._settings.meta
        agent.critic.rescale(after.value_targets, after.mask)
        batches = minibatches(after, order, meta.maml_optimizer_steps)
        loss = self._settings.policy_loss or policy_loss
        metrics = step_policy(policy, agent.policy_optimiser, before, batches, meta, loss, lr)
        first = after.map(lambda column: column[:, : INNER_ROLLOUTS * meta.rollout_length])
        context = adapt(policy, policy.weights, first, meta)
        agent.adapted.copy_(policy.with_context(policy.weights.detach(), context))
        return _Step(metrics, batches, first, context)

    def _count_failure(self, batch: Batch) -> None:
        record, meta = self._agent.record, self._settings.meta
        record.updates_undone += 1
        record.failed_updates_in_a_row += 1
        if not batch.mask.any():
            cause = "the reward function gives NaN or infinity for imagined steps"
        else:
            cause = (
                f"the gradient is not finite; check the size of the rewards, lr={meta.lr:g}, "
                f"critic_lr={meta.critic_lr:g} and inner_lr={meta.inner_lr:g}"
            )
        if record.failed_updates_in_a_row >= MAX_FAILED_UPDATES:
            raise TrainingError(f"{MAX_FAILED_UPDATES} policy updates in a row failed: {cause}.")
        warn(f"A policy update was undone: {cause}.")


def minibatches(batch: Batch, order: Tensor, count: int) -> list[Batch]:
    """Splits each task's steps, in that `order`, into `MINIBATCHES` parts; cycles to `count` parts."""
    parts = [
        batch.map(partial(torch.index_select, dim=1, index=rows))
        for rows in order.split(math.ceil(len(order) / MINIBATCHES))
    ]
    return [parts[step % len(parts)] for step in range(count)]


def step_policy(
    policy: Policy,
    optimiser: Adam,
    before: Batch | None,
    batches: list[Batch],
    settings: MetaSettings,
    step_loss: PolicyLoss,
    lr: Rate,
) -> dict[str, Tensor]:
    """Takes a step on each of `batches`, which the policies sampled after adapting on `before`.

    The first step differentiates through the adaptation, and the others keep its outcome.

    Returns:
        The metrics of the last step.
    """
    context = None
    if before is not None:
        context = adapt(policy, policy.weights, before, settings, differentiable=True)
    for after in batches:
        loss = meta_loss(policy, policy.weights, context, after, settings, step_loss)
        context = None if context is None else context.detach()
        (gradient,) = torch.autograd.grad(loss.total, policy.weights)
        norm = torch.linalg.vector_norm(gradient)
        if settings.grad_clip is not None:
            gradient = gradient * (settings.grad_clip / norm).clamp(max=1.0)
        optimiser.step(policy.weights, gradient, lr)
        policy.limit_std(settings.max_log_std)
    losses = {"total_loss": loss.total.detach(), "policy_loss": loss.policy}
    return losses | {"entropy": loss.entropy, "gradient_norm": norm}
