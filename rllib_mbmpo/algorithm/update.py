"""The outer step: PPO on the meta-policy, and regression for the critic."""

import math
from functools import partial

import torch
from torch import Tensor

from rllib_mbmpo.algorithm.batches import Batch
from rllib_mbmpo.algorithm.critic import Critic
from rllib_mbmpo.algorithm.objective import PolicyLoss, adapt, meta_loss
from rllib_mbmpo.algorithm.policy import Policy
from rllib_mbmpo.config.settings import MetaSettings
from rllib_mbmpo.nets.optimisers import Adam

MINIBATCHES = 4


def minibatches(batch: Batch, count: int, generator: torch.Generator) -> list[Batch]:
    """Shuffles each task's steps into `MINIBATCHES` parts, and cycles through them `count` times."""
    order = torch.randperm(batch.mask.shape[1], generator=generator).to(batch.mask.device)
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
        optimiser.step(policy.weights, gradient, settings.lr)
        policy.limit_std(settings.max_log_std)
    losses = {"total_loss": loss.total.detach(), "policy_loss": loss.policy}
    return losses | {"entropy": loss.entropy, "gradient_norm": norm}


def step_critic(critic: Critic, optimiser: Adam, batches: list[Batch], lr: float) -> Tensor:
    """Takes a step on each of `batches`, and returns the last one's loss."""
    optimiser.resume()
    for batch in batches:
        loss = critic.loss(batch)
        optimiser.step(critic.weights, torch.autograd.grad(loss, critic.weights)[0], lr)
    return loss.detach()
