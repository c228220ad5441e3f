"""Where imagined rollouts start: in real states, where earlier ones ended, or on a random walk."""

from __future__ import annotations

from functools import partial

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.algorithm.agent import Agent
from rllib_mbmpo.algorithm.imagination import MetaBatch, draw_noise, imagine
from rllib_mbmpo.config.settings import MetaSettings
from rllib_mbmpo.data.seeds import Purpose, derive_seed, torch_generator
from rllib_mbmpo.model.fitting import MAX_WORKING_ROWS
from rllib_mbmpo.model.learned_model import LearnedModel
from rllib_mbmpo.model.rewards import rare_rewards
from rllib_mbmpo.model.units import mixed_codes

# Shares of the start states: moved back towards their episode's start, and just before a rare reward.
EARLY_SHARE, SPARSE_REWARD_SHARE = 0.3, 0.25
ONWARD_SHARE = 0.5  # And that are where a rollout of the meta-step before has ended.
WALKED_SHARE, WALKED_ROWS = 0.5, 1_000  # And that lie on a random walk: half as many by those rows.
WALKS, LONGEST_WALK, HOLD, WALK_NOISE = 32, 200, 10, 2.0


class Starts:
    """Draws a state for each group of a meta-step's rollouts.

    Attributes:
        rows: The real rows behind the last draw. They give its rollouts their exogenous entries.
    """

    def __init__(self, agent: Agent, settings: MetaSettings, trust: float) -> None:
        """`trust` is the share of rollouts that the members agree on to the end."""
        self._agent, self._settings, self._trust, buffer = agent, settings, trust, agent.buffer
        self.rows = np.zeros(0, dtype=np.int64)
        recent = buffer.data.reward[-MAX_WORKING_ROWS:]
        self._rewarded_rows = np.flatnonzero(rare_rewards(recent)) + len(buffer) - len(recent)
        self._unit_rows = [
            np.flatnonzero(np.isin(buffer.row_regimes, units))
            for units in agent.task_units()
            if units
        ]
        self._walks: tuple[Tensor, np.ndarray, np.ndarray] | None = None

    def walk(self, model: LearnedModel, horizon: int) -> None:
        """Finds more start states, by imagining episodes in which strong noise is held for a while.

        Known physics holds beyond the data, whose few steps may all be alike.
        """
        agent, policy, length = self._agent, self._agent.policy, min(horizon, LONGEST_WALK)
        seed = derive_seed(agent.seed, Purpose.WALK, agent.fit_state.fits)
        starts, rows = self._real(WALKS, np.random.default_rng(seed))
        noise = draw_noise(policy, model, (*starts.shape[:2], length), torch_generator(seed))
        on_actions = noise[..., : policy.head.width]
        on_actions.copy_(WALK_NOISE * on_actions[:, :, torch.arange(length) // HOLD])
        outside = agent.buffer.outside(rows, length, agent.window).unflatten(0, starts.shape[:2])
        noise, outside = noise.to(agent.device), outside.to(agent.device)
        limit = self._settings.max_uncertainty
        paths = imagine(model, policy, policy.weights, starts, noise, outside, limit)
        self._walks = paths.states, rows, paths.valid.sum(-1).flatten().cpu().numpy()

    def draw(self, last: MetaBatch | None, rng: np.random.Generator) -> Tensor:
        """Returns [T, G, S], given the rollouts of the meta-step before."""
        meta, device, group = self._settings, self._agent.device, self._settings.rollouts_per_start
        states, rows = self._real(meta.rollouts_per_task // group, rng)
        shape = states.shape[:2]

        def replace_where(chosen: Tensor, others: Tensor, their_rows: np.ndarray) -> None:
            states.copy_(torch.where(chosen[..., None], others, states))
            np.copyto(rows, their_rows, where=chosen.flatten().cpu().numpy())

        def some(share: float) -> Tensor:
            return torch.from_numpy(rng.random(shape) < share).to(device)

        if self._walks is not None:
            walked, first_rows, lengths = self._walks
            walks = (WALKS * np.arange(shape[0])[:, None] + rng.integers(WALKS, size=shape)).ravel()
            steps = (lengths[walks] * rng.random(len(walks))).astype(np.int64)
            share = WALKED_SHARE * WALKED_ROWS / (WALKED_ROWS + len(self._agent.buffer))
            others = walked.flatten(0, 1)[walks, steps].view_as(states)
            replace_where(some(share), others, self._later(first_rows[walks], steps))
        if last is not None:
            goes_on = some(ONWARD_SHARE * self._trust) & last.goes_on[:, ::group]
            onward = self._later(self.rows, meta.rollout_length)
            replace_where(goes_on, last.last_states[:, ::group], onward)
        self.rows = rows
        return states

    def _real(self, each: int, rng: np.random.Generator) -> tuple[Tensor, np.ndarray]:
        """Draws `each` real states for each task, [T, each, S], and gives their rows too."""
        agent, meta, buffer = self._agent, self._settings, self._agent.buffer
        count = len(agent.adapted) * each
        draw = partial(
            buffer.draw_starts,
            recency=meta.start_recency,
            reset_share=meta.reset_start_share,
            rng=rng,
            early_share=EARLY_SHARE,
        )
        rows = np.concatenate([draw(each, among=own) for own in self._unit_rows] or [draw(count)])
        if len(self._rewarded_rows):
            near = buffer.draw_before(self._rewarded_rows, count, meta.rollout_length, rng)
            rows = np.where(rng.random(count) < SPARSE_REWARD_SHARE, near, rows)
        states = buffer.states(rows, window := agent.window)
        if window.code_size:
            states = window.with_code(states, mixed_codes(window.code(states), buffer.codes, rng))
        return states.unflatten(0, (-1, each)).to(agent.device), rows

    def _later(self, rows: np.ndarray, steps: np.ndarray | int) -> np.ndarray:
        later, _ = self._agent.buffer.ahead(rows, int(np.max(steps)) + 1)
        return np.asarray(later[np.arange(len(rows)), steps])
