"""Decides, step by step, whether a deployed policy may act."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, nn

from rllib_mbmpo.data.episodes import Transitions, as_float
from rllib_mbmpo.data.outliers import dead_entries
from rllib_mbmpo.data.spaces import LARGEST_VALUE
from rllib_mbmpo.deploy.actor import Actor
from rllib_mbmpo.model.rollouts import LearnedModel
from rllib_mbmpo.plant.limits import about_to_cross

STATUSES = ("ok", "nan", "out_of_range", "limit")
DEAD, FAR, NEAR_LIMIT = 1, 2, 3
SLACK = 0.25  # Of the range seen, on either side of it.
SPIKE = 2 * SLACK  # A lone reading this far from all others is no part of that range.


class Guard(nn.Module):
    """The actor, together with the range of the real data and the models."""

    low: Tensor
    high: Tensor
    usual: Tensor
    valid: Tensor

    def __init__(self, actor: Actor, model: LearnedModel, data: Transitions) -> None:
        super().__init__()
        self.actor, self._model, columns = actor, model, model.window.obs
        self.add_module("members", model.ensemble)  # So that an export finds their weights.
        is_sound = ~dead_entries(data, columns, SPIKE)
        is_sound |= ~is_sound.any(0)
        low = np.minimum(data.obs, data.next_obs).min(0, where=is_sound, initial=np.inf)
        high = np.maximum(data.obs, data.next_obs).max(0, where=is_sound, initial=-np.inf)
        slack = SLACK * (high - low) + 1e-5 * np.abs(high)
        slack = np.where([c.period for c in columns], LARGEST_VALUE, slack)
        self.register_buffer("low", as_float(low - slack))
        self.register_buffer("high", as_float(high + slack))
        usual = np.nanquantile(np.where(is_sound, data.obs, np.nan), 0.5, axis=0, method="lower")
        self.register_buffer("usual", as_float(usual))
        self.register_buffer("valid", as_float(model.window.valid))

    def forward(
        self, obs: Tensor, memory: Tensor, prev_reward: Tensor, prev_action: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the policy's actions [N, A], the state [N, S], and each entry's fault [N, O].

        A fault is an index into `STATUSES`. The arguments are those of `Actor.forward`.
        """
        is_dead = ~((obs >= self.valid[0]) & (obs <= self.valid[1]))
        is_far = (obs < self.low) | (obs > self.high)
        obs = torch.where(is_dead, self.usual, obs).maximum(self.low).minimum(self.high)
        reward = torch.where(prev_reward.abs() < LARGEST_VALUE, prev_reward, 0.0)
        state = self.actor.state(obs, self._mended(memory, obs), reward, prev_action)
        action, faults = self.actor.policy(state), torch.where(is_dead, DEAD, FAR * is_far.long())
        if self._model.window.limited:
            is_near = about_to_cross(self._model.ensemble, state, action)
            faults = torch.where(is_near & (faults == 0), NEAR_LIMIT, faults)
        return action, state, faults

    def _mended(self, memory: Tensor, obs: Tensor) -> Tensor:
        """Replaces any NaN in `memory`. A dead readback of the action becomes the action before."""
        if not self.actor.memory_width:
            return memory
        window = self._model.window
        start, before = window.start(obs), window.last_action(memory[:, : len(window.columns)])
        neutral = torch.zeros_like(obs[:, :1]) + obs.new_tensor([c.centre for c in window.action])
        action = neutral if before is None else _usable_or(before[:, :-1], neutral)
        return _usable_or(memory, self.actor.memory(start, action))

    def decide(
        self, action: Tensor, state: Tensor, faults: Tensor, fallback: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the actions [N, A] that leave, the next memory, and the gravest fault [N].

        Where `fallback` is NaN, the last action is held; or if that is not known, the policy's is taken.
        """
        policy, none = self.actor.policy, len(STATUSES)
        status = torch.where(faults > 0, faults, none).amin(-1) % none
        last = policy.window.last_action(state)
        held = action if last is None else torch.where(last[:, -1:] > 0, last[:, :-1], action)
        limited = policy.head.limited(_usable_or(fallback, held.to(fallback)), last)
        action = torch.where(status[:, None] > 0, limited, action.to(fallback))
        return action, self.actor.memory(state, action.float()), status


def _usable_or(values: Tensor, others: Tensor) -> Tensor:
    return torch.where(values.abs() < LARGEST_VALUE, values, others)
