"""Holds entries at their set points with no offset, and gives the reward that `track` implies."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rllib_mbmpo.control.limits import margins
from rllib_mbmpo.data.buffer import ReplayBuffer
from rllib_mbmpo.data.set_points import errors, set_points, tracking_cost, tracking_rewards
from rllib_mbmpo.data.spaces import LARGEST_VALUE
from rllib_mbmpo.data.window import Window
from rllib_mbmpo.model.fitting import MAX_WORKING_ROWS
from rllib_mbmpo.model.forecasting import evenly
from rllib_mbmpo.model.learned_model import LearnedModel
from rllib_mbmpo.model.rollout import Act, Walk, closed_loop
from rllib_mbmpo.nets.networks import derived

STARTS, SETTLING_STEPS, RESPONSE_STEPS = 8, 60, 80
TEST_STEP, REACH = 0.3, 3.0  # In standard deviations of the entry.
# Integral gain times response time. A policy with a history has integral action of its own.
LOOP_GAIN, LOOP_GAIN_WITH_HISTORY = 0.5, 0.15
LEAST_GAIN, LEAST_TIME = 0.5, 2.0
TRANSIENT = 2.0  # An error is excused up to this many times that of the reference.
PATIENCE = 3.0  # A large step takes longer than the small one of the test: moves are limited.
AT_BOUND = 1e-3  # As a share of the action's range.
SAME_REWARD = 0.99  # A correlation.


class Tracker(nn.Module):
    """Integral action around the policy: the policy is shown each set point plus a trim.

    A reference follows each set point, slower than the policy does in the models. Only the error beyond
    that one's is integrated, so a change of set point winds nothing up. A memory row holds the K
    trims, how far each reference lags behind its set point, and those set points.

    Attributes:
        rate: The share of its way that a reference goes in a step, [K]. It is 0 until `tune`.
        gain: The integrator's, [K].
        reach: The largest trim, [K].
        moves: Each action's signed share in raising each entry, [K, A].
        pushes: 1 where raising an entry raises a limited one, and -1 where it lowers it, [K, L].
        near: Each limited entry's limits, less their margins, [2, L].
    """

    def __init__(self, window: Window) -> None:
        super().__init__()
        self.window, count = window, len(window.targets)
        self.width = 3 * count
        if not count:
            return
        self.rate = nn.Buffer(torch.zeros(count))
        self.gain = nn.Buffer(torch.zeros(count))
        self.reach = nn.Buffer(torch.zeros(count))
        self.moves = nn.Buffer(torch.zeros(count, len(window.action)))
        self.pushes = nn.Buffer(torch.zeros(count, len(window.limited)))
        self.near = nn.Buffer(torch.zeros(2, len(window.limited)))
        # A set point that is a number cannot be raised, so its entry is shown lower instead.
        each = torch.eye(len(window.obs))
        shifts = [
            each[int(to)] if isinstance(to, str) else -each[i] for i, to, *_ in window.targets
        ]
        self.shifts = derived(window.offset(torch.stack(shifts)))
        ranges = [
            (c.low, c.high) if c.bounded and not c.classes else (-LARGEST_VALUE, LARGEST_VALUE)
            for c in window.action
        ]
        low, high = torch.tensor(ranges, dtype=torch.float32).T
        self.bounds = derived(torch.stack([low.lerp(high, AT_BOUND), high.lerp(low, AT_BOUND)]))

    def offset(self, memory: Tensor) -> Tensor:
        """Returns what is added to the policy's states, [N, S]."""
        return memory[:, : len(self.rate)] @ self.shifts

    def forward(self, memory: Tensor, obs: Tensor, action: Tensor, is_free: Tensor) -> Tensor:
        """Returns the memory once `action` has led to `obs`. Unless `is_free` [N, 1], the trims hold."""
        trim, lag, before = memory.chunk(3, dim=-1)
        error, wanted = errors(self.window, obs, obs), set_points(self.window, obs)
        lag = (1 - self.rate) * (lag + wanted - before)
        lag = lag.minimum(error.relu()).maximum(-(-error).relu())  # The lag is at most the error.
        is_blocked = self._is_blocked(error.sign(), obs, action) | ~is_free
        bands = obs.new_tensor([each.band for each in self.window.targets])
        change = error.sign() * (error.abs() - bands - TRANSIENT * lag.abs()).relu()
        trim = trim + torch.where(is_blocked, 0.0, self.gain * change)
        trim = trim.minimum(self.reach).maximum(-self.reach)
        return torch.cat([trim, torch.where(is_blocked, error, lag), wanted], dim=-1)

    def around(self, policy: Act) -> Act:
        """Returns `policy` with its trims, for imagined episodes that all begin at the first call."""
        memory: Tensor | None = None
        action: Tensor | None = None

        def act(state: Tensor) -> Tensor:
            nonlocal memory, action
            is_free = torch.tensor([[memory is not None]], device=state.device)
            if memory is None or action is None:
                memory, action = (
                    state.new_zeros(len(state), n) for n in (self.width, len(self.window.action))
                )
            memory = self(memory, self.window.latest(state), action, is_free)
            action = policy(state + self.offset(memory))
            return action

        return act if self.width else policy

    def switch_off(self) -> None:
        """Holds the trims at 0, for a policy that has integral action of its own."""
        if self.width:
            self.reach.zero_()

    def _is_blocked(self, direction: Tensor, obs: Tensor, action: Tensor) -> Tensor:
        """Says whether a further trim would push against an actuator's bound or a limit, [N, K]."""
        is_blocked = _against(direction, self.moves, action, self.bounds) > 0.5
        if limited := self.window.limited:
            is_blocked = is_blocked | (
                _against(direction, self.pushes, obs[:, limited], self.near) > 0
            )
        return is_blocked

    @torch.no_grad()
    def tune(self, model: LearnedModel, policy: Act, buffer: ReplayBuffer) -> None:
        """Steps each set point in the models, and takes the gains from the policy's response."""
        window, ensemble = self.window, model.ensemble
        starts = buffer.states(evenly(np.arange(len(buffer)), STARTS), window)

        def run(first: Tensor, shift: Tensor | float, length: int) -> Walk:
            return model.walk(first, closed_loop(lambda state: policy(state + shift)), length)

        settled = run(starts, 0.0, SETTLING_STEPS).last_state
        stds, spans = ensemble.obs_stds(), (self.bounds[1] - self.bounds[0]).clamp(min=1e-12)
        spans = torch.where(spans < LARGEST_VALUE, spans, 1.0)
        loop_gain = LOOP_GAIN if window.length == 1 else LOOP_GAIN_WITH_HISTORY
        for k, (entry, *_) in enumerate(window.targets):
            step = TEST_STEP * stds[entry]
            up, down = (
                run(settled, half * step * self.shifts[k], RESPONSE_STEPS) for half in (0.5, -0.5)
            )
            reached, taken = (
                (a - b).flatten(0, 1).quantile(0.5, dim=0)
                for a, b in ((up.next_obs, down.next_obs), (up.actions, down.actions))
            )
            response = reached[:, entry] / step
            gain = response[RESPONSE_STEPS // 2 :].mean().clamp(min=LEAST_GAIN)
            time = (1 - response / gain).abs().sum().clamp(LEAST_TIME, RESPONSE_STEPS) + 1
            self.rate[k] = 1 / (PATIENCE * time)
            self.gain[k] = loop_gain / (gain * time)
            self.reach[k] = REACH * stds[entry]
            self.moves[k] = F.normalize(taken.mean(0) / spans, p=1, dim=0)
            self.pushes[k] = reached.mean(0)[window.limited].sign()
        self.near.copy_(ensemble.limits + margins(ensemble) * stds.new_tensor([[1.0], [-1.0]]))


def _against(direction: Tensor, effects: Tensor, values: Tensor, bounds: Tensor) -> Tensor:
    """Sums the `effects` [K, X] that would take `values` [N, X] further past their `bounds`."""
    sides = (values >= bounds[1]).float() - (values <= bounds[0]).float()
    return (direction[:, :, None] * effects * sides[:, None]).relu().sum(-1)


def tracking_reward(window: Window, buffer: ReplayBuffer) -> TrackingReward | None:
    """Returns the stored reward, if it is a multiple of the tracking error."""
    steps = buffer.data[-MAX_WORKING_ROWS:]
    if not window.targets or not steps.reward.std():
        return None
    ours = tracking_rewards(window, steps.obs, steps.next_obs)
    if not (ours.std() and np.corrcoef(ours, steps.reward)[0, 1] > SAME_REWARD):
        return None
    return TrackingReward(window, *np.polyfit(ours, steps.reward, 1).tolist())


@dataclass(frozen=True)
class TrackingReward:
    """`tracking_rewards` on the env's scale, for imagined steps."""

    window: Window
    scale: float
    offset: float

    def __call__(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        """Maps flat rows to rewards, [N]."""
        return self.offset - self.scale * tracking_cost(self.window, obs, next_obs)
