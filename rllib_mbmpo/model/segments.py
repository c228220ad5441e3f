"""Training examples of several steps, for a loss on the members' own forecasts."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.data.buffer import ReplayBuffer
from rllib_mbmpo.data.episodes import as_float
from rllib_mbmpo.model.descent import Evaluated
from rllib_mbmpo.model.ensemble import Ensemble, Examples
from rllib_mbmpo.model.rollout import rollout
from rllib_mbmpo.nets.networks import Layers

SEGMENT_STEPS = 10
UNSETTLED_STEPS = 2  # A filter's first estimates are still little more than readings.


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
        indices = (
            torch.from_numpy(x).long().to(device) for x in (places, buffer.regimes_of(distinct))
        )
        return cls(steps, next(indices), as_float(counts).to(device), gain, next(indices))

    def evaluate(
        self, ensemble: Ensemble, members: Layers, picks: Tensor, codes: Tensor | None
    ) -> Evaluated:
        """See `TrainingSet`."""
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
