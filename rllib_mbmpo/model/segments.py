"""The members' training examples: single steps, or segments for a loss on their own forecasts."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.data.buffer import ReplayBuffer
from rllib_mbmpo.data.episodes import as_float
from rllib_mbmpo.model.ensemble import Ensemble, Examples
from rllib_mbmpo.model.rollout import rollout
from rllib_mbmpo.nets.networks import Layers

SEGMENT_STEPS = 10
UNSETTLED_STEPS = 2  # A filter's first estimates are still little more than readings.


class Evaluated(NamedTuple):
    """K members' raw outputs and targets on a batch, [K, N, ...], and each step's weight, [K, N]."""

    outputs: Tensor
    targets: Tensor
    weights: Tensor | float


class SingleSteps(NamedTuple):
    """Encoded inputs [N, I] and their targets [N, D].

    `unfinished` [N] marks the steps that teach only their reward and termination, if there are any.
    """

    inputs: Tensor
    targets: Tensor
    unfinished: Tensor | None = None

    def evaluate(
        self, ensemble: Ensemble, members: Layers, picks: Tensor, codes: Tensor | None
    ) -> Evaluated:
        """Runs each of K members on its own `picks` [K, B]. A member's weights add up to 1."""
        outputs = ensemble.raw_outputs(members, torch.embedding(self.inputs, picks))
        if self.unfinished is not None:
            is_dynamics = torch.ones_like(outputs[0, 0], dtype=torch.bool)
            is_dynamics[[ensemble.num_quantities, -1]] = False
            is_unknown = self.unfinished[picks, None] & is_dynamics
            outputs = torch.where(is_unknown, outputs.detach(), outputs)
        return Evaluated(outputs, torch.embedding(self.targets, picks), 1 / picks.shape[1])


class Segments(NamedTuple):
    """Runs of steps, along which each state is the prediction, corrected by `gain` times its error.

    The gradient flows back through those states. With a gain of 0 the members run freely, and so learn
    to keep a long forecast right. With that of `filtering`, they learn together with the filter.

    Attributes:
        steps: All that any segment holds.
        places: Those of each segment, [N, steps].
        counts: Whether each is learned from, likewise.
        gain: For each entry, [O].
        units: Each of those steps' regime, in a fleet.
    """

    steps: Examples
    places: Tensor
    counts: Tensor
    gain: Tensor
    units: Tensor

    @classmethod
    def of(
        cls,
        buffer: ReplayBuffer,
        starts: np.ndarray,
        held_out_share: float,
        ensemble: Ensemble,
        length: int,
    ) -> Segments:
        """Reads one of `length` steps from each of the rows `starts`. Held-out steps do not count."""
        window, device = ensemble.window, ensemble.gain.device
        rows, is_real = buffer.ahead(starts, length)
        counts = is_real & ~np.isin(rows, buffer.spoilt_rows).cumsum(1).astype(bool)
        counts &= ~buffer.held_out(rows, held_out_share)
        gain = ensemble.gain
        if gain.lt(1).any():
            is_first = buffer.positions(starts) == 0
            is_settled = (np.arange(length) >= UNSETTLED_STEPS) | is_first[:, None]
            counts &= is_settled | buffer.data.terminated[rows]
        else:
            is_given = [bool(c.classes or c.exogenous or c.period) for c in window.obs]
            gain = gain.new_tensor(is_given)
        distinct, places = np.unique(rows, return_inverse=True)
        data = buffer.completed(distinct, window)
        columns = (data.action, ensemble.learned_rewards(data), data.next_obs, data.terminated)
        steps = Examples(
            *(x.to(device) for x in (buffer.states(distinct, window), *map(as_float, columns)))
        )
        units = torch.from_numpy(buffer.regimes_of(distinct)).to(device)
        return cls(
            steps, torch.from_numpy(places).to(device), as_float(counts).to(device), gain, units
        )

    def evaluate(
        self, ensemble: Ensemble, members: Layers, picks: Tensor, codes: Tensor | None
    ) -> Evaluated:
        """Like `SingleSteps.evaluate`."""
        window, places, counts = ensemble.window, self.places[picks], self.counts[picks]
        action, reward, reading, terminated = (column[places] for column in self.steps[1:])
        starts = self.steps.state[places[..., 0]]
        if codes is not None:
            starts = window.with_code(starts, codes[self.units[places[..., 0]]])
        walk = rollout(
            ensemble,
            members,
            starts,
            lambda _, step: action[:, :, step],
            places.shape[-1],
            correct=lambda predicted, step: predicted.lerp(reading[:, :, step], self.gain),
            reward_fn=lambda step, *_: reward[:, :, step],
        )
        columns = (walk.states, action, reward, reading, terminated)
        targets = ensemble.targets(Examples(*(column.flatten(0, 2) for column in columns)))
        predicted = walk.outputs
        if ensemble.gain.eq(1).all():  # The scales are of one step's error, not of a free run's.
            is_fixed = torch.zeros_like(predicted[0, 0], dtype=torch.bool)
            is_fixed[1:, -1 - ensemble.num_noisy : -1] = True
            predicted = torch.where(is_fixed, predicted.detach(), predicted)
        shares = (counts / counts.sum((1, 2), keepdim=True).clamp(min=1)).flatten(1)
        return Evaluated(predicted.flatten(1, 2), targets.unflatten(0, shares.shape), shares)
