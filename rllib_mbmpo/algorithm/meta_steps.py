"""The meta-steps that follow one fit: how long their rollouts are, and what each hands to the next."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import torch

from rllib_mbmpo.algorithm.agent import Agent
from rllib_mbmpo.algorithm.batches import Batch
from rllib_mbmpo.algorithm.imagination import ImaginationJob, MetaBatch, draw_noise, imagine_from
from rllib_mbmpo.algorithm.objective import adapt, policy_loss
from rllib_mbmpo.algorithm.starts import Starts
from rllib_mbmpo.data.seeds import Purpose, derive_seed, torch_generator
from rllib_mbmpo.errors import TrainingError, warn
from rllib_mbmpo.model.learned_model import LearnedModel
from rllib_mbmpo.nets.optimisers import Snapshot

MAX_FAILED_UPDATES = 10
PROBE_ROLLOUTS, SHORTEST, USUAL_MARGIN = 32, 6, 1.5
RARELY = 0.03  # Cutting fewer steps is not worth a second member's view of each.
TRUSTED_SHARE = 0.25  # Of the rollouts, on which the members agree to the end.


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
        meta = agent.settings.meta.at(len(agent.buffer))
        self._agent, self.count = agent, math.ceil(effort * meta.num_maml_steps)
        self.settings = replace(meta, rollout_length=min(meta.rollout_length, horizon))
        self.before: Batch | None = None
        self._last: MetaBatch | None = None
        self.context = agent.policy.zero_context(len(agent.adapted), meta.inner_parameters)
        self.uncertainty, trust = self._probe(model)
        self._starts = Starts(agent, self.settings, trust)
        if agent.ensemble.dynamics_fn:
            self._starts.walk(model, horizon)

    def _probe(self, model: LearnedModel) -> tuple[float, float]:
        """Shortens the rollouts to where the members still agree, and takes more in return.

        Returns:
            Their median drift over the full length, and the share of rollouts that they agree on.
        """
        agent, meta, policy = self._agent, self.settings, self._agent.policy
        seed = derive_seed(agent.seed, Purpose.PROBE, agent.fit_state.fits)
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
        agent.policy_state.imagine_draws += 1
        seed = derive_seed(agent.seed, Purpose.IMAGINE, agent.policy_state.imagine_draws)
        starts, meta = self._starts.draw(self._last, np.random.default_rng(seed)), self.settings
        outside = agent.buffer.outside(self._starts.rows, meta.rollout_length, agent.window)
        starts, outside = (
            each.repeat_interleave(meta.rollouts_per_start, dim=1).to(agent.device)
            for each in (starts, outside.unflatten(0, starts.shape[:2]))
        )
        return ImaginationJob(agent.policy, self.context, agent.critic, starts, outside, seed, meta)

    def update(self, sampled: MetaBatch, step: int) -> dict[str, float]:
        """Takes outer step number `step` and adapts anew. No metrics mean that it diverged.

        Over the second half of the steps the rate falls to 0, so that the policy which meets the
        real env is not a noisy one.
        """
        agent, after, self._last = self._agent, sampled.batch, sampled
        policy, state = agent.policy, agent.policy_state
        state.update_draws += 1
        state.imagined_steps += int(after.mask.sum())
        generator = torch_generator(derive_seed(agent.seed, Purpose.UPDATE, state.update_draws))
        meta = replace(self.settings, lr=self.settings.lr * min(1.0, 2 * (1 - step / self.count)))
        snapshot = Snapshot(policy, agent.critic, agent.meta_optimiser)
        metrics = agent.meta_optimiser.update(
            policy,
            agent.critic,
            self.before,
            after,
            meta,
            generator,
            agent.settings.policy_loss or policy_loss,
        )
        rows = meta.inner_rollouts_per_task * meta.rollout_length
        before = after.map(lambda column: column[:, :rows].clone())
        context = adapt(policy, policy.weights, before, meta)
        if not (snapshot.still_finite() and context.isfinite().all()):
            snapshot.restore()
            self._count_failure(after)
            return {}
        state.failed_updates_in_a_row = 0
        state.updates += 1
        self.before, self.context = before if meta.inner_adaptation_steps else None, context
        with torch.no_grad():
            agent.adapted.copy_(policy.with_context(policy.weights, context))
        return metrics

    def _count_failure(self, batch: Batch) -> None:
        state, meta = self._agent.policy_state, self.settings
        state.updates_undone += 1
        state.failed_updates_in_a_row += 1
        if not batch.mask.any():
            cause = "the reward function gives NaN or infinity for imagined steps"
        else:
            cause = (
                f"the gradient is not finite; check the size of the rewards, lr={meta.lr:g}, "
                f"critic_lr={meta.critic_lr:g} and inner_lr={meta.inner_lr:g}"
            )
        if state.failed_updates_in_a_row >= MAX_FAILED_UPDATES:
            raise TrainingError(f"{MAX_FAILED_UPDATES} policy updates in a row failed: {cause}.")
        warn(f"A policy update was undone: {cause}.")
