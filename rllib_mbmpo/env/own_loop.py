"""Takes in real steps one at a time, from a loop that the user owns."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rllib_mbmpo.algorithm.agent import Agent
from rllib_mbmpo.algorithm.exploration import Controller, real_action
from rllib_mbmpo.data.episodes import Transition, as_float
from rllib_mbmpo.data.journal import JournalFile
from rllib_mbmpo.data.spaces import read_back, untracked, unusable_entry
from rllib_mbmpo.data.window import Window
from rllib_mbmpo.env.ledger import Journal, Ledger
from rllib_mbmpo.errors import InputError, TrainingError
from rllib_mbmpo.nets.actions import ActionHead
from rllib_mbmpo.plant.baseline import Baseline
from rllib_mbmpo.plant.drift import watch
from rllib_mbmpo.plant.tracking import tracking_rewards

OWN = "own loop"
WATCH_EVERY = 10
REMEMBERED_STEPS = 256  # The longest history.
BUMP_DECAY = 0.8  # Per step.


@dataclass
class PendingAction:
    """What `act` last returned, until `observe` says what came of it.

    Attributes:
        obs: What it was chosen for, flat.
        action: The action, flat.
        explore: Whether it was chosen for training.
        may_lapse: Whether the next `act` may give it up. The user has been told of it by then.
    """

    obs: list[float]
    action: list[float]
    explore: bool
    may_lapse: bool = False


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

    def __init__(
        self, agent: Agent, ledger: Ledger, journal: Journal, pending: Mapping[str, PendingAction]
    ) -> None:
        self._agent, self._ledger, self._journal, self.pending = (
            agent,
            ledger,
            journal,
            dict(pending),
        )
        self._file: JournalFile | None = None
        self._lines: dict[str, Line] = {}
        self._taking_over: set[str] = set()

    def act(self, obs: Any, explore: bool, unit: str = "") -> Any:
        """Returns the action for `obs`, and remembers both."""
        agent = self._agent
        row = _checked_row(agent, obs, "act() got")
        last, unanswered = self._last_action(unit), self.pending.get(unit)
        self._settle_pending(unit)
        promised = sum(pending.explore for other, pending in self.pending.items() if other != unit)
        if explore and agent.budget <= promised:
            raise TrainingError(
                f"max_real_steps={agent.settings.max_real_steps} is used up. Load the run with a "
                "higher cap, or act with explore=False."
            )
        agent.buffer.check_room(1)
        line = self._line(unit, is_running=last is not None)
        if unanswered:  # The policy's history must have no gap, even where the data has.
            line.recent.append(
                Transition(
                    np.array(unanswered.obs), np.array(unanswered.action), 0.0, row, False, False
                )
            )
        if explore and agent.has_baseline and line.baseline is None:
            line.baseline = Baseline.of(agent)
            if last is not None:  # A run that was loaded, or that has not explored so far.
                line.baseline.stand_by(row, last[0].numpy())
        step, state = self._ledger.length_at(row, unit), line.state(agent.window, row, last)
        action = real_action(
            self._controller_for(line, unit, step, explore), state, step, agent.action
        )
        if unit in self._taking_over or line.bump is not None:
            action = self._without_bump(line, unit, action, last)
        pending = PendingAction(row.tolist(), agent.action.flatten(action).tolist(), explore)
        if explore and (file := self._open_file()):
            file.write({"act": vars(pending), **_named(unit)})
        self.pending[unit] = pending
        return action

    def _line(self, unit: str, is_running: bool) -> Line:
        if not is_running or unit not in self._lines:
            self._lines[unit] = Line()
            steps = self._ledger.stored_steps(unit)[-REMEMBERED_STEPS:]
            if is_running:  # The run was loaded.
                self._lines[unit].recent.extend(
                    map(Transition._make, zip(*vars(steps).values(), strict=True))
                )
        return self._lines[unit]

    def _last_action(self, unit: str) -> Tensor | None:
        """Returns where the actuator stands, [1, A], unless the user has ended the episode."""
        pending = self.pending.get(unit)
        action = pending.action if pending else self._agent.counters.actuators.get(unit)
        return None if action is None else as_float(np.array([action]))

    def _settle_pending(self, unit: str) -> None:
        """Refuses once to pass over an action whose outcome is needed, and then gives it up."""
        pending, agent = self.pending.get(unit), self._agent
        is_asked_for = agent.window.length > 1 and "history_length" not in agent.counters.left_open
        if pending is None or not (pending.explore or is_asked_for):
            return
        if not pending.may_lapse:
            pending.may_lapse = True
            raise InputError(
                "act() was called again before observe() said what came of the last action. Call "
                "observe(next_obs, reward) now; or, if there is no outcome, repeat act() to give "
                "that step up. To act without learning, use load_policy."
            )
        if pending.explore and (file := self._open_file()):
            file.write({"lost": 1, **_named(unit)})
        agent.counters.lost_steps += pending.explore
        del self.pending[unit]

    def _open_file(self) -> JournalFile | None:
        """Returns the journal's file. Call it before any change that is to be journalled."""
        self._journal.begin()
        if self._file is None or self._file.is_closed:
            path = self._journal.new_file()
            self._file = JournalFile(path) if path else None
            if self._file:
                self._file.write({"kind": OWN})
        return self._file

    def close_file(self) -> None:
        """Lets the next record begin a new file."""
        if self._file is not None:
            self._file.close()

    def _controller_for(self, line: Line, unit: str, step: int, explore: bool) -> Controller:
        agent, (key, previous) = self._agent, line.controller or ((), None)
        wanted = (explore, agent.counters.updates, agent.policy)
        if previous is None or key != wanted or step == 0:
            episode = agent.counters.episodes_started - (step > 0)
            episode += len(self.pending) if unit else 0  # Units that start together differ.
            if explore:
                previous = agent.explorer(episode, previous, unit, line.baseline)
            else:
                previous = agent.meta_policy(None, unit, previous)
            line.controller = wanted, previous
        return previous

    def _without_bump(self, line: Line, unit: str, action: Any, last: Tensor | None) -> Any:
        """Starts a new policy's quantities from the last action, and lets the difference die away."""
        space, head = self._agent.action, ActionHead(self._agent.window.action)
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
        next_obs: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        applied_action: Any,
        unit: str = "",
    ) -> None:
        """Stores the step. If it is refused, nothing changes, so it can be given again."""
        agent, pending = self._agent, self.pending.get(unit)
        if pending is None:
            raise InputError("observe() needs an action to report on: call act(obs) first.")
        pending.may_lapse = True
        obs, reached = np.array(pending.obs), _checked_row(agent, next_obs, "observe() got")
        action = read_back(applied_action, np.array(pending.action), agent.action)
        if reward is None and agent.window.targets:
            reward = tracking_rewards(agent.window, obs, action, reached)
        ends = _checked_flag("terminated", terminated), _checked_flag("truncated", truncated)
        row = Transition(obs, action, _checked_reward(reward), reached, *ends)
        length = 1 + self._ledger.length_at(obs, unit)
        is_cut = length >= (agent.settings.environment.horizon or np.inf) and not row.truncated
        row, line = row._replace(truncated=row.truncated or bool(is_cut)), self._line(unit, True)
        try:
            if file := self._open_file():
                file.write_step(row, **{"cut": 1} if is_cut else {}, **_named(unit))
        finally:  # A full disk must not cost the step too.
            self._ledger.add_step(row, is_cut, unit)
            line.recent.append(row)
            del self.pending[unit]
        if line.baseline and not pending.explore:
            line.baseline.stand_by(row.obs, row.action)
        if len(agent.buffer) >= agent.counters.watched_rows + WATCH_EVERY:
            watch(agent)

    def settle(self) -> None:
        """Puts all steps into the buffer."""
        self._ledger.settle()

    def end_episode(self) -> None:
        """Cuts the open episode, since the env is about to be reset."""
        self.settle()
        self._agent.buffer.end_episode()
        self.close_file()


def _named(unit: str) -> dict[str, str]:
    return {"unit": unit} if unit else {}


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
