"""What a policy works out as it runs: which unit it controls, and the trims of its set points."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from rllib_mbmpo.algorithm.exploration import Controller, PolicyController
from rllib_mbmpo.algorithm.policy import Policy
from rllib_mbmpo.model.units import Identifier
from rllib_mbmpo.nets.actions import ActionHead
from rllib_mbmpo.plant.tracking import Tracker

OVERRULED = 0.1  # Of half an action's range.


class Observer(nn.Module):
    """A memory row holds the tracker's, and then the identifier's belief. Zeros start an episode."""

    code: Tensor | None
    slack: Tensor

    def __init__(self, tracker: Tracker, unit: Tensor | Identifier | None = None) -> None:
        """`unit` is the code [K] of a known unit of a fleet, or what finds that of another."""
        super().__init__()
        self.tracker, self.window = tracker, tracker.window
        self.identifier = unit if isinstance(unit, Identifier) else None
        self.register_buffer("code", unit if isinstance(unit, Tensor) else None)
        head = ActionHead(self.window.action)
        slack = OVERRULED * head.in_column_order(head.radius)
        self.register_buffer("slack", slack, persistent=False)
        self.width = tracker.width + (len(self.identifier.candidates) if self.identifier else 0)

    def forward(
        self,
        memory: Tensor,
        before: Tensor,
        action: Tensor,
        state: Tensor,
        has_begun: Tensor,
        is_free: Tensor,
    ) -> Tensor:
        """Returns the memory once `action` has led from the state `before` to `state`.

        Args:
            memory: [N, M].
            before: [N, S].
            action: [N, A].
            state: [N, S].
            has_begun: Whether there was such a step, [N, 1].
            is_free: Whether its action was the policy's own, [N, 1].
        """
        obs, split, parts = self.window.latest(state), self.tracker.width, []
        if split:
            parts.append(self.tracker(memory[:, :split], obs, action, has_begun & is_free))
        if self.identifier:
            belief = self.identifier.updated(memory[:, split:], before, action, obs)
            parts.append(torch.where(has_begun, belief, memory[:, split:]))
        return torch.cat(parts, dim=-1)

    def is_as_asked(self, asked: Tensor, applied: Tensor) -> Tensor:
        """Says that no operator or interlock has overruled the actions [N, A], [N, 1]."""
        return ((applied - asked).abs() <= self.slack.to(asked)).all(-1, keepdim=True)

    def coded(self, state: Tensor, memory: Tensor) -> Tensor:
        """Returns `state` with the unit's code."""
        code = (
            self.identifier.code(memory[:, self.tracker.width :]) if self.identifier else self.code
        )
        return state if code is None else self.window.with_code(state, code)

    def offset(self, memory: Tensor) -> Tensor | float:
        """Returns what is added to a state for the policy alone."""
        return self.tracker.offset(memory) if self.tracker.width else 0.0


class Observed:
    """Runs an observer along an episode, for a controller."""

    def __init__(
        self,
        controller: Controller,
        observer: Observer,
        previous: Controller | None = None,
        trims: bool = True,
    ) -> None:
        """Goes on with the trims of the `previous` controller of the same plant, if there is one."""
        self.window, self._controller, self._observer = controller.window, controller, observer
        self.baseline, self._trims = getattr(controller, "baseline", None), trims
        self._kept = previous.memory if isinstance(previous, Observed) else None
        self.memory: Tensor | None = None
        self._last: tuple[Tensor, Tensor, Tensor] | None = None  # A state, asked and applied.

    @torch.no_grad()
    def act(self, state: Tensor, step: int, offset: Tensor | float = 0.0) -> Tensor:
        """See `Controller`."""
        observer, count = self._observer, self._observer.tracker.width
        if self.memory is None:
            self.memory = state.new_zeros(len(state), observer.width)
            if self._kept is not None:
                self.memory[:, :count] = self._kept[:, :count]
        if observer.width:
            no_action = state.new_zeros(len(state), len(self.window.action))
            before, asked, applied = self._last or (state, no_action, no_action)
            has_begun = torch.tensor([[self._last is not None]], device=state.device)
            is_free = observer.is_as_asked(asked, applied) & self._trims
            self.memory = observer(self.memory, before, applied, state, has_begun, is_free)
        action = self._controller.act(
            observer.coded(state, self.memory), step, observer.offset(self.memory)
        )
        self._last = state, action, action
        return action

    def note_applied(self, action: Tensor) -> None:
        """Says what the plant has really got of the last action."""
        self._last = self._last and (*self._last[:2], action)


def in_service(policy: Policy, observer: Observer, seed: int | None = None) -> Controller:
    """Returns the policy as users get it, at an episode's start, with its noise if given a `seed`."""
    return Observed(PolicyController(policy, policy.weights.detach(), seed), observer)
