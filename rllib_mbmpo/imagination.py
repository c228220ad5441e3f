"""Rollouts inside the ensemble, and adaptation on them, for many tasks in one tensor pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from rllib_mbmpo.dynamics.ensemble import Ensemble
from rllib_mbmpo.maml.advantages import advantages, beside_siblings, standardise
from rllib_mbmpo.maml.critic import Critic
from rllib_mbmpo.maml.objective import inner_step
from rllib_mbmpo.maml.policy import Policy
from rllib_mbmpo.seeding import torch_generator
from rllib_mbmpo.settings import MetaSettings
from rllib_mbmpo.trajectories import Batch, Rollouts


class Rules(NamedTuple):
    """What is known about the env, as functions of flat rows. None stands for "learn it"."""

    reward: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    termination: Callable[[Tensor], Tensor] | None = None


@dataclass(frozen=True)
class Shaping:
    """Adds `weight * clamp(disagreement / usual - 1, 0, limit)` to the imagined reward."""

    weight: float
    usual: float
    limit: float = 10.0


@dataclass(frozen=True)
class World:
    """What the policy trains in during one iteration."""

    ensemble: Ensemble
    shaping: Shaping | None = None

    def value_range(self, rewards: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
        """Bounds each task's values, [T, 1, 1], given the `rewards` [T, R, H] that it has just seen.

        Rollouts end in states that the critic has not been trained on. Without bounds, its guesses
        there feed back into its own targets and can grow without limit.
        """
        low = rewards.amin((1, 2), keepdim=True).minimum(self.ensemble.low[-1]).clamp(max=0)
        high = rewards.amax((1, 2), keepdim=True).maximum(self.ensemble.high[-1]).clamp(min=0)
        extra = self.shaping.weight * self.shaping.limit if self.shaping else 0.0
        steps = 1 / max(1 - gamma, 1e-6)
        return (low + min(extra, 0)) * steps, (high + max(extra, 0)) * steps


@dataclass(frozen=True)
class ImaginationJob:
    """One meta-step's sampling for some of the tasks.

    Attributes:
        policy: The meta-policy.
        critic: Its critic.
        tasks: The ids of the tasks to do, [T].
        num_tasks: How many there are in all.
        starts: Real states to start from, [T, R, S].
        seed: Decides all noise. A task gets the same noise whichever job it is part of.
        settings: Lengths, counts and rates.
    """

    policy: Policy
    critic: Critic
    tasks: Tensor
    num_tasks: int
    starts: Tensor
    seed: int
    settings: MetaSettings

    def split(self, count: int) -> list[ImaginationJob]:
        """Shares the tasks out, in order, over at most `count` jobs."""
        count = min(count, len(self.tasks))
        shares = zip(self.tasks.tensor_split(count), self.starts.tensor_split(count), strict=True)
        return [replace(self, tasks=t.clone(), starts=s.clone()) for t, s in shares]


@dataclass(frozen=True)
class MetaBatch:
    """The outcome of an `ImaginationJob`.

    Attributes:
        batches: One per inner step, then the post-adaptation one.
        returns: Mean return before and after adaptation, from the same start states, [T, 2].
    """

    batches: list[Batch]
    returns: Tensor

    @classmethod
    def join(cls, parts: Sequence[MetaBatch]) -> MetaBatch:
        """Undoes `ImaginationJob.split`."""
        stages = zip(*(part.batches for part in parts), strict=True)
        return cls([Batch.join(stage) for stage in stages], torch.cat([p.returns for p in parts]))


def draw_noise(
    policy: Policy, ensemble: Ensemble, shape: tuple[int, int, int], generator: torch.Generator
) -> Tensor:
    """Draws the noise of the policy and of the members for `shape` = (T, R, H)."""
    model_noise = ensemble.noise(shape, generator)
    return torch.cat([policy.head.noise(shape, generator), model_noise], dim=-1)


@torch.no_grad()
def imagine(
    world: World,
    rules: Rules,
    policy: Policy,
    weights: Tensor,
    tasks: Tensor,
    starts: Tensor,
    noise: Tensor,
) -> Rollouts:
    """Rolls each task's policy out in its member, number `task % ensemble.size`.

    Args:
        world: The ensemble, and how disagreement shapes the reward.
        rules: The known reward and termination. Each is called once, on all steps together.
        policy: The network.
        weights: Each task's policy weights, [T, P].
        tasks: Task ids, [T].
        starts: First states, [T, R, S].
        noise: From `draw_noise`, [T, R, H, ...]. Its H is the rollouts' length.
    """
    ensemble, window, head = world.ensemble, policy.window, policy.head
    members, views = ensemble.members(tasks % ensemble.size), policy.unpack(weights)

    def reward_of(predicted: Tensor, state: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        if rules.reward is None:
            return ensemble.reward(predicted)
        rows = (x.flatten(0, -2) for x in (window.latest(state), action, next_obs))
        return rules.reward(*rows).view(state.shape[:-1])

    state, unused_reward, steps = starts, starts[..., 0], []
    step_noises = (part.unbind(2) for part in noise.tensor_split([head.width], dim=-1))
    encode = policy.encoder.forward
    with torch.inference_mode():  # This loop is bound by the cost per call, not by arithmetic.
        for action_noise, model_noise in zip(*step_noises, strict=True):
            outputs = policy.outputs(views, encode(state))
            sample = head.sample(outputs, views.log_std, action_noise)
            action = head.to_env(sample)
            predicted = ensemble.forward(members, state, action)
            next_obs = ensemble.next_obs(predicted, state, model_noise)
            steps.append((state, outputs, sample, action, predicted, next_obs))
            needed = window.with_rewards
            reward = reward_of(predicted, state, action, next_obs) if needed else unused_reward
            state = window.shift(state, action, reward, next_obs)
    states, outputs, samples, actions, predicted, next_obs = (
        torch.stack(column, dim=2) for column in zip(*steps, strict=True)
    )

    rewards = reward_of(predicted, states, actions, next_obs)
    if rules.termination is None:
        terminated = ensemble.terminated(predicted)
    else:
        terminated = rules.termination(next_obs.flatten(0, -2)).view(rewards.shape)
    # A user's reward may be undefined in states that only the model reaches: stop before them.
    valid = (terminated.cumsum(-1) == terminated) & (rewards.isfinite().cumprod(-1) > 0)
    return Rollouts(
        features=policy.encoder(torch.cat([states, state.unsqueeze(2)], dim=2)),
        samples=samples,
        outputs=outputs,
        rewards=torch.where(valid, rewards, 0.0),
        bonus=_bonus(world, tasks, states, actions, predicted),
        terminated=terminated,
        valid=valid,
    )


def _bonus(world: World, tasks: Tensor, states: Tensor, actions: Tensor, own: Tensor) -> Tensor:
    ensemble, shaping = world.ensemble, world.shaping
    if shaping is None:
        return torch.zeros_like(states[..., 0])
    neighbours = ensemble.members((tasks + 1) % ensemble.size)
    other = ensemble(neighbours, states.flatten(1, 2), actions.flatten(1, 2)).view_as(own)
    excess = ensemble.disagreement(own, other) / shaping.usual - 1
    return shaping.weight * excess.clamp(0, shaping.limit)


@torch.no_grad()
def to_batch(rollouts: Rollouts, weights: Tensor, job: ImaginationJob, world: World) -> Batch:
    """Adds log-probabilities, advantages and value targets to rollouts sampled with `weights`."""
    policy, settings = job.policy, job.settings
    limits = world.value_range(rollouts.rewards, settings.gamma)
    values = job.critic(rollouts.features).clamp(*limits)
    gains = advantages(
        rollouts.rewards + rollouts.bonus,
        values,
        rollouts.terminated,
        rollouts.valid,
        settings.gamma,
        settings.lambda_,
    )
    mask, samples = rollouts.valid.flatten(1).to(values.dtype), rollouts.samples.flatten(1, 2)
    log_std = policy.unpack(weights).log_std
    relative = beside_siblings(gains, rollouts.valid, settings.rollouts_per_start)
    return Batch(
        features=rollouts.features[:, :, :-1].flatten(1, 2),
        samples=samples,
        log_probs=policy.head.log_prob(rollouts.outputs.flatten(1, 2), log_std, samples),
        advantages=standardise(relative.flatten(1), mask),
        value_targets=(gains + values[..., :-1]).flatten(1),
        mask=mask,
    )


def imagine_and_adapt(job: ImaginationJob, world: World, rules: Rules) -> MetaBatch:
    """Imagines with the meta-policy, adapts to each task, and imagines again."""
    policy, settings, generator = job.policy, job.settings, torch_generator(job.seed)
    inner_count = min(settings.inner_rollouts_per_task, job.starts.shape[1])
    counts = [inner_count] * settings.inner_adaptation_steps + [job.starts.shape[1]]
    weights = policy.weights.detach().expand(len(job.tasks), -1)
    batches: list[Batch] = []
    returns = []
    for count in counts:
        if batches:
            weights, _ = inner_step(policy, weights, batches[-1], settings.inner_lr)
        shape = (job.num_tasks, count, settings.rollout_length)
        noise = draw_noise(policy, world.ensemble, shape, generator).to(weights.device)[job.tasks]
        rollouts = imagine(world, rules, policy, weights, job.tasks, job.starts[:, :count], noise)
        batches.append(to_batch(rollouts, weights, job, world))
        returns.append(rollouts.returns()[:, : counts[0]].mean(1))
    return MetaBatch(batches, torch.stack([returns[0], returns[-1]], dim=1))
