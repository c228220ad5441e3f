"""A quick stand-in for the members, too small to learn its data by heart."""

import torch
from torch import Tensor
from torch.nn import functional as F

from rllib_mbmpo.data.columns import Columns
from rllib_mbmpo.data.seeds import torch_generator
from rllib_mbmpo.nets.encoder import Encoder

ROWS_PER_FEATURE, MAX_FEATURES = 8, 128


def residuals(
    columns: Columns, inputs: Tensor, targets: Tensor, factors: Tensor | None = None
) -> Tensor:
    """Returns what ridge regression on random features of `inputs` [N, C] leaves of `targets`.

    The product of each input with each of `factors` [N, K] is a feature too.
    """
    encoder = Encoder(columns, {})
    encoder.calibrate(inputs)
    linear = F.pad(encoder(inputs), (0, 1), value=1.0).double()
    count = min(MAX_FEATURES, len(inputs) // ROWS_PER_FEATURE)
    directions = torch.randn(linear.shape[1], count, generator=torch_generator(0)).double()
    features = torch.cat([linear, F.silu(linear @ directions / linear.shape[1] ** 0.5)], dim=1)
    if factors is not None:
        features = torch.cat([features, (linear[:, :, None] * factors[:, None]).flatten(1)], dim=1)
    ridge = 1e-6 * len(inputs) * torch.eye(features.shape[1])
    weights = torch.linalg.solve(features.T @ features + ridge, features.T @ targets)
    return targets - features @ weights
