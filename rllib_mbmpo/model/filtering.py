"""Tells the noise of a sensor from what the plant does.

A model that is fitted to noisy readings learns a plant with too much friction, and imagines the noise
as kicks. So for such entries it works on an estimate, as a Kalman filter with a fixed gain K does:

    reading[t+1] = f(estimate[t], action[t]) + surprise
    estimate[t+1] = f(estimate[t], action[t]) + K * surprise

The policy still sees the readings. With K = 1, the estimate is the reading.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.config.settings import DynamicsSettings
from rllib_mbmpo.data.buffer import RealBuffer
from rllib_mbmpo.data.columns import num_features
from rllib_mbmpo.data.episodes import as_float
from rllib_mbmpo.data.window import Window
from rllib_mbmpo.model.descent import Differentiate, loss_gradients, losses
from rllib_mbmpo.model.ensemble import Ensemble, Examples
from rllib_mbmpo.model.regression import ROWS_PER_FEATURE, residuals

SETTLING_STEPS = 10
NOISE_ROWS, LEAST_NOISE_ROWS = 2_000, 100
# White noise on a reading makes one step's error the opposite of the next one's, with a correlation
# of down to -0.5. A model's own faults make it positive.
NOISY_CORRELATION = -0.2
GAIN = 0.25
LEAST_NOISE = (
    0.08  # Of the entry's standard deviation. For less, so low a gain does more harm than good.
)
# A stretch is learned from after its first steps, whose estimates are still little more than readings.
STRETCH_STEPS, UNSETTLED_STEPS = 10, 2


@torch.no_grad()
def estimates(ensemble: Ensemble, buffer: RealBuffer, rows: np.ndarray, gain: Tensor) -> Tensor:
    """Returns the state at each of `rows`, [N, S], after filtering its episode's last steps."""
    if gain.eq(1).all():
        return buffer.states(rows, ensemble.window).to(gain.device)
    first, data = buffer.first_rows(rows), buffer.data
    estimate = as_float(data.obs[np.maximum(rows - SETTLING_STEPS, first)]).to(gain.device)
    for back in range(SETTLING_STEPS, 0, -1):
        step = data[np.maximum(rows - back, first)]
        action, reading = (as_float(x).to(gain.device) for x in (step.action, step.next_obs))
        updated = _expected(ensemble, estimate, action).lerp(reading, gain)
        has_begun = torch.from_numpy(rows - back >= first).to(gain.device)
        estimate = torch.where(has_begun[:, None], updated, estimate)
    return estimate


def _expected(ensemble: Ensemble, state: Tensor, action: Tensor) -> Tensor:
    return ensemble.next_obs(ensemble.outputs_of_all(state, action), state).mean(0)


class Stretches(NamedTuple):
    """Runs of steps that are filtered as they are learned from.

    The gradient flows back through the estimates. Fitted to fixed ones, they and the model would
    drift away from the readings together.

    Attributes:
        steps: All that any stretch holds.
        places: Those of each stretch, [N, STRETCH_STEPS].
        counts: Whether each is learned from, likewise.
        with_ends: Whether any episode has terminated.
    """

    steps: Examples
    places: Tensor
    counts: Tensor
    with_ends: bool

    @classmethod
    def of(
        cls, buffer: RealBuffer, starts: np.ndarray, settings: DynamicsSettings, ensemble: Ensemble
    ) -> Stretches:
        """Reads one from each of the rows `starts`."""
        offsets, first = np.arange(STRETCH_STEPS), buffer.first_rows(starts)
        wanted = starts[:, None] + offsets
        rows = np.minimum(wanted, len(buffer) - 1)
        counts = (rows == wanted) & (buffer.first_rows(rows) == first[:, None])
        counts &= ~buffer.held_out(rows, settings.valid_split_ratio, settings.valid_block_length)
        is_settled = (offsets >= UNSETTLED_STEPS) | (starts == first)[:, None]
        counts &= is_settled | buffer.data.terminated[rows]
        distinct, places = np.unique(rows, return_inverse=True)
        data, device = buffer.completed(distinct, ensemble.window), ensemble.gain.device
        columns = (
            data.obs,
            data.action,
            ensemble.learned_rewards(data),
            data.next_obs,
            data.terminated,
        )
        return cls(
            Examples(*(as_float(column).to(device) for column in columns)),
            torch.from_numpy(places).to(device),
            as_float(counts).to(device),
            bool(ensemble.can_terminate),
        )

    def differentiator(self, ensemble: Ensemble, weights: Tensor) -> Differentiate:
        """See `TrainingSet`."""
        return partial(self._differentiate, ensemble, weights)

    def _differentiate(
        self, ensemble: Ensemble, weights: Tensor, picks: Tensor
    ) -> tuple[Tensor, Callable[[], Tensor]]:
        members = ensemble.network.unpack(weights)
        places, counts = self.places[picks], self.counts[picks]
        obs, action, reward, reading, ended = (column[places] for column in self.steps)
        states, outputs = [obs[:, :, 0]], []
        for step in range(STRETCH_STEPS):
            outputs.append(ensemble(members, states[-1], action[:, :, step]))
            expected = ensemble.next_obs(outputs[-1], states[-1])
            states.append(expected.lerp(reading[:, :, step], ensemble.gain))
        columns = (torch.stack(states[:-1], dim=2), action, reward, reading, ended)
        targets = ensemble.targets(Examples(*(column.flatten(0, 2) for column in columns)))
        shares = (counts / counts.sum((1, 2), keepdim=True).clamp(min=1)).flatten()
        predicted, n = torch.stack(outputs, dim=2).flatten(0, 2), ensemble.num_quantities
        batch = (ensemble, predicted.detach(), targets.detach(), self.with_ends)
        gradients = loss_gradients(*batch) * shares[:, None]
        # A target is the change from an estimate, so it depends on the weights too.
        (gradient,) = torch.autograd.grad(
            [predicted, targets[:, :n]], weights, [gradients, -gradients[:, :n]]
        )
        return gradient, lambda: losses(*batch) @ shares


def sensor_gain(window: Window, buffer: RealBuffer) -> Tensor:
    """Returns K for each entry, [O], from the errors of a small regression on the newest steps.

    The members' own errors would not do: they can learn the noise by heart.
    """
    steps, plain = buffer.data[-NOISE_ROWS:], torch.ones(len(window.obs))
    goes_on = torch.from_numpy(~(steps.terminated | steps.truncated)[:-1])
    columns = window.obs + window.action
    # A history can filter by itself.
    if window.length > 1 or goes_on.sum() < max(
        LEAST_NOISE_ROWS, ROWS_PER_FEATURE * num_features(columns)
    ):
        return plain
    change = torch.from_numpy(steps.next_obs - steps.obs)
    errors = residuals(columns, as_float(np.hstack([steps.obs, steps.action])), change)

    # By their signs, so that a few jolts do not decide; for a Gaussian this gives the correlation.
    signs = (errors - errors.median(0).values).sign()
    correlation = torch.sin(torch.pi / 2 * (signs[:-1] * signs[1:])[goes_on].mean(0))
    matters = errors.std(0) > LEAST_NOISE * torch.from_numpy(steps.obs).std(0)
    is_quantity = torch.tensor(
        [not (column.classes or column.period or column.exogenous) for column in window.obs]
    )
    return torch.where((correlation < NOISY_CORRELATION) & matters & is_quantity, GAIN, plain)
