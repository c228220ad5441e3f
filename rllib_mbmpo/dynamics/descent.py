"""The gradient steps of a fit. Members share nothing in them, so they can be fitted apart."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from rllib_mbmpo.core.workers import Workers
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
    """Encoded inputs [N, I] and their targets [N, D], and whether any episode has terminated.

    `unfinished` [N] marks the steps that teach only their reward and their end, if there are any.
    """

    inputs: Tensor
    targets: Tensor
    with_ends: bool
    unfinished: Tensor | None = None

    def differentiator(self, ensemble: Ensemble, weights: Tensor) -> Differentiate:
        """See `TrainingSet`."""
        network = Backprop(ensemble.network, weights)

        @torch.inference_mode()
        def differentiate(picks: Tensor) -> tuple[Tensor, Callable[[], Tensor]]:
            outputs, backward = network(torch.embedding(self.inputs, picks))
            targets, size = torch.embedding(self.targets, picks), picks.shape[1]
            batch = (ensemble, ensemble.learned_part(outputs), targets, self.with_ends)
            pulls = ensemble.learned_part(slopes(*batch))
            if self.unfinished is not None:
                is_dynamics = torch.ones_like(pulls[0, 0], dtype=torch.bool)
                is_dynamics[[ensemble.num_quantities, -1]] = False
                pulls.masked_fill_(self.unfinished[picks, None] & is_dynamics, 0.0)
            gradient = backward(pulls.div_(size))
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

    def start(self, workers: Workers) -> Callable[[], Tensor]:
        """Shares the members out. Returns what puts the outcome in place, and gives the summed loss."""
        size = len(self.weights)
        count = min(workers.count, size)
        # The last worker gets the fewest, since the rest of a fit falls to it.
        ends = pairwise(-(-size * index // count) for index in range(count + 1))
        shares = [slice(*pair) for pair in ends]
        wait = workers.start([partial(descend, self._part(rows)) for rows in shares])

        def finish() -> Tensor:
            parts = wait()
            for rows, part in zip(shares, parts, strict=True):
                self.weights.detach()[rows] = part.weights
                self.optimiser.take(rows, part.optimiser)
            return torch.stack([part.loss for part in parts]).sum()

        return finish

    def _part(self, rows: slice) -> FitJob:
        weights, optimiser = self.weights[rows].detach().clone(), self.optimiser.part(rows)
        return replace(self, weights=weights, optimiser=optimiser, picks=self.picks[rows])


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
