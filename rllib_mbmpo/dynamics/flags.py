"""Keeps an entry that only ever has two values, such as a contact or a relay, at one of them.

Declared as a number, it would creep between them in a rollout. No real state lies there, so the
members' predictions of all other entries would go astray too.
"""

import torch
from torch import Tensor


def flag_values(obs: Tensor, next_obs: Tensor) -> Tensor:
    """Returns both values [2, O] of each such entry in the steps [N, O], and zeros for the others."""
    seen = torch.cat([obs, next_obs])
    ends = torch.stack(seen.aminmax(dim=0))
    return ends * ((seen[:, None] == ends).any(1).all(0) & (obs != next_obs).any(0))


def snapped(next_obs: Tensor, obs: Tensor, values: Tensor) -> Tensor:
    """Rounds each flag of `next_obs` [..., O] to the nearer of its `values`, if `obs` was at one."""
    low, high = values
    nearer = torch.where(next_obs - low < high - next_obs, low, high)
    return torch.where((low < high) & ((obs == low) | (obs == high)), nearer, next_obs)
