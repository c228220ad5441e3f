"""What a least-squares fit already explains of a step. The members learn only the rest.

It rests on the user's `dynamics_fn`, or on the history: a linear plant with lags and a dead time is
then an ARX model, which gradient descent would find only slowly.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rllib_mbmpo.errors import InputError
from rllib_mbmpo.model.regression import CLEARLY, ridge

LEAST_SCALE, LEAST_VARIANCE = 0.05, 1e-3
REWEIGHTINGS = 15
INSIDE = 0.95  # The share of the data where the networks count in full.


class LinearPrior(nn.Module):
    """Predicts standardised changes as `inputs @ weights + scale * network`.

    Away from the data a network's answer is arbitrary. So it fades there, as a Gaussian process
    returns to its mean.

    Attributes:
        weights: [I + 1, N], whose last row is the bias.
        scale: The size of what is left for the network, [N].
        whitening: Maps the data's inputs into the unit ball, [I, I].
    """

    weights: Tensor
    scale: Tensor
    whitening: Tensor

    def __init__(self, num_inputs: int, num_changes: int) -> None:
        super().__init__()
        self.register_buffer("weights", torch.zeros(num_inputs + 1, num_changes))
        self.register_buffer("scale", torch.ones(num_changes))
        self.register_buffer("whitening", torch.zeros(num_inputs, num_inputs))

    def forward(self, outputs: Tensor, inputs: Tensor) -> Tensor:
        """Completes the changes, which come first in a network's `outputs` [..., D]."""
        changes, rest = outputs.tensor_split([len(self.scale)], dim=-1)
        linear = F.linear(inputs, self.weights[:-1].T, self.weights[-1])
        distance = (inputs.detach() @ self.whitening).square().sum(-1, keepdim=True)
        fading = (1 - distance).clamp(max=0).exp()
        return torch.cat([linear.addcmul(changes, self.scale * fading), rest], dim=-1)

    def fit(self, inputs: Tensor, changes: Tensor, is_whole: Tensor) -> None:
        """Solves for `changes` [N, n] from `inputs` [N, I], on the rows that `is_whole` picks.

        It fits most steps well, and leaves such as contacts to the networks. Plain least squares
        would answer those with large weights, under which a free run diverges.
        """
        features, changes = F.pad(inputs[is_whole], (0, 1), value=1.0), changes[is_whole]
        self.weights.copy_(ridge(features, changes))
        for _ in range(REWEIGHTINGS):
            residuals = (changes - features @ self.weights).norm(dim=-1, keepdim=True)
            shares = 1 / (1 + residuals / (residuals.median() + 1e-6))
            self.weights.copy_(ridge(shares * features, shares * changes))
        left = (changes - features @ self.weights).square().mean(0).sqrt()
        self.scale.copy_(left.clamp(LEAST_SCALE, 1.0))
        variances, axes = torch.linalg.eigh((inputs.T @ inputs).double() / len(inputs))
        whitening = (axes / (variances.clamp(min=0) + LEAST_VARIANCE).sqrt()).to(inputs)
        radius = (inputs @ whitening).norm(dim=-1).quantile(INSIDE)
        self.whitening.copy_(whitening / radius.clamp(min=1.0))


def inputs_that_matter(inputs: Tensor, changes: Tensor, is_plants: Tensor) -> Tensor:
    """Returns the mask `is_plants` [I], or ones if the other `inputs` clearly help predict `changes`.

    Those are set points. Under feedback they move with the actions, and would take their credit.
    """
    errors = []
    for seen in (inputs, inputs * is_plants):
        features = F.pad(seen, (0, 1), value=1.0)
        left = changes - features @ ridge(features, changes)
        errors.append(left.square().mean(0).sqrt() + LEAST_SCALE)
    return is_plants.maximum((errors[1] > CLEARLY * errors[0]).any())


class Physics:
    """The user's `dynamics_fn`. Copies of a model share it: it may hold a lock or a library's handle."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function = function

    def __deepcopy__(self, _: object) -> Physics:
        return self

    def __call__(self, obs: Tensor, action: Tensor) -> Tensor:
        """Maps flat rows [..., O] and [..., A] to the next observations. NaN stands for no change."""
        rows = obs.reshape(-1, obs.shape[-1])
        try:
            reached = self._function(rows.clone(), action.reshape(-1, action.shape[-1]).clone())
        except Exception as error:
            error.add_note("dynamics_fn was given torch tensors of flat entries, a row per step.")
            raise
        if not isinstance(reached, Tensor) or reached.shape != rows.shape:
            found = tuple(reached.shape) if isinstance(reached, Tensor) else type(reached).__name__
            raise InputError(
                f"dynamics_fn must return the next observations as a torch tensor of shape "
                f"{tuple(rows.shape)}, but returned {found}."
            )
        reached = reached.to(rows)
        return torch.where(reached.abs() < 1e30, reached, rows).reshape(obs.shape)
