"""The inner step and the meta-objective, for all tasks at once."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from rllib_mbmpo.core.settings import MetaSettings
from rllib_mbmpo.core.trajectories import Batch, task_mean
from rllib_mbmpo.maml.actions import ActionHead
from rllib_mbmpo.maml.policy import Policy

OVERSHOOT_COEFF = 0.1
MOST_INNER_KL = 0.5


class MetaLoss(NamedTuple):
    """The scalar to minimise, and its detached parts. `inner_kl` has one entry per inner step."""

    total: Tensor
    surrogate: Tensor
    entropy: Tensor
    inner_kl: Tensor


def inner_step(
    policy: Policy, weights: Tensor, batch: Batch, lr: float, differentiable: bool = False
) -> tuple[Tensor, Tensor]:
    """Takes one policy-gradient step per task: w' = w + lr * grad_w E[pi_w / pi_sampler * A].

    Sampling and the meta-objective both call this on the whole batch, so the policy that the
    objective starts from is exactly the one that sampled.

    Args:
        policy: The network.
        weights: Each task's weights, [T, P].
        batch: Steps sampled before this adaptation.
        lr: The step size.
        differentiable: Whether gradients flow back through the step, second order included.

    Returns:
        The adapted weights [T, P], and an estimate of KL(sampler || pi_w) per task, [T].
    """
    with torch.enable_grad(), policy.network.kernels(batch.features):
        if not differentiable:
            weights = weights.detach().requires_grad_()
        views = policy.unpack(weights)
        outputs = policy.outputs(views, batch.features)
        log_ratio = policy.head.log_prob(outputs, views.log_std, batch.samples) - batch.log_probs
        ratio = _ratio(log_ratio)
        gain = task_mean(ratio * batch.advantages, batch.mask).sum()
        (gradient,) = torch.autograd.grad(gain, weights, create_graph=differentiable)
    with torch.set_grad_enabled(differentiable):
        return weights.add(gradient, alpha=lr), task_mean(ratio - 1 - log_ratio, batch.mask)


@torch.no_grad()
def bounded_step(policy: Policy, weights: Tensor, batch: Batch, lr: float) -> tuple[Tensor, Batch]:
    """Takes the inner step, shortened for each task that it would move by more than `MOST_INNER_KL`.

    The gradient grows as the noise shrinks and with the network's width, so no one rate suits a run.

    Returns:
        The adapted weights [T, P], and the batch on which `inner_step` gives just those.
    """
    adapted, _ = inner_step(policy, weights, batch, lr)
    views = policy.unpack(adapted)
    outputs = policy.outputs(views, batch.features)
    log_ratio = policy.head.log_prob(outputs, views.log_std, batch.samples) - batch.log_probs
    kl = task_mean(-log_ratio, batch.mask)[:, None]
    share = (MOST_INNER_KL / kl.clamp(min=MOST_INNER_KL)).sqrt()
    return weights.lerp(adapted, share), replace(batch, advantages=share * batch.advantages)


def meta_loss(
    policy: Policy,
    weights: Tensor,
    before: Sequence[Batch],
    after: Batch,
    kl_coeffs: Tensor,
    settings: MetaSettings,
) -> MetaLoss:
    """Returns PPO's clipped loss of the adapted policies, as a function of the meta-weights.

    Args:
        policy: The network.
        weights: The meta-weights, [1, P].
        before: The batch of each inner step. They only shape the adaptation.
        after: Steps sampled by the adapted policies. The loss is taken on these.
        kl_coeffs: The weight of each inner step's KL penalty.
        settings: Step size, clipping and entropy bonus.
    """
    kls = []
    for batch in before:
        weights = weights.expand(len(batch.mask), -1)
        weights, kl = inner_step(policy, weights, batch, settings.inner_lr, differentiable=True)
        kls.append(kl.mean())
    inner_kl = torch.stack(kls) if kls else torch.zeros_like(kl_coeffs)

    views = policy.unpack(weights)
    outputs = policy.outputs(views, after.features)
    loss, surrogate, entropy = outer_loss(policy.head, outputs, views.log_std, after, settings)
    return MetaLoss(kl_coeffs @ inner_kl + loss, surrogate, entropy, inner_kl.detach())


def outer_loss(
    head: ActionHead, outputs: Tensor, log_std: Tensor, after: Batch, settings: MetaSettings
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns PPO's loss of the `outputs` [T, N, D] on `after`; and its surrogate and entropy."""
    mask = after.mask
    shares = mask / mask.sum(1, keepdim=True).clamp_(min=1).mul_(len(mask))
    ratio = _ratio(head.log_prob(outputs, log_std, after.samples) - after.log_probs)
    clipped = ratio.clamp(1 - settings.clip_param, 1 + settings.clip_param)
    gain = torch.minimum(ratio * after.advantages, clipped * after.advantages)
    entropy = head.entropy(outputs, log_std)
    objective = gain.add(entropy, alpha=settings.entropy_coeff)
    objective = objective.sub(head.overshoot(outputs), alpha=OVERSHOOT_COEFF)
    loss = (objective * -shares).sum()
    return loss, (gain.detach() * shares).sum(), (entropy.detach() * shares).sum()


def _ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=5.0).exp()
