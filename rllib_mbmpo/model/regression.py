"""Ridge regression for the linear prior, and on random features for the tests of structure."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from rllib_mbmpo.data.columns import Columns
from rllib_mbmpo.data.seeds import torch_generator
from rllib_mbmpo.nets.encoder import Encoder

MIN_ROWS, MAX_ROWS, MOST_INPUTS = 100, 3_000, 200
CLEARLY = 1.4  # The ratio of two errors from which a difference counts.
PENALTIES = torch.logspace(-6, 0, 13, dtype=torch.float64)  # Per row, on standardised features.


class Posterior(NamedTuple):
    """A Gaussian over the weights of a regression of D targets on F features.

    Attributes:
        mean: [F, D].
        axes: The principal axes of the covariance, as columns, [F, F].
        stds: The standard deviation along each axis, [F, D].
        residual_std: The standard deviation of the targets around the fit, [D].
    """

    mean: Tensor
    axes: Tensor
    stds: Tensor
    residual_std: Tensor

    def deviations(self, count: int) -> Tensor:
        """Draws `count` differences from the mean, [F, count, D], in opposite pairs.

        The middle one is 0, since that is what a rollout without noise picks.
        """
        shape = (count // 2, *self.mean.shape)
        normal = torch.randn(shape, generator=torch_generator(0)).to(self.mean)
        half = self.axes @ (self.stds * normal)
        half[0] = 0
        return torch.cat([half, -half]).transpose(0, 1)


def ridge(features: Tensor, targets: Tensor, least_penalty: Tensor | float = 0.0) -> Posterior:
    """Fits `targets` [N, D], each with the penalty that generalised cross-validation chooses."""
    x, y, count = features.double(), targets.double(), len(features)
    variances, axes = torch.linalg.eigh((x.T @ x / count).nan_to_num(0, 0, 0))
    variances, covariances = variances.clamp(min=0), axes.T @ (x.T @ y / count)
    inverses = 1 / (variances + PENALTIES.to(x.device)[:, None])
    explained = (2 * inverses - variances * inverses.square()) @ covariances.square()
    freedom = 1 - 2 * (variances * inverses).sum(1, keepdim=True) / count
    scores = (y.square().mean(0) - explained) / freedom.clamp(min=1e-3).square()
    chosen = inverses[scores.argmin(0)].T.clamp(max=1 / (variances[:, None] + least_penalty))
    mean = axes @ (chosen * covariances)
    spare_rows = (count - variances @ chosen).clamp(min=1)
    residual_std = ((y - x @ mean).square().sum(0) / spare_rows).sqrt()
    parts = (mean, axes, residual_std * (chosen / count).sqrt(), residual_std)
    return Posterior._make(part.to(features.dtype) for part in parts)


def random_features(inputs: Tensor) -> Tensor:
    """Maps standardised `inputs` [N, I] to themselves, a 1, and some fixed smooth functions."""
    count = min(MIN_ROWS // 2, len(inputs) // 10)
    linear = F.pad(inputs, (0, 1), value=1.0).double()
    width = linear.shape[-1]
    directions = torch.randn(width, count, generator=torch_generator(0)).to(linear)
    return torch.cat([linear, F.silu(linear @ directions / width**0.5)], dim=-1)


def residuals(columns: Columns, inputs: Tensor, targets: Tensor) -> Tensor:
    """Returns what regression on random features of `inputs` [N, C] leaves of `targets`."""
    features = random_features(Encoder.standardised(columns, inputs))
    penalty = 1e-6 * len(inputs) * torch.eye(features.shape[1])
    weights = torch.linalg.solve(features.T @ features + penalty, features.T @ targets)
    return targets - features @ weights
