"""The policy and the critic, with all that learning them needs."""

import math
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F

from rllib_mbmpo.algorithm.critic import Critic
from rllib_mbmpo.algorithm.policy import Policy
from rllib_mbmpo.config.settings import Settings
from rllib_mbmpo.data.columns import num_features
from rllib_mbmpo.data.dataset import MAX_BYTES
from rllib_mbmpo.data.seeds import Purpose, derive_seed, torch_generator
from rllib_mbmpo.data.window import Window
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.nets.encoder import Encoder
from rllib_mbmpo.nets.networks import MLP
from rllib_mbmpo.nets.optimisers import Adam, PreconditionedAdam

MOST_RESCALING = 4.0
MOST_OF_RUN = 0.05  # The average reaches back over at most this share of a run's meta-steps.


@dataclass(slots=True)
class Record:
    """What the meta-steps have counted, and what the critic's values mean.

    Attributes:
        updates: The meta-steps that have ended. With those undone, this numbers their random streams.
        updates_undone: The meta-steps that diverged, and were undone.
        reward_centre: See `critic.centred`.
        gamma: The discount of the last meta-step.
        share: The policy's share of the real actions, beside the baseline's.
        is_refined: Whether the deployed policy is a refined one, which the critic does not know.
    """

    updates: int = 0
    updates_undone: int = 0
    failed_updates_in_a_row: int = 0
    imagined_steps: int = 0
    reward_centre: float = 0.0
    gamma: float = 0.0
    share: float = 0.0
    is_refined: bool = False


class Agent(nn.Module):
    """The policy, the critic and their optimisers. Between rounds, `policy` has the deployed weights.

    Attributes:
        learning: The weights that the meta-steps go on from, [1, P].
        average: The running mean of `learning`, which smooths out the errors of single fits.
        adapted: The adapted policies' weights after the last meta-step, [T, P].
    """

    def __init__(self, window: Window, settings: Settings, layer_norm: bool = True) -> None:
        super().__init__()
        generator = torch_generator(derive_seed(settings.seed, Purpose.WEIGHTS, 1))
        self.policy = Policy(window, settings.network, generator, layer_norm)
        self.critic = Critic(self.policy.encoder.width, settings.network, generator, layer_norm)
        self.policy_optimiser = Adam(self.policy.weights)
        self.critic_optimiser = PreconditionedAdam(
            self.critic.weights, self.critic.network.block_shapes
        )
        self.record = Record()
        self.learning = nn.Buffer(self.policy.weights.detach().clone())
        self.average = nn.Buffer(self.policy.weights.detach().clone())
        self.adapted = nn.Buffer(self.policy.weights.detach().repeat(settings.task_count, 1))

    def start_from_policy(self) -> None:
        """Lets learning and exploration go on from the policy's present weights."""
        for weights in (self.learning, self.average, self.adapted):
            weights.copy_(self.policy.weights.detach())

    def end_round(self, steps: int, average_over: int) -> None:
        """Folds the weights after `steps` meta-steps into their mean over `average_over` steps."""
        reach = min(average_over, MOST_OF_RUN * self.record.updates)
        self.learning.copy_(self.policy.weights.detach())
        self.average.lerp_(self.learning, 1 - math.exp(-steps / reach) if reach else 1.0)

    @torch.no_grad()
    def rescale_inputs(self, new: Encoder) -> None:
        """Adopts the ensemble's input scaling, `new`, and adjusts the MLPs so that their outputs stay."""
        policy, critic, own = self.policy, self.critic, self.policy.encoder
        # The last action follows the state in both. After it the policy has one flag more.
        shared = num_features(policy.window.plant_columns + policy.window.action)
        mean = F.pad(new.mean[:shared], (0, 1))[: own.width]
        scale = F.pad(new.scale[:shared], (0, 1), value=1)[: own.width]
        if own.mean.any() and isinstance(policy.network, MLP) and not policy.lstm:
            # The weights of an entry that has only now begun to vary are untrained, and must not grow.
            ratio = (scale / own.scale).clamp(max=MOST_RESCALING)
            shift = (mean - own.mean) / scale * ratio
            firsts = [
                policy.unpack(x).layers[0] for x in (policy.weights, self.learning, self.average)
            ]
            for matrix, bias in [*firsts, critic.network.unpack(critic.weights)[0]]:
                bias += shift @ matrix
                matrix *= ratio[:, None]
        own.set_scaling(mean, scale)


def check_memory(window: Window, settings: Settings) -> None:
    """Refuses sizes whose networks, or whose activations in one meta-step, would pass the limit."""
    meta, network, dynamics = settings.meta, settings.network, settings.dynamics
    tasks, features = settings.task_count, num_features(window.columns + window.action)
    width = 4 * features + max(dynamics.fcnet_hiddens, default=0) + 2 * sum(network.fcnet_hiddens)
    width += 8 * network.lstm_cell_size * (window.length - 1) * network.use_lstm
    rollouts = meta.rollouts_per_task + 18 * meta.inner_adaptation_steps
    in_member, in_policy = (
        sum(a * b for a, b in pairwise((features, *sizes)))
        for sizes in (dynamics.fcnet_hiddens, network.fcnet_hiddens)
    )
    weights = (14 * dynamics.ensemble_size + tasks) * in_member + 8 * tasks * in_policy
    # The preconditioner holds several square matrices in float64 for each network's first layer.
    weights += 12 * (features + 2 * num_features(window.obs)) ** 2 * (dynamics.ensemble_size + 2)
    needs = {
        f"{tasks:,} tasks of {meta.rollouts_per_task:,} rollouts of {meta.rollout_length:,} steps": (
            4 * width * tasks * rollouts * meta.rollout_length,
            "num_tasks, rollouts_per_task or rollout_length",
        ),
        "The networks and their gradients": (
            4 * weights,
            "history_length, fcnet_hiddens, ensemble_size or num_tasks",
        ),
    }
    for what, (size, remedy) in needs.items():
        if size > MAX_BYTES:
            raise InputError(
                f"{what} need about {size / 2**30:,.0f} GiB; the limit is "
                f"{MAX_BYTES / 2**30:g} GiB. Lower {remedy}."
            )
