"""The one controller that explores, is evaluated, is served and is exported."""

from collections import deque
from collections.abc import Callable, Iterable
from itertools import islice, pairwise

import numpy as np
import torch
from torch import Tensor, nn

from rllib_mbmpo.algorithm.policy import Policy
from rllib_mbmpo.control.noise import Draws
from rllib_mbmpo.control.tracking import Tracker
from rllib_mbmpo.data.episodes import Transition, as_float
from rllib_mbmpo.data.window import Window
from rllib_mbmpo.model.units import Identifier
from rllib_mbmpo.nets.actions import ActionHead
from rllib_mbmpo.nets.modes import own_torch_modes
from rllib_mbmpo.nets.networks import derived

# As a share of half an action's range. A larger difference is an operator's or an interlock's.
OVERRULED = 0.1
REMEMBERED_STEPS = 256  # The longest history.

# Maps states [N, S], the trims that a policy is to add to them, and the step's number to actions.
# A rule's randomness depends only on a seed and the step, so a rule can be rebuilt in mid-episode.
Rule = Callable[[Tensor, Tensor | float, int], Tensor]


class Following(nn.Module):
    """The `Rule` of following `policy`: with other `weights` [1, P], and with the noise of `draws`."""

    def __init__(
        self, policy: Policy, weights: Tensor | None = None, draws: Draws | None = None
    ) -> None:
        super().__init__()
        self.policy, self._weights, self._draws = policy, weights, draws

    def forward(self, state: Tensor, offset: Tensor | float = 0.0, step: int = 0) -> Tensor:
        """Returns the policy's actions [N, A] for `state` [N, S], with the trims' `offset` added."""
        views = None if self._weights is None else self.policy.unpack(self._weights)
        return self.policy.forward(
            state + offset, self._draws.at(step) if self._draws else None, views
        )


