"""The gradients of the outer step. They are sums over tasks, so tasks can be worked out apart."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from rllib_mbmpo.core.settings import MetaSettings
from rllib_mbmpo.core.trajectories import Batch
from rllib_mbmpo.maml.critic import Critic
from rllib_mbmpo.maml.objective import meta_loss
from rllib_mbmpo.maml.policy import Policy


class Gradients(NamedTuple):
    """Those of one minibatch, and its losses; each a mean over some tasks.

    Attributes:
        policy: Of the meta-objective, [1, P].
        losses: Its total, surrogate and entropy, then each inner step's KL.
        critic: Of the critic's loss, [1, Q].
        critic_loss: That loss.
        num_tasks: How many tasks the first two are a mean over.
        num_steps: And how many valid steps the other two.
    """

    policy: Tensor
    losses: Tensor
    critic: Tensor
    critic_loss: Tensor
    num_tasks: int
    num_steps: Tensor

    @classmethod
    def join(cls, parts: Sequence[Gradients]) -> Gradients:
        """Returns what one job of all the `parts`' tasks would have."""
        tasks = torch.tensor([float(part.num_tasks) for part in parts])
        steps = torch.stack([part.num_steps for part in parts])

        def mean(name: str, counts: Tensor) -> Tensor:
            values = torch.stack([getattr(part, name) for part in parts], dim=-1)
            return values @ (counts / counts.sum().clamp(min=1))

        return cls(
            mean("policy", tasks),
            mean("losses", tasks),
            mean("critic", steps),
            mean("critic_loss", steps),
            int(tasks.sum()),
            steps.sum(),
        )


@dataclass(frozen=True)
class UpdateJob:
    """One meta-step's rollouts of some of the tasks.

    Attributes:
        policy: The meta-policy.
        critic: Its critic.
        before: The batch of each inner step.
        minibatches: The parts of the post-adaptation batch.
        kl_coeffs: The weight of each inner step's KL penalty.
        settings: Step size, clipping and entropy bonus.
    """

    policy: Policy
    critic: Critic
    before: list[Batch]
    minibatches: list[Batch]
    kl_coeffs: Tensor
    settings: MetaSettings

    def split(self, count: int) -> list[UpdateJob]:
        """Shares the tasks out, in order, over at most `count` jobs."""
        count = min(count, len(self.minibatches[0].mask))

        def share(batches: list[Batch], index: int) -> list[Batch]:
            return [batch.map(lambda x: x.tensor_split(count)[index]) for batch in batches]

        return [
            replace(self, before=share(self.before, i), minibatches=share(self.minibatches, i))
            for i in range(count)
        ]

    def gradients(self, step: int) -> Gradients:
        """Differentiates the losses of minibatch number `step`, at the networks' present weights."""
        policy, critic = self.policy, self.critic
        batch = self.minibatches[step % len(self.minibatches)]
        loss = meta_loss(policy, policy.weights, self.before, batch, self.kl_coeffs, self.settings)
        critic_loss = critic.loss(batch.features, batch.value_targets, batch.mask)
        of_policy, of_critic = torch.autograd.grad(
            loss.total + critic_loss, [policy.weights, critic.weights]
        )
        losses = torch.cat([torch.stack(loss[:3]).detach(), loss.inner_kl])
        counts = len(batch.mask), batch.mask.sum()
        return Gradients(of_policy, losses, of_critic, critic_loss.detach(), *counts)
