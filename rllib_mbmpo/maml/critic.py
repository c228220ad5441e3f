"""The value function, shared by all tasks and not adapted."""

import torch
from torch import Tensor, nn

from rllib_mbmpo.core.settings import NetworkSettings
from rllib_mbmpo.nets.backprop import Backprop
from rllib_mbmpo.nets.networks import MLP

ROWS_IN_CACHE = 1_024


class Critic(nn.Module):
    """Predicts values on a scale that follows its targets, so the reward's unit does not matter."""

    mean: Tensor
    scale: Tensor

    def __init__(self, width: int, settings: NetworkSettings, generator: torch.Generator) -> None:
        super().__init__()
        sizes = (width, *settings.fcnet_hiddens, 1)
        self.network = MLP(sizes, settings.fcnet_activation, layer_norm=settings.layer_norm)
        self.weights = nn.Parameter(self.network.initial(1, generator, last_gain=0.1))
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("scale", torch.zeros(()))

    @torch.no_grad()
    def forget(self, generator: torch.Generator) -> None:
        """Starts afresh, for when the reward has changed its meaning."""
        self.weights.copy_(self.network.initial(1, generator, last_gain=0.1))
        self.mean.zero_()
        self.scale.zero_()

    def forward(self, features: Tensor) -> Tensor:
        """Maps encoded states [..., F] to values [...]; 0 before the first `rescale`."""
        network = Backprop(self.network, self.weights)
        parts = features.reshape(1, -1, features.shape[-1]).split(ROWS_IN_CACHE, dim=1)
        outputs = torch.cat([network(part)[0] for part in parts], dim=1)
        return torch.addcmul(self.mean, outputs.view(features.shape[:-1]), self.scale)

    def gradient(self, features: Tensor, targets: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Returns that of the mean squared error on the standardised scale, [1, P], and that error."""
        rows = features.reshape(1, -1, features.shape[-1])
        outputs, backward = Backprop(self.network, self.weights)(rows)
        errors = outputs.reshape(mask.shape) - (targets - self.mean) / self.scale
        slopes = errors * mask / mask.sum().clamp(min=1)
        return backward(2 * slopes.reshape(1, -1, 1)), (slopes * errors).sum()

    @torch.no_grad()
    def rescale(self, targets: Tensor) -> None:
        """Moves the scale towards that of `targets` [N], leaving the predicted values unchanged."""
        if not len(targets):
            return
        spread, mean = torch.std_mean(targets, correction=0)
        spread = spread.clamp(min=1e-3 * mean.abs() + 1e-12)
        if self.scale > 0:
            mean, spread = self.mean.lerp(mean, 0.3), self.scale.lerp(spread, 0.3)
            matrix, bias = self.network.unpack(self.weights)[-1]
            matrix *= self.scale / spread
            bias.copy_((bias * self.scale + self.mean - mean) / spread)
        self.mean.copy_(mean)
        self.scale.copy_(spread)
