"""The policy's distribution, and the one transform from its draws to the env's actions.

Quantities are Gaussian on a scale where the bounds are -1 and 1, and are clipped to them.
Categories are independent softmaxes. A draw lists the quantities first, then the class indices.
"""

import math

import torch
from torch import Tensor, nn

from rllib_mbmpo.core.columns import Columns
from rllib_mbmpo.core.seeding import gumbel_noise

IMPOSSIBLE = -1e4
ENOUGH_ENTROPY = 0.6
RAREST = 0.1  # Of a class's probability under the uniform distribution.


class ActionHead(nn.Module):
    """Reads network outputs [..., D]: a mean per quantity, then padded logits per category."""

    centre: Tensor
    radius: Tensor
    low: Tensor
    high: Tensor
    bounded: Tensor
    integer: Tensor
    enough_entropy: Tensor
    logit_mask: Tensor
    column_order: Tensor

    def __init__(self, columns: Columns) -> None:
        super().__init__()
        order = sorted(range(len(columns)), key=lambda i: bool(columns[i].classes))
        drawn = [columns[i] for i in order]
        classes = [column.classes for column in drawn if column.classes]
        self.num_categories, self.max_classes = len(classes), max(classes, default=0)
        self.num_quantities = len(columns) - len(classes)
        self.width = self.num_quantities + self.num_categories * self.max_classes
        self.has_integers = any(column.integer for column in columns)
        self.is_reordered = order != sorted(order)
        scaled = [column.bounded and not column.classes for column in drawn]
        values = {
            "centre": [c.low if c.classes else c.centre for c in drawn],
            "radius": [
                (c.high - c.low) / 2 if s else 1 for c, s in zip(drawn, scaled, strict=True)
            ],
            "low": [column.low for column in drawn],
            "high": [column.high for column in drawn],
            "bounded": scaled[: self.num_quantities],
        }
        padding = torch.arange(self.max_classes) >= torch.tensor(classes).view(-1, 1)
        layout = {
            **{name: torch.tensor(v, dtype=torch.float64).float() for name, v in values.items()},
            "integer": torch.tensor([column.integer for column in drawn]),
            "enough_entropy": ENOUGH_ENTROPY * torch.tensor(classes).log(),
            "logit_mask": padding * IMPOSSIBLE,
            "column_order": torch.tensor(order).argsort(),
        }
        for name, tensor in layout.items():
            self.register_buffer(name, tensor, persistent=False)

    def _mean(self, outputs: Tensor) -> Tensor:
        return outputs[..., : self.num_quantities] if self.num_categories else outputs

    def _logits(self, outputs: Tensor) -> Tensor:
        shape = (self.num_categories, self.max_classes)
        return outputs[..., self.num_quantities :].unflatten(-1, shape) + self.logit_mask

    def noise(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        """Draws the randomness for `shape` actions, [*shape, D], on the CPU."""
        normal = torch.randn(*shape, self.num_quantities, generator=generator)
        gumbel = gumbel_noise((*shape, self.width - self.num_quantities), generator)
        return torch.cat([normal, gumbel], dim=-1)

    def sample(self, outputs: Tensor, log_std: Tensor, noise: Tensor | None) -> Tensor:
        """Returns a draw [..., A]; without `noise`, the most likely one."""
        parts = []
        if self.num_quantities:
            mean = self._mean(outputs)
            parts.append(mean if noise is None else mean.addcmul(self._mean(noise), log_std.exp()))
        if self.num_categories:
            logits = self._logits(outputs if noise is None else outputs + noise)
            parts.append(logits.argmax(-1).to(outputs.dtype))
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)

    def uniform(self, noise: Tensor) -> Tensor:
        """Spreads `noise` [N, D] evenly over the space, or normally where it is unbounded."""
        samples = self.sample(torch.zeros_like(noise), torch.zeros(()), noise)
        normal = samples[:, : self.num_quantities]
        normal.copy_(torch.where(self.bounded > 0, torch.erf(normal / math.sqrt(2)), normal))
        return samples

    def to_env(self, samples: Tensor) -> Tensor:
        """Maps draws [..., A] to actions in the env's units and column order, within its bounds."""
        actions = torch.addcmul(self.centre, samples, self.radius)
        if self.has_integers:
            actions = torch.where(self.integer, actions.round(), actions)
        actions = torch.minimum(torch.maximum(actions, self.low), self.high)
        return actions.index_select(-1, self.column_order) if self.is_reordered else actions

    def log_prob(self, outputs: Tensor, log_std: Tensor, samples: Tensor) -> Tensor:
        """Returns the log density of `samples`, [...], up to a constant."""
        terms = []
        if self.num_quantities:
            z = (self._mean(samples) - self._mean(outputs)) * log_std.neg().exp()
            terms.append(torch.addcmul(log_std, z, z, value=0.5).sum(-1).neg())
        if self.num_categories:
            chosen = samples[..., self.num_quantities :, None].long()
            terms.append(self._logits(outputs).log_softmax(-1).gather(-1, chosen).sum((-2, -1)))
        return sum(terms[1:], terms[0])

    def entropy(self, outputs: Tensor, log_std: Tensor) -> Tensor:
        """Returns the entropy per action column, broadcastable to [...].

        A category counts only up to `ENOUGH_ENTROPY` of its maximum. Where one step's choice matters
        little, a bonus for more would keep the policy near uniform, and so away from any far goal.
        """
        entropy = log_std.sum(-1) + self.num_quantities * 0.5 * math.log(2 * math.pi * math.e)
        if self.num_categories:
            log_probs = self._logits(outputs).log_softmax(-1)
            each = -(log_probs.exp() * log_probs).sum(-1)
            entropy = entropy + each.minimum(self.enough_entropy).sum(-1)
        return entropy / (self.num_quantities + self.num_categories)

    def overshoot(self, outputs: Tensor) -> Tensor:
        """Returns how far means lie beyond their bounds, and classes below `RAREST`, squared, [...].

        Out there all draws give one action, and the gradient that could bring another back is lost.
        """
        terms = []
        if self.num_quantities:
            terms.append(((self._mean(outputs).abs() - 1).relu().square() * self.bounded).sum(-1))
        if self.num_categories:
            floor = math.log(RAREST / self.max_classes) + self.logit_mask * 2
            below = (floor - self._logits(outputs).log_softmax(-1)).relu()
            terms.append(below.square().mean(-1).sum(-1))
        return sum(terms[1:], terms[0])
