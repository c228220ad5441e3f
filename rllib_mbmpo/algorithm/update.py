"""The outer step: PPO on the meta-policy, and regression for the critic."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rllib_mbmpo.algorithm.batches import Batch
from rllib_mbmpo.algorithm.critic import Critic
from rllib_mbmpo.algorithm.objective import adapt, meta_loss
from rllib_mbmpo.algorithm.policy import Policy
from rllib_mbmpo.config.settings import MetaSettings
from rllib_mbmpo.nets.backprop import differentiable
from rllib_mbmpo.nets.optimisers import Adam, PreconditionedAdam
from rllib_mbmpo.nets.workers import ALONE, Workers


class Stepped(NamedTuple):
    """A network's weights and moments after its steps, and the figures of the last."""

    state: list[Tensor]
    figures: dict[str, Tensor]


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
        workers: Workers = ALONE,
    ) -> dict[str, float]:
        """Takes `maml_optimizer_steps` steps, and returns the metrics of the last.

        Args:
            policy: Changed in place.
            critic: Changed in place.
            before: What the policies were adapted on, if they were.
            after: What they then sampled.
            settings: Rates and limits.
            generator: Shuffles the minibatches.
            workers: Take one network each.
        """
        critic.rescale(after.value_targets[after.mask > 0])
        order = torch.randperm(after.mask.shape[1], generator=generator).to(after.mask.device)
        parts = [
            after.map(partial(torch.index_select, dim=1, index=rows))
            for rows in order.split(math.ceil(len(order) / settings.num_minibatches))
        ]
        batches = [parts[step % len(parts)] for step in range(settings.maml_optimizer_steps)]
        regress = partial(_step_critic, critic, self.critic_moments, batches, settings)
        ascend = partial(_step_policy, policy, self.policy_moments, before, batches, settings)
        of_critic, of_policy = workers.start([regress, ascend])()
        states = _state(policy, self.policy_moments) + _state(critic, self.critic_moments)
        for own, new in zip(states, of_policy.state + of_critic.state, strict=True):
            own.copy_(new)
        metrics = of_policy.figures | of_critic.figures
        return dict(zip(metrics, torch.stack([*metrics.values()]).tolist(), strict=True))


def _state(network: Policy | Critic, moments: Adam) -> list[Tensor]:
    return [network.weights.detach(), *moments.buffers()]


def _step_policy(
    policy: Policy,
    moments: Adam,
    before: Batch | None,
    batches: list[Batch],
    settings: MetaSettings,
) -> Stepped:
    """The first step differentiates through the adaptation. The others keep its outcome."""
    context = (
        adapt(policy, policy.weights, before, settings, differentiable=True) if before else None
    )
    for after in batches:
        loss = meta_loss(policy, policy.weights, context, after, settings)
        context = None if context is None else context.detach()
        (gradient,) = torch.autograd.grad(loss.total, policy.weights)
        norm = torch.linalg.vector_norm(gradient)
        if settings.grad_clip is not None:
            gradient = gradient * (settings.grad_clip / norm).clamp(max=1.0)
        moments.step(policy.weights, gradient, settings.lr)
        policy.limit_std(settings.min_log_std, settings.max_log_std)
    figures = {
        "total_loss": loss.total.detach(),
        "policy_loss": -loss.surrogate,
        "entropy": loss.entropy,
        "gradient_norm": norm,
    }
    return Stepped(_state(policy, moments), figures)


def _step_critic(
    critic: Critic, moments: Adam, batches: list[Batch], settings: MetaSettings
) -> Stepped:
    network, move = differentiable(critic.network, critic.weights), moments.stepper(critic.weights)
    for batch in batches:
        gradient, loss = critic.gradient(network, batch)
        move(gradient, settings.critic_lr, 0.0)
    return Stepped(_state(critic, moments), {"vf_loss": loss})
