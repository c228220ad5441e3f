"""The gradient steps of a fit. Members share nothing in them, so they can be fitted apart."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from rllib_mbmpo.dynamics.ensemble import Ensemble
from rllib_mbmpo.nets.adam import Adam, rate_share
from rllib_mbmpo.nets.networks import Layers


class TrainingSet(Protocol):
    """Numbered examples, on the ensemble's device."""

    def loss(self, ensemble: Ensemble, members: Layers, picks: Tensor) -> Tensor:
        """Sums over the `members` the mean loss of each on its own `picks`, [K, B]."""


class SingleSteps(NamedTuple):
    """Encoded inputs [N, I] and their targets [N, D], and whether any episode has terminated."""

    inputs: Tensor
    targets: Tensor
    with_ends: bool

    def loss(self, ensemble: Ensemble, members: Layers, picks: Tensor) -> Tensor:
        """See `TrainingSet`."""
        rows, shape = picks.flatten(), (*picks.shape, -1)
        outputs = ensemble.raw_outputs(members, self.inputs.index_select(0, rows).view(shape))
        targets = self.targets.index_select(0, rows).view(shape)
        return ensemble.loss(outputs, targets, self.with_ends) / picks.shape[1]


class Fitted(NamedTuple):
    """What `descend` leaves: weights [K, P], their optimiser, and the last step's summed loss."""

    weights: Tensor
    optimiser: Adam
    loss: Tensor


@dataclass(frozen=True)
class FitJob:
    """One fit of some of the members.

    Attributes:
        ensemble: Gives the layout and the scaling.
        weights: Those members', [K, P].
        optimiser: Theirs.
        data: What they learn from.
        picks: Each one's batch for each step, [K, steps, B].
        lr: The peak rate.
        decay: AdamW's.
    """

    ensemble: Ensemble
    weights: Tensor
    optimiser: Adam
    data: TrainingSet
    picks: Tensor
    lr: float
    decay: float

    def singles(self) -> list[FitJob]:
        """Returns a job for each member."""
        return [
            replace(
                self,
                weights=self.weights[rows].detach().clone(),
                optimiser=self.optimiser.part(rows),
                picks=self.picks[rows],
            )
            for rows in (slice(member, member + 1) for member in range(len(self.weights)))
        ]

    @torch.no_grad()
    def take(self, parts: Sequence[Fitted]) -> Fitted:
        """Puts the outcomes of its `singles` in place of its own weights and moments."""
        for member, part in enumerate(parts):
            self.weights[member] = part.weights[0]
            self.optimiser.take(slice(member, member + 1), part.optimiser)
        return Fitted(self.weights, self.optimiser, torch.stack([p.loss for p in parts]).sum())


def descend(job: FitJob) -> Fitted:
    """Takes the job's steps. Its weights and its optimiser change in place."""
    weights, first = job.weights.requires_grad_(), int(job.optimiser.steps)
    steps = job.picks.shape[1]
    for step, picks in enumerate(job.picks.unbind(1)):
        loss = job.data.loss(job.ensemble, job.ensemble.network.unpack(weights), picks)
        (gradient,) = torch.autograd.grad(loss, weights)
        job.optimiser.step(
            weights, gradient, job.lr * rate_share(step, steps), job.decay, first + step
        )
    return Fitted(weights.detach(), job.optimiser, loss.detach())


def here(job: FitJob) -> Callable[[], Fitted]:
    """Returns what does the job in this process."""
    return partial(descend, job)
