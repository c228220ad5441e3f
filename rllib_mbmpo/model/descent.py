"""The members' loss, and the gradient steps of a fit. Members share nothing, so they can be fitted apart.

The loss is Huber's on quantities and the reward, and cross-entropy on logits. The expected errors are
fitted by a Laplace likelihood that does not move the means. Otherwise a member could excuse itself from
the hard steps, such as contacts, by calling them noise.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from rllib_mbmpo.model.ensemble import ERROR_OFFSET, Ensemble
from rllib_mbmpo.nets.backprop import differentiable
from rllib_mbmpo.nets.optimisers import Adam, rate_share
from rllib_mbmpo.nets.workers import Workers

HUBER_WIDTH = 0.1
# Of the loss on the predicted errors. It is small, to leave the network's capacity to the means.
ERROR_LOSS_WEIGHT = 0.1
LEAST_ERROR = 0.01
MOST_SURPRISE = 3.0  # A rare jump would otherwise shake the layers that the means share.


def losses(ensemble: Ensemble, outputs: Tensor, targets: Tensor, with_ends: bool) -> Tensor:
    """Returns each example's loss, [...], without the term of the expected errors.

    Args:
        ensemble: Gives the layout.
        outputs: Raw, [..., D].
        targets: From `Ensemble.targets`, with the same leading axes.
        with_ends: Whether termination is learned.
    """
    n = ensemble.num_quantities + 1
    terms = [
        F.smooth_l1_loss(outputs[..., :n], targets[..., :n], beta=HUBER_WIDTH, reduction="none"),
        -ensemble.class_log_probs(outputs) * targets[..., n:-1],
    ]
    if with_ends:
        logits, ended = outputs[..., -1:], targets[..., -1:]
        terms.append(F.binary_cross_entropy_with_logits(logits, ended, reduction="none"))
    return torch.cat(terms, dim=-1).sum(-1)


def loss_gradients(ensemble: Ensemble, outputs: Tensor, targets: Tensor, with_ends: bool) -> Tensor:
    """Returns the gradient of all terms with respect to the `outputs`, [..., D]. See `losses`."""
    n, k = ensemble.num_quantities + 1, ensemble.num_noisy
    values, _, errors, logits = outputs.split_with_sizes(
        [n, outputs.shape[-1] - n - k - 1, k, 1], -1
    )
    misses = values - targets[..., :n]
    parts = [(misses / HUBER_WIDTH).clamp_(-1, 1)]
    if ensemble.num_categories:
        parts.append(ensemble.class_log_probs(outputs).exp() - targets[..., n:-1])
    if k:  # Of miss / size + log(size).
        errors = errors - ERROR_OFFSET
        size = F.softplus(errors).add_(LEAST_ERROR)
        surprise = misses[..., :k].abs().div_(size).clamp_(max=MOST_SURPRISE)
        parts.append(surprise.sub_(1).mul_(errors.sigmoid_()).div_(size).mul_(-ERROR_LOSS_WEIGHT))
    parts.append(logits.sigmoid() - targets[..., -1:] if with_ends else torch.zeros_like(logits))
    return torch.cat(parts, dim=-1)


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
        network = differentiable(ensemble.network, weights)

        @torch.inference_mode()
        def differentiate(picks: Tensor) -> tuple[Tensor, Callable[[], Tensor]]:
            inputs = torch.embedding(self.inputs, picks)
            outputs, backward = network(inputs)
            targets, size = torch.embedding(self.targets, picks), picks.shape[1]
            batch = (ensemble, ensemble.completed(outputs, inputs), targets, self.with_ends)
            gradients = ensemble.through_completion(loss_gradients(*batch))
            if self.unfinished is not None:
                is_dynamics = torch.ones_like(gradients[0, 0], dtype=torch.bool)
                is_dynamics[[ensemble.num_quantities, -1]] = False
                gradients.masked_fill_(self.unfinished[picks, None] & is_dynamics, 0.0)
            gradient = backward(gradients.div_(size))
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
    weights, move = job.weights.requires_grad_(), job.optimiser.stepper(job.weights)
    steps, differentiate = job.picks.shape[1], job.data.differentiator(job.ensemble, weights)
    for step, picks in enumerate(job.picks.unbind(1)):
        gradient, loss = differentiate(picks)
        move(gradient, job.lr * rate_share(step, steps), job.decay)
    return Fitted(weights.detach(), job.optimiser, loss())
