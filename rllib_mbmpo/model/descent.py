"""The gradient steps of a fit. Members share nothing, so they can be fitted apart."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from rllib_mbmpo.data.columns import num_features
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.model.ensemble import Ensemble
from rllib_mbmpo.model.loss import ModelLoss, model_loss
from rllib_mbmpo.nets.compiling import compiled
from rllib_mbmpo.nets.networks import MLP
from rllib_mbmpo.nets.optimisers import LIGHT_DECAY, Adam, Descent, Learned

CODE_LR = 0.06


class TrainingSet(NamedTuple):
    """N real steps as the members see them.

    Attributes:
        inputs: Encoded, [N, I].
        targets: [N, D].
        regimes: Each step's place among a fleet's codes, [N].
        unfinished: Marks the steps that teach only their reward and termination, if there are any.
    """

    inputs: Tensor
    targets: Tensor
    regimes: Tensor
    unfinished: Tensor | None

    def batch(self, picks: Tensor) -> TrainingSet:
        """Returns each of K members' own `picks` [K, B], with those two axes in place of N."""
        inputs, targets = (torch.embedding(rows, picks) for rows in (self.inputs, self.targets))
        unfinished = None if self.unfinished is None else self.unfinished[picks]
        return TrainingSet(inputs, targets, self.regimes[picks], unfinished)

    def outputs(self, ensemble: Ensemble, weights: Tensor, codes: Tensor | None) -> Tensor:
        """Runs each member on its part of this `batch`."""
        inputs, window = self.inputs, ensemble.window
        if codes is not None:
            first = num_features(window.columns[: window.history_width])
            own = codes[self.regimes]
            inputs = inputs.slice_scatter(own, dim=-1, start=first, end=first + window.code_size)
        outputs = ensemble.raw_outputs(ensemble.network.unpack(weights), inputs)
        if self.unfinished is None:
            return outputs
        is_dynamics = torch.ones_like(outputs[0, 0], dtype=torch.bool)
        is_dynamics[ensemble.num_quantities] = is_dynamics[-1] = False
        return torch.where(self.unfinished[..., None] & is_dynamics, outputs.detach(), outputs)


class Fitted(NamedTuple):
    """What a `FitJob` leaves: weights [K, P], their optimiser, and the last step's summed loss."""

    weights: Tensor
    optimiser: Adam
    loss: Tensor


class Learners(Protocol):
    """Other processes that share out a fit. `faults` counts those lost since the last result."""

    faults: Counter[str]

    def __len__(self) -> int:
        """Returns the number of learners."""

    def run(self, jobs: Sequence[FitJob]) -> list[Fitted]:
        """Runs one job on each learner."""


@dataclass(frozen=True)
class FitJob:
    """One fit of some of the members.

    Attributes:
        ensemble: Gives the layout and the scaling.
        weights: The weights of the members to fit, [K, P].
        optimiser: Holds their moments.
        data: What they learn from.
        picks: Each member's batch for each step, [K, steps, B].
        loss: Scores each step.
        lr: The peak rate.
        decay: The weight decay.
        is_compiled: Whether the loss and its gradient run under `torch.compile`.
        may_replay: Whether a GPU may replay the steps as a CUDA graph.
        codes: A fleet's codes, [U, C], which are learned too.
    """

    ensemble: Ensemble
    weights: Tensor
    optimiser: Adam
    data: TrainingSet
    picks: Tensor
    loss: ModelLoss
    lr: float
    decay: float
    is_compiled: bool
    may_replay: bool
    codes: Tensor | None = None

    def run(self) -> Fitted:
        """Takes the gradient steps. The weights, their optimiser and the codes change in place."""
        ensemble, weights = self.ensemble, self.weights.requires_grad_()
        codes = None if self.codes is None else self.codes.detach().requires_grad_()
        can_terminate = bool(ensemble.can_terminate)

        def batch_loss(batch: TrainingSet) -> Tensor:
            outputs = batch.outputs(ensemble, weights, codes)
            losses = self.loss(*ensemble.for_loss(outputs, batch.targets, can_terminate))
            check_losses("model_loss", losses, outputs.shape[:2])
            return losses.mean(1).sum()

        step_loss = compiled(batch_loss) if self.is_compiled else batch_loss
        learned = [Learned(weights, self.optimiser, self.lr, self.decay)]
        learned += [] if codes is None else [Learned(codes, Adam(codes), CODE_LR, LIGHT_DECAY)]
        replays = self.may_replay and self.loss is model_loss and isinstance(ensemble.network, MLP)
        descent = Descent(lambda x: step_loss(self.data.batch(x)), *learned, can_replay=replays)
        loss = descent.run(self.picks.unbind(1))
        return Fitted(weights.detach(), self.optimiser, loss)

    def run_on(self, learners: Learners | None) -> Tensor:
        """Runs the job, split by member over any `learners`. Returns the summed loss."""
        if not learners or self.codes is not None:  # All members teach the same codes.
            return self.run().loss
        size = len(self.weights)
        count = min(len(learners), size)
        shares = [slice(*ends) for ends in pairwise(size * i // count for i in range(count + 1))]
        parts = learners.run([self._part(rows) for rows in shares])
        for rows, part in zip(shares, parts, strict=True):
            self.weights.detach()[rows] = part.weights
            self.optimiser.take(rows, part.optimiser)
        return torch.stack([part.loss for part in parts]).sum()

    def _part(self, rows: slice) -> FitJob:
        weights, optimiser = self.weights[rows].detach().clone(), self.optimiser.part(rows)
        return replace(self, weights=weights, optimiser=optimiser, picks=self.picks[rows].clone())


def check_losses(setting: str, losses: object, shape: torch.Size) -> None:
    """Refuses what a user's loss has returned, unless it is one differentiable value per step."""
    if not (isinstance(losses, Tensor) and losses.shape == shape and losses.requires_grad):
        raise InputError(
            f"{setting} must return a differentiable tensor with one loss per step, of shape "
            f"{tuple(shape)}, but returned {getattr(losses, 'shape', losses)!r:.200}. Take no mean."
        )
