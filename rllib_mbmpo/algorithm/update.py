"""The outer step: PPO on the meta-policy, and regression for the critic."""

import math
from functools import partial

import torch
from torch import Tensor, nn

from rllib_mbmpo.algorithm.batches import Batch
from rllib_mbmpo.algorithm.critic import Critic
from rllib_mbmpo.algorithm.objective import PolicyLoss, adapt, meta_loss, policy_loss
from rllib_mbmpo.algorithm.policy import Policy
from rllib_mbmpo.config.settings import MetaSettings
from rllib_mbmpo.nets.optimisers import Adam, PreconditionedAdam


class MetaOptimiser(nn.Module):
    """Holds the moments of the policy's and the critic's optimisers."""

    def __init__(self, policy: Policy, critic: Critic) -> None:
        super().__init__()
        self.policy_moments = Adam(policy.weights)
        self.critic_moments = PreconditionedAdam(critic.weights, critic.network)

    def update(
        self,
        policy: Policy,
        critic: Critic,
        before: Batch | None,
        after: Batch,
        settings: MetaSettings,
        generator: torch.Generator,
        loss: PolicyLoss = policy_loss,
    ) -> dict[str, float]:
        """Takes `maml_optimizer_steps` steps, and returns the metrics of the last.

        Args:
            policy: Changed in place.
            critic: Changed in place.
            before: What the policies were adapted on, if they were.
            after: What they then sampled.
            settings: Rates and limits.
            generator: Shuffles the minibatches.
            loss: Scores each of the steps `after`.
        """
        critic.rescale(after.value_targets[after.mask > 0])
        order = torch.randperm(after.mask.shape[1], generator=generator).to(after.mask.device)
        parts = [
            after.map(partial(torch.index_select, dim=1, index=rows))
            for rows in order.split(math.ceil(len(order) / settings.num_minibatches))
        ]
        batches = [parts[step % len(parts)] for step in range(settings.maml_optimizer_steps)]
        metrics = _step_policy(policy, self.policy_moments, before, batches, settings, loss)
        metrics["vf_loss"] = _step_critic(critic, self.critic_moments, batches, settings)
        return dict(zip(metrics, torch.stack([*metrics.values()]).tolist(), strict=True))


def _step_policy(
    policy: Policy,
    moments: Adam,
    before: Batch | None,
    batches: list[Batch],
    settings: MetaSettings,
    step_loss: PolicyLoss,
) -> dict[str, Tensor]:
    """The first step differentiates through the adaptation. The others keep its outcome."""
    context = (
        adapt(policy, policy.weights, before, settings, differentiable=True) if before else None
    )
    for after in batches:
        loss = meta_loss(policy, policy.weights, context, after, settings, step_loss)
        context = None if context is None else context.detach()
        (gradient,) = torch.autograd.grad(loss.total, policy.weights)
        norm = torch.linalg.vector_norm(gradient)
        if settings.grad_clip is not None:
            gradient = gradient * (settings.grad_clip / norm).clamp(max=1.0)
        moments.step(policy.weights, gradient, settings.lr)
        policy.limit_std(settings.min_log_std, settings.max_log_std)
    return {
        "total_loss": loss.total.detach(),
        "policy_loss": loss.policy,
        "entropy": loss.entropy,
        "gradient_norm": norm,
    }


def _step_critic(
    critic: Critic, moments: Adam, batches: list[Batch], settings: MetaSettings
) -> Tensor:
    """Returns the last step's loss."""
    moments.resume()
    for batch in batches:
        loss = critic.loss(batch)
        moments.step(
            critic.weights, torch.autograd.grad(loss, critic.weights)[0], settings.critic_lr
        )
    return loss.detach()
