"""Decides, step by step, whether a deployed policy may act."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rllib_mbmpo.control.actor import Actor, LoadedPolicy
from rllib_mbmpo.control.baseline import checked_action
from rllib_mbmpo.core.spaces import LARGEST_VALUE
from rllib_mbmpo.core.trajectories import Transitions, as_float
from rllib_mbmpo.dynamics.model import LearnedModel
from rllib_mbmpo.errors import InputError

STATUSES = ("ok", "nan", "out_of_range", "limit")
SLACK = 0.25  # Of the range seen, on either side of it.


class Guard(nn.Module):
    """The actor, together with the range of the real data and the models."""

    low: Tensor
    high: Tensor
    usual: Tensor

    def __init__(self, actor: Actor, model: LearnedModel, data: Transitions) -> None:
        super().__init__()
        self.actor, self._model, columns = actor, model, model.window.obs
        self.add_module("members", model.ensemble)  # So that an export finds their weights.
        low = np.minimum(data.obs.min(0), data.next_obs.min(0))
        high = np.maximum(data.obs.max(0), data.next_obs.max(0))
        slack = SLACK * (high - low) + 1e-5 * np.abs(high)
        slack = np.where([c.period for c in columns], LARGEST_VALUE, slack)
        self.register_buffer("low", as_float(low - slack))
        self.register_buffer("high", as_float(high + slack))
        self.register_buffer("usual", as_float(np.quantile(data.obs, 0.5, axis=0, method="lower")))

    def forward(
        self, obs: Tensor, memory: Tensor, prev_reward: Tensor, prev_action: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the policy's actions [N, A], the state [N, S], and each entry's fault [N, O].

        A fault is an index into `STATUSES`. The arguments are those of `Actor.forward`.
        """
        is_dead = ~(obs.abs() < LARGEST_VALUE)
        is_far = (obs < self.low) | (obs > self.high)
        obs = torch.where(is_dead, self.usual, obs).maximum(self.low).minimum(self.high)
        reward = torch.where(prev_reward.abs() < LARGEST_VALUE, prev_reward, 0.0)
        state = self.actor.state(obs, memory, reward, prev_action)
        action, faults = self.actor.policy(state), torch.where(is_dead, 1, 2 * is_far.long())
        if self._model.window.limited:
            is_near = self._model.about_to_cross(state, action)
            faults = torch.where(is_near & (faults == 0), 3, faults)
        return action, state, faults

    def decide(
        self, action: Tensor, state: Tensor, faults: Tensor, fallback: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the actions [N, A] that leave, the next memory, and the gravest fault [N]."""
        policy, none = self.actor.policy, len(STATUSES)
        status = torch.where(faults > 0, faults, none).amin(-1) % none
        limited = policy.head.limited(fallback, policy.window.last_action(state))
        action = torch.where(status[:, None] > 0, limited, action.to(fallback))
        return action, self.actor.memory(state, action.float()), status


class GuardedPolicy(LoadedPolicy):
    """A policy that hands over to `fallback` wherever it cannot be trusted."""

    def __init__(self, guard: Guard, fallback: Any) -> None:
        super().__init__(guard.actor)
        self._guard, self._fallback = guard, fallback
        if isinstance(fallback, type):
            self._fallback = fallback()
        elif not callable(fallback):
            checked_action(fallback, guard.actor.action, "fallback")
        self._good, self._was_in_charge = guard.usual.double().numpy(), False

    def reset(self) -> None:
        """Forgets the history. The last good readings are kept."""
        super().reset()
        self._was_in_charge = False

    @torch.no_grad()
    def __call__(self, obs: Any, prev_reward: Any = None, applied_action: Any = None) -> Any:
        """Like a plain policy's, for one observation. Afterwards `status` says who acted, and why."""
        actor, guard = self._actor, self._guard
        if actor.obs.batch_size(obs) is not None:
            raise InputError("A policy with a fallback takes one observation at a time.")
        inputs = actor.inputs(obs, self._memory, applied_action, prev_reward, may_be_dead=True)
        action, state, faults = guard(*inputs)
        row, codes = actor.obs.flatten(obs), faults[0].numpy()
        self._good = np.where(np.isin(codes, (1, 2)), self._good, row)
        fallback = action[0].double().numpy()
        if codes.any():
            fallback = self._fall_back(np.where(codes == 1, self._good, row))
        action, memory, status = guard.decide(
            action, state, faults, torch.from_numpy(fallback)[None]
        )
        self._memory, self._was_in_charge = memory.numpy(), bool(status)
        names = [name for name, code in zip(actor.obs.names, codes, strict=True) if code == status]
        self.status = STATUSES[status] + f": {', '.join(names)}" * bool(status)
        return actor.action.unflatten(action[0].numpy(), clip=True)

    def _fall_back(self, obs: np.ndarray) -> np.ndarray:
        actor, fallback = self._actor, self._fallback
        if not self._was_in_charge and callable(reset := getattr(fallback, "reset", None)):
            reset()
        chosen = fallback(actor.obs.unflatten(obs)) if callable(fallback) else fallback
        return checked_action(chosen, actor.action, "fallback")
