"""What is known of the plant without learning."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from rllib_mbmpo.data.episodes import Transitions, as_float
from rllib_mbmpo.data.spaces import FlatSpace

Reward = Callable[[Tensor, Tensor, Tensor], Tensor]


class KnownFunctions(NamedTuple):
    """Functions of flat rows. None stands for one that is learned.

    Attributes:
        reward: Maps observations, actions and next observations to rewards.
        termination: Maps next observations to whether each ends its episode.
    """

    reward: Reward | None = None
    termination: Callable[[Tensor], Tensor] | None = None

    def batched_reward(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        """Calls `reward` on tensors with any leading axes."""
        assert self.reward
        rows = (x.flatten(0, -2) for x in (obs, action, next_obs))
        return self.reward(*rows).view(obs.shape[:-1])

    def rewards_of(self, steps: Transitions) -> np.ndarray:
        """Returns what `reward` gives for real `steps`, with 0 where that is not finite."""
        assert self.reward
        rewards = self.reward(*map(as_float, (steps.obs, steps.action, steps.next_obs)))
        return rewards.nan_to_num(0, 0, 0).double().numpy()


@dataclass(frozen=True)
class Plant:
    """The spaces, the known functions, and the most steps of an episode."""

    obs: FlatSpace
    action: FlatSpace
    known: KnownFunctions
    horizon: int
