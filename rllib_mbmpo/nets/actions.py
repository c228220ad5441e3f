"""The policy's distribution, and the one transform from its draws to the env's actions.

Quantities are Gaussian on a scale where the bounds are -1 and 1, and are clipped to them.
Categories are independent softmaxes. A draw lists the quantities first, then the class indices.
A quantity with a largest move is drawn as its change instead, on a scale where that move is 1.
"""

import math
from functools import partial

import torch
from torch import Tensor, nn

from rllib_mbmpo.data.columns import Columns
from rllib_mbmpo.data.seeds import gumbel_noise
from rllib_mbmpo.data.spaces import LARGEST_VALUE
from rllib_mbmpo.nets.modes import own_torch_modes
from rllib_mbmpo.nets.networks import derived

MASKED = -2e3  # Added to the logit of a class that the observation's mask rules out.
ENOUGH_ENTROPY = 0.9
RAREST = 0.1  # As a share of a class's probability under the uniform distribution.


class ActionHead(nn.Module):
    """Reads network outputs [..., D]: a mean per quantity, then padded logits per category.

    Attributes:
        half_ranges: Half of each entry's range, or 1 if it has none; in the env's column order.
        is_category: Which entries are categories, in the same order. Other buffers are like a draw.
    """

    @own_torch_modes()
    def __init__(self, columns: Columns) -> None:
        super().__init__()
        order = sorted(range(len(columns)), key=lambda i: bool(columns[i].classes))
        drawn = [columns[i] for i in order]
        classes = [column.classes for column in drawn if column.classes]
        self.num_categories, self.max_classes = len(classes), max(classes, default=0)
        self.num_quantities = len(columns) - len(classes)
        self.width = self.num_quantities + self.num_categories * self.max_classes
        self.has_integers = any(column.integer for column in columns)
        self.has_largest_moves = any(math.isfinite(column.max_change) for column in columns)
        self.is_reordered = order != sorted(order)
        scaled = [column.bounded and not column.classes for column in drawn]
        numbers = partial(derived, dtype=torch.float32)
        self.centre = numbers([c.low if c.classes else c.centre for c in drawn])
        self.radius = numbers(
            [(c.high - c.low) / 2 if s else 1 for c, s in zip(drawn, scaled, strict=True)]
        )
        self.low = numbers([column.low for column in drawn])
        self.high = numbers([column.high for column in drawn])
        self.bounded = numbers(scaled[: self.num_quantities])
        self.integer = derived([column.integer for column in drawn])
        self.max_change = numbers([min(column.max_change, LARGEST_VALUE) for column in drawn])
        self.stride = numbers([min(c.max_change, c.high - c.low, LARGEST_VALUE) for c in drawn])
        self.is_relative = derived([math.isfinite(column.max_change) for column in drawn])
        self.draw_order = derived(order)
        self.column_order = derived(self.draw_order.argsort())
        self.half_ranges = derived(self.in_column_order(self.radius))
        self.is_category = derived([bool(column.classes) for column in columns])

        padding = torch.arange(self.max_classes) >= torch.tensor(classes).view(-1, 1)
        self.logit_mask = derived(padding * 2 * MASKED)  # Below even a masked class.
        self.class_places = derived(
            torch.eye(self.width)[self.num_quantities :][~padding.flatten()]
        )
        self.enough_entropy = derived(ENOUGH_ENTROPY * torch.tensor(classes).log())

    def _mean(self, outputs: Tensor) -> Tensor:
        return outputs[..., : self.num_quantities] if self.num_categories else outputs

    def _logits(self, outputs: Tensor) -> Tensor:
        shape = (self.num_categories, self.max_classes)
        return outputs[..., self.num_quantities :].unflatten(-1, shape) + self.logit_mask

    @own_torch_modes()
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

    def masked(self, outputs: Tensor, forbidden: Tensor | None) -> Tensor:
        """Rules out the classes that have a 1 in `forbidden` [..., classes]."""
        return outputs if forbidden is None else outputs + MASKED * (forbidden @ self.class_places)

    def uniform(self, noise: Tensor, forbidden: Tensor | None = None) -> Tensor:
        """Spreads `noise` [N, D] evenly over the space, or normally where it is unbounded."""
        samples = self.sample(
            self.masked(torch.zeros_like(noise), forbidden), noise.new_zeros(()), noise
        )
        normal = samples[:, : self.num_quantities]
        normal.copy_(torch.where(self.bounded > 0, torch.erf(normal / math.sqrt(2)), normal))
        return samples

    def in_column_order(self, values: Tensor) -> Tensor:
        """Reorders anything that is laid out like a draw."""
        return values.index_select(-1, self.column_order) if self.is_reordered else values

    def _scale(self, last: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the action that a draw of 0 stands for, and what a draw of 1 adds to it."""
        if last is None or not self.has_largest_moves:
            return self.centre, self.radius
        is_relative = self.is_relative & (last[..., -1:] > 0)
        centre = torch.where(is_relative, last.index_select(-1, self.draw_order), self.centre)
        return centre, torch.where(is_relative, self.stride, self.radius)

    def to_env(self, samples: Tensor, last: Tensor | None = None) -> Tensor:
        """Maps draws [..., A] to actions in the env's units and column order, within all bounds.

        `last` is from `Window.last_action`.
        """
        centre, radius = self._scale(last)
        return self._within_bounds(torch.addcmul(centre, samples, radius), last)

    def from_env(self, actions: Tensor, last: Tensor | None) -> Tensor:
        """Returns the draws that come nearest to `actions`."""
        centre, radius = self._scale(last)
        reached = self.limited(actions, last).index_select(-1, self.draw_order)
        return (reached - centre) / torch.where(radius > 0, radius, 1.0)

    def limited(self, actions: Tensor, last: Tensor | None) -> Tensor:
        """Brings anyone's `actions` [..., A] within the space, and within the largest move."""
        return self._within_bounds(actions.index_select(-1, self.draw_order), last)

    def _within_bounds(self, actions: Tensor, last: Tensor | None) -> Tensor:
        if self.has_integers:
            actions = torch.where(self.integer, actions.round(), actions)
        if last is not None and self.has_largest_moves:
            before = last.index_select(-1, self.draw_order)
            # Less two units of float32's rounding, so that the move holds in any precision.
            reach = (self.max_change - 2.4e-7 * (before.abs() + self.max_change)).relu()
            if self.has_integers:
                reach = torch.where(self.integer, self.max_change.floor(), reach)
            reach = torch.where(last[..., -1:] > 0, reach, LARGEST_VALUE)
            actions = torch.minimum(torch.maximum(actions, before - reach), before + reach)
        return self.in_column_order(torch.minimum(torch.maximum(actions, self.low), self.high))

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

    def entropy(self, outputs: Tensor, log_std: Tensor, max_log_std: float) -> Tensor:
        """Returns the entropy per action column, broadcastable to [...].

        A category counts only up to a share of its maximum, which falls with the quantities' largest
        variance. Where one step's choice matters little, a bonus for more would keep the policy near
        uniform, and so away from any far goal.
        """
        entropy = log_std.sum(-1) + self.num_quantities * 0.5 * math.log(2 * math.pi * math.e)
        if self.num_categories:
            log_probs = self._logits(outputs).log_softmax(-1)
            each = -(log_probs.exp() * log_probs).sum(-1)
            enough = self.enough_entropy * math.exp(2 * max_log_std)
            entropy = entropy + each.minimum(enough).sum(-1)
        return entropy / (self.num_quantities + self.num_categories)

    def overshoot(self, outputs: Tensor) -> Tensor:
        """Returns how far means lie beyond their bounds, and classes below `RAREST`, squared, [...].

        Out there all draws give one action, and the gradient that could bring another back is lost.
        """
        terms = []
        if self.num_quantities:
            terms.append(((self._mean(outputs).abs() - 1).relu().square() * self.bounded).sum(-1))
        if self.num_categories:
            log_probs = self._logits(outputs).log_softmax(-1)
            is_allowed = log_probs > MASKED / 2
            below = (math.log(RAREST / self.max_classes) - log_probs).relu() * is_allowed
            terms.append(below.square().mean(-1).sum(-1))
        return sum(terms[1:], terms[0])
