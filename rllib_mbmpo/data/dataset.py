"""Keeps every real step, as it was given and in the order in which it came."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace

import numpy as np

from rllib_mbmpo.data.episodes import Transitions
from rllib_mbmpo.errors import InputError

MAX_BYTES = 8 * 2**30
NO_ROW = -1
INDEXES = ("unit", "previous", "following", "first", "position")


@dataclass(frozen=True)
class Logs:
    """What a run knows of the logs that were added to it.

    Attributes:
        keys: Identify the logged steps that had a time, so that none is added twice.
        period: The time of one step, or 0 if no log has told it.
        units: The physical units that the logs state, by column.
        num_steps: How many steps they have brought.
        last_size: The size of the dataset after the latest log.
    """

    keys: np.ndarray = field(default_factory=lambda: np.zeros(0, dtype=np.int64))
    period: float = 0.0
    units: Mapping[str, str] = field(default_factory=dict)
    num_steps: int = 0
    last_size: int = 0


@dataclass(frozen=True)
class Rows:
    """The dataset at one moment. Later steps do not change it.

    A fleet's units may take turns, so an episode's rows are linked, and need not be neighbours.

    Attributes:
        storage: The steps' columns and `INDEXES`, with spare room after `size` rows. `unit` is a
            place in `unit_names`. `previous`, `following` and `first` are rows of the same episode,
            and `position` counts its earlier steps.
        size: The number of steps.
        unit_names: The fleet's units that have steps. Outside a fleet the one unit is "".
        latest: Each unit's last row.
        logs: See `Logs`.
    """

    storage: Mapping[str, np.ndarray]
    size: int = 0
    unit_names: tuple[str, ...] = ()
    latest: Mapping[str, int] = field(default_factory=dict)
    logs: Logs = field(default_factory=Logs)

    def column(self, name: str) -> np.ndarray:
        """Returns a view that cannot be written to."""
        view = self.storage[name][: self.size]
        view.flags.writeable = False
        return view

    @property
    def steps(self) -> Transitions:
        """All steps, with their end flags as they were given."""
        return Transitions(*(self.column(each.name) for each in fields(Transitions)))


class Dataset:
    """Append-only: a stored step never changes. What is inferred from it is in `ReplayBuffer`.

    Attributes:
        rows: The present contents. One assignment replaces them, so an interrupt at any moment
            leaves a step there whole or not at all.
    """

    def __init__(self, obs_width: int, action_width: int) -> None:
        indexes = {name: np.zeros(0, dtype=np.int32) for name in INDEXES}
        self.rows = Rows(vars(Transitions.zeros(0, obs_width, action_width)) | indexes)

    def __len__(self) -> int:
        return self.rows.size

    def check_room(self, count: int) -> None:
        """Refuses if `count` more steps would pass the limit. Call this before stepping the env."""
        columns = self.rows.storage.values()
        row_bytes = sum(
            column.itemsize * np.prod(column.shape[1:], dtype=int) for column in columns
        )
        if (len(self) + count) * int(row_bytes) > MAX_BYTES:
            raise InputError(
                f"{len(self) + count:,} real steps of {row_bytes} bytes pass the buffer's limit of "
                f"{MAX_BYTES / 2**30:g} GiB. Use fewer steps or a smaller observation."
            )

    def open_row(self, unit: str) -> int:
        """Returns the unit's last row if its episode has not ended there, or else `NO_ROW`."""
        row, storage = self.rows.latest.get(unit, NO_ROW), self.rows.storage
        has_ended = row == NO_ROW or storage["terminated"][row] or storage["truncated"][row]
        return NO_ROW if has_ended else row

    def position_at(self, obs: np.ndarray, unit: str) -> int:
        """Counts the steps of the unit's open episode if that has come to `obs`, or else gives 0."""
        row, storage = self.open_row(unit), self.rows.storage
        continues = row != NO_ROW and np.array_equal(storage["next_obs"][row], obs)
        return int(storage["position"][row]) + 1 if continues else 0

    def episode_until(self, row: int, most: int = 2**62) -> np.ndarray:
        """Returns the rows of an episode up to `row`, but only the last `most`."""
        rows, previous = list[int](), self.rows.storage["previous"]
        while row != NO_ROW and len(rows) < most:
            rows.append(row)
            row = int(previous[row])
        return np.array(rows[::-1], dtype=np.int64)

    def append(
        self, steps: Transitions, units: Mapping[str, np.ndarray], begins: np.ndarray
    ) -> None:
        """Adds `steps`, all of them or none.

        Args:
            steps: N steps.
            units: The indices in `steps` of each unit's steps.
            begins: Whether each begins an episode, [N]. After an end flag a step always does.
        """
        old, stop = self.rows, len(self) + len(steps)
        storage = old.storage
        if stop > len(storage["unit"]):
            capacity = max(stop, old.size * 3 // 2)
            storage = {name: _with_room(old.column(name), capacity) for name in storage}
        for name, values in vars(steps).items():
            storage[name][old.size : stop] = values
        names, latest = tuple(dict.fromkeys([*old.unit_names, *units])), dict(old.latest)
        for name, places in units.items():
            rows = old.size + places
            _link(storage, rows, begins[places], latest.get(name, NO_ROW))
            storage["unit"][rows], latest[name] = names.index(name), int(rows[-1])
        self.rows = replace(old, storage=storage, size=stop, unit_names=names, latest=latest)
        previous = storage["previous"][old.size : stop]
        goes_on = np.flatnonzero(previous != NO_ROW)
        storage["following"][previous[goes_on]] = old.size + goes_on

    def extend(self, steps: Transitions, unit: str = "", begins: bool = True) -> None:
        """Adds consecutive `steps` of one unit. Unless the first `begins`, they continue its last."""
        places = np.arange(len(steps))
        self.append(steps, {unit: places}, (places == 0) & begins)


def _with_room(column: np.ndarray, capacity: int) -> np.ndarray:
    larger = np.zeros((capacity, *column.shape[1:]), dtype=column.dtype)
    larger[: len(column)] = column
    return larger


def _link(
    storage: Mapping[str, np.ndarray], rows: np.ndarray, begins: np.ndarray, last: int
) -> None:
    """Links one unit's new `rows` into their episodes. `last` is the unit's previous row."""
    before = np.concatenate([[last], rows[:-1]])
    begins = begins | (before == NO_ROW)
    begins |= storage["terminated"][before] | storage["truncated"][before]
    places = np.arange(len(rows))
    start = np.maximum.accumulate(np.where(begins, places, -1))  # -1 in the episode of `last`.
    storage["previous"][rows], storage["following"][rows] = np.where(begins, NO_ROW, before), NO_ROW
    storage["first"][rows] = np.where(start < 0, storage["first"][last], rows[start])
    storage["position"][rows] = places - start + (start < 0) * storage["position"][last]
