"""The meta-steps that follow one fit: where their rollouts start, and what each hands to the next."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.algorithm.agent import Agent
from rllib_mbmpo.algorithm.batches import Batch
from rllib_mbmpo.algorithm.imagination import ImaginationJob, MetaBatch, draw_noise, imagine_from
from rllib_mbmpo.algorithm.objective import adapt
from rllib_mbmpo.data.seeds import Purpose, derive_seed, torch_generator
from rllib_mbmpo.errors import TrainingError, warn
from rllib_mbmpo.model.fitting import MAX_WORKING_ROWS
from rllib_mbmpo.model.rewards import rare_rewards
from rllib_mbmpo.model.rollouts import LearnedModel
from rllib_mbmpo.model.units import mixed_codes
from rllib_mbmpo.nets.optimisers import Snapshot
from rllib_mbmpo.nets.workers import ALONE, Workers

MAX_FAILED_UPDATES = 10
PROBE_ROLLOUTS, SHORTEST, USUAL_MARGIN = 32, 6, 1.5
RARELY = 0.03  # Cutting fewer steps is not worth a second member's view of each.
TRUSTED_SHARE = 0.25  # Of the rollouts, on which the members agree to the end.
# Shares of the start states: moved back towards their episode's start, and just before a rare reward.
EARLY_SHARE, SPARSE_REWARD_SHARE = 0.3, 0.25
ONWARD_SHARE = 0.5  # And that are where a rollout of the meta-step before has ended.


class MetaSteps:
    """Each adapts to its task on the rollouts of the one before, so adapting takes none of its own.

    Attributes:
        count: How many there are to be.
        settings: Those that hold for all of them.
        before: What the next one adapts on. The first has nothing, and samples with the meta-policy.
        context: The outcome of that adaptation, [T, C].
        uncertainty: The members' median drift over a rollout of the full length.
    """

    def __init__(
        self, agent: Agent, model: LearnedModel, horizon: int, effort: float = 1.0
    ) -> None:
        meta, buffer = agent.settings.meta.at(len(agent.buffer)), agent.buffer
        self._agent, self.count = agent, math.ceil(effort * meta.num_maml_steps)
        self.settings = replace(meta, rollout_length=min(meta.rollout_length, horizon))
        self.before: Batch | None = None
        self._last: MetaBatch | None = None
        self._rows = np.zeros(0, dtype=np.int64)  # Give the rollouts their exogenous entries.
        self.context = agent.adapted.new_zeros(len(agent.adapted), agent.policy.context_size)
        recent = buffer.data.reward[-MAX_WORKING_ROWS:]
        self._rewarded_rows = np.flatnonzero(rare_rewards(recent)) + len(buffer) - len(recent)
        self._unit_rows = [
            np.flatnonzero(np.isin(buffer.units, units)) for units in agent.task_units() if units
        ]
        self.uncertainty, self._trust = self._probe(model)

    def _probe(self, model: LearnedModel) -> tuple[float, float]:
        """Shortens the rollouts to where the members still agree, and takes more in return.

        Returns:
            Their median drift over the full length, and the share of rollouts that they agree on.
        """
        agent, meta, policy = self._agent, self.settings, self._agent.policy
        seed = derive_seed(agent.seed, Purpose.PROBE, agent.counters.fits)
        shape, rng = (
            (len(self.context), PROBE_ROLLOUTS, meta.rollout_length),
            np.random.default_rng(seed),
        )
        rows = agent.buffer.draw_starts(math.prod(shape[:2]), meta.start_recency, 0.0, rng)
        rows, noise = (
            rows.reshape(shape[:2]),
            draw_noise(policy, model, shape, torch_generator(seed)),
        )
        probe = imagine_from(agent.buffer, rows, model, policy, policy.weights, noise, math.inf)
        drift = (probe.uncertainty * probe.valid).cummax(-1).values
        # While disagreement is part of the reward, it must be imagined to count.
        limit = math.inf if model.shaping else meta.max_uncertainty or math.inf
        agreed = (drift <= limit).float().mean((0, 1))
        length = min(shape[2], max(SHORTEST, int((agreed >= TRUSTED_SHARE).sum()) + 1))
        group = meta.rollouts_per_start
        outer = group * int(meta.rollouts_per_task * shape[2] / length / group)
        inner = meta.inner_rollouts_per_task * shape[2] // length
        # Where even the shortest rollouts pass the limit, only the unusually unsure ones are cut.
        cut = max(limit, USUAL_MARGIN * drift[..., length - 1].median().item())
        is_needed = (drift[..., :length] > cut).float().mean() >= RARELY
        self.settings = replace(
            meta,
            rollout_length=length,
            rollouts_per_task=outer,
            inner_rollouts_per_task=inner,
            max_uncertainty=cut if is_needed else None,
        )
        return drift[..., -1].median().item(), agreed[-1].item()

    def job(self) -> ImaginationJob:
        """Plans the next one's rollouts."""
        agent = self._agent
        agent.counters.imagine_draws += 1
        seed = derive_seed(agent.seed, Purpose.IMAGINE, agent.counters.imagine_draws)
        starts, meta = self._starts(np.random.default_rng(seed)), self.settings
        outside = agent.buffer.outside(self._rows, meta.rollout_length, agent.window)
        starts, outside = (
            each.repeat_interleave(meta.rollouts_per_start, dim=1).to(agent.device)
            for each in (starts, outside.unflatten(0, starts.shape[:2]))
        )
        return ImaginationJob(agent.policy, self.context, agent.critic, starts, outside, seed, meta)

    def _starts(self, rng: np.random.Generator) -> Tensor:
        """Draws a state for each group of rollouts, [T, G, S]: a real one, or where the last led."""
        agent, meta, last = self._agent, self.settings, self._last
        buffer, group = agent.buffer, meta.rollouts_per_start
        shape = (len(self.context), meta.rollouts_per_task // group)
        count, length = math.prod(shape), meta.rollout_length
        draw = partial(
            buffer.draw_starts,
            recency=meta.start_recency,
            reset_share=meta.reset_start_share,
            rng=rng,
            early_share=EARLY_SHARE,
        )
        rows = np.concatenate(
            [draw(shape[1], among=own) for own in self._unit_rows] or [draw(count)]
        )
        if len(self._rewarded_rows):
            near = buffer.draw_before(self._rewarded_rows, count, length, rng)
            rows = np.where(rng.random(count) < SPARSE_REWARD_SHARE, near, rows)
        states = buffer.states(rows, window := agent.window)
        if window.code_size:
            states = window.with_code(states, mixed_codes(window.code(states), buffer.codes, rng))
        states = states.unflatten(0, shape).to(agent.device)
        if last is not None:
            is_drawn = torch.from_numpy(rng.random(shape) < ONWARD_SHARE * self._trust)
            goes_on = is_drawn.to(agent.device) & last.goes_on[:, ::group]
            states = torch.where(goes_on[..., None], last.last_states[:, ::group], states)
            onward = np.minimum(self._rows + length, buffer.last_rows(self._rows))
            rows = np.where(goes_on.flatten().cpu().numpy(), onward, rows)
        self._rows = rows
        return states

    def update(self, sampled: MetaBatch, step: int, workers: Workers = ALONE) -> dict[str, float]:
        """Takes outer step number `step` and adapts anew. No metrics mean that it diverged.

        Over the second half of the steps the rate falls to 0, so that the policy which meets the
        real env is not a noisy one.
        """
        agent, after = self._agent, sampled.batch
        policy, counters = agent.policy, agent.counters
        counters.update_draws += 1
        counters.imagined_steps += int(after.mask.sum())
        generator = torch_generator(derive_seed(agent.seed, Purpose.UPDATE, counters.update_draws))
        meta = replace(self.settings, lr=self.settings.lr * min(1.0, 2 * (1 - step / self.count)))
        snapshot = Snapshot(policy, agent.critic, agent.meta_optimiser)
        metrics = agent.meta_optimiser.update(
            policy, agent.critic, self.before, after, meta, generator, workers
        )
        rows = meta.inner_rollouts_per_task * meta.rollout_length
        before = after.map(lambda column: column[:, :rows].clone())
        context = adapt(policy, policy.weights, before, meta)
        if not (snapshot.still_finite() and context.isfinite().all()):
            snapshot.restore()
            self._count_failure(after)
            return {}
        counters.failed_updates_in_a_row = 0
        counters.updates += 1
        self._last = sampled
        self.before, self.context = before if meta.inner_adaptation_steps else None, context
        with torch.no_grad():
            agent.adapted.copy_(policy.with_context(policy.weights, context))
        return metrics

    def _count_failure(self, batch: Batch) -> None:
        counters, meta = self._agent.counters, self.settings
        counters.updates_undone += 1
        counters.failed_updates_in_a_row += 1
        if not batch.mask.any():
            cause = "the reward function gives NaN or infinity for imagined steps"
        else:
            cause = (
                f"the gradient is not finite; check the size of the rewards, lr={meta.lr:g}, "
                f"critic_lr={meta.critic_lr:g} and inner_lr={meta.inner_lr:g}"
            )
        if counters.failed_updates_in_a_row >= MAX_FAILED_UPDATES:
            raise TrainingError(f"{MAX_FAILED_UPDATES} policy updates in a row failed: {cause}.")
        warn(f"A policy update was undone: {cause}.")
