"""Gives the policy and the critic the scaling of the newest data."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional as F

from rllib_mbmpo.maml.critic import Critic
from rllib_mbmpo.maml.policy import Policy
from rllib_mbmpo.nets.encoder import Encoder

MOST_RESCALING = 4.0


@torch.no_grad()
def rescale_inputs(
    policy: Policy, leads: Iterable[Tensor], critic: Critic, new: Encoder, are_trained: bool
) -> None:
    """Takes the scaling of `new`, the ensemble's. What they have learned stays, but for an LSTM.

    So does what the policy would do with one of `leads` added to its weights.
    """
    own = policy.encoder
    # The last action follows the state in both. After it the policy has one flag more.
    mean, scale = (
        F.pad(new.mean, (0, 1))[: own.width],
        F.pad(new.scale, (0, 1), value=1)[: own.width],
    )
    if are_trained and not policy.lstm:
        # An entry that has only now begun to vary is better forgotten than magnified.
        ratio = (scale / own.scale).clamp(max=MOST_RESCALING)
        shift = (mean - own.mean) / scale * ratio
        firsts = [policy.unpack(weights).layers[0] for weights in (policy.weights, *leads)]
        for matrix, bias in [*firsts, critic.network.unpack(critic.weights)[0]]:
            bias += shift @ matrix
            matrix *= ratio[:, None]
    own.mean.copy_(mean)
    own.scale.copy_(scale)
