"""Lets the policy that users get be a running mean of the one that learns, or an earlier such mean."""

import math

import torch
from torch import Tensor, nn

from rllib_mbmpo.algorithm.policy import Policy

# The mean reaches back over at most this share of a run's meta-steps, so that a young one is not held up.
MOST_OF_RUN = 0.1


class Averaging(nn.Module):
    """Each fit has errors of its own, and the policy follows them. A mean over several fits does not.

    Between rounds of meta-steps the policy holds the deployed weights. Within one it holds the
    learning weights, which those do not affect.

    Attributes:
        lead: The learning weights less those in the policy, [1, P].
        mean_lead: The same of their mean. It is 0 unless the mean is held back.
        best: The deployed weights under which the real episodes earned most.
        former: The weights that were deployed when this round began.
    """

    lead: Tensor
    mean_lead: Tensor
    best: Tensor

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        for name in ("lead", "mean_lead", "best"):
            self.register_buffer(name, torch.zeros_like(policy.weights))
        self.former = self._mean = policy.weights.detach()

    @torch.no_grad()
    def resume(self, policy: Policy) -> None:
        """Begins a round. If that is cut short, the mean starts afresh from where it got to."""
        self.former, self._mean = policy.weights.clone(), policy.weights + self.mean_lead
        policy.weights.add_(self.lead)
        self.forget()

    def forget(self) -> None:
        """Makes the weights in the policy the only ones."""
        self.lead.zero_()
        self.mean_lead.zero_()

    @torch.no_grad()
    def settle(self, policy: Policy, steps: int, span: int, lifetime_steps: int) -> None:
        """Ends a round of `steps` meta-steps. What is `span` of them old has 1/e of its weight left."""
        if reach := min(span, MOST_OF_RUN * lifetime_steps):
            self.lead.copy_(math.exp(-steps / reach) * (policy.weights - self._mean))
            policy.weights.sub_(self.lead)

    @torch.no_grad()
    def deploy(self, policy: Policy, weights: Tensor) -> None:
        """After `settle`, deploys other `weights`. Learning and its mean go on from their own."""
        for lead in (self.lead, self.mean_lead):
            lead.add_(policy.weights - weights)
        policy.weights.copy_(weights)
