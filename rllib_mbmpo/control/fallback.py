"""A deployed policy together with the user's fallback, and the hand-overs between them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.control.baseline import checked_action
from rllib_mbmpo.control.bumpless import in_step
from rllib_mbmpo.control.guard import DEAD, FAR, STATUSES, Guard
from rllib_mbmpo.control.serving import LoadedPolicy
from rllib_mbmpo.data.episodes import as_float
from rllib_mbmpo.data.outliers import ERROR_CODES
from rllib_mbmpo.data.spaces import FlatSpace, read_back
from rllib_mbmpo.errors import InputError, warn
from rllib_mbmpo.nets.modes import own_torch_modes


class GuardedPolicy(LoadedPolicy):
    """A policy that hands over to `fallback` wherever it cannot be trusted."""

    def __init__(self, guard: Guard, obs: FlatSpace, action: FlatSpace, fallback: Any) -> None:
        super().__init__(guard.controller, obs, action)
        self._guard, self._spaces = guard, (obs, action)
        self._fallback = fallback() if isinstance(fallback, type) else fallback
        if not callable(self._fallback):
            checked_action(fallback, action, "fallback")
        self._follow = getattr(self._fallback, "follow", None)
        self._good = guard.usual.double().numpy()
        self._last: tuple[np.ndarray, np.ndarray] | None = None  # The reading and the action.
        self._hold = guard.usual.new_zeros(1, guard.hold_width)
        self._in_charge: Any = None  # The fallback, or a copy of it that is in step.

    def reset(self) -> None:
        """Forgets the history. The last good readings are kept."""
        super().reset()
        self._last = self._in_charge = None
        self._hold = torch.zeros_like(self._hold)

    @own_torch_modes()
    @torch.no_grad()
    def __call__(self, obs: Any, prev_reward: Any = None, applied_action: Any = None) -> Any:
        """Returns the action for one observation. Afterwards `status` says who acted, and why."""
        guard = self._guard
        if self.obs.batch_size(obs) is not None:
            raise InputError("A policy with a fallback takes one observation at a time.")
        inputs = self._inputs(obs, applied_action, prev_reward, may_be_dead=True)
        row, fallback = self.obs.flatten(obs), None
        if self._last is None and self._follow:
            self._reset_fallback()
        if self._last is None and guard.policy.window.with_last_action and inputs[3].isnan().any():
            fallback = self._fall_back(self._repaired(row, guard.faults(inputs[0])), applied_action)
            inputs.append(as_float(fallback[None]))
        proposal = guard.forward(self._hold, *inputs)
        row, codes, self._hold = (
            self._repaired(row, proposal.faults),
            proposal.faults[0],
            proposal.hold,
        )
        if fallback is None:
            own = proposal.action[0].double().numpy()
            fallback = self._fall_back(row, applied_action) if codes.any() else own
        action, memory, status = guard.decide(proposal, torch.from_numpy(fallback)[None])
        chosen = self.action.unflatten(action[0].numpy(), clip=True)
        self.memory, self._last = memory.numpy(), (row, action[0].numpy())
        names = [name for name, code in zip(self.obs.names, codes, strict=True) if code == status]
        self.status = STATUSES[status] + f": {', '.join(names)}" * bool(status)
        if not status:
            self._in_charge = None
            if self._follow:
                self._follow(self.obs.unflatten(row), self.action.unflatten(self._last[1], True))
        return chosen

    def _repaired(self, obs: np.ndarray, faults: Tensor) -> np.ndarray:
        """Returns `obs` [O] with the last good reading in place of each dead one."""
        codes = faults[0].numpy()
        self._good = np.where(np.isin(codes, (DEAD, FAR)), self._good, obs)
        is_dead = (codes == DEAD) | ((codes == FAR) & np.isin(obs, ERROR_CODES))
        return np.where(is_dead, self._good, obs)

    def _reset_fallback(self) -> None:
        if callable(reset := getattr(self._fallback, "reset", None)):
            reset()

    def _fall_back(self, obs: np.ndarray, applied_action: Any) -> np.ndarray:
        seen, done = self._spaces
        if not callable(self._fallback):
            return done.flatten(self._fallback)
        before, asked = self._last or (self._good, np.full(len(done.columns), np.nan))
        applied = read_back(applied_action, asked, done)
        if self._in_charge is None:
            self._in_charge = self._handed_over(before, applied, np.array_equal(applied, asked))
        chosen = checked_action(self._in_charge(seen.unflatten(obs)), done, "fallback", True)
        if not np.isfinite(chosen).all():
            warn("The fallback gave NaN or infinity, so the last action is held.")
        return np.where(np.isfinite(chosen), chosen, applied)

    def _handed_over(self, obs: np.ndarray, applied: np.ndarray, has_followed: bool) -> Any:
        """Returns the fallback as if it had itself answered `obs` with `applied`."""
        is_known, (seen, done) = np.isfinite(applied).all(), self._spaces
        if self._follow:
            if is_known and not has_followed:
                self._follow(seen.unflatten(obs), done.unflatten(applied))
            return self._fallback
        self._reset_fallback()
        copy = in_step(self._fallback, obs, applied, self._spaces) if is_known else None
        return self._fallback if copy is None else copy
