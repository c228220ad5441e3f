"""Turns a stream of observations into the state that the ensemble and the policy see.

This is the only place that knows about history. A state is the newest observation followed by
`length - 1` frames, newest first. A frame is an earlier observation, the action taken there and,
if asked for, the reward that followed. With `length=1` the state is the observation.
In a fleet, the unit's code follows. Where moves matter,
the last action and a 1 for "there was one" come last, for the policy alone.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rllib_mbmpo.config.choosing import Architecture, Shapes
from rllib_mbmpo.config.settings import EnvSettings, Settings
from rllib_mbmpo.data.columns import Column, Columns
from rllib_mbmpo.data.spaces import LARGEST_VALUE, unusable_entry

CODE_SIZE = 4


class Target(NamedTuple):
    """One entry of `track`.

    Attributes:
        entry: The index of the reading.
        to: The index of its set point, as text; or a constant set point, as a number.
        weight: The cost per unit of error.
        band: An error up to this size costs nothing.
    """

    entry: int
    to: str | float
    weight: float = 1.0
    band: float = 0.0


@dataclass(frozen=True)
class Window:
    """The layout of a state.

    Attributes:
        obs: Columns of one observation.
        action: Columns of one action.
        length: Number of observations in a state.
        with_rewards: Whether frames hold rewards.
        with_last_action: Whether a state ends with the last action.
        code_size: The width of a unit's code; 0 outside a fleet.
        targets: The entries that are held at set points.
        holds_action: Whether an actuator whose position is known at the start has always been there.
    """

    obs: Columns
    action: Columns
    length: int = 1
    with_rewards: bool = False
    with_last_action: bool = False
    code_size: int = 0
    targets: tuple[Target, ...] = ()
    holds_action: bool = True

    @classmethod
    def of(
        cls, obs: Columns, action: Columns, settings: Settings, shapes: Shapes | None = None
    ) -> Window:
        """Lays out the state that `settings` ask for, with the `shapes` that a run has found."""
        settings = shapes.applied_to(settings) if shapes else settings
        network = settings.network
        length = max(settings.history_length or 1, network.max_seq_len if network.use_lstm else 1)
        env, with_rewards = settings.environment, network.use_lstm and network.lstm_use_prev_reward
        moves = zip(action, settings.largest_moves(len(action)), strict=True)
        action = tuple(replace(column, max_change=most or math.inf) for column, most in moves)
        obeys = env.mask_actions and 0 < sum(c.is_mask for c in obs) == sum(
            c.classes for c in action
        )
        architecture = shapes.architecture if shapes else Architecture()
        obs = tuple(
            _described(column, index, env, obeys, architecture.goals)
            for index, column in enumerate(obs)
        )
        targets = tuple(
            Target(int(entry), **to) if isinstance(to, dict) else Target(int(entry), to)
            for entry, to in (env.track or {}).items()
        )
        layout = (length, with_rewards, settings.minds_moves, CODE_SIZE * settings.is_fleet)
        return cls(obs, action, *layout, targets, architecture.held_action)

    @property
    def lookback(self) -> int:
        """The number of earlier steps that a state tells of."""
        return max(self.length - 1, self.with_last_action)

    @cached_property
    def limited(self) -> list[int]:
        """The entries that have a limit."""
        return [i for i, column in enumerate(self.obs) if column.limits != Column().limits]

    @cached_property
    def exogenous(self) -> list[int]:
        """The entries that no action influences."""
        return [i for i, column in enumerate(self.obs) if column.exogenous]

    @cached_property
    def readings(self) -> list[int]:
        """The quantities that actions may influence."""
        return [i for i, column in enumerate(self.obs) if not (column.classes or column.exogenous)]

    @cached_property
    def goals(self) -> dict[int, int]:
        """Maps each entry of a goal env's `desired_goal` to that of its `achieved_goal`."""
        return {
            i: c.goal_of for i, c in enumerate(self.obs) if c.exogenous and c.goal_of is not None
        }

    @cached_property
    def set_points(self) -> dict[int, int]:
        """Maps the index of each set point or goal to that of the entry which should track it."""
        return self.goals | {
            int(each.to): each.entry for each in self.targets if isinstance(each.to, str)
        }

    @cached_property
    def masks(self) -> list[int]:
        """The entries that allow a class of the action, in the order of those classes."""
        return [i for i, column in enumerate(self.obs) if column.is_mask and column.classes == 2]

    @cached_property
    def frame(self) -> Columns:
        """Columns of one frame."""
        return self.obs + self.action + (Column(),) * self.with_rewards

    @cached_property
    def history_width(self) -> int:
        """The columns of the newest observation and the frames."""
        return len(self.obs) + len(self.frame) * (self.length - 1)

    @cached_property
    def obs_starts(self) -> list[int]:
        """The column at which each observation begins, newest first."""
        return [0, *range(len(self.obs), self.history_width, len(self.frame))]

    @cached_property
    def plant_columns(self) -> Columns:
        """Columns of the part of a state that the ensemble sees."""
        return self.obs + self.frame * (self.length - 1) + (Column(is_code=True),) * self.code_size

    @cached_property
    def is_plain(self) -> bool:
        """Whether a state is just the observation."""
        return len(self.columns) == len(self.obs)

    @cached_property
    def columns(self) -> Columns:
        """Columns of a state."""
        return self.plant_columns + (*self.action, Column()) * self.with_last_action

    @cached_property
    def successors(self) -> dict[int, int]:
        """Maps a column to the one that it is encoded relative to: a newer reading, or its tracker."""
        pairs, entries = pairwise(self.obs_starts), range(len(self.obs))
        return self.set_points | {older + i: newer + i for newer, older in pairs for i in entries}

    @cached_property
    def valid(self) -> np.ndarray:
        """The least and the greatest reading of each entry that is not dead, [2, O]."""
        ranges = [column.valid or (-math.inf, math.inf) for column in self.obs]
        return np.clip(ranges, -LARGEST_VALUE, LARGEST_VALUE).T

    def dead_reading(self, obs: np.ndarray, names: Sequence[str]) -> str | None:
        """Describes the first entry of `obs` [..., O] that is NaN, or outside its valid range."""
        is_alive = (self.valid[0] <= obs) & (obs <= self.valid[1])
        if is_alive.all():
            return None
        first = int(is_alive.argmin())
        low, high = self.valid[:, first % len(names)]
        return unusable_entry(obs, names) or (
            f"{names[first % len(names)]} = {obs.flat[first]:g}, outside its valid range of "
            f"{low:g} to {high:g}"
        )

    def latest(self, state: Tensor) -> Tensor:
        """Returns the newest observation of `state` [..., S]."""
        return state if self.is_plain else state[..., : len(self.obs)]

    def last_action(self, state: Tensor) -> Tensor | None:
        """Returns the last action and whether there was one, [..., A + 1], if states hold them."""
        return state[..., len(self.plant_columns) :] if self.with_last_action else None

    def code(self, state: Tensor) -> Tensor:
        """Returns the unit's code, [..., K]."""
        return state[..., self.history_width : len(self.plant_columns)]

    def with_code(self, state: Tensor, code: Tensor) -> Tensor:
        """Returns `state` as that of the unit with `code`, which broadcasts to [..., K]."""
        before, own, after = state.tensor_split([self.history_width, len(self.plant_columns)], -1)
        return torch.cat([before, code.expand_as(own), after], dim=-1)

    def offset(self, change: Tensor) -> Tensor:
        """Returns what adds `change` [..., O] to every observation of a state, [..., S]."""
        frame = F.pad(change, (0, len(self.frame) - len(self.obs)))
        whole = torch.cat([change, *[frame] * (self.length - 1)], dim=-1)
        return F.pad(whole, (0, len(self.columns) - self.history_width))

    def action_offset(self, change: Tensor) -> Tensor:
        """Returns what adds `change` [..., A] to every action of a state, [..., S]."""
        frames = F.pad(change, (len(self.obs), self.with_rewards)).tile(self.length - 1)
        plant = F.pad(frames, (len(self.obs), self.code_size))
        return torch.cat([plant, F.pad(change, (0, 1))], -1) if self.with_last_action else plant

    def forbidden(self, state: Tensor) -> Tensor | None:
        """Returns 1 for each class of the action that is masked, if there is a mask."""
        return 1 - state[..., self.masks] if self.masks else None

    def start(self, obs: Tensor, last_action: Tensor | None = None) -> Tensor:
        """Returns an episode's first state, whose history is filled with copies of `obs` [..., O].

        `last_action` [..., A] is where the actuator stands. None or NaN means that this is not known.
        """
        if self.is_plain:
            return obs
        zeros = torch.zeros_like(obs[..., :1])
        no_action = [column.low - 1 if column.classes else column.centre for column in self.action]
        neutral = zeros + obs.new_tensor(no_action)
        last = [neutral, zeros]
        if last_action is not None:
            is_known = ~last_action.isnan().any(-1, keepdim=True)
            last = [torch.where(is_known, last_action, neutral), zeros + is_known]
        frame = [obs, last[0] if self.holds_action else neutral, *[zeros] * self.with_rewards]
        parts = [obs, *frame * (self.length - 1), *[zeros] * self.code_size]
        return torch.cat([*parts, *last * self.with_last_action], dim=-1)

    def shift(self, state: Tensor, action: Tensor, reward: Tensor, next_obs: Tensor) -> Tensor:
        """Returns the state after one step. Shapes: [..., S], [..., A], [...] and [..., O]."""
        if self.is_plain:
            return next_obs
        parts = [next_obs]
        if self.length > 1:
            kept = state[..., len(self.obs) : self.history_width - len(self.frame)]
            parts += [self.latest(state), action, *[reward.unsqueeze(-1)] * self.with_rewards, kept]
        if self.code_size:
            parts.append(self.code(state))
        if self.with_last_action:
            parts += [action, torch.ones_like(action[..., :1])]
        return torch.cat(parts, dim=-1)


def _closed(low: float | None, high: float | None) -> tuple[float, float]:
    return -math.inf if low is None else low, math.inf if high is None else high


def _described(
    column: Column, index: int, env: EnvSettings, obeys_mask: bool, has_goals: bool
) -> Column:
    """Adds what the settings say of an observed entry. They must give entries by index."""
    if column.is_mask:
        column = (
            Column(0.0, 1.0, classes=2, is_mask=True)
            if obeys_mask
            else replace(column, is_mask=False)
        )
    valid = (env.valid or {}).get(index)
    return replace(
        column,
        period=(env.angles or {}).get(index, 0.0),
        limits=_closed(*(env.limits or {}).get(index, (None, None))),
        valid=valid and _closed(*valid),
        exogenous=index in (env.exogenous or ()) or (has_goals and column.goal_of is not None),
    )
