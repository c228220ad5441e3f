"""The outer step: PPO on the meta-policy, and regression for the critic."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rllib_mbmpo.core.settings import MetaSettings
from rllib_mbmpo.core.trajectories import Batch
from rllib_mbmpo.core.workers import ALONE, Workers
from rllib_mbmpo.maml.critic import Critic
from rllib_mbmpo.maml.gradients import Gradient, GradientJob
from rllib_mbmpo.maml.policy import Policy
from rllib_mbmpo.nets.adam import Adam
from rllib_mbmpo.nets.preconditioning import make_optimiser

KL_COEFF_RANGE = (1e-4, 10.0)


class Stepped(NamedTuple):
    """A network's weights and moments after its steps, and the figures of the last."""

    state: list[Tensor]
    figures: Tensor


class MetaOptimiser(nn.Module):
    """Holds what the outer step remembers: Adam's moments and the KL coefficients."""

    kl_coeffs: Tensor

    def __init__(self, policy: Policy, critic: Critic, settings: MetaSettings) -> None:
        super().__init__()
        self.policy_moments = Adam(policy.weights)
        self.critic_moments = make_optimiser(
            critic.weights, critic.network, settings.precondition_critic
        )
        coeffs = torch.full((settings.inner_adaptation_steps,), float(settings.kl_coeff))
        self.register_buffer("kl_coeffs", coeffs)

    def update(
        self,
        policy: Policy,
        critic: Critic,
        batches: Sequence[Batch],
        settings: MetaSettings,
        generator: torch.Generator,
        workers: Workers = ALONE,
    ) -> dict[str, float]:
        """Takes `maml_optimizer_steps` steps, and returns the metrics of the last.

        Args:
            policy: Changed in place.
            critic: Changed in place.
            batches: One per inner step, then the post-adaptation one.
            settings: Rates and limits.
            generator: Shuffles the minibatches.
            workers: Take one network each. After an inner step they also share out the tasks.
        """
        *before, after = batches
        critic.rescale(after.value_targets[after.mask > 0])
        order = torch.randperm(after.mask.shape[1], generator=generator).to(after.mask.device)
        parts = order.split(math.ceil(len(order) / settings.num_minibatches))
        picks = [parts[step % len(parts)] for step in range(settings.maml_optimizer_steps)]
        whole = GradientJob(policy, before, after, self.kl_coeffs, settings)
        ascend = partial(_step_policy, whole, self.policy_moments, picks)
        steps = (after.features, after.value_targets, after.mask)
        regress = partial(_step_critic, critic, self.critic_moments, steps, picks, settings)
        if before and workers.count > 1:
            shared = _SharedTasks(workers, regress)
            of_policy, of_critic = ascend(shared.differentiate), shared.beside
        else:
            of_critic, of_policy = workers.start([regress, ascend])()
        states = _state(policy, self.policy_moments) + _state(critic, self.critic_moments)
        for own, new in zip(states, of_policy.state + of_critic.state, strict=True):
            own.copy_(new)
        (norm, total, surrogate, entropy), inner_kl = of_policy.figures[:4], of_policy.figures[4:]
        metrics = {
            "total_loss": total,
            "policy_loss": -surrogate,
            "vf_loss": of_critic.figures,
            "entropy": entropy,
            "gradient_norm": norm,
        }
        if before:
            self.kl_coeffs.copy_(adjusted_kl_coeffs(self.kl_coeffs, inner_kl, settings.kl_target))
            metrics |= {"inner_kl": inner_kl.mean(), "kl_coeff": self.kl_coeffs.mean()}
        return dict(zip(metrics, torch.stack([*metrics.values()]).tolist(), strict=True))


def adjusted_kl_coeffs(coeffs: Tensor, kl: Tensor, target: float) -> Tensor:
    """Doubles a coefficient whose KL is well above `target`, and halves one well below it.

    Neither move leaves `KL_COEFF_RANGE`, so a coefficient can always come back. One of 0 stays 0.
    """
    up = (kl > 1.5 * target) & (2 * coeffs <= KL_COEFF_RANGE[1])
    down = (kl < target / 1.5) & (coeffs / 2 >= KL_COEFF_RANGE[0])
    return torch.where(up, coeffs * 2, torch.where(down, coeffs / 2, coeffs))


def _state(network: Policy | Critic, moments: Adam) -> list[Tensor]:
    return [network.weights.detach(), *moments.buffers()]


def _step_policy(
    whole: GradientJob,
    moments: Adam,
    picks: list[Tensor],
    differentiate: Callable[[GradientJob], Gradient] = GradientJob.__call__,
) -> Stepped:
    policy, settings = whole.policy, whole.settings
    for rows in picks:
        minibatch = whole.after.map(partial(torch.index_select, dim=1, index=rows))
        gradient, losses, _ = differentiate(replace(whole, after=minibatch))
        norm = torch.linalg.vector_norm(gradient)
        if settings.grad_clip is not None:
            gradient = gradient * (settings.grad_clip / norm).clamp(max=1.0)
        moments.step(policy.weights, gradient, settings.lr)
        policy.limit_spread(settings.min_log_std, settings.max_log_std)
    return Stepped(_state(policy, moments), torch.cat([norm[None], losses]))


def _step_critic(
    critic: Critic,
    moments: Adam,
    steps: tuple[Tensor, Tensor, Tensor],
    picks: list[Tensor],
    settings: MetaSettings,
) -> Stepped:
    for number, rows in enumerate(picks, int(moments.steps)):
        gradient, loss = critic.gradient(*(column.index_select(1, rows) for column in steps))
        moments.step(critic.weights, gradient, settings.critic_lr, number=number)
    return Stepped(_state(critic, moments), loss)


@dataclass
class _SharedTasks:
    """Spreads each meta-gradient's tasks over the `workers`. The first takes one more call along."""

    workers: Workers
    waiting: Callable[[], Stepped] | None
    beside: Any = None

    def differentiate(self, job: GradientJob) -> Gradient:
        shares = job.split(self.workers.count)
        calls: list[Callable[[], Any]] = [*shares, *filter(None, [self.waiting])]
        found = self.workers.start(calls)()
        if self.waiting:
            self.waiting, self.beside = None, found.pop()
        return Gradient.join(found)
