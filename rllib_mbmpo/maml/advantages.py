"""Generalised advantage estimation."""

import torch
from torch import Tensor

from rllib_mbmpo.core.trajectories import task_mean

ROUNDING = 1e-6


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


def beside_siblings(gains: Tensor, valid: Tensor, group: int) -> Tensor:
    """Subtracts from `gains` [T, R, H] the mean of the other rollouts that share their start.

    Each run of `group` rollouts starts in one state, which only a model allows. They pass similar
    states, so the critic's errors there cancel. The others' noise is independent of a rollout's
    own actions, so their mean is a baseline and adds no bias.
    """
    gains, valid = gains.unflatten(1, (-1, group)), valid.unflatten(1, (-1, group)).to(gains.dtype)
    others = (valid.sum(2, keepdim=True) - valid).clamp(min=1)
    return (gains - (gains.sum(2, keepdim=True) - gains) / others).flatten(1, 2)


def above_rounding(gains: Tensor, values: Tensor) -> Tensor:
    """Zeroes those `gains` [T, N] that are within the rounding of the task's `values` [T, N].

    Where no action makes a difference, standardising would turn that rounding into a gradient.
    """
    return gains * (gains.abs() > ROUNDING * values.abs().amax(1, keepdim=True))


def standardise(values: Tensor, mask: Tensor) -> Tensor:
    """Gives each task's valid `values` [T, N] mean 0 and spread 1."""
    centred = (values - task_mean(values, mask)[:, None]) * mask
    return centred / (task_mean(centred.square(), mask).sqrt()[:, None] + 1e-12)
