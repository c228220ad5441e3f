"""Takes in real steps one at a time, from a loop that the user owns."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rllib_mbmpo.algorithm.agent import Agent
from rllib_mbmpo.algorithm.exploration import Controller, real_action
from rllib_mbmpo.algorithm.observer import Observed
from rllib_mbmpo.data.episodes import Transition, as_float
from rllib_mbmpo.data.ledger import IN_SERVICE, Ledger, PendingAction
from rllib_mbmpo.data.set_points import tracking_rewards
from rllib_mbmpo.data.spaces import read_back, untracked, unusable_entry
from rllib_mbmpo.data.window import Window
from rllib_mbmpo.env.recorder import Recorder
from rllib_mbmpo.errors import InputError, TrainingError
from rllib_mbmpo.nets.actions import ActionHead
from rllib_mbmpo.plant.baseline import Baseline
from rllib_mbmpo.plant.drift import watch

WATCH_EVERY = 10
REMEMBERED_STEPS = 256  # The longest history.
BUMP_DECAY = 0.8  # Per step.


@dataclass
class Line:
    """What is carried from step to step while one plant runs.

    Attributes:
        recent: Its last steps.
        controller: What acts on it, and what that was built for.
        baseline: The copy that is in step with it.
        bump: What is still added to the actions, since a new policy has taken over.
    """

    recent: deque[Transition] = field(default_factory=lambda: deque(maxlen=REMEMBERED_STEPS))
    controller: tuple[tuple[Any, ...], Controller] | None = None
    baseline: Baseline | None = None
    bump: Tensor | None = None

    def state(self, window: Window, obs: np.ndarray, last: Tensor | None) -> Tensor:
        """Returns the state at `obs`, [1, S]. `last` is where the actuator stands."""
        steps = [*islice(reversed(self.recent), window.length - 1)][::-1]
        seen = as_float(np.array([*(step.obs for step in steps), obs])).split(1)
        state = window.start(seen[0], last)
        for step, reached in zip(steps, seen[1:], strict=True):
            state = window.shift(
                state, as_float(step.action[None]), torch.tensor([step.reward]).float(), reached
            )
        if window.with_last_action and last is not None:  # A step may have been given up.
            state[:, -1 - last.shape[1] : -1] = last
        return state


class OwnLoop:
    """Pairs each `act` with its `observe`, for each unit. Outside a fleet, the one unit is "".

    A stored episode ends at the horizon, at added data and at a reading that differs from the last.
    The plant runs on through all of those, and so do its actuator, its history and its baseline.
    """

    def __init__(self, ledger: Ledger, recorder: Recorder) -> None:
        self._dataset, self._account, self._recorder = ledger.dataset, ledger.account, recorder
        self._lines: dict[str, Line] = {}
        self._taking_over: set[str] = set()

    def act(self, agent: Agent, obs: Any, explore: bool, unit: str = "") -> Any:
        """Returns the action for `obs`, and remembers both."""
        row, all_pending = _checked_row(agent, obs, "act() got"), self._account.pending
        last, unanswered = self._last_action(unit), all_pending.get(unit)
        self._settle_pending(agent, unit)
        promised = sum(pending.explore for other, pending in all_pending.items() if other != unit)
        if explore and agent.budget <= promised:
            raise TrainingError(
                f"max_real_steps={agent.settings.max_real_steps} is used up. Load the run with a "
                "higher cap, or act with explore=False."
            )
        self._dataset.check_room(1)
        line = self._line(unit, is_running=last is not None)
        if unanswered:  # The policy's history must have no gap, even where the data has.
            before = np.array(unanswered.obs), np.array(unanswered.action)
            line.recent.append(Transition(*before, 0.0, row, False, False))
        if explore and agent.has_baseline and line.baseline is None:
            line.baseline = Baseline.of(agent)
            if last is not None:  # A run that was loaded, or that has not explored so far.
                line.baseline.stand_by(row, last[0].numpy())
        step, state = self._dataset.position_at(row, unit), line.state(agent.window, row, last)
        controller = self._controller_for(agent, line, unit, step, explore)
        action = real_action(controller, state, step, agent.action)
        if unit in self._taking_over or line.bump is not None:
            action = self._without_bump(agent, line, unit, action, last)
        pending = PendingAction(row.tolist(), agent.action.flatten(action).tolist(), explore)
        if explore:
            self._recorder.begin(unit, pending)
        else:  # It may only be a question, which costs no step and needs no journal.
            all_pending[unit] = pending
        return action

    def _line(self, unit: str, is_running: bool) -> Line:
        if not is_running or unit not in self._lines:
            self._lines[unit] = Line()
            if is_running:  # The run was loaded.
                rows = self._dataset.episode_until(self._dataset.open_row(unit), REMEMBERED_STEPS)
                columns = vars(self._dataset.rows.steps[rows]).values()
                self._lines[unit].recent.extend(map(Transition._make, zip(*columns, strict=True)))
        return self._lines[unit]

    def _last_action(self, unit: str) -> Tensor | None:
        """Returns where the actuator stands, [1, A], unless the user has ended the episode."""
        pending = self._account.pending.get(unit)
        action = pending.action if pending else self._account.actuators.get(unit)
        return None if action is None else as_float(np.array([action]))

    def _settle_pending(self, agent: Agent, unit: str) -> None:
        """Refuses once to pass over an action whose outcome is needed, and then gives it up."""
        pending = self._account.pending.get(unit)
        is_asked_for = agent.window.length > 1 and "history_length" not in agent.left_open
        if pending is None or not (pending.explore or is_asked_for):
            return
        if not pending.may_lapse:
            pending.may_lapse = True
            raise InputError(
                "act() was called again before observe() said what came of the last action. Call "
                "observe(next_obs, reward) now; or, if there is no outcome, repeat act() to give "
                "that step up. To act without learning, use load_policy."
            )
        if pending.explore:
            self._recorder.note(unit, answers=1, counts={"lost_steps": 1})

    def _controller_for(
        self, agent: Agent, line: Line, unit: str, step: int, explore: bool
    ) -> Controller:
        key, previous = line.controller or ((), None)
        wanted = (explore, agent.policy_state.updates, agent.policy)
        if previous is None or key != wanted or step == 0:
            episode = self._account.episodes_started - (step > 0)
            episode += (
                len(self._account.pending) if unit else 0
            )  # Units that start together differ.
            if explore:
                previous = agent.explorer(episode, previous, unit, line.baseline)
            else:
                previous = agent.meta_policy(None, unit, previous)
            line.controller = wanted, previous
        return previous

    def _without_bump(
        self, agent: Agent, line: Line, unit: str, action: Any, last: Tensor | None
    ) -> Any:
        """Starts a new policy's quantities from the last action, and lets the difference die away."""
        space, head = agent.action, ActionHead(agent.window.action)
        wanted = as_float(space.flatten(action)[None])
        if unit in self._taking_over and last is not None:
            line.bump = (last - wanted) * torch.tensor([not c.classes for c in space.columns])
        self._taking_over.discard(unit)
        if line.bump is None or last is None:
            return action
        line.bump = BUMP_DECAY * line.bump
        eased = head.limited(wanted + line.bump, F.pad(last, (0, 1), value=1.0))
        line.bump = line.bump if line.bump.abs().max() > 1e-3 * head.radius.min() else None
        return space.unflatten(eased[0].numpy(), clip=True)

    def take_over(self) -> None:
        """Notes that the agent has been taught while its plants ran on."""
        self._taking_over = set(self._lines)

    def observe(
        self,
        agent: Agent,
        next_obs: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        applied_action: Any,
        unit: str = "",
    ) -> None:
        """Stores the step. If it is refused, nothing changes, so it can be given again."""
        pending = self._account.pending.get(unit)
        if pending is None:
            raise InputError("observe() needs an action to report on: call act(obs) first.")
        pending.may_lapse = True
        obs, reached = np.array(pending.obs), _checked_row(agent, next_obs, "observe() got")
        action = read_back(applied_action, np.array(pending.action), agent.action)
        if reward is None and agent.window.targets:
            reward = tracking_rewards(agent.window, obs, reached)
        ends = _checked_flag("terminated", terminated), _checked_flag("truncated", truncated)
        row = Transition(obs, action, _checked_reward(reward), reached, *ends)
        runs_on, horizon = not any(ends), agent.settings.environment.horizon or np.inf
        if 1 + self._dataset.position_at(obs, unit) >= horizon:
            row = row._replace(truncated=True)
        line = self._line(unit, True)
        line.recent.append(row)
        share = agent.policy_state.share if pending.explore else IN_SERVICE
        self._recorder.end(unit, row, answers=True, runs_on=runs_on, share=share)
        if line.baseline and not pending.explore:
            line.baseline.stand_by(row.obs, row.action)
        if line.controller and isinstance(observed := line.controller[1], Observed):
            observed.note_applied(as_float(action[None]))
        unwatched = len(self._dataset) - agent.ledger.monitor.watched_rows
        if unwatched >= WATCH_EVERY * len(self._lines):
            watch(agent)


def _checked_row(agent: Agent, value: Any, source: str) -> np.ndarray:
    space, row = agent.obs, agent.obs.flatten(value)
    if problem := agent.window.dead_reading(row, space.names):
        raise InputError(
            f"{source} {problem}, and a dead reading cannot be learned from. Nothing was stored."
        )
    if problem := space.wrong_class(row):
        raise InputError(f"{source} {problem}. Nothing was stored.")
    return row


def _checked_reward(reward: Any) -> float:
    value = np.asarray(untracked(reward))
    if value.size != 1 or value.dtype.kind not in "biuf" or unusable_entry(value, ["reward"]):
        raise InputError(
            f"observe() needs one finite number as the reward, not {reward!r:.200}. Nothing was stored."
        )
    return float(value.item())


def _checked_flag(name: str, flag: Any) -> bool:
    value = np.asarray(flag)
    if value.size != 1 or value.item() not in (True, False):
        raise InputError(f"{name} must be True or False, but is {flag!r:.200}. Nothing was stored.")
    return bool(value.item())
