"""Turns a stream of observations into the state that the ensemble and the policy see.

This is the only place that knows about history. A state is the newest observation followed by
`length - 1` frames, newest first. A frame is an earlier observation, the action taken there and,
if asked for, the reward that followed. With `length=1` the state is the observation.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

from rllib_mbmpo.core.columns import Column, Columns
from rllib_mbmpo.core.settings import Settings
from rllib_mbmpo.errors import InputError


@dataclass(frozen=True)
class Window:
    """The layout of a state.

    Attributes:
        obs: Columns of one observation.
        action: Columns of one action.
        length: Number of observations in a state.
        with_rewards: Whether frames hold rewards.
    """

    obs: Columns
    action: Columns
    length: int = 1
    with_rewards: bool = False

    @classmethod
    def of(cls, obs: Columns, action: Columns, settings: Settings) -> Window:
        """Lays out the state that `settings` ask for."""
        network = settings.network
        length = max(settings.history_length, network.max_seq_len if network.use_lstm else 1)
        angles = settings.environment.angles or {}
        if beyond := [entry for entry in angles if entry >= len(obs) or obs[entry].classes]:
            raise InputError(
                f"angles has the index {beyond[0]}, which is a category, or past the observation's "
                f"{len(obs)} entries."
            )
        obs = tuple(replace(column, period=angles.get(i, 0.0)) for i, column in enumerate(obs))
        return cls(obs, action, length, network.use_lstm and network.lstm_use_prev_reward)

    @cached_property
    def frame(self) -> Columns:
        """Columns of one frame."""
        return self.obs + self.action + (Column(),) * self.with_rewards

    @cached_property
    def columns(self) -> Columns:
        """Columns of a state."""
        return self.obs + self.frame * (self.length - 1)

    @cached_property
    def successors(self) -> dict[int, int]:
        """Maps each column of an earlier observation to the same column one step later."""
        starts = [0, *range(len(self.obs), len(self.columns), len(self.frame))]
        return {
            older + i: newer + i for newer, older in pairwise(starts) for i in range(len(self.obs))
        }

    def latest(self, state: Tensor) -> Tensor:
        """Returns the newest observation of `state` [..., S]."""
        return state if self.length == 1 else state[..., : len(self.obs)]

    def start(self, obs: Tensor) -> Tensor:
        """Returns an episode's first state: as if `obs` [..., O] had always been so, with no action."""
        if self.length == 1:
            return obs
        no_action = [column.low - 1 if column.classes else column.centre for column in self.action]
        rest = obs.new_tensor(no_action + [0.0] * self.with_rewards)
        frame = [obs, torch.zeros_like(obs[..., :1]) + rest]
        return torch.cat([obs, *frame * (self.length - 1)], dim=-1)

    def shift(self, state: Tensor, action: Tensor, reward: Tensor, next_obs: Tensor) -> Tensor:
        """Returns the state after one step. Shapes: [..., S], [..., A], [...] and [..., O]."""
        if self.length == 1:
            return next_obs
        rewards = [reward.unsqueeze(-1)] * self.with_rewards
        kept = state[..., len(self.obs) : len(self.columns) - len(self.frame)]
        return torch.cat([next_obs, self.latest(state), action, *rewards, kept], dim=-1)
