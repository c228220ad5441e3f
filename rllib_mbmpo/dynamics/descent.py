"""The gradient steps of a fit. Members share nothing in them, so they can be fitted apart."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from rllib_mbmpo.dynamics.ensemble import Ensemble
from rllib_mbmpo.dynamics.losses import losses, slopes
from rllib_mbmpo.nets.adam import Adam, rate_share
from rllib_mbmpo.nets.backprop import Backprop

# Maps each member's picks [K, B] to the gradient [K, P] of its mean loss on them, and to what works
# out the sum of those losses.
Differentiate = Callable[[Tensor], tuple[Tensor, Callable[[], Tensor]]]


class TrainingSet(Protocol):
    """Numbered examples, on the ensemble's device."""

    def differentiator(self, ensemble: Ensemble, weights: Tensor) -> Differentiate:
        """Prepares for a fit in which some members' `weights` [K, P] change in place."""


class SingleSteps(NamedTuple):
    """Encoded inputs [N, I] and their targets [N, D], and whether any episode has terminated."""

    inputs: Tensor
    targets: Tensor
    with_ends: bool

    def differentiator(self, ensemble: Ensemble, weights: Tensor) -> Differentiate:
        """See `TrainingSet`."""
        network = Backprop(ensemble.network, weights)

        @torch.inference_mode()
        def differentiate(picks: Tensor) -> tuple[Tensor, Callable[[], Tensor]]:
            outputs, backward = network(torch.embedding(self.inputs, picks))
            targets, size = torch.embedding(self.targets, picks), picks.shape[1]
            batch = (ensemble, ensemble.learned_part(outputs), targets, self.with_ends)
            gradient = backward(ensemble.learned_part(slopes(*batch)).div_(size))
            return gradient, lambda: losses(*batch).sum() / size

        return differentiate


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
    steps, differentiate = job.picks.shape[1], job.data.differentiator(job.ensemble, weights)
    for step, picks in enumerate(job.picks.unbind(1)):
        gradient, loss = differentiate(picks)
        job.optimiser.step(
            weights, gradient, job.lr * rate_share(step, steps), job.decay, first + step
        )
    return Fitted(weights.detach(), job.optimiser, loss())


def here(job: FitJob) -> Callable[[], Fitted]:
    """Returns what does the job in this process."""
    return partial(descend, job)
