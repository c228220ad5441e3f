"""The outer step: PPO on the meta-policy."""

import math
from functools import partial

import torch
from torch import Tensor

from rllib_mbmpo.algorithm.batches import Batch
from rllib_mbmpo.algorithm.objective import PolicyLoss, adapt, meta_loss
from rllib_mbmpo.algorithm.policy import Policy
from rllib_mbmpo.config.settings import MetaSettings
from rllib_mbmpo.nets.optimisers import Adam, Rate

MINIBATCHES = 4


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
