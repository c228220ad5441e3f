"""The error of the entries that `track` names, and the reward that it implies."""

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.data.episodes import Transitions
from rllib_mbmpo.data.window import Window

MOSTLY = 0.5  # The share of rewards that must match. A newly found angle changes some rewards.


def set_points(window: Window, obs: Tensor) -> Tensor:
    """Returns the set points in `obs` [..., O], [..., K]."""
    each = [
        obs[..., int(to)] if isinstance(to, str) else torch.full_like(obs[..., 0], to)
        for _, to, *_ in window.targets
    ]
    return torch.stack(each, dim=-1)


def errors(window: Window, obs: Tensor, next_obs: Tensor) -> Tensor:
    """Returns how far the tracked entries of `next_obs` lie below the set points of `obs`, [..., K]."""
    each = []
    for wanted, (index, *_) in zip(set_points(window, obs).unbind(-1), window.targets, strict=True):
        error, period = wanted - next_obs[..., index], window.obs[index].period
        each.append(error - period * (error / period).round() if period else error)
    return torch.stack(each, dim=-1)


def tracking_cost(window: Window, obs: Tensor, next_obs: Tensor) -> Tensor:
    """Returns the sum of weight * max(|error| - band, 0) over the tracked entries, [...]."""
    weights, bands = obs.new_tensor([(each.weight, each.band) for each in window.targets]).T
    return (errors(window, obs, next_obs).abs() - bands).relu() @ weights


def tracking_rewards(window: Window, obs: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
    """Returns minus the `tracking_cost` of real steps."""
    seen, reached = (torch.from_numpy(np.array(rows)) for rows in (obs, next_obs))
    return -tracking_cost(window, seen, reached).numpy()


def lacks_rewards(window: Window, steps: Transitions) -> bool:
    """Says whether a reward of 0 means "not given", which it does if all others are tracking rewards."""
    if not window.targets or steps.reward.all():
        return False
    given = steps[steps.reward != 0]
    implied = tracking_rewards(window, given.obs, given.next_obs)
    return bool(np.isclose(given.reward, implied, rtol=1e-4).sum() >= MOSTLY * len(given))
