"""Fits the members by autograd, through several steps and through the units' codes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.config.settings import DynamicsSettings
from rllib_mbmpo.data.buffer import RealBuffer
from rllib_mbmpo.data.episodes import as_float
from rllib_mbmpo.model.descent import Differentiate, loss_gradients, losses
from rllib_mbmpo.model.ensemble import Ensemble, Examples
from rllib_mbmpo.nets.networks import Reused
from rllib_mbmpo.nets.optimisers import Adam
from rllib_mbmpo.nets.passes import Passes

STRETCH_STEPS = 10
UNSETTLED_STEPS = 2  # A filter's first estimates are still little more than readings.
CODE_LR, CODE_DECAY = 0.03, 0.05


class Stretches(NamedTuple):
    """Runs of steps, along which each state is the prediction, corrected by `gain` times its error.

    The gradient flows back through those states. With a gain of 0 the members run freely, and so learn
    to keep a long forecast right. With that of `filtering`, they learn together with the filter.

    Attributes:
        steps: All that any stretch holds.
        places: Those of each stretch, [N, steps].
        counts: Whether each is learned from, likewise.
        gain: For each entry, [O].
        units: Each of those steps' index into `codes`.
        codes: A fleet's, [U, K]. They are learned too, in place.
    """

    steps: Examples
    places: Tensor
    counts: Tensor
    gain: Tensor
    units: Tensor
    codes: Tensor | None

    @classmethod
    def of(
        cls,
        buffer: RealBuffer,
        starts: np.ndarray,
        settings: DynamicsSettings,
        ensemble: Ensemble,
        length: int,
        codes: Tensor | None,
    ) -> Stretches:
        """Reads one of `length` steps from each of the rows `starts`."""
        window, device = ensemble.window, ensemble.gain.device
        offsets, first = np.arange(length), buffer.first_rows(starts)
        wanted = starts[:, None] + offsets
        rows = np.minimum(wanted, buffer.last_rows(starts)[:, None])
        counts = (rows == wanted) & ~np.isin(rows, buffer.spoilt_rows).cumsum(1).astype(bool)
        counts &= ~buffer.held_out(rows, settings.valid_split_ratio, settings.valid_block_length)
        gain = ensemble.gain
        if gain.lt(1).any():
            is_settled = (offsets >= UNSETTLED_STEPS) | (starts == first)[:, None]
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
        indices = (torch.from_numpy(x).long().to(device) for x in (places, buffer.units[distinct]))
        return cls(steps, next(indices), as_float(counts).to(device), gain, next(indices), codes)

    def differentiator(self, ensemble: Ensemble, weights: Tensor) -> Differentiate:
        """See `TrainingSet`."""
        moments = None if self.codes is None else Adam(self.codes).to(weights.device)
        return partial(self._differentiate, ensemble, weights, moments, [])

    def _differentiate(
        self,
        ensemble: Ensemble,
        weights: Tensor,
        moments: Adam | None,
        spare: list[Passes],
        picks: Tensor,
    ) -> tuple[Tensor, Callable[[], Tensor]]:
        members, window = Reused(ensemble.network.unpack(weights), spare), ensemble.window
        places, counts, learned = self.places[picks], self.counts[picks], [weights]
        action, reward, reading, ended = (column[places] for column in self.steps[1:])
        states, outputs = [self.steps.state[places[..., 0]]], list[Tensor]()
        if self.codes is not None:
            learned.append(self.codes.detach().requires_grad_())
            states[0] = window.with_code(states[0], learned[1][self.units[places[..., 0]]])
        for step in range(places.shape[-1]):
            if step:
                settled = ensemble.next_obs(outputs[-1], states[-1]).lerp(
                    reading[:, :, step - 1], self.gain
                )
                states.append(
                    window.shift(
                        states[-1], action[:, :, step - 1], reward[:, :, step - 1], settled
                    )
                )
            outputs.append(ensemble(members, states[-1], action[:, :, step]))
        columns = (torch.stack(states, dim=2), action, reward, reading, ended)
        targets = ensemble.targets(Examples(*(column.flatten(0, 2) for column in columns)))
        shares = (counts / counts.sum((1, 2), keepdim=True).clamp(min=1)).flatten()
        predicted, n = torch.stack(outputs, dim=2).flatten(0, 2), ensemble.num_quantities
        batch = (ensemble, predicted.detach(), targets.detach(), bool(ensemble.can_terminate))
        gradients = loss_gradients(*batch) * shares[:, None]
        if ensemble.gain.eq(1).all():  # The expected errors are of one step, not of a free run.
            later = gradients.view(-1, places.shape[-1], gradients.shape[-1])[:, 1:]
            later[..., -1 - ensemble.num_noisy : -1] = 0
        # A target is the change from a predicted state, so it depends on the weights too.
        total = (predicted * gradients).sum() - (targets[:, :n] * gradients[:, :n]).sum()
        found = torch.autograd.grad(total, learned)
        if moments and self.codes is not None:
            moments.step(self.codes, found[1], CODE_LR, CODE_DECAY)
        return found[0], lambda: losses(*batch) @ shares
