"""Turns a table with a row per step into transitions."""

from dataclasses import dataclass, replace

import numpy as np

from rllib_mbmpo.config.sources import Source
from rllib_mbmpo.data.episodes import Transitions
from rllib_mbmpo.data.outliers import ABSURD, FAR, dead_readings
from rllib_mbmpo.data.responses import MOST_ROWS, is_logged_late
from rllib_mbmpo.data.spaces import LARGEST_VALUE, FlatSpace
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.logs.cells import FLAG_COLUMNS
from rllib_mbmpo.logs.layout import WIDE, listed, matches
from rllib_mbmpo.logs.stamps import read_stamps
from rllib_mbmpo.logs.table import Expected, Table
from rllib_mbmpo.logs.times import put_in_order

TIME_OPTIONS = ("dayfirst", "period", "hold", "max_gap", "time_unit", "time_format")


@dataclass(frozen=True)
class Reading:
    """One table's steps, and how it was understood.

    Attributes:
        label: Names the table.
        steps: The table's transitions.
        times: When each began, in each way that its time column can be read.
        period: The time of one step, or 0 if that is not known.
        units: The units that the table states, for the time and under our column names.
        dead_shares: The share of each column's readings that are dead.
        facts: By topic.
        warnings: What was left out, or looks wrong.
        unit: Whose steps they are, in a fleet.
    """

    label: str
    steps: Transitions
    times: list[np.ndarray]
    period: float
    units: dict[str, str]
    dead_shares: dict[str, float]
    facts: dict[str, str]
    warnings: list[str]
    unit: str = ""


def to_reading(table: Table, source: Source, plant: Expected) -> Reading:
    """Checks every cell against the env's spaces, and pairs each step with what followed it."""
    has_next = any(name.startswith("next_obs_") for name in table.positions)
    groups = {"obs": plant.obs, "action": plant.action}
    groups |= {"next_obs": plant.obs} if has_next else {}
    _check_columns(table, groups, plant)
    facts, line = _describe(table, plant), None
    if table.times is not None and table.is_trend:
        line = put_in_order(table, source, plant)
    elif any(getattr(source, option) is not None for option in TIME_OPTIONS):
        raise InputError(f"{table.label} has no time column for those options. Name it as time.")
    elif (
        table.times is not None
        and np.mean(np.diff(read_stamps(table.times, source)[0][0]) < 0) > 0.5
    ):
        advice = "Put the oldest row first, or name that column as time"
        table.refuse(0, f"its time runs backwards. {advice}")
    elif "episode" in table.columns and not has_next:
        _check_order(table)
    dead_shares = _mark_dead(table, plant)
    columns, is_alive = table.columns, ~table.is_dead
    is_last = np.append(table.is_dead[1:], True)[: len(is_alive)]
    if line is not None:
        is_last |= ~line.follows
    if "episode" in columns:
        _check_cells(table, "episode", is_alive)
        is_last[:-1] |= np.diff(columns["episode"]) != 0
    if not has_next:
        _mend_late_actions(table, is_last, source.late_actions, plant)
    # Without next_obs, an episode's last row may hold just its final observation.
    is_step = is_alive if has_next else is_alive & ~(is_last & np.isnan(columns["action_0"]))
    if table.is_trend:  # A row with a dead action still shows where the last step led.
        names = [name for name in columns if not name.startswith(("obs_", "episode"))]
        is_whole = np.all([np.abs(columns[name]) < LARGEST_VALUE for name in names], axis=0)
        table.leave_out(is_step & ~is_whole, "their action or reward is dead or missing")
        is_step, is_last = is_step & is_whole, is_last | ~is_whole
    if "reward" in columns:
        _check_cells(table, "reward", is_step)
    arrays = {
        name: _group(table, name, flat, is_step if name == "action" else is_alive)
        for name, flat in groups.items()
    }
    arrays["reward"] = columns.get("reward", np.zeros(len(is_alive)))
    terminated, truncated = _ends(table, is_step, is_last, plant.horizon)
    if has_next:
        follows = np.ones(len(is_last), dtype=bool)
        for reached, seen in zip(arrays["next_obs"].T, arrays["obs"].T, strict=True):
            follows[:-1] &= np.isclose(reached[:-1], seen[1:], rtol=1e-4, atol=0)
        is_cut = (is_last | ~follows | ~np.roll(is_step, -1)) & ~terminated
        steps = Transitions(terminated=terminated, truncated=truncated | is_cut, **arrays)
        steps, kept = steps if is_step.all() else steps[is_step], np.flatnonzero(is_step)
    else:
        steps, kept = _pair_rows(table, arrays, terminated, truncated, is_last, is_step)
    if not len(steps):
        raise InputError(
            f"{table.label} has no episode of two rows or more, and so no step. "
            + (" ".join(table.warnings) or "Add next_obs_0, ...")
        )
    if "reward" not in columns:
        steps = replace(steps, reward=_computed_rewards(table, steps, kept, plant))
    facts["Steps"] = f"{len(steps):,}, in {len(steps.episode_bounds()[0]):,} segment(s)"
    times, period = ([t[kept] for t in line.times], line.period) if line else ([], 0.0)
    units = table.units | ({"time": line.unit.strip()} if line and line.unit else {})
    facts |= table.facts
    return Reading(table.label, steps, times, period, units, dead_shares, facts, table.warnings)


