"""The gradient of the outer step. It is a mean over tasks, so tasks can be worked out apart."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from rllib_mbmpo.core.settings import MetaSettings
from rllib_mbmpo.core.trajectories import Batch
from rllib_mbmpo.maml.objective import meta_loss, outer_loss
from rllib_mbmpo.maml.policy import Policy
from rllib_mbmpo.nets.backprop import Backprop


class Gradient(NamedTuple):
    """That of one minibatch, and its losses; each a mean over `num_tasks`.

    Attributes:
        policy: Of the meta-objective, [1, P].
        losses: Its total, surrogate and entropy, then each inner step's KL.
    """

    policy: Tensor
    losses: Tensor
    num_tasks: int

    @classmethod
    def join(cls, parts: Sequence[Gradient]) -> Gradient:
        """Returns what one job of all the `parts`' tasks would have."""
        gradients, losses, counts = zip(*parts, strict=True)
        shares = losses[0].new_tensor(counts) / sum(counts)
        means = ((torch.stack(values, dim=-1) * shares).sum(-1) for values in (gradients, losses))
        return cls(next(means), next(means), sum(counts))


@dataclass(frozen=True)
class GradientJob:
    """One minibatch of some of the tasks.

    Attributes:
        policy: The meta-policy.
        before: The batch of each inner step.
        after: A part of the post-adaptation batch.
        kl_coeffs: The weight of each inner step's KL penalty.
        settings: Step size, clipping and entropy bonus.
    """

    policy: Policy
    before: Sequence[Batch]
    after: Batch
    kl_coeffs: Tensor
    settings: MetaSettings

    def split(self, count: int) -> list[GradientJob]:
        """Shares the tasks out, in order, over at most `count` jobs."""
        count = min(count, len(self.after.mask))

        def share(batch: Batch, index: int) -> Batch:
            return batch.map(lambda x: x.tensor_split(count)[index])

        return [
            replace(self, before=[share(b, i) for b in self.before], after=share(self.after, i))
            for i in range(count)
        ]

    def __call__(self) -> Gradient:
        """Differentiates the meta-objective at the policy's present weights."""
        policy, after = self.policy, self.after
        if not (self.before or policy.lstm):
            return self._first_order()
        loss = meta_loss(policy, policy.weights, self.before, after, self.kl_coeffs, self.settings)
        with policy.network.kernels(after.features):
            (gradient,) = torch.autograd.grad(loss.total, policy.weights)
        losses = torch.cat([torch.stack(loss[:3]).detach(), loss.inner_kl])
        return Gradient(gradient, losses, len(after.mask))

    def _first_order(self) -> Gradient:
        """Without an inner step all tasks share one network, and only its head needs autograd."""
        policy, after = self.policy, self.after
        weights, _, log_std = policy.parts(policy.weights.detach())
        rows, backward = Backprop(policy.network, weights)(after.features.flatten(0, 1)[None])
        outputs = rows.reshape(*after.mask.shape, -1).requires_grad_()
        masked = policy.masked(outputs, after.features)
        terms = outer_loss(policy.head, masked, log_std.requires_grad_(), after, self.settings)
        slopes, of_log_std = torch.autograd.grad(terms[0], [outputs, log_std])
        gradient = torch.cat([backward(slopes.reshape(rows.shape)), of_log_std], dim=1)
        return Gradient(gradient, torch.stack(terms).detach(), len(after.mask))
