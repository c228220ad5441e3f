"""The inner step and the meta-objective, for all tasks at once."""

from typing import NamedTuple

import torch
from torch import Tensor

from rllib_mbmpo.algorithm.batches import Batch, task_mean
from rllib_mbmpo.algorithm.policy import Policy
from rllib_mbmpo.config.settings import MetaSettings
from rllib_mbmpo.nets.networks import Plain

OVERSHOOT_COEFF = 0.1
LONGEST_STEP = 1.0  # The norm of an inner step.


class MetaLoss(NamedTuple):
    """The scalar to minimise, and its detached parts."""

    total: Tensor
    surrogate: Tensor
    entropy: Tensor


def adapt(
    policy: Policy,
    weights: Tensor,
    batch: Batch,
    settings: MetaSettings,
    differentiable: bool = False,
) -> Tensor:
    """Takes each task's inner steps on its context: c' = c + lr * grad_c E[pi_c / pi_sampler * A].

    Sampling and the meta-objective both call this on the same batch, so the policy that the
    objective starts from is exactly the one that sampled.

    Args:
        policy: The network.
        weights: The meta-weights, [1, P].
        batch: Steps of each task, sampled before this adaptation.
        settings: The number of steps, and their size.
        differentiable: Whether gradients flow back through the steps, second order included.

    Returns:
        The contexts, [T, C]. See `Policy.unpack`.
    """
    context = weights.new_zeros(len(batch.mask), policy.context_size, requires_grad=True)
    weights, kind = (weights, Plain) if differentiable else (weights.detach(), list)
    with torch.enable_grad():
        for _ in range(settings.inner_adaptation_steps):
            views = policy.unpack(weights, context, kind)
            outputs = policy.outputs(views, batch.features)
            ratio = _ratio(policy.head.log_prob(outputs, views.log_std, batch.samples), batch)
            gain = task_mean(ratio * batch.advantages, batch.mask).sum()
            (gradient,) = torch.autograd.grad(gain, context, create_graph=differentiable)
            step = settings.inner_lr * gradient
            excess = step.square().sum(1, keepdim=True) / LONGEST_STEP**2
            context = context + step * excess.clamp(min=1).rsqrt()
    return context if differentiable else context.detach()


def meta_loss(
    policy: Policy, weights: Tensor, context: Tensor | None, after: Batch, settings: MetaSettings
) -> MetaLoss:
    """Returns PPO's clipped loss of the adapted policies, as a function of the meta-weights.

    Args:
        policy: The network.
        weights: The meta-weights, [1, P].
        context: From `adapt`, if the policies were adapted.
        after: Steps sampled by the adapted policies. The loss is taken on these.
        settings: Step size, clipping and entropy bonus.
    """
    head, views, mask = policy.head, policy.unpack(weights, context), after.mask
    outputs = policy.outputs(views, after.features)
    ratio = _ratio(head.log_prob(outputs, views.log_std, after.samples), after)
    clipped = ratio.clamp(1 - settings.clip_param, 1 + settings.clip_param)
    gain = torch.minimum(ratio * after.advantages, clipped * after.advantages)
    entropy = head.entropy(outputs, views.log_std, settings.max_log_std)
    objective = gain + settings.entropy_coeff * entropy - OVERSHOOT_COEFF * head.overshoot(outputs)
    shares = mask / (mask.sum(1, keepdim=True).clamp(min=1) * len(mask))
    surrogate, entropy = ((term.detach() * shares).sum() for term in (gain, entropy))
    return MetaLoss(-(objective * shares).sum(), surrogate, entropy)


def _ratio(log_probs: Tensor, batch: Batch) -> Tensor:
    return (log_probs - batch.log_probs).clamp(max=5.0).exp()
