"""Decides, step by step, whether a deployed policy may act."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rllib_mbmpo.algorithm.policy import Policy
from rllib_mbmpo.control.controller import Controller
from rllib_mbmpo.control.frozen import FrozenSensors
from rllib_mbmpo.control.shield import by_entry, worst_excess
from rllib_mbmpo.data.episodes import Transitions, as_float
from rllib_mbmpo.data.outliers import dead_entries
from rllib_mbmpo.data.spaces import LARGEST_VALUE
from rllib_mbmpo.model.ensemble import Ensemble

STATUSES = ("ok", "nan", "out_of_range", "limit")
DEAD, FAR, NEAR_LIMIT = 1, 2, 3
BIAS_RATE = 0.2
FIRST_HOLD, BACK_OFF, LONGEST_HOLD = 20, 4, 5_000  # In steps.
SLACK = 0.25  # A reading may pass the range seen by this share of it, on either side.
SPIKE = 2 * SLACK  # A lone reading this far from all others is no part of that range.


class Proposal(NamedTuple):
    """The policy's actions [N, A], each entry's index into `STATUSES` [N, O], and what to remember."""

    action: Tensor
    faults: Tensor
    state: Tensor
    inferred: Tensor
    hold: Tensor


class Guard(nn.Module):
    """The controller, together with the range of the real data and the models.

    Near a limit the fallback stays in charge for a while, and for longer each time that this recurs. So
    a memory row has, after that of `FrozenSensors`, the steps that are left, the length of the last
    hold, and its entries. Then comes by how much the models have lately missed each entry: the plant
    may have changed since the fit.
    """

    def __init__(
        self, controller: Controller, policy: Policy, ensemble: Ensemble, data: Transitions
    ) -> None:
        super().__init__()
        self.controller, self.policy, self.ensemble = controller, policy, ensemble
        columns = ensemble.window.obs
        self.frozen = FrozenSensors(ensemble, data)
        self.hold_width = self.frozen.width + (2 + 2 * len(columns)) * bool(ensemble.window.limited)
        is_sound = ~dead_entries(data, columns, SPIKE)
        is_sound |= ~is_sound.any(0)
        low = np.minimum(data.obs, data.next_obs).min(0, where=is_sound, initial=np.inf)
        high = np.maximum(data.obs, data.next_obs).max(0, where=is_sound, initial=-np.inf)
        slack = SLACK * (high - low) + 1e-5 * np.abs(high)
        slack = np.where([c.period for c in columns], LARGEST_VALUE, slack)
        self.low = nn.Buffer(as_float(low - slack))
        self.high = nn.Buffer(as_float(high + slack))
        usual = np.nanquantile(np.where(is_sound, data.obs, np.nan), 0.5, axis=0, method="lower")
        self.usual = nn.Buffer(as_float(usual))
        self.valid = nn.Buffer(as_float(ensemble.window.valid))

    def faults(self, obs: Tensor) -> Tensor:
        """Returns the index into `STATUSES` that each reading of `obs` [N, O] earns by itself."""
        is_alive = (obs >= self.valid[0]) & (obs <= self.valid[1])
        return torch.where(is_alive, FAR * ((obs < self.low) | (obs > self.high)).long(), DEAD)

    def forward(
        self,
        hold: Tensor,
        obs: Tensor,
        memory: Tensor,
        prev_reward: Tensor,
        prev_action: Tensor | None = None,
        fallback: Tensor | None = None,
    ) -> Proposal:
        """Takes the hold's memory, and then the arguments of `Controller.forward`.

        At a start with no `prev_action`, a policy that minds its moves begins at `fallback` [N, A].
        """
        repeats, hold = _usable_or(hold, 0 * self.usual[0]).tensor_split([self.frozen.width], -1)
        faults = self.faults(obs)
        is_frozen, repeats = self.frozen(repeats, obs)
        obs = torch.where(faults == DEAD, self.usual, obs).maximum(self.low).minimum(self.high)
        faults = torch.where(is_frozen & (faults == 0), DEAD, faults)
        reward = torch.where(prev_reward.abs() < LARGEST_VALUE, prev_reward, 0.0)
        controller, memory = self.controller, self._mended(memory, obs)
        is_cold = None
        if fallback is not None and prev_action is not None and self.policy.window.with_last_action:
            is_cold = (memory[:, -1:] == 0) & prev_action.isnan() & (fallback.abs() < LARGEST_VALUE)
            prev_action = torch.where(
                is_cold, self.policy.head.limited(fallback, None), prev_action
            )
        state, inferred = controller.state(obs, memory, reward, prev_action)
        action = controller.rule(state, controller.offset(inferred), 0)
        if is_cold is not None and prev_action is not None:
            action = torch.where(is_cold, prev_action, action)
        if controller.inferred_width:  # A dead reading's stand-in says nothing about the unit.
            inferred = torch.where(
                (faults > 0).any(-1, keepdim=True), controller.parts(memory)[0], inferred
            )
        if self.ensemble.window.limited:
            is_sound, ensemble = (faults == 0).all(-1, keepdim=True), self.ensemble
            hold, bias = hold.tensor_split([-obs.shape[-1]], dim=-1)
            if controller.memory_width:
                _, before, _, chooser = controller.parts(memory)
                applied = controller.applied(memory, prev_action)
                residual = ensemble.difference(obs, ensemble.mean_next_obs(before, applied))
                residual = _usable_or(residual, bias) * ~ensemble.is_exogenous
                bias = torch.where(is_sound & (chooser > 0), bias.lerp(residual, BIAS_RATE), 0.0)
            offset = controller.offset(inferred.repeat(ensemble.size, 1))
            excess = worst_excess(
                ensemble, state, action, lambda later: self.policy(later + offset), bias
            )
            is_near = by_entry(ensemble, excess > 0)
            hold = _held(hold, is_near & is_sound)
            is_held = (hold[:, :1] > 0) & (hold[:, 2:] > 0)
            faults = torch.where((is_near | is_held) & (faults == 0), NEAR_LIMIT, faults)
            hold = torch.cat([hold, bias], dim=-1)
        return Proposal(action, faults, state, inferred, torch.cat([repeats, hold], dim=-1))

    def _mended(self, memory: Tensor, obs: Tensor) -> Tensor:
        """Replaces any NaN in `memory`. A dead readback of the action becomes the action before."""
        if not self.controller.memory_width:
            return memory
        window, (inferred, state, *_) = self.ensemble.window, self.controller.parts(memory)
        before = window.last_action(state)
        neutral = torch.zeros_like(obs[:, :1]) + obs.new_tensor([c.centre for c in window.action])
        action = neutral if before is None else _usable_or(before[:, :-1], neutral)
        return _usable_or(
            memory, self.controller.memory(torch.zeros_like(inferred), window.start(obs), action)
        )

    def decide(self, proposal: Proposal, fallback: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the actions [N, A] to apply, the controller's next memory, and the gravest fault [N].

        Where `fallback` is NaN, the last action is held; or if that is not known, the policy's is taken.
        """
        action, faults, state, inferred, _ = proposal
        policy, none = self.policy, len(STATUSES)
        status = torch.where(faults > 0, faults, none).amin(-1) % none
        last, is_fallback = policy.window.last_action(state), status[:, None] > 0
        held = action if last is None else torch.where(last[:, -1:] > 0, last[:, :-1], action)
        limited = policy.head.limited(_usable_or(fallback, held.to(fallback)), last)
        action = torch.where(is_fallback, limited, action.to(fallback))
        memory = self.controller.memory(inferred, state, action.float(), is_fallback.float())
        return action, memory, status


def _held(hold: Tensor, is_near: Tensor) -> Tensor:
    """Counts down the fallback's hold, on past 0. Long after a hold, its length is forgotten."""
    left, length, entries = hold[:, :1] - 1, hold[:, 1:2], hold[:, 2:]
    begins = is_near.any(-1, keepdim=True) & (left < 0)
    longer = torch.where(
        -left > BACK_OFF * length, FIRST_HOLD, (BACK_OFF * length).clamp(max=LONGEST_HOLD)
    )
    going_on = torch.cat([left.clamp(min=-BACK_OFF * LONGEST_HOLD - 1), length, entries], dim=-1)
    return torch.where(begins, torch.cat([longer, longer, is_near.float()], dim=-1), going_on)


def _usable_or(values: Tensor, others: Tensor) -> Tensor:
    return torch.where(values.abs() < LARGEST_VALUE, values, others)
