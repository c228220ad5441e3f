"""The linear model that the members start from, and the user's `dynamics_fn`.

With a history it is an ARX model, which takes in lags, dead times, sensor noise and unseen loads. It is
fitted to single steps. Under feedback a fit to free runs would be biased: there, later actions give
away the disturbances.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rllib_mbmpo.data.spaces import LARGEST_VALUE
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.model.loss import LEAST_SCALE
from rllib_mbmpo.model.regression import CLEARLY, random_features, ridge

LEAST_STD = 0.05  # A smaller std of a standardised value counts as this one.
INSIDE = 0.95  # The share of the data where the networks count in full.
DRAWS = 16
CURVED_PENALTY = 0.03  # With less, the linear fit of a curved plant only extrapolates its past.


class LinearPrior(nn.Module):
    """Predicts standardised changes as `inputs @ weights + trust * scale * network`.

    Away from the data a network's answer is arbitrary. So it fades there, as a Gaussian process
    returns to its mean.

    Attributes:
        weights: [I + 1, Q], whose last row is the bias.
        deviations: Draws from the posterior of the weights, less their mean, [I + 1, DRAWS, Q].
        scale: The size of what is left for the networks, [Q].
        trust: The share of the networks' correction that held-out forecasts bear out, [Q].
        noise_std: The std of one step's error, [Q]. It is 0 in a model of version 0.3 or earlier.
        whitening: Maps the data's inputs into the unit ball, [I, I].
    """

    def __init__(self, num_inputs: int, num_changes: int) -> None:
        super().__init__()
        self.weights = nn.Buffer(torch.zeros(num_inputs + 1, num_changes))
        self.deviations = nn.Buffer(torch.zeros(num_inputs + 1, DRAWS, num_changes))
        self.scale = nn.Buffer(torch.ones(num_changes))
        self.trust = nn.Buffer(torch.ones(num_changes))
        self.noise_std = nn.Buffer(torch.zeros(num_changes))
        self.whitening = nn.Buffer(torch.zeros(num_inputs, num_inputs))

    def forward(self, outputs: Tensor, inputs: Tensor, draws: Tensor | None = None) -> Tensor:
        """Completes the changes, which come first in a network's `outputs` [..., D].

        `draws` [...] picks one of the `deviations` for each row. By default the weights are the mean.
        """
        changes, rest = outputs.tensor_split([len(self.scale)], dim=-1)
        features = F.pad(inputs, (0, 1), value=1.0)
        linear = features @ self.weights
        if draws is not None:
            each = (features @ self.deviations.flatten(1)).unflatten(-1, (DRAWS, -1))
            linear = linear + each.take_along_dim(draws[..., None, None], dim=-2).squeeze(-2)
        distance = (inputs.detach() @ self.whitening).square().sum(-1, keepdim=True)
        fading = (1 - distance).clamp(max=0).exp()
        return torch.cat([linear.addcmul(changes, self.trust * self.scale * fading), rest], dim=-1)

    def fit(self, inputs: Tensor, changes: Tensor, is_whole: Tensor, has_past: bool) -> None:
        """Solves for `changes` [N, Q] from `inputs` [N, I], on the rows that `is_whole` picks."""
        features, changes = F.pad(inputs[is_whole], (0, 1), value=1.0), changes[is_whole]
        curved = ridge(random_features(inputs[is_whole]), changes).residual_std
        is_curved = ridge(features, changes).residual_std > CLEARLY * curved.clamp(min=LEAST_SCALE)
        posterior = ridge(features, changes, CURVED_PENALTY * has_past * is_curved)
        self.weights.copy_(posterior.mean)
        self.deviations.copy_(posterior.deviations(DRAWS))
        self.noise_std.copy_(posterior.residual_std)
        self.scale.copy_(posterior.residual_std.clamp(LEAST_STD, 1.0))
        self.trust.fill_(1.0)
        variances, axes = torch.linalg.eigh((inputs.T @ inputs).double() / len(inputs))
        whitening = (axes / (variances.clamp(min=0) + LEAST_STD**2).sqrt()).to(inputs)
        radius = (inputs @ whitening).norm(dim=-1).quantile(INSIDE)
        self.whitening.copy_(whitening / radius.clamp(min=1.0))

    def accept(self, trust: Tensor, error_ratio: Tensor) -> None:
        """Weights the networks' correction by `trust` [Q], and scales the noise by `error_ratio` [Q]."""
        self.trust.copy_(trust)
        self.noise_std.mul_(error_ratio)
        self.deviations.mul_(error_ratio)


def inputs_that_matter(inputs: Tensor, changes: Tensor, is_plants: Tensor) -> Tensor:
    """Returns the mask `is_plants` [I], or ones if the other `inputs` clearly help predict `changes`.

    The other inputs are set points. Under feedback they could pass for the cause of an action's effect.
    """
    errors = []
    for seen in (inputs, inputs * is_plants):
        errors.append(ridge(F.pad(seen, (0, 1), value=1.0), changes).residual_std + LEAST_STD)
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
        return torch.where(reached.abs() < LARGEST_VALUE, reached, rows).reshape(obs.shape)
