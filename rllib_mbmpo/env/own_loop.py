"""Takes in real steps one at a time, from a loop that the user owns."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from rllib_mbmpo.algorithm.agent import Agent
from rllib_mbmpo.algorithm.exploration import Controller, real_action
from rllib_mbmpo.data.episodes import Transition, as_float
from rllib_mbmpo.data.journal import JournalFile
from rllib_mbmpo.data.spaces import read_back, untracked, unusable_entry
from rllib_mbmpo.env.ledger import Journal, Ledger
from rllib_mbmpo.errors import InputError, TrainingError
from rllib_mbmpo.plant.baseline import Baseline
from rllib_mbmpo.plant.drift import watch

OWN = "own loop"
WATCH_EVERY = 10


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


class OwnLoop:
    """Pairs each `act` with its `observe`. The open episode is in the buffer, and nowhere else.

    A stored episode ends at the horizon, at added data and at a reading that differs from the last.
    The plant runs on through all of those, and so do its actuator and its baseline.
    """

    def __init__(
        self, agent: Agent, ledger: Ledger, journal: Journal, pending: PendingAction | None
    ) -> None:
        self._agent, self._ledger, self._journal, self.pending = agent, ledger, journal, pending
        self._file: JournalFile | None = None
        self._controller: tuple[object, Controller] | None = None
        self._baseline: Baseline | None = None

    def act(self, obs: Any, explore: bool) -> Any:
        """Returns the action for `obs`, and remembers both."""
        agent = self._agent
        row = _checked_row(agent, obs, "act() got")
        last = self._last_action()
        self._settle_pending()
        if explore and agent.budget == 0:
            raise TrainingError(
                f"max_real_steps={agent.settings.max_real_steps} is used up. Load the run with a "
                "higher cap, or act with explore=False."
            )
        agent.buffer.check_room(1)
        if last is None:
            self._baseline = self._controller = None
        if explore and agent.has_baseline and self._baseline is None:
            self._baseline = Baseline.of(agent)
            if last is not None:  # A run that was loaded, or that has not explored so far.
                self._baseline.stand_by(row, last[0].numpy())
        rows = agent.buffer.open_rows
        if self._ledger.continues(row):
            episode, step = agent.counters.episodes_started - 1, int(rows.stop - rows.start)
            state = self._latest_state()
            if agent.window.with_last_action and last is not None:  # A step may have been given up.
                state[:, -1 - last.shape[1] : -1] = last
        else:
            episode, step = agent.counters.episodes_started, 0
            state = agent.window.start(as_float(row[None]), last)
        action = real_action(
            self._controller_for(episode, step, explore), state, step, agent.action
        )
        pending = PendingAction(row.tolist(), agent.action.flatten(action).tolist(), explore)
        if explore and (file := self._open_file()):
            file.write({"act": vars(pending)})
        self.pending = pending
        return action

    def _last_action(self) -> Tensor | None:
        """Returns where the actuator stands, [1, A], unless the user has ended the episode."""
        action = self.pending.action if self.pending else self._agent.counters.actuator
        return None if action is None else as_float(np.array([action]))

    def _settle_pending(self) -> None:
        """Refuses once to pass over an action whose outcome is needed, and then gives it up."""
        pending = self.pending
        if pending is None or not (pending.explore or self._agent.window.length > 1):
            return
        if not pending.may_lapse:
            pending.may_lapse = True
            raise InputError(
                "act() was called again before observe() said what came of the last action. Call "
                "observe(next_obs, reward) now; or, if there is no outcome, repeat act() to give "
                "that step up. To act without learning, use load_policy."
            )
        if pending.explore and (file := self._open_file()):
            file.write({"lost": 1})
        self._agent.counters.lost_steps += pending.explore
        self.pending = None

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

    def _latest_state(self) -> Tensor:
        buffer, window = self._agent.buffer, self._agent.window
        last = buffer.data[-1:]
        before = buffer.states(np.array([len(buffer) - 1]), window)
        return window.shift(before, *map(as_float, (last.action, last.reward, last.next_obs)))

    def _controller_for(self, episode: int, step: int, explore: bool) -> Controller:
        agent = self._agent
        key = (episode, explore, agent.counters.updates, agent.policy)
        if self._controller is None or self._controller[0] != key or step == 0:
            chosen = agent.explorer(episode, self._baseline) if explore else agent.meta_policy()
            self._controller = key, chosen
        return self._controller[1]

    def observe(
        self, next_obs: Any, reward: Any, terminated: Any, truncated: Any, applied_action: Any
    ) -> None:
        """Stores the step. If it is refused, nothing changes, so it can be given again."""
        agent, pending = self._agent, self.pending
        if pending is None:
            raise InputError("observe() needs an action to report on: call act(obs) first.")
        pending.may_lapse = True
        row = Transition(
            np.array(pending.obs),
            read_back(applied_action, np.array(pending.action), agent.action),
            _checked_reward(reward),
            _checked_row(agent, next_obs, "observe() got"),
            _checked_flag("terminated", terminated),
            _checked_flag("truncated", truncated),
        )
        rows = agent.buffer.open_rows
        length = 1 + (rows.stop - rows.start) * self._ledger.continues(row.obs)
        is_cut = length >= (agent.settings.environment.horizon or np.inf) and not row.truncated
        row = row._replace(truncated=row.truncated or bool(is_cut))
        try:
            if file := self._open_file():
                file.write_step(row, **{"cut": 1} if is_cut else {})
        finally:  # A full disk must not cost the step too.
            self._ledger.add_step(row, is_cut)
            self.pending = None
        if self._baseline and not pending.explore:
            self._baseline.stand_by(row.obs, row.action)
        if len(agent.buffer) >= agent.counters.watched_rows + WATCH_EVERY:
            watch(agent)

    def end_episode(self) -> None:
        """Cuts the open episode, since the env is about to be reset."""
        self._agent.buffer.end_episode()
        self.close_file()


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