class Controller(nn.Module):
    """Maps `(obs, memory)` to `(action, memory)`: it keeps the history, and lets a `Rule` choose.

    A memory row holds the tracker's, the identifier's belief, the last state, the last action, and who
    chose that: 1 for the policy alone, and 2 for anyone else. Zeros start an episode. Without a history,
    set points or a unit to identify, the memory has the width 0.

    Attributes:
        resting: Where the actuators stand at a start, unless the caller says so, [A]; or NaN.
    """

    def __init__(
        self,
        window: Window,
        rule: Rule,
        tracker: Tracker | None = None,
        unit: Tensor | Identifier | None = None,
        is_shared: bool = False,
    ) -> None:
        """Wraps `rule`.

        Args:
            window: The layout of a state.
            rule: Chooses the actions.
            tracker: Trims the set points.
            unit: The code [K] of a fleet's unit; for an unknown unit, an `Identifier`.
            is_shared: Whether a baseline has a part in the actions. The trims then hold.
        """
        super().__init__()
        self.window, self.rule, self._is_shared = window, rule, is_shared
        self.tracker = tracker if tracker and tracker.width else None
        self.identifier = unit if isinstance(unit, Identifier) else None
        self.code = derived(unit) if isinstance(unit, Tensor) else None
        self.slack = derived(OVERRULED * ActionHead(window.action).half_ranges)
        self.resting = derived(torch.full_like(self.slack, torch.nan))
        self.trim_width = self.tracker.width if self.tracker else 0
        self.inferred_width = self.trim_width + (
            len(self.identifier.candidates) if self.identifier else 0
        )
        self._widths = [self.inferred_width, len(window.columns), len(window.action), 1]
        self.memory_width = sum(self._widths) if window.lookback or self.inferred_width else 0

    def forward(
        self,
        obs: Tensor,
        memory: Tensor,
        prev_reward: Tensor,
        prev_action: Tensor | None = None,
        step: int = 0,
    ) -> tuple[Tensor, Tensor]:
        """Maps rows [N, O], [N, M] and [N] to actions [N, A] and the next memory [N, M].

        `prev_action` [N, A] is what was really applied. None or NaN stands for what we last returned.
        """
        state, inferred = self.state(obs, memory, prev_reward, prev_action)
        action = self.rule(state, self.offset(inferred), step)
        return action, self.memory(inferred, state, action, self._is_shared)

    def state(
        self, obs: Tensor, memory: Tensor, prev_reward: Tensor, prev_action: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Returns the state [N, S], and what the tracker and the identifier have inferred."""
        window, parts, code = self.window, [obs[:, :0]], self.code
        if not self.memory_width:
            state = window.start(obs)
        else:
            inferred, before, asked, chooser = self.parts(memory)
            applied = self.applied(memory, prev_action)
            first, applied = window.start(obs, applied), torch.where(chooser > 0, applied, asked)
            state = torch.where(chooser > 0, window.shift(before, applied, prev_reward, obs), first)
        if self.tracker:
            is_own = (chooser == 1) & ((applied - asked).abs() <= self.slack).all(-1, keepdim=True)
            parts.append(self.tracker(inferred[:, : self.trim_width], obs, applied, is_own))
        if self.identifier:
            belief = inferred[:, self.trim_width :]
            updated = self.identifier.updated(belief, before, applied, obs)
            parts.append(torch.where(chooser > 0, updated, belief))
            code = self.identifier.code(parts[-1])
        state = state if code is None else window.with_code(state, code)
        return state, torch.cat(parts[1:], dim=-1) if self.inferred_width else parts[0]

    def applied(self, memory: Tensor, readback: Tensor | None) -> Tensor:
        """Returns the action that the plant received last, [N, A]; NaN where that is not known."""
        *_, asked, chooser = self.parts(memory)
        assumed = torch.where(chooser > 0, asked, self.resting)
        return assumed if readback is None else torch.where(readback.isnan(), assumed, readback)

    def offset(self, inferred: Tensor) -> Tensor | float:
        """Returns what is added to a state for the policy alone."""
        return self.tracker.offset(inferred) if self.tracker else 0.0

    def parts(self, memory: Tensor) -> tuple[Tensor, ...]:
        """Splits `memory` into what was inferred, the last state, the last action and its chooser."""
        return memory.split_with_sizes(self._widths, dim=-1)

    def memory(
        self, inferred: Tensor, state: Tensor, action: Tensor, is_foreign: Tensor | bool = False
    ) -> Tensor:
        """Returns the memory after `action` in `state`. `is_foreign` means not the policy's own."""
        chooser = torch.ones_like(action[:, :1]) + is_foreign
        return torch.cat([inferred, state, action, chooser], dim=-1)[:, : self.memory_width]


class Driver:
    """Takes one plant through its steps, with whichever controller is in charge.

    Attributes:
        controller: The one that has acted last.
        recent: The plant's last steps, from which a new controller gets its history.
    """

    def __init__(self, recent: Iterable[Transition] = ()) -> None:
        self.controller: Controller | None = None
        self.recent = deque(recent, maxlen=REMEMBERED_STEPS)
        self._memory: Tensor | None = None  # After the last of `recent`.
        self._next: Tensor | None = None  # The memory after the action under way.
        self._trims = torch.zeros(1, 0)

    @own_torch_modes()
    @torch.no_grad()
    def act(
        self, controller: Controller, obs: np.ndarray, step: int, actuator: np.ndarray | None = None
    ) -> np.ndarray:
        """Returns the action [A] for `obs` [O]. `actuator` [A] is the actuator's position, if known."""
        last = self.recent[-1] if self.recent else None
        if controller is not self.controller or self._memory is None:
            self.controller, self._memory = controller, self._recalled(controller)
        applied = last.action if last and actuator is None else actuator
        reward = torch.tensor([float(last.reward) if last else 0.0])
        prev_action = None if applied is None else as_float(applied[None])
        action, self._next = controller.forward(
            as_float(obs[None]), self._memory, reward, prev_action, step
        )
        self._trims = self._next[:, : controller.trim_width]
        return action[0].numpy()

    def observe(self, step: Transition) -> None:
        """Records the outcome of the last action."""
        self.recent.append(step)
        self._memory, self._next = self._next, None

    def _recalled(self, controller: Controller) -> Tensor:
        """Returns the memory that `controller` would have of the recent steps. The trims are kept."""
        window, inferred = controller.window, torch.zeros(1, controller.inferred_width)
        if not self.recent:
            return torch.zeros(1, controller.memory_width)
        steps = [*islice(reversed(self.recent), window.length)][::-1]
        state = window.start(as_float(steps[0].obs[None]))
        for step, following in pairwise(steps):
            values = (step.action, step.reward, following.obs)
            state = window.shift(state, *(as_float(np.array([x])) for x in values))
        if self._trims.shape[1] == controller.trim_width:
            inferred[:, : controller.trim_width] = self._trims
        return controller.memory(inferred, state, as_float(steps[-1].action[None]), is_foreign=True)
