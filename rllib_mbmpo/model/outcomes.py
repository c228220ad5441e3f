"""Learns the reward and termination from a whole step, the observation that it led to included.

An env computes both from those inputs. The members must guess that observation first, so they blur a
goal's edge, and can pay for progress that their own next state does not make.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rllib_mbmpo.data.columns import Columns
from rllib_mbmpo.nets.encoder import FEATURE_LIMIT, Encoder, mean_and_std
from rllib_mbmpo.nets.networks import MLP
from rllib_mbmpo.nets.optimisers import LIGHT_DECAY, Descent, Learned, PreconditionedAdam

HIDDENS, BATCH_SIZE, LR = (64, 64), 256, 1e-2


class Outcomes(nn.Module):
    """One network for all members. Its outputs are the standardised reward and termination's logit."""

    def __init__(self, obs: Columns, input_width: int, generator: torch.Generator) -> None:
        super().__init__()
        self.encoder = Encoder(obs, {})
        self.network = MLP((input_width + 2 * self.encoder.width, *HIDDENS, 2), skip=True)
        self.weights = nn.Parameter(self.network.initial(1, generator, last_scale=0.3))
        self.optimiser = PreconditionedAdam(self.weights, self.network.block_shapes)
        self.change_std = nn.Buffer(torch.ones(self.encoder.width))

    def _features(self, inputs: Tensor, obs: Tensor, next_obs: Tensor) -> Tensor:
        reached = self.encoder(next_obs)
        change = (reached - self.encoder(obs)) / self.change_std
        return torch.cat([inputs, reached, change.clamp(-FEATURE_LIMIT, FEATURE_LIMIT)], dim=-1)

    def forward(self, inputs: Tensor, obs: Tensor, next_obs: Tensor) -> Tensor:
        """Maps the members' encoded `inputs` [..., I] and both observations [..., O] to [..., 2]."""
        features = self._features(inputs, obs, next_obs)
        return self.network(self.network.unpack(self.weights.detach()), features)

    def fit(
        self,
        steps: tuple[Tensor, Tensor, Tensor],
        targets: Tensor,
        num_steps: int,
        generator: torch.Generator,
        may_replay: bool,
    ) -> None:
        """Continues training on `steps`, the arguments of `forward`, towards `targets` [N, 2]."""
        _, obs, next_obs = steps
        self.encoder.calibrate(next_obs)
        std = mean_and_std(self.encoder(next_obs) - self.encoder(obs))[1]
        self.change_std.copy_(torch.where(std > 0, std, 1.0))
        features = self._features(*steps)

        def loss(picks: Tensor) -> Tensor:
            outputs = self.network(self.network.unpack(self.weights), features[picks])
            (reward, logit), (real_reward, terminated) = outputs.T, targets[picks].T
            return F.huber_loss(reward, real_reward) + F.binary_cross_entropy_with_logits(
                logit, terminated
            )

        batches = torch.randint(len(targets), (num_steps, BATCH_SIZE), generator=generator)
        learned = Learned(self.weights, self.optimiser, LR, LIGHT_DECAY)
        Descent(loss, learned, can_replay=may_replay).run(batches.to(targets.device).unbind())