def _mark_dead(table: Table, plant: Expected) -> dict[str, float]:
    """Makes a gap of each error code, far outlier and invalid reading, and returns their shares."""
    shares, far = {}, FAR if table.is_trend else ABSURD
    for name in [name for name in table.columns if name.startswith(WIDE)]:
        values, is_action = table.columns[name], name.startswith("action")
        is_dead = dead_readings(values, plant.column(name), far, is_action)
        if (is_wild := is_dead & (np.abs(values) < LARGEST_VALUE)).any():
            table.warnings.append(
                f"{table.label}: {table.heading(name)!r} is taken as dead in {is_wild.sum():,} "
                f"row(s), first as {values[is_wild][0]:g}. To decide for yourself, give its valid range."
            )
        if table.is_trend and is_action:
            values[is_dead] = np.inf
        else:  # In a table of steps a program wrote every cell, so an empty one stays an error.
            table.is_dead |= is_dead if table.is_trend else is_wild
        shares[name] = float(is_dead.mean()) if len(values) else 0.0
    table.leave_out(table.is_dead, "a reading is dead or missing")
    return shares


def _mend_late_actions(
    table: Table, is_last: np.ndarray, is_late: bool | None, plant: Expected
) -> None:
    """Moves each action, with its reward and its end, from the row of its result to the one before."""
    columns = table.columns
    if is_late is None:
        obs, action = (
            np.column_stack([columns[f"{f.role}_{i}"][:MOST_ROWS] for i in range(len(f.names))])
            for f in (plant.obs, plant.action)
        )
        is_ended = np.any([columns[n][: len(obs)] == 1 for n in FLAG_COLUMNS if n in columns], 0)
        goes_on = ~(is_last | table.is_dead)[: len(obs)] & ~is_ended
        goes_on &= np.isfinite(np.hstack([obs, action])).all(1)
        rows = np.flatnonzero(goes_on[:-1] & np.isfinite(obs[1:]).all(1))
        cuts = np.diff(rows, append=-1) != 1
        steps = Transitions(obs[rows], action[rows], 0.0 * rows, obs[rows + 1], cuts & False, cuts)
        is_late = len(rows) > 0 and is_logged_late(steps, plant.obs.columns, plant.action.columns)
        if is_late:
            table.warnings.append(
                f"{table.label}: each change follows from the next row's {table.heading('action_0')!r}, "
                "so actions are shifted one row earlier. If that is wrong, give late_actions=False."
            )
        elif is_late is None:
            table.warnings.append(
                f"{table.label}: {table.heading('action_0')!r} seems to act within its own row already, "
                "so no row can be foretold from the one before. If so, give late_actions=True."
            )
    for name in [n for n in columns if is_late and not n.startswith(("obs", "episode"))]:
        columns[name] = np.where(is_last, np.nan, np.roll(columns[name], -1))


def _describe(table: Table, plant: Expected) -> dict[str, str]:
    names = {
        f"{f.role}_{i}": f"{f.role}[{i}]" if matches(name, table.headings) else name
        for f in (plant.obs, plant.action)
        for i, name in enumerate(f.names)
    }
    pairs = [
        f"{table.heading(name)!r} as {names.get(name, name.replace('time_0', 'time'))}"
        for name in table.positions
    ]
    return {"Log": f"{table.label}, {len(table.rows):,} rows", "Columns": ", ".join(pairs)}


def _computed_rewards(
    table: Table, steps: Transitions, kept: np.ndarray, plant: Expected
) -> np.ndarray:
    assert plant.reward
    rewards = plant.reward(steps.obs, steps.action, steps.next_obs).astype(np.float64)
    if (bad := ~(np.abs(rewards) < LARGEST_VALUE)).any():
        table.refuse(kept[bad.argmax()], f"the reward function gives {rewards[bad.argmax()]}")
    return rewards


