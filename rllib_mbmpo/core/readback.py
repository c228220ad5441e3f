"""The action that a plant reports having got."""

from typing import Any

import numpy as np

from rllib_mbmpo.core.spaces import LARGEST_VALUE, FlatSpace
from rllib_mbmpo.errors import InputError


def read_back(
    applied: Any, asked: np.ndarray, space: FlatSpace, count: int | None = None
) -> np.ndarray:
    """Flattens `applied`, with the entry of `asked` wherever the readback is missing or dead.

    It is dead if it is NaN, or lies further outside the space than that is wide.
    """
    if applied is None or (isinstance(applied, float) and np.isnan(applied)):
        return asked
    rows = space.flatten(applied, count)
    low, high = np.array([(column.low, column.high) for column in space.columns]).T
    is_alive = (np.abs(rows) < LARGEST_VALUE) & (np.maximum(low - rows, rows - high) <= high - low)
    rows = np.where(is_alive, rows, asked)
    if problem := space.wrong_class(np.where(np.isnan(rows), low, rows)):
        raise InputError(f"The applied action has {problem}.")
    return rows
