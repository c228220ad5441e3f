"""The inner step and the meta-objective, for all tasks at once."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rllib_mbmpo.algorithm.batches import Batch, task_mean
from rllib_mbmpo.algorithm.policy import Policy
from rllib_mbmpo.config.settings import MetaSettings
from rllib_mbmpo.model.descent import check_losses

OVERSHOOT_COEFF = 0.1


class PolicySteps(NamedTuple):
    """N imagined steps of each of T tasks. All tensors are [T, N].

    Attributes:
        ratio: Each action's probability under the adapted policy, divided by that when sampled.
        advantages: Each action's advantage, standardised within its task.
        clip_param: How far PPO lets `ratio` move from 1.
    """

    ratio: Tensor
    advantages: Tensor
    clip_param: float


PolicyLoss = Callable[[PolicySteps], Tensor]


def policy_loss(steps: PolicySteps) -> Tensor:
    """Returns PPO's loss of each step, [T, N]: -min(ratio * A, clip(ratio, 1 - e, 1 + e) * A)."""
    clipped = steps.ratio.clamp(1 - steps.clip_param, 1 + steps.clip_param)
    return -torch.minimum(steps.ratio * steps.advantages, clipped * steps.advantages)


class MetaLoss(NamedTuple):
    """The scalar to minimise, and its detached parts."""

    total: Tensor
    policy: Tensor
    entropy: Tensor


def adapt(
    policy: Policy,
    weights: Tensor,
    batch: Batch,
    settings: MetaSettings,
    differentiable: bool = False,
) -> Tensor:
    """Takes each task's inner steps on its context: c' = c + lr * grad_c E[pi_c / pi_sampler * A].

    A step's norm is clipped at 1. Sampling and the meta-objective both call this on the same batch,
    so the policy that the objective starts from is exactly the one that sampled.

    Args:
        policy: The network.
        weights: The meta-weights, [1, P].
        batch: Steps of each task, sampled before this adaptation.
        settings: The number of steps, and their size.
        differentiable: Whether gradients flow back through the steps, second order included.

    Returns:
        The contexts, [T, C]. See `Policy.unpack`.
    """
    context = policy.zero_context(len(batch.mask), settings.inner_parameters).requires_grad_()
    weights = weights if differentiable else weights.detach()
    with torch.enable_grad():
        for _ in range(settings.inner_adaptation_steps):
            views = policy.unpack(weights, context)
            outputs = policy.outputs(views, batch.features)
            ratio = _ratio(policy.head.log_prob(outputs, views.log_std, batch.samples), batch)
            objective = task_mean(ratio * batch.advantages, batch.mask).sum()
            (gradient,) = torch.autograd.grad(objective, context, create_graph=differentiable)
            step = settings.inner_lr * gradient
            context = context + step * step.square().sum(1, keepdim=True).clamp(min=1).rsqrt()
    return context if differentiable else context.detach()


def meta_loss(
    policy: Policy,
    weights: Tensor,
    context: Tensor | None,
    after: Batch,
    settings: MetaSettings,
    step_loss: PolicyLoss = policy_loss,
) -> MetaLoss:
    """Returns the outer loss of the adapted policies, as a function of the meta-weights.

    Args:
        policy: The network.
        weights: The meta-weights, [1, P].
        context: From `adapt`, if the policies were adapted.
        after: Steps sampled by the adapted policies. The loss is taken on these.
        settings: Step size, clipping and entropy bonus.
        step_loss: Scores each step. The entropy bonus is subtracted from it.
    """
    head, views, mask = policy.head, policy.unpack(weights, context), after.mask
    outputs = policy.outputs(views, after.features)
    ratio = _ratio(head.log_prob(outputs, views.log_std, after.samples), after)
    losses = step_loss(PolicySteps(ratio, after.advantages, settings.clip_param))
    check_losses("policy_loss", losses, mask.shape)
    entropy = head.entropy(outputs, views.log_std, settings.max_log_std)
    total = losses - settings.entropy_coeff * entropy + OVERSHOOT_COEFF * head.overshoot(outputs)
    shares = mask / (mask.sum(1, keepdim=True).clamp(min=1) * len(mask))
    parts = ((term.detach() * shares).sum() for term in (losses, entropy))
    return MetaLoss((total * shares).sum(), *parts)


def _ratio(log_probs: Tensor, batch: Batch) -> Tensor:
    return (log_probs - batch.log_probs).clamp(max=5.0).exp()