def _ends(
    table: Table, is_step: np.ndarray, is_last: np.ndarray, horizon: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns where episodes terminate, and where they are truncated. `done` may mean either."""
    terminated, truncated, done = (_flags(table, name, is_step) for name in FLAG_COLUMNS)
    if done.any():
        rows, begins = np.arange(len(done)), np.roll(done | truncated | is_last, 1)
        lengths = rows + 1 - np.maximum.accumulate(np.where(begins, rows, 0))
        truncated = truncated | (done & (lengths == horizon))
        terminated = done & ~truncated
    return terminated, truncated


def _pair_rows(
    table: Table,
    arrays: dict[str, np.ndarray],
    terminated: np.ndarray,
    truncated: np.ndarray,
    is_last: np.ndarray,
    is_step: np.ndarray,
) -> tuple[Transitions, np.ndarray]:
    closes = is_last | ~is_step | ((terminated | truncated) & np.roll(is_step, -1))
    is_final = closes & is_step & terminated  # The reward is known, but not the next observation.
    kept = np.flatnonzero(~closes | is_final)
    if (unpaired := int((closes & is_step & ~is_final).sum())) and len(kept) and not table.is_trend:
        table.warnings.append(
            f"{table.label} has no next_obs columns, so the last rows of {unpaired} episode(s) only "
            "serve as the next observation of the row before."
        )
    later = kept + ~is_final[kept]
    is_cut, obs = (closes & ~is_final)[later], arrays["obs"]
    ended = terminated[kept] | (is_cut & terminated[later])
    taken = obs[kept], arrays["action"][kept], arrays["reward"][kept]
    return Transitions(*taken, obs[later], ended, is_cut & ~ended), kept


def _check_columns(table: Table, groups: dict[str, FlatSpace], plant: Expected) -> None:
    columns, has = table.positions, f"Its columns are {listed(table.headings)}."
    for group, flat in groups.items():
        wanted = [f"{group}_{i}" for i in range(len(flat.columns))]
        found = [name for name in columns if name.startswith(f"{group}_")]
        missing = [name for name in wanted if name not in found]
        if missing or (extra := [name for name in found if name not in wanted]):
            problem = f"no column {missing[0]}" if missing else f"a column {extra[0]} too many"
            raise InputError(
                f"{table.label} has {problem}. The env's {flat.space} needs {len(wanted)} column(s), "
                f"{wanted[0]} to {wanted[-1]} unless you name them, and the file has {len(found)}. {has}"
            )
    if "reward" not in columns and plant.reward is None:
        raise InputError(f"{table.label} has no column reward. Name one or give a reward_fn. {has}")
    if not (table.is_trend or {"episode", "next_obs_0", *FLAG_COLUMNS} & columns.keys()):
        raise InputError(
            f"{table.label} has no column episode, nor anything else that shows where one ends. Add "
            f"one, or name its time column. {has}"
        )
    if not len(table.rows) and "tag" not in table.columns:
        raise InputError(f"{table.label} has a header but no rows.")
    for name, values in table.columns.items():
        if table.is_trend and name in columns and not np.isfinite(values).any():
            raise InputError(f"{table.label}: {table.heading(name)!r} holds no number.")
    for name, place in columns.items() if "tag" in table.columns else ():
        if place not in table.columns["tag"]:
            raise InputError(
                f"{table.label} has no column or tag {table.heading(name)!r}. It has "
                f"{table.facts.get('Tags', 'others')}."
            )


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
            row = int(bad.argmax())
            table.refuse(row, f"{name} is {values[row]:g}, not a whole number from {bounds}")
        if outside.any():
            table.warnings.append(
                f"{table.label}: {name} ({entry}) is outside the env's range of {bounds} in "
                f"{outside.sum()} row(s), first in row {table.rows[outside.argmax()]}. Check its units."
            )
    return np.stack([table.columns.pop(name) for name in names], axis=1)


def _flags(table: Table, name: str, needed: np.ndarray) -> np.ndarray:
    if name not in table.columns:
        return np.zeros_like(needed)
    _check_cells(table, name, needed)
    values = np.where(table.is_dead, 0, np.nan_to_num(table.columns[name]))
    if (bad := (values != 0) & (values != 1)).any():
        table.refuse(int(bad.argmax()), f"{name} is {values[bad.argmax()]:g}, not true or false")
    return np.asarray(values == 1)


def _check_order(table: Table) -> None:
    known = np.flatnonzero(~np.isnan(table.columns["episode"]))
    firsts = known[np.diff(table.columns["episode"][known], prepend=-1) != 0]
    labels = table.columns["episode"][firsts]
    if (again := labels != np.arange(len(labels))).any():
        table.refuse(
            int(firsts[again.argmax()]),
            "an earlier episode comes up again. Sort the rows by episode and time, or add next_obs",
        )
