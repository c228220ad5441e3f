"""The value function, shared by all tasks and not adapted, and the advantages that it gives."""

import torch
from torch import Tensor, nn

from rllib_mbmpo.algorithm.batches import Batch, task_mean
from rllib_mbmpo.algorithm.policy import fit_clone, network_of
from rllib_mbmpo.config.settings import NetworkSettings
from rllib_mbmpo.nets.networks import MLP

SCALE_RATE = 0.3


class Critic(nn.Module):
    """Predicts values on a scale that follows its targets, so the reward's unit does not matter."""

    def __init__(
        self,
        width: int,
        settings: NetworkSettings,
        generator: torch.Generator,
        layer_norm: bool = True,
    ) -> None:
        super().__init__()
        self.network = network_of(settings, width, 1, layer_norm)
        self.weights = nn.Parameter(self.network.initial(1, generator, last_scale=0.1))
        self.mean = nn.Buffer(torch.zeros(()))
        self.scale = nn.Buffer(torch.zeros(()))

    @torch.no_grad()
    def forward(self, features: Tensor) -> Tensor:
        """Maps encoded states [..., F] to values [...]; 0 before the first `rescale`."""
        outputs = self.network(self.network.unpack(self.weights), features)
        return torch.addcmul(self.mean, outputs[..., 0], self.scale)

    def loss(self, batch: Batch) -> Tensor:
        """Returns the mean squared error of the batch's valid steps, on the standardised scale."""
        outputs = self.network(self.network.unpack(self.weights), batch.features)[..., 0]
        errors = outputs - (batch.value_targets - self.mean) / self.scale
        return (errors.square() * batch.mask).sum() / batch.mask.sum().clamp(min=1)

    @torch.no_grad()
    def rescale(self, targets: Tensor, mask: Tensor) -> None:
        """Moves the scale towards that of the valid `targets`. An `MLP`'s values stay as they are."""
        mean = (targets * mask).sum() / mask.sum()
        std = (((targets - mean) * mask).square().sum() / mask.sum()).sqrt()
        std = std.clamp(min=1e-3 * mean.abs() + 1e-12)
        is_first = self.scale == 0
        old_mean, old_std = mean.where(is_first, self.mean), std.where(is_first, self.scale)
        self.mean.copy_(old_mean.lerp(mean, SCALE_RATE))
        self.scale.copy_(old_std.lerp(std, SCALE_RATE))
        if isinstance(self.network, MLP):
            matrix, bias = self.network.unpack(self.weights)[-1]
            matrix *= old_std / self.scale
            bias.copy_((bias * old_std + (old_mean - self.mean)) / self.scale)

    def clone(self, features: Tensor, values: Tensor) -> None:
        """Fits an untrained critic in place to another one's `values` [N] at `features` [N, F]."""
        self.rescale(values, torch.ones_like(values))

        def loss(picks: Tensor) -> Tensor:
            outputs = self.network(self.network.unpack(self.weights), features[picks])[:, 0]
            return (outputs - (values[picks] - self.mean) / self.scale).square().mean()

        fit_clone(loss, self.weights, len(values))


def centred(rewards: Tensor, terminated: Tensor, centre: float, gamma: float) -> Tensor:
    """Returns rewards whose values are those of `rewards`, less b = centre / (1 - gamma).

    r' = r - (1 - gamma) * b - gamma * b * terminated. Centring changes no policy's rank, and spares the
    critic from building up b by bootstrapping (Naik et al., 2024).
    """
    baseline = centre / max(1 - gamma, 1e-3)
    return rewards - baseline * (1 - gamma + gamma * terminated)


def advantages(
    rewards: Tensor, values: Tensor, terminated: Tensor, valid: Tensor, gamma: float, lambda_: float
) -> Tensor:
    """Computes A_t = sum_k (gamma * lambda)^k * delta_{t+k} over the valid steps.

    delta_t = r_t + gamma * (1 - terminated_t) * V_{t+1} - V_t. So a rollout that is merely cut off
    bootstraps from the next value, and one that terminates does not.

    Args:
        rewards: [..., H].
        values: [..., H + 1].
        terminated: [..., H], boolean.
        valid: [..., H], boolean: true up to and including a rollout's last step.
        gamma: The discount.
        lambda_: 0 trusts the critic after one step, 1 only at the rollout's end.
    """
    deltas = rewards + gamma * values[..., 1:] * ~terminated - values[..., :-1]
    steps = torch.arange(rewards.shape[-1], device=rewards.device, dtype=rewards.dtype)
    weights = ((gamma * lambda_) ** (steps[:, None] - steps).clamp(min=0)).tril()
    return torch.where(valid, deltas, 0.0) @ weights


def beside_siblings(estimates: Tensor, valid: Tensor, group: int) -> Tensor:
    """Subtracts from each advantage [T, R, H] the mean of the other rollouts that share its start.

    Each run of `group` rollouts starts in one state, which only a model allows. They pass similar
    states, so the critic's errors there cancel. The others' noise is independent of a rollout's
    own actions, so their mean is a baseline and adds no bias.
    """
    estimates, valid = (
        estimates.unflatten(1, (-1, group)),
        valid.unflatten(1, (-1, group)).to(estimates.dtype),
    )
    others = (valid.sum(2, keepdim=True) - valid).clamp(min=1)
    return (estimates - (estimates.sum(2, keepdim=True) - estimates) / others).flatten(1, 2)


def standardise(values: Tensor, mask: Tensor) -> Tensor:
    """Gives each task's valid `values` [T, N] mean 0 and standard deviation 1."""
    centred = (values - task_mean(values, mask)[:, None]) * mask
    return centred / (task_mean(centred.square(), mask).sqrt()[:, None] + 1e-12)
