"""Where imagined rollouts start: in real states, or where earlier rollouts ended."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.algorithm.imagination import SIBLINGS, MetaBatch
from rllib_mbmpo.config.settings import MetaSettings
from rllib_mbmpo.data.buffer import ReplayBuffer
from rllib_mbmpo.data.episodes import as_float
from rllib_mbmpo.data.window import Window
from rllib_mbmpo.model.fitting import MAX_WORKING_ROWS
from rllib_mbmpo.model.rewards import rare_rewards
from rllib_mbmpo.model.units import mixed_codes

RECENCY = 2.0  # Most stored states belong to behaviour that the policy has left behind.
EARLY_SHARE = 0.3  # Without early starts, a robot that has fallen would mostly practise lying down.
REWARDED_SHARE = 0.25  # The share of starts that lie up to a rollout before a rare reward.
HINDSIGHT_SHARE = 0.5  # The share of a goal env's starts whose goal was really reached later.
ONWARD_SHARE = 0.5  # The share of starts that continue an earlier rollout, if the members agree.


class Starts:
    """Draws the start of each rollout, for one meta-step after another."""

    def __init__(
        self,
        buffer: ReplayBuffer,
        window: Window,
        settings: MetaSettings,
        tasks: list[list[int]],
        doubt: float,
        knows_reward: bool = False,
    ) -> None:
        """`tasks` has the regimes that each task stands for, which are none outside a fleet.

        Only with `knows_reward` can a goal be changed.
        """
        self._goals = window.goals if knows_reward else {}
        self._onward_share = ONWARD_SHARE * (1 - doubt)
        self._buffer = buffer
        self._window = window
        self._settings = settings
        self._tasks = len(tasks)
        recent = buffer.data.reward[-MAX_WORKING_ROWS:]
        self._rewarded_rows = np.flatnonzero(rare_rewards(recent)) + len(buffer) - len(recent)
        self._unit_rows = [np.flatnonzero(np.isin(buffer.row_regimes, own)) for own in tasks if own]
        self._rows = np.zeros(0, dtype=np.int64)  # The real rows behind the last draw.

    def draw(self, last: MetaBatch | None, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Returns states [T, R, S] and the exogenous entries after them, [T, R, H, X], on the CPU."""
        buffer, window, meta = self._buffer, self._window, self._settings
        shape = (self._tasks, math.ceil(meta.rollouts_per_task / SIBLINGS))
        count, others = math.prod(shape), 1 - meta.reset_start_share
        draw = partial(
            buffer.draw_starts,
            recency=RECENCY,
            reset_share=meta.reset_start_share,
            rng=rng,
            early_share=EARLY_SHARE,
        )
        rows = np.concatenate(
            [draw(shape[1], among=own) for own in self._unit_rows] or [draw(count)]
        )
        if len(self._rewarded_rows):
            near = buffer.draw_before(self._rewarded_rows, count, meta.rollout_length, rng)
            rows = np.where(rng.random(count) < REWARDED_SHARE * others, near, rows)
        states = buffer.states(rows, window)
        if window.code_size:
            states = window.with_code(states, mixed_codes(window.code(states), buffer.codes, rng))
        is_fresh = np.ones(count, dtype=bool)
        if last is not None:  # The policy also practises in the states that it reaches itself.
            goes_on = last.goes_on[:, ::SIBLINGS].flatten().cpu().numpy()
            goes_on = goes_on & (rng.random(count) < self._onward_share * others)
            is_fresh = ~goes_on
            ends = last.last_states[:, ::SIBLINGS].flatten(0, 1).cpu()
            states = torch.where(torch.from_numpy(goes_on)[:, None], ends, states)
            rows = np.where(
                goes_on, buffer.ahead(self._rows, meta.rollout_length + 1)[0][:, -1], rows
            )
        self._rows = rows
        exogenous = buffer.exogenous(rows, meta.rollout_length, window)
        if self._goals:
            self._choose_goals(states, exogenous, is_fresh, rng)
        states, exogenous = states.unflatten(0, shape), exogenous.unflatten(0, shape)
        return states.repeat_interleave(SIBLINGS, 1), exogenous.repeat_interleave(SIBLINGS, 1)

    def _choose_goals(
        self, states: Tensor, exogenous: Tensor, is_fresh: np.ndarray, rng: np.random.Generator
    ) -> None:
        """Gives some fresh `states` [N, S] a goal that was really reached from there, as HER does.

        A sparse reward is then in reach from the first fit on. Each goal holds for its whole rollout.
        """
        window, goals, achieved = self._window, [*self._goals], [*self._goals.values()]
        later, _ = self._buffer.ahead(self._rows, 3 * self._settings.rollout_length)
        rows = later[np.arange(len(later)), rng.integers(later.shape[1], size=len(later))]
        is_changed = torch.from_numpy(is_fresh & (rng.random(len(rows)) < HINDSIGHT_SHARE))
        reached = as_float(self._buffer.data.next_obs[rows][:, achieved])
        change = torch.zeros(len(rows), len(window.obs))
        change[:, goals] = (reached - states[:, goals]) * is_changed[:, None]
        states += window.offset(change)
        exogenous[..., [window.exogenous.index(goal) for goal in goals]] = states[:, None, goals]
