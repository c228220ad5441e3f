"""The real steps as the learner sees them: with what it has inferred, and ready to be sampled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rllib_mbmpo.data.dataset import NO_ROW, Rows
from rllib_mbmpo.data.episodes import Transitions, as_float
from rllib_mbmpo.data.window import Window
from rllib_mbmpo.errors import warn

EARLY = 0.3  # The part of an episode that counts as its start.
BLOCK = 10  # Steps are held out in runs, since a step's neighbours give it away.
# A time limit is inferred only from enough steps: a few short episodes may be equally long by chance.
CONVINCING_STEPS, LEAST_LENGTH = 60, 5


class Regime(NamedTuple):
    """A fleet's unit from a row on. After drift the unit has a new regime, with a code of its own."""

    unit: str
    first_row: int


@dataclass(frozen=True)
class ReplayBuffer:
    """A view of the dataset at one moment, with what has been inferred about it. Row numbers are shared.

    Attributes:
        stored: The steps as they were given.
        regimes: The regimes of a fleet's units.
        codes: The code of each regime that has been fitted, [R, K], on the CPU.
        clock_length: An episode that terminates after this many steps is taken to be truncated.
        implied_reward: Stands in for each stored reward of 0, given `(obs, next_obs)`.
        batch_length: An episode that ends after this many steps is taken to terminate.
        spoilt_rows: The rows that a dead reading makes unfit to learn from.
    """

    stored: Rows
    regimes: Sequence[Regime] = ()
    codes: Tensor = field(default_factory=lambda: torch.zeros(0, 0))
    clock_length: int = 0
    implied_reward: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None
    batch_length: int = 0
    spoilt_rows: np.ndarray = field(default_factory=lambda: np.zeros(0, dtype=np.int64))

    def __len__(self) -> int:
        return self.stored.size

    def __getitem__(self, rows: np.ndarray | slice) -> Transitions:
        """Returns the steps at `rows`. The last step of an episode that was cut off is truncated."""
        steps = self.stored.steps[rows]
        rows = np.arange(len(self))[rows] if isinstance(rows, slice) else rows
        is_time_up = steps.terminated & (self.positions(rows) + 1 == self.clock_length)
        is_cut = (self._following(rows) == NO_ROW) & ~np.isin(rows, [*self.stored.latest.values()])
        truncated = steps.truncated | is_time_up | (is_cut & ~steps.terminated)
        is_done = self.positions(rows) + 1 == self.batch_length
        terminated = (steps.terminated & ~is_time_up) | is_done
        steps = replace(steps, terminated=terminated, truncated=truncated & ~is_done)
        if self.implied_reward is None:
            return steps
        implied = self.implied_reward(steps.obs, steps.next_obs)
        return replace(steps, reward=np.where(steps.reward == 0, implied, steps.reward))

    @cached_property
    def data(self) -> Transitions:
        """All rows. In a fleet, neighbours may be of different episodes: see `in_episodes`."""
        return self[:]

    def in_episodes(self, rows: np.ndarray) -> Transitions:
        """Returns the steps at `rows`, with each episode in one piece and an end flag at its end."""
        rows = rows[np.argsort(self.first_rows(rows), kind="stable")]
        steps, stops = self[rows], self._following(rows) != np.roll(rows, -1)
        stops[-1:] = False  # The last episode may be open.
        return replace(steps, truncated=steps.truncated | (stops & ~steps.terminated))

    def recent(self, count: int, first_row: int = 0) -> Transitions:
        """Returns the newest `count` steps from `first_row` on, with each episode in one piece."""
        return self.in_episodes(np.arange(max(first_row, len(self) - count), len(self)))

    @cached_property
    def episode_starts(self) -> np.ndarray:
        """The first row of each episode."""
        return np.flatnonzero(self.stored.column("position") == 0)

    @cached_property
    def terminal_rows(self) -> np.ndarray:
        """The rows at which an episode terminates."""
        return np.flatnonzero(self.data.terminated)

    def first_rows(self, rows: np.ndarray) -> np.ndarray:
        """Returns where the episode of each of `rows` begins."""
        return self.stored.column("first")[rows].astype(np.int64)

    def positions(self, rows: np.ndarray) -> np.ndarray:
        """Counts the earlier steps in the episode of each of `rows`."""
        return self.stored.column("position")[rows].astype(np.int64)

    def _following(self, rows: np.ndarray) -> np.ndarray:
        following = self.stored.storage["following"][rows]
        return np.where(following < len(self), following, NO_ROW)

    def ahead(self, rows: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Follows each of `rows` through its episode, whose last row repeats once it is reached.

        Returns:
            `length` rows from each start on, [N, H], and a mask that is False past the episode's end.
        """
        later = np.repeat(rows[None], length, axis=0)
        for step in range(1, length):
            later[step] = np.maximum(later[step - 1], self._following(later[step - 1]))
        return later.T, np.diff(later, axis=0, prepend=NO_ROW).T > 0

    def behind(self, rows: np.ndarray, count: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Lists the `count` steps before `rows`, oldest first: their rows, and which of them exist."""
        steps = []
        for _ in range(count):
            previous = self.stored.storage["previous"][rows]
            rows = np.where(previous == NO_ROW, rows, previous)
            steps.append((rows, previous != NO_ROW))
        return steps[::-1]

    def regimes_of(self, rows: np.ndarray) -> np.ndarray:
        """Returns each row's place in `regimes`; the next free place for a unit that has none yet."""
        names, units = self.stored.unit_names, self.stored.column("unit")[rows]
        found = np.full(rows.shape, len(self.regimes))
        for index, (name, first_row) in enumerate(self.regimes):
            found[(units == names.index(name)) & (rows >= first_row)] = index
        return found

    @cached_property
    def row_regimes(self) -> np.ndarray:
        """`regimes_of` all rows."""
        return self.regimes_of(np.arange(len(self)))

    def rows_of(self, unit: str) -> np.ndarray:
        """Returns the rows of one of a fleet's units; outside a fleet, "" has all."""
        names = self.stored.unit_names
        return np.flatnonzero(self.stored.column("unit") == (*names, unit).index(unit))

    def completed(self, rows: np.ndarray, window: Window) -> Transitions:
        """Returns the steps at `rows`. An unknown `next_obs` is extrapolated from the step before."""
        steps = self[rows]
        if (unknown := steps.is_unfinished).any():
            ((before, _),) = self.behind(rows[unknown], 1)
            is_quantity = [not column.classes for column in window.obs]
            steps.next_obs[unknown] += (steps.obs[unknown] - self[before].obs) * is_quantity
        return steps

    def sound(self, rows: np.ndarray) -> np.ndarray:
        """Returns the `rows` that have no dead reading in their state; or all rows, if none is left."""
        kept = rows[~np.isin(rows, self.spoilt_rows)]
        return kept if len(kept) else rows

    def with_history(self, rows: np.ndarray, length: int) -> np.ndarray:
        """Keeps the `rows` whose last `length` observations are real; or all rows, if few are.

        An episode's first steps have a filled-in history, so errors there say little about a model.
        """
        whole = rows[self.positions(rows) >= length - 1]
        return whole if len(whole) >= len(rows) / 2 else rows

    def states(self, rows: np.ndarray, window: Window) -> Tensor:
        """Returns the state at each of `rows`, [N, S], by replaying its own episode's last steps."""
        past, stored = self.behind(rows, window.lookback), self.stored.steps
        state = window.start(as_float(stored.obs[past[0][0] if past else rows]))
        for earlier, exists in past:
            step = self[earlier] if window.with_rewards else stored[earlier]
            shifted = window.shift(state, *map(as_float, (step.action, step.reward, step.next_obs)))
            state = torch.where(torch.from_numpy(exists)[:, None], shifted, state)
        if window.code_size:  # A regime that has not been fitted yet has zeros.
            regimes = np.minimum(self.regimes_of(rows), len(self.codes))
            state = window.with_code(state, F.pad(self.codes, (0, 0, 0, 1))[regimes])
        return state

    def latest_state(self, window: Window) -> Tensor:
        """Returns the state that the last row has led to, [1, S]."""
        row = np.array([len(self) - 1])
        last, before = self[row], self.states(row, window)
        return window.shift(before, *map(as_float, (last.action, last.reward, last.next_obs)))

    def exogenous(self, rows: np.ndarray, length: int, window: Window) -> Tensor:
        """Returns the exogenous entries after each of `length` steps from `rows`, [N, H, X].

        Past its episode's end, each keeps its last value.
        """
        if not window.exogenous:
            return torch.zeros(len(rows), length, 0)
        later, _ = self.ahead(rows, length)
        return as_float(self.stored.column("next_obs")[later[..., None], window.exogenous])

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
        size = len(self) if among is None else len(among)
        rows = size - 1 - (size * rng.random(count) ** recency).astype(np.int64)
        rows = rows if among is None else among[rows]
        if early_share and len(self.episode_starts) > 1:
            first = self.first_rows(rows)
            early = first + (EARLY * (rows - first) * rng.random(count)).astype(np.int64)
            is_early = (rng.random(count) < early_share) & (self.first_rows(early) == first)
            rows = np.where(is_early, early, rows)
        resets = rng.choice(self.episode_starts, count) if among is None else self.first_rows(rows)
        return np.resize(self.sound(np.where(rng.random(count) < reset_share, resets, rows)), count)

    def draw_before(
        self, rows: np.ndarray, count: int, reach: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Draws `count` rows, each up to `reach` steps before one of `rows` in the same episode."""
        past = np.stack([earlier for earlier, _ in self.behind(rng.choice(rows, count), reach)])
        return np.asarray(past[rng.integers(reach, size=count), np.arange(count)])

    def held_out(self, rows: np.ndarray, ratio: float) -> np.ndarray:
        """Says which of `rows` are validation data, which comes in runs of `BLOCK` steps.

        The answer depends on the row alone, so it never changes and validation data is never
        trained on. Multiples of the golden ratio spread it evenly without following any period of
        the env. Terminal steps are too rare to spare.
        """
        return self._is_in_share(rows, 0.6180339887498949, 0.0, ratio)

    def left_out(self, rows: np.ndarray, share: float, member: int) -> np.ndarray:
        """Says which of `rows` a `member` never trains on. The members skip different rows."""
        return self._is_in_share(rows, 0.41421356237309515, member * share, share)

    def _is_in_share(
        self, rows: np.ndarray, stride: float, start: float, share: float
    ) -> np.ndarray:
        blocks = (self.first_rows(rows) + self.positions(rows)) // BLOCK
        is_drawn = ((blocks + 1) * stride - start) % 1.0 < share
        return np.asarray(is_drawn & ~self.stored.column("terminated")[rows] & (rows > 0))


def find_batch_length(buffer: ReplayBuffer, first_row: int) -> int:
    """Returns the length of the longest episodes if the observation shows a clock, or else 0.

    A clock has the same value at each such end, and never reaches it before. That end is a true one,
    as a batch's is, however the env reports it.
    """
    steps, lengths = (
        buffer.stored.steps[first_row:],
        buffer.stored.column("position")[first_row:] + 1,
    )
    is_end = (lengths == lengths.max()) & (steps.terminated | steps.truncated)
    if is_end.sum() < 2 or lengths[is_end].sum() < CONVINCING_STEPS or lengths.max() < LEAST_LENGTH:
        return 0
    final = steps.next_obs[is_end]
    is_beyond = (final.min(0) > steps.obs.max(0)) | (final.max(0) < steps.obs.min(0))
    return int(lengths.max()) if (is_beyond & np.isclose(final, final[0]).all(0)).any() else 0


def find_clock_length(buffer: ReplayBuffer) -> int:
    """Returns the length of a time limit that the env reports as a termination, or 0."""
    lengths = buffer.positions(buffer.terminal_rows) + 1
    if len(lengths) < 2 or lengths.sum() < CONVINCING_STEPS or lengths.min() < LEAST_LENGTH:
        return 0
    if lengths.min() <= buffer.stored.column("position").max():  # Some episode has gone on longer.
        return 0
    warn(
        f"Every episode terminates after exactly {lengths[0]} steps. That is taken for a time "
        "limit, and so for a truncation. Return it as `truncated`, or set horizon."
    )
    return int(lengths[0])
