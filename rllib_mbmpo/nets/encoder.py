"""Scaling of network inputs, kept inside the networks so that it travels with their weights."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from rllib_mbmpo.data.columns import Columns
from rllib_mbmpo.nets.networks import derived

FEATURE_LIMIT = 10.0


def mean_and_std(values: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the mean and standard deviation of `values` [N, D]; exactly 0 for a constant."""
    mean = values.double().mean(0)
    std = (values.double() - mean).square().mean(0).sqrt()
    std = torch.where(std > 1e-7 * mean.abs() + 1e-30, std, 0.0)
    return mean.to(values.dtype), std.to(values.dtype)


class Encoder(nn.Module):
    """Standardises quantities, makes categories one-hot and angles a sine and a cosine, in order."""

    def __init__(self, columns: Columns, successors: Mapping[int, int]) -> None:
        """Creates an encoder that leaves quantities unscaled until `calibrate`.

        Args:
            columns: What the input holds. The one-hot widths come from here, never from data.
            successors: Columns to encode as their difference from another. Consecutive
                observations are nearly equal, and their small difference is what matters.
        """
        super().__init__()
        slots = [(i, c, k) for i, c in enumerate(columns) for k in range(c.width)]
        self.width = len(slots)
        self.has_classes = any(column.classes for column in columns)
        self.has_angles = any(column.period for column in columns)
        self.has_differences = bool(successors)
        self.source = derived([i for i, _, _ in slots])
        self.relative_to = derived([successors.get(i, i) for i, _, _ in slots])
        self.is_relative = derived(
            [float(i in successors and c.width == 1 and not c.classes) for i, c, _ in slots]
        )
        self.frequency = derived([2 * math.pi / c.period if c.period else 0.0 for _, c, _ in slots])
        self.phase = derived([k * math.pi / 2 for _, _, k in slots])
        self.is_class = derived([bool(c.classes) for _, c, _ in slots])
        self.is_fixed = derived([bool(c.classes or c.period or c.is_code) for _, c, _ in slots])
        self.class_value = derived([float(c.low + k) if c.classes else 0.0 for _, c, k in slots])
        # A set point of an angle differs from it by the shorter way round.
        self._periods = [
            0.0 if c.period else columns[successors.get(i, i)].period for i, c, _ in slots
        ]
        self._wraps = any(self._periods)
        self.wrap = nn.Buffer(torch.zeros(self.width), persistent=self._wraps)
        self.mean = nn.Buffer(torch.zeros(self.width))
        self.scale = nn.Buffer(torch.ones(self.width))

    @classmethod
    def standardised(
        cls, columns: Columns, x: Tensor, successors: Mapping[int, int] | None = None
    ) -> Tensor:
        """Encodes the rows `x` [N, C] with a scaling that is taken from those rows."""
        encoder = cls(columns, successors or {})
        encoder.calibrate(x)
        return encoder.forward(x)

    def unscaled(self, x: Tensor) -> Tensor:
        """Maps columns [..., C] to features [..., F] in the env's units."""
        features = x.index_select(-1, self.source) if self.has_classes or self.has_angles else x
        if self.has_angles:
            turned = (features * self.frequency + self.phase).sin()
            features = torch.where(self.frequency > 0, turned, features)
        if self.has_differences:
            features = features - self.is_relative * x.index_select(-1, self.relative_to)
        if self._wraps:
            features = features - self.wrap * (features / self.wrap.clamp(min=1e-6)).round()
        if self.has_classes:
            one_hot = (features == self.class_value).to(x.dtype)
            features = torch.where(self.is_class, one_hot, features)
        return features

    def forward(self, x: Tensor) -> Tensor:
        """Maps columns [..., C] to standardised features [..., F]."""
        return (self.unscaled(x) - self.mean).div_(self.scale).clamp_(-FEATURE_LIMIT, FEATURE_LIMIT)

    def calibrate(self, x: Tensor) -> None:
        """Takes the scaling from rows `x` [N, C]. A constant is scaled by its own size."""
        self.set_scaling(self.mean, self.scale)
        mean, std = mean_and_std(self.unscaled(x))
        scale = torch.where(std > 0, std, mean.abs().clamp(min=1.0))
        self.set_scaling(
            torch.where(self.is_fixed, 0.0, mean), torch.where(self.is_fixed, 1.0, scale)
        )

    def set_scaling(self, mean: Tensor, scale: Tensor) -> None:
        """Sets the mean and scale, and how angles wrap. An older stored network has no wrapping."""
        self.mean.copy_(mean)
        self.scale.copy_(scale)
        self.wrap.copy_(torch.tensor(self._periods))
