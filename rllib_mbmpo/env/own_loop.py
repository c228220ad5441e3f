"""Takes in real steps one at a time, from a loop that the user owns."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from rllib_mbmpo.control.baseline import Baseline
from rllib_mbmpo.control.controller import REMEMBERED_STEPS, Controller, Driver
from rllib_mbmpo.data.episodes import Transition, as_float
from rllib_mbmpo.data.ledger import IN_SERVICE, PendingAction
from rllib_mbmpo.data.set_points import tracking_rewards
from rllib_mbmpo.data.spaces import read_back, untracked, unusable_entry
from rllib_mbmpo.env.episodes import real_action
from rllib_mbmpo.env.recorder import Recorder
from rllib_mbmpo.errors import InputError, TrainingError
from rllib_mbmpo.holdings import Holdings
from rllib_mbmpo.nets.actions import ActionHead

WATCH_EVERY = 10
BUMP_DECAY = 0.8  # Per step.


@dataclass
class Line:
    """What is carried from step to step while one plant runs.

    Attributes:
        driver: Holds the plant's recent steps and its controller.
        purpose: Whether that controller explores, and the state that it was built from.
        baseline: This plant's own copy of the baseline.
        bump: What is still added to the actions, since a new policy has taken over.
    """

    driver: Driver
    purpose: tuple[bool, object] | None = None
    baseline: Baseline | None = None
    bump: Tensor | None = None


class OwnLoop:
    """Pairs each `act` with its `observe`, for each unit. Outside a fleet, the one unit is "".

    A stored episode ends at the horizon, at added data and at a reading that differs from the last.
    The plant keeps running across such an end, so its last action, history and baseline carry over.
    """

    def __init__(self, held: Holdings, recorder: Recorder) -> None:
        self._held, self._recorder = held, recorder
        self._dataset, self._account = held.ledger.dataset, held.ledger.account
        self._lines: dict[str, Line] = {}
        self._taking_over: set[str] = set()

    def act(self, obs: Any, explore: bool, unit: str = "") -> Any:
        """Returns the action for `obs`, and remembers both."""
        held = self._held
        row, all_pending = _checked_row(held, obs, "act() got"), self._account.pending
        last, unanswered = self._last_action(unit), all_pending.get(unit)
        self._settle_pending(unit)
        promised = sum(pending.explore for other, pending in all_pending.items() if other != unit)
        if explore and held.budget <= promised:
            raise TrainingError(
                f"max_real_steps={held.settings.max_real_steps} is used up. Load the run with a "
                "higher cap, or act with explore=False."
            )
        self._dataset.check_room(1)
        line = self._line(unit, is_running=last is not None)
        if unanswered:  # The policy's history must have no gap, even where the data has.
            before = np.array(unanswered.obs), np.array(unanswered.action)
            line.driver.observe(Transition(*before, 0.0, row, False, False))
        if explore and line.baseline is None:
            line.baseline = held.real_baseline()
            # With a last action, the run was loaded, or has not explored so far.
            if line.baseline and last is not None:
                line.baseline.stand_by(row, last)
        step = self._dataset.position_at(row, unit)
        chosen = line.driver.act(self._controller_for(line, unit, step, explore), row, step, last)
        if last is not None and (unit in self._taking_over or line.bump is not None):
            chosen = self._without_bump(line, unit, as_float(chosen[None]), as_float(last[None]))
        self._taking_over.discard(unit)
        action = real_action(chosen, held.action)
        pending = PendingAction(row.tolist(), held.action.flatten(action).tolist(), explore)
        if explore:
            self._recorder.begin(unit, pending)
        else:  # An `act` without exploring may only be a query, which costs no step and no journal.
            all_pending[unit] = pending
        return action

    def _line(self, unit: str, is_running: bool) -> Line:
        if not is_running or unit not in self._lines:
            self._lines[unit] = Line(Driver())
            if is_running:  # The run was loaded.
                rows = self._dataset.episode_until(self._dataset.open_row(unit), REMEMBERED_STEPS)
                columns = vars(self._dataset.rows.steps[rows]).values()
                self._lines[unit].driver.recent.extend(
                    map(Transition._make, zip(*columns, strict=True))
                )
        return self._lines[unit]

    def _last_action(self, unit: str) -> np.ndarray | None:
        """Returns where the actuator stands, [A], unless the user has ended the episode."""
        pending = self._account.pending.get(unit)
        action = pending.action if pending else self._account.actuators.get(unit)
        return None if action is None else np.array(action)

    def _settle_pending(self, unit: str) -> None:
        """Deals with an `act` that had no `observe`: an error the first time, and then a lost step."""
        pending = self._account.pending.get(unit)
        is_asked_for = self._held.settings.asks_for_history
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

    def _controller_for(self, line: Line, unit: str, step: int, explore: bool) -> Controller:
        held, purpose = self._held, (explore, self._held.state)
        if line.driver.controller and line.purpose == purpose and step > 0:
            return line.driver.controller
        line.purpose = purpose
        if not explore:
            return held.controller(unit)
        # Units that start together get different episodes' seeds.
        episode = (
            self._account.episodes_started - (step > 0) + len(self._account.pending) * bool(unit)
        )
        return held.state.explorer(held.ledger, held.settings, episode, unit, line.baseline)

    def _without_bump(self, line: Line, unit: str, wanted: Tensor, last: Tensor) -> np.ndarray:
        """Smooths a change of policy: starts from the `last` action, and fades over to `wanted`."""
        head, bump = ActionHead(self._held.state.window.action), line.bump
        if unit in self._taking_over or bump is None:
            bump = (last - wanted) * ~head.is_category
        bump = BUMP_DECAY * bump
        line.bump = bump if bump.abs().max() > 1e-3 * head.radius.min() else None
        return head.limited(wanted + bump, F.pad(last, (0, 1), value=1.0))[0].numpy()

    def take_over(self) -> None:
        """Notes that a new state has been swapped in while its plants ran on."""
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
        held, pending = self._held, self._account.pending.get(unit)
        if pending is None:
            raise InputError("observe() needs an action to report on: call act(obs) first.")
        pending.may_lapse = True
        obs, reached = np.array(pending.obs), _checked_row(held, next_obs, "observe() got")
        action = read_back(applied_action, np.array(pending.action), held.action)
        if reward is None and held.state.window.targets:
            reward = tracking_rewards(held.state.window, obs, reached)
        ends = _checked_flag("terminated", terminated), _checked_flag("truncated", truncated)
        row = Transition(obs, action, _checked_reward(reward), reached, *ends)
        runs_on, horizon = not any(ends), held.settings.environment.horizon or np.inf
        if 1 + self._dataset.position_at(obs, unit) >= horizon:
            row = row._replace(truncated=True)
        line = self._line(unit, True)
        line.driver.observe(row)
        share = held.state.agent.record.share if pending.explore else IN_SERVICE
        self._recorder.end(unit, row, answers=True, runs_on=runs_on, share=share)
        if line.baseline and not pending.explore:
            line.baseline.stand_by(row.obs, row.action)
        unwatched = len(self._dataset) - held.ledger.monitor.watched_rows
        if unwatched >= WATCH_EVERY * len(self._lines):
            held.watch()


def _checked_row(held: Holdings, value: Any, source: str) -> np.ndarray:
    space, row = held.obs, held.obs.flatten(value)
    if problem := held.state.window.dead_reading(row, space.names):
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
