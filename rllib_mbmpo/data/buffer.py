"""Keeps every real transition."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rllib_mbmpo.data.episodes import Transitions, as_float
from rllib_mbmpo.data.window import Window
from rllib_mbmpo.errors import InputError, warn

MAX_BUFFER_BYTES = 8 * 2**30
EARLY = 0.3
# A few short episodes may well be equally long by chance.
CONVINCING_STEPS, LEAST_LENGTH = 60, 5


class RealBuffer:
    """All real data, in episode order and env units. Nothing is ever dropped.

    Attributes:
        spoilt_rows: Those that a dead reading makes unfit to learn from.
        codes: Those of a fleet's units, [U, K], on the CPU. The model learner sets them.
    """

    def __init__(self, obs_width: int, action_width: int) -> None:
        self._widths = (obs_width, action_width)
        self._store = Transitions.zeros(0, *self._widths)
        self._size, self._units = 0, np.zeros(0, dtype=np.int32)
        self.codes = torch.zeros(0, 0)
        self.episode_starts = np.zeros(0, dtype=np.int64)
        self.terminal_rows = self.spoilt_rows = np.zeros(0, dtype=np.int64)

    def __len__(self) -> int:
        return self._size

    @property
    def data(self) -> Transitions:
        """A view of all rows."""
        return self._store[: self._size]

    @property
    def units(self) -> np.ndarray:
        """A view of each row's unit, as an index into `Counters.units`; 0 outside a fleet."""
        return self._units[: self._size]

    def check_room(self, count: int) -> None:
        """Refuses if `count` more rows would pass the limit. Ask before taking the steps."""
        row_bytes = 8 * (2 * self._widths[0] + self._widths[1] + 1) + 2
        if (self._size + count) * row_bytes > MAX_BUFFER_BYTES:
            raise InputError(
                f"{self._size + count:,} real steps of {row_bytes} bytes pass the buffer's limit of "
                f"{MAX_BUFFER_BYTES / 2**30:g} GiB. Use fewer steps or a smaller observation."
            )

    @property
    def open_rows(self) -> slice:
        """The rows of the last episode if it has not ended, or else none."""
        last = self.data[-1:]
        is_open = len(last) and not (last.terminated[0] or last.truncated[0])
        return slice(self.episode_starts[-1] if is_open else self._size, self._size)

    def end_episode(self) -> None:
        """Truncates the open episode, if there is one."""
        self._store.truncated[self.open_rows][-1:] = True

    def truncate_instead(self, rows: np.ndarray) -> None:
        """Turns the terminations at `rows` into truncations."""
        self._store.terminated[rows], self._store.truncated[rows] = False, True
        self.terminal_rows = np.setdiff1d(self.terminal_rows, rows)

    def add(self, episodes: Transitions, units: int | np.ndarray = 0) -> None:
        """Appends steps. They continue their unit's open episode, and may leave their last one open."""
        if not len(episodes):
            return
        if self._size and self.units[-1] != np.ravel(units)[0]:
            self.end_episode()
        continues = self.open_rows.start < self._size
        start, stop = self._size, self._size + len(episodes)
        if stop > len(self._store):
            old = self.data
            self._store = Transitions.zeros(max(stop, start * 3 // 2), *self._widths)
            self._write(0, old)
            self._units = np.resize(self._units, len(self._store))
        self._write(start, episodes)
        self._size, self._units[start:stop] = stop, units
        firsts = start + episodes.episode_bounds()[0][int(continues) :]
        self.episode_starts = np.append(self.episode_starts, firsts)
        terminal = start + np.flatnonzero(episodes.terminated)
        self.terminal_rows = np.append(self.terminal_rows, terminal)

    def _write(self, start: int, rows: Transitions) -> None:
        for name, array in vars(rows).items():
            getattr(self._store, name)[start : start + len(rows)] = array

    def completed(self, rows: np.ndarray, window: Window) -> Transitions:
        """Returns the steps `rows`. One that `is_unfinished` is taken to go on as the one before."""
        steps = self.data[rows]
        if (unknown := steps.is_unfinished).any():
            before = self.data.obs[np.maximum(rows - 1, self.first_rows(rows))[unknown]]
            is_quantity = [not column.classes for column in window.obs]
            steps.next_obs[unknown] += (steps.obs[unknown] - before) * is_quantity
        return steps

    def sound(self, rows: np.ndarray) -> np.ndarray:
        """Returns `rows` without the spoilt ones, unless that leaves none."""
        kept = rows[~np.isin(rows, self.spoilt_rows)]
        return kept if len(kept) else rows

    def first_rows(self, rows: np.ndarray) -> np.ndarray:
        """Returns where the episode of each of `rows` begins."""
        return self.episode_starts[np.searchsorted(self.episode_starts, rows, side="right") - 1]

    def last_rows(self, rows: np.ndarray) -> np.ndarray:
        """Returns the last row of the episode of each of `rows`."""
        stops = np.append(self.episode_starts, self._size)
        return stops[np.searchsorted(self.episode_starts, rows, side="right")] - 1

    def states(self, rows: np.ndarray, window: Window) -> Tensor:
        """Returns the state at each of `rows`, [N, S], by replaying its own episode's last steps."""
        first, data = self.first_rows(rows), self._store
        state = window.start(as_float(data.obs[np.maximum(rows - window.lookback, first)]))
        for back in range(window.lookback, 0, -1):
            step = data[np.maximum(rows - back, first)]
            shifted = window.shift(state, *map(as_float, (step.action, step.reward, step.next_obs)))
            state = torch.where(torch.from_numpy(rows - back >= first)[:, None], shifted, state)
        if window.code_size:
            state = window.with_code(state, self.codes_of(self._units[rows]))
        return state

    def codes_of(self, units: np.ndarray) -> Tensor:
        """Returns the code of each of `units`; zeros for one that has not been fitted yet."""
        return F.pad(self.codes, (0, 0, 0, 1))[np.minimum(units, len(self.codes))]

    def latest_state(self, window: Window) -> Tensor:
        """Returns the state that the last row has led to, [1, S]."""
        last, before = self.data[-1:], self.states(np.array([self._size - 1]), window)
        return window.shift(before, *map(as_float, (last.action, last.reward, last.next_obs)))

    def outside(self, rows: np.ndarray, length: int, window: Window) -> Tensor:
        """Returns the exogenous entries after each of `length` steps from `rows`, [N, H, X].

        Past its episode's end, each keeps its last value.
        """
        if not window.exogenous:
            return torch.zeros(len(rows), length, 0)
        later = np.minimum(rows[:, None] + np.arange(length), self.last_rows(rows)[:, None])
        return as_float(self._store.next_obs[later[..., None], window.exogenous])

    def draw_starts(
        self,
        count: int,
        recency: float,
        reset_share: float,
        rng: np.random.Generator,
        early_share: float = 0.0,
        among: np.ndarray | None = None,
    ) -> np.ndarray:
        """Draws `count` rows for imagined rollouts to start from.

        Args:
            count: How many.
            recency: The newest share x of the rows gets the share x ** (1 / recency) of the draws.
            reset_share: The share that is drawn from the first rows of episodes instead.
            rng: The source of chance.
            early_share: The share that is moved back towards its episode's start. One endless
                episode has no start to speak of.
            among: The rows to draw from, in order; by default all.
        """
        size = self._size if among is None else len(among)
        if recency == 1:
            rows = rng.integers(size, size=count)
        else:
            rows = size - 1 - (size * rng.random(count) ** recency).astype(np.int64)
        rows = rows if among is None else among[rows]
        if early_share and len(self.episode_starts) > 1:
            first = self.first_rows(rows)
            early = first + (EARLY * (rows - first) * rng.random(count)).astype(np.int64)
            rows = np.where(rng.random(count) < early_share, early, rows)
        resets = rng.choice(self.episode_starts, count) if among is None else self.first_rows(rows)
        return np.resize(self.sound(np.where(rng.random(count) < reset_share, resets, rows)), count)

    def draw_before(
        self, rows: np.ndarray, count: int, reach: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Draws `count` rows, each up to `reach` steps before one of `rows` in the same episode."""
        later = rng.choice(rows, count)
        return np.maximum(later - rng.integers(1, reach + 1, count), self.first_rows(later))

    def held_out(self, rows: np.ndarray, ratio: float, block: int = 1) -> np.ndarray:
        """Says which of `rows` are validation data, which comes in runs of `block` rows.

        The answer depends on the row alone, so it never changes and validation data is never
        trained on. Multiples of the golden ratio spread it evenly without following any period of
        the env. Terminal steps are too rare to spare.
        """
        position = ((rows // block + 1) * 0.6180339887498949) % 1.0
        return (position < ratio) & ~self._store.terminated[rows] & (rows > 0)

    def left_out(self, rows: np.ndarray, share: float, block: int, member: int) -> np.ndarray:
        """Says which of `rows` one member never trains on. Each member's part follows the last one's."""
        position = ((rows // block + 1) * 0.41421356237309515 - member * share) % 1.0
        return (position < share) & ~self._store.terminated[rows] & (rows > 0)


def mend_clock_ends(buffer: RealBuffer, known: int) -> int:
    """Makes truncations of the ends at that limit. Returns it: `known`, one found now, or 0."""
    ends = buffer.terminal_rows
    lengths = ends + 1 - buffer.first_rows(ends)
    if not known and len(ends) > 1 and lengths.min() == lengths.max() >= LEAST_LENGTH:
        starts, stops = buffer.data.episode_bounds()
        if lengths.sum() >= CONVINCING_STEPS and (stops - starts).max() == lengths[0]:
            known = int(lengths[0])
            warn(
                f"Every episode terminates after exactly {known} steps. That is taken for a time "
                "limit, and so for a truncation. Return it as `truncated`, or set horizon."
            )
    buffer.truncate_instead(np.asarray(ends[lengths == known]))
    return known
