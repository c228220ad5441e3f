"""Brings a controller that has no `follow` into step with the plant, before it takes over.

Its state is hidden, but it can be wound through its input, as an integrator is by a false error. That
is rehearsed on copies, so the controller itself never sees a false reading.
"""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np

from rllib_mbmpo.data.spaces import FlatSpace

WINDING_CALLS = 16
SETTLING_CALLS = 20  # With the true reading, so that filters and rate limits forget the false one.
FALSE_ERROR = 0.1  # Of an entry's size.
DOUBLINGS, HALVINGS = 6, 12
CLOSE = 0.002  # Of the action's range.

Wound = tuple[Any, np.ndarray]  # A controller, and by how much its action misses the applied one.


def in_step(
    controller: Any, obs: np.ndarray, applied: np.ndarray, spaces: tuple[FlatSpace, FlatSpace]
) -> Any:
    """Returns a copy of `controller` that would answer `obs` [O] with about `applied` [A].

    That is None if it has no state that helps: then it acts as its author wrote it.
    """
    try:
        if deepcopy(controller) is controller:
            return None
        return _Rehearsal(obs, applied, *spaces).best_copy(controller)
    except Exception:  # It cannot be copied, or refuses a false reading.
        return None


class _Rehearsal:
    def __init__(self, obs: np.ndarray, applied: np.ndarray, seen: FlatSpace, done: FlatSpace):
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
            if abs(best[1][entry]) > CLOSE:
                best = self._wind_for(entry, best)
        is_closer = np.abs(best[1][entries]).sum() < np.abs(unwound[1][entries]).sum() / 2
        return best[0] if is_closer else None

    def _wound(self, controller: Any, error: np.ndarray, amount: float) -> Wound:
        copy, false = deepcopy(controller), self._obs + min(amount, 1) * error
        for _ in range(round(WINDING_CALLS * max(amount, 1))):
            copy(self._seen.unflatten(false))
        for _ in range(SETTLING_CALLS):
            action = copy(self._seen.unflatten(self._obs))
        return copy, (self._done.flatten(action) - self._applied) / np.maximum(self._ranges, 1e-30)

    def _wind_for(self, entry: int, start: Wound) -> Wound:
        def shortfall(wound: Wound) -> float:
            return float(wound[1][entry] * np.sign(start[1][entry]))

        tried = [shortfall(self._wound(start[0], error, 1)) for error in self._errors]
        if not tried or min(tried) == max(tried):
            return start
        error = self._errors[int(np.argmin(tried))]
        found = _bisection(lambda amount: self._wound(start[0], error, amount), shortfall)
        return min(start, *found, key=lambda wound: abs(shortfall(wound)))


def _bisection(wind: Callable[[float], Wound], shortfall: Callable[[Wound], float]) -> list[Wound]:
    """Returns all that it tried on the way to the amount that leaves no shortfall."""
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
