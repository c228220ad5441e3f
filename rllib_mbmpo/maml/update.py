"""The outer step: PPO on the meta-policy, and regression for the critic."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from rllib_mbmpo.core.settings import MetaSettings
from rllib_mbmpo.core.trajectories import Batch
from rllib_mbmpo.maml.critic import Critic
from rllib_mbmpo.maml.gradients import Gradients, UpdateJob
from rllib_mbmpo.maml.policy import Policy
from rllib_mbmpo.nets.adam import Adam
from rllib_mbmpo.nets.preconditioning import make_optimiser

KL_COEFF_RANGE = (1e-4, 10.0)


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
        differentiate: Callable[[UpdateJob], Callable[[int], Gradients]],
    ) -> dict[str, float]:
        """Takes `maml_optimizer_steps` steps, and returns the metrics of the last.

        Args:
            policy: Changed in place.
            critic: Changed in place.
            batches: One per inner step, then the post-adaptation one.
            settings: Rates and limits.
            generator: Shuffles the minibatches.
            differentiate: Returns what works out a job's gradients.
        """
        *before, after = batches
        critic.rescale(after.value_targets[after.mask > 0])
        minibatches = _minibatches(after, settings.num_minibatches, generator)
        job = UpdateJob(policy, critic, before, minibatches, self.kl_coeffs, settings)
        gradients_at, first = differentiate(job), int(self.critic_moments.steps)
        for step in range(settings.maml_optimizer_steps):
            found = gradients_at(step)
            gradient, norm = found.policy, found.policy.norm()
            if settings.grad_clip is not None:
                gradient = gradient * (settings.grad_clip / norm).clamp(max=1.0)
            self.policy_moments.step(policy.weights, gradient, settings.lr, number=first + step)
            self.critic_moments.step(
                critic.weights, found.critic, settings.critic_lr, number=first + step
            )
            policy.limit_spread(settings.min_log_std, settings.max_log_std)
        (total, surrogate, entropy), inner_kl = found.losses[:3], found.losses[3:]
        metrics = {
            "total_loss": total,
            "policy_loss": -surrogate,
            "vf_loss": found.critic_loss,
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


def _minibatches(batch: Batch, count: int, generator: torch.Generator) -> list[Batch]:
    steps = batch.mask.shape[1]
    order = torch.randperm(steps, generator=generator).to(batch.mask.device)
    return [_select(batch, picks) for picks in order.split(math.ceil(steps / count))]


def _select(batch: Batch, picks: Tensor) -> Batch:
    return batch.map(lambda tensor: tensor.index_select(1, picks))
