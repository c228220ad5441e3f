"""Brings a controller that has no `follow` into step with the plant, before it takes over.

Its state is hidden, but it can be wound through its input, as an integrator is by a false error. That
is rehearsed on copies, so the controller itself never sees a false reading.
"""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rllib_mbmpo.control.copies import isolated
from rllib_mbmpo.data.spaces import FlatSpace

WINDING_CALLS = 16
# With the true reading, so that filters and rate limits forget the false one. In a transient many such
# calls wind too much by themselves, and the smaller count is tried.
SETTLING_CALLS = (20, 6)
FALSE_ERROR = 0.1  # As a share of an entry's size.
DOUBLINGS, HALVINGS = 6, 12
CLOSE = 0.002  # As a share of the action's range.


class Wound(NamedTuple):
    """A controller, by how much its action misses the applied one, and what it was before settling."""

    controller: Any
    miss: np.ndarray
    unsettled: Any


def in_step(
    controller: Any, obs: np.ndarray, applied: np.ndarray, spaces: tuple[FlatSpace, FlatSpace]
) -> Any:
    """Returns a copy of `controller` that would answer `obs` [O] with about `applied` [A].

    Returns None if the controller has no state to wind up, or cannot be copied.
    """
    try:
        if deepcopy(controller) is controller:
            return None
        copies = (
            _Rehearsal(obs, applied, *spaces, n).best_copy(controller) for n in SETTLING_CALLS
        )
        return next((copy for copy in copies if copy is not None), None)
    except Exception:  # The fallback cannot be copied, or refuses a false reading.
        return None


class _Rehearsal:
    def __init__(
        self, obs: np.ndarray, applied: np.ndarray, seen: FlatSpace, done: FlatSpace, settling: int
    ):
        self._settling = settling
        self._obs, self._applied, self._seen, self._done = obs, applied, seen, done
        sizes = FALSE_ERROR * np.maximum(np.abs(obs), 1.0)
        errors = np.diag(sizes)[[not column.classes for column in seen.columns]]
        self._errors = [*errors, *-errors]
        self._ranges = np.array([c.high - c.low if c.bounded else 1.0 for c in done.columns])

    def best_copy(self, controller: Any) -> Any:
        """Winds for one entry of the action after another."""
        unwound = self._wound(controller, 0 * self._obs, 0)
        best, entries = unwound, [i for i, c in enumerate(self._done.columns) if not c.classes]
        for entry in entries * min(2, len(entries)):
            if abs(best.miss[entry]) > CLOSE:
                best = self._wind_for(entry, best)
        left, at_first = (np.abs(wound.miss[entries]).sum() for wound in (best, unwound))
        return best.controller if left < at_first / 2 else None

    def _wound(self, controller: Any, error: np.ndarray, amount: float) -> Wound:
        unsettled, false = isolated(controller), self._obs + min(amount, 1) * error
        for _ in range(round(WINDING_CALLS * max(amount, 1)) if amount else 0):
            unsettled(self._seen.unflatten(false))
        copy = isolated(unsettled)
        for _ in range(self._settling):
            action = copy(self._seen.unflatten(self._obs))
        miss = (self._done.flatten(action) - self._applied) / np.maximum(self._ranges, 1e-30)
        return Wound(copy, miss, unsettled)

    def _wind_for(self, entry: int, start: Wound) -> Wound:
        def shortfall(wound: Wound) -> float:
            return float(wound.miss[entry] * np.sign(start.miss[entry]))

        # A controller that is held at a bound shows no effect of a short winding.
        for amount in (1, 8):
            tried = [shortfall(self._wound(start.unsettled, e, amount)) for e in self._errors]
            if tried and min(tried) < shortfall(start):
                error = self._errors[int(np.argmin(tried))]
                found = _bisection(partial(self._wound, start.unsettled, error), shortfall)
                return min(start, *found, key=lambda wound: abs(shortfall(wound)))
        return start


def _bisection(wind: Callable[[float], Wound], shortfall: Callable[[Wound], float]) -> list[Wound]:
    """Bisects for the false error that makes the action match, and returns every copy that it tried."""
    low, high, tried = 0.0, 1.0, [wind(1.0)]
    while shortfall(tried[-1]) > CLOSE and len(tried) <= DOUBLINGS:
        low, high = high, 2 * high
        tried.append(wind(high))
    for _ in range(HALVINGS * (shortfall(tried[-1]) < 0)):
        if abs(shortfall(tried[-1])) <= CLOSE:
            break
        tried.append(wind(middle := (low + high) / 2))
        low, high = (middle, high) if shortfall(tried[-1]) > 0 else (low, middle)
    return tried
