"""Converts between a table with a row per step and transitions."""

import numpy as np

from rllib_mbmpo.core.spaces import LARGEST_VALUE, FlatSpace
from rllib_mbmpo.core.trajectories import Transitions
from rllib_mbmpo.data.logs.table import Table
from rllib_mbmpo.errors import InputError, warn


def to_columns(steps: Transitions) -> dict[str, np.ndarray]:
    """Lays `steps` out as a log."""
    starts, stops = steps.episode_bounds()
    columns = {"episode": np.arange(len(starts)).repeat(stops - starts)}
    for name in ("obs", "action", "reward", "terminated", "truncated", "next_obs"):
        array = getattr(steps, name)
        is_wide = array.ndim == 2
        columns |= {f"{name}_{i}": c for i, c in enumerate(array.T)} if is_wide else {name: array}
    return columns


def to_transitions(table: Table, obs: FlatSpace, action: FlatSpace) -> Transitions:
    """Checks every cell against the env's spaces, and pairs each step with what followed it."""
    has_next = any(name.startswith("next_obs_") for name in table.columns)
    groups = {"obs": obs, "action": action} | ({"next_obs": obs} if has_next else {})
    _check_columns(table, groups)
    columns, everywhere = table.columns, np.ones(len(table.rows), dtype=bool)
    _check_cells(table, "episode", everywhere)
    is_last = np.append(np.diff(columns["episode"]) != 0, True)
    # Without next_obs, an episode's last row may hold just its final observation.
    is_step = everywhere if has_next else ~(is_last & np.isnan(columns["action_0"]))
    _check_cells(table, "reward", is_step)
    arrays = {
        name: _group(table, name, flat, is_step if name == "action" else everywhere)
        for name, flat in groups.items()
    }
    terminated, truncated = (_flags(table, name, is_step) for name in ("terminated", "truncated"))
    if has_next:
        follows = np.isclose(arrays["next_obs"][:-1], arrays["obs"][1:], rtol=1e-4, atol=0).all(1)
        is_cut = (is_last | np.append(~follows, True)) & ~terminated
        return Transitions(
            reward=columns["reward"], terminated=terminated, truncated=truncated | is_cut, **arrays
        )
    _check_order(table, is_last)
    return _pair_rows(table, arrays, terminated, truncated, is_last, is_step)


def _pair_rows(
    table: Table,
    arrays: dict[str, np.ndarray],
    terminated: np.ndarray,
    truncated: np.ndarray,
    is_last: np.ndarray,
    is_step: np.ndarray,
) -> Transitions:
    closes = is_last | ((terminated | truncated) & np.roll(is_step, -1))
    kept = np.flatnonzero(~closes)
    if not len(kept):
        raise InputError(f"{table.path} has no episode of two rows or more. Add next_obs_0, ...")
    if unpaired := int((closes & is_step).sum()):
        moved = int((closes & is_step & terminated).sum())
        warn(
            f"{table.path} has no next_obs columns, so the last rows of {unpaired} episode(s) only "
            "serve as the next observation of the row before."
            + f" Their {moved} termination(s) count one step early."
            * bool(moved)
        )
    ends = closes[kept + 1]
    ended = terminated[kept] | (ends & terminated[kept + 1])
    obs, reward = arrays["obs"], table.columns["reward"]
    return Transitions(
        obs[kept], arrays["action"][kept], reward[kept], obs[kept + 1], ended, ends & ~ended
    )


def _check_columns(table: Table, groups: dict[str, FlatSpace]) -> None:
    for group, flat in groups.items():
        wanted = [f"{group}_{i}" for i in range(len(flat.columns))]
        found = [name for name in table.columns if name.startswith(f"{group}_")]
        missing, extra = (
            [n for n in wanted if n not in found],
            [n for n in found if n not in wanted],
        )
        if missing or extra:
            problem = f"no column {missing[0]}" if missing else f"a column {extra[0]} too many"
            raise InputError(
                f"{table.path} has {problem}. The env's {flat.space} needs {len(wanted)} column(s), "
                f"{wanted[0]} to {wanted[-1]}, and the file has {len(found)}."
            )
    for name in ("episode", "reward"):
        if name not in table.columns:
            raise InputError(f"{table.path} has no column {name}.")
    if not len(table.rows):
        raise InputError(f"{table.path} has a header but no rows.")


def _check_cells(table: Table, name: str, needed: np.ndarray) -> None:
    values = table.columns[name]
    if (bad := needed & ~(np.abs(values) < LARGEST_VALUE)).any():
        value = values[bad.argmax()]
        table.refuse(int(bad.argmax()), f"{name} is {'empty or NaN' if np.isnan(value) else value}")


def _group(table: Table, group: str, flat: FlatSpace, needed: np.ndarray) -> np.ndarray:
    names = [f"{group}_{i}" for i in range(len(flat.columns))]
    for name, column, entry in zip(names, flat.columns, flat.names, strict=True):
        _check_cells(table, name, needed)
        values = table.columns[name]
        slack = 1e-5 * np.abs(values)
        outside = needed & ((values < column.low - slack) | (values > column.high + slack))
        bounds = f"{column.low:g} to {column.high:g}"
        if column.classes and (bad := outside | (needed & (values != np.round(values)))).any():
            value = values[bad.argmax()]
            table.refuse(
                int(bad.argmax()), f"{name} is {value:g}, not a whole number from {bounds}"
            )
        if outside.any():
            warn(
                f"{table.path}: {name} ({entry}) is outside the env's range of {bounds} in "
                f"{outside.sum()} row(s), first in row {table.rows[outside.argmax()]}. Check its units."
            )
    return np.stack([table.columns.pop(name) for name in names], axis=1)


def _flags(table: Table, name: str, needed: np.ndarray) -> np.ndarray:
    if name not in table.columns:
        return np.zeros_like(needed)
    _check_cells(table, name, needed)
    values = np.nan_to_num(table.columns[name])
    if (bad := (values != 0) & (values != 1)).any():
        table.refuse(int(bad.argmax()), f"{name} is {values[bad.argmax()]:g}, not true or false")
    return np.asarray(values == 1)


def _check_order(table: Table, is_last: np.ndarray) -> None:
    firsts = np.flatnonzero(np.roll(is_last, 1))
    labels = table.columns["episode"][firsts]
    if (again := labels != np.arange(len(labels))).any():
        table.refuse(
            int(firsts[again.argmax()]),
            "an earlier episode comes up again. Sort the rows by episode and time, or add next_obs",
        )
