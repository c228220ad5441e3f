"""Tells the noise of a sensor from what the plant does.

A model that is fitted to noisy readings learns a plant with too much friction, and imagines the noise
as kicks. So for such entries it works on an estimate, as a Kalman filter with a fixed gain K does:

    reading[t+1] = f(estimate[t], action[t]) + surprise
    estimate[t+1] = f(estimate[t], action[t]) + K * surprise

The policy still sees the readings. With K = 1, the estimate is the reading.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.data.buffer import ReplayBuffer
from rllib_mbmpo.data.columns import num_features
from rllib_mbmpo.data.episodes import as_float
from rllib_mbmpo.data.window import Window
from rllib_mbmpo.model.ensemble import Ensemble
from rllib_mbmpo.model.regression import MAX_ROWS, MIN_ROWS, ROWS_PER_FEATURE, residuals
from rllib_mbmpo.model.segments import SEGMENT_STEPS

# White noise on a reading makes one step's error the opposite of the next one's, with a correlation
# of down to -0.5. A model's own faults make it positive.
NOISY_CORRELATION = -0.2
GAIN = 0.25
LEAST_NOISE = 0.08  # Of the entry's std. For less, so low a gain does more harm than good.


@torch.no_grad()
def corrected(ensemble: Ensemble, state: Tensor, action: Tensor, reading: Tensor) -> Tensor:
    """Returns the state [N, S] after a real step that led to `reading` [N, O]."""
    outputs = ensemble.outputs_of_all(state, action)
    estimate = ensemble.mean_obs(ensemble.next_obs(outputs, state)).lerp(reading, ensemble.gain)
    reward = ensemble.reward(ensemble.outcome_part(outputs)).mean(0)
    return ensemble.window.shift(state, action, reward, estimate)


def estimates(ensemble: Ensemble, buffer: ReplayBuffer, rows: np.ndarray) -> Tensor:
    """Returns the state at each of `rows`, [N, S], after filtering its episode's last steps."""
    if (gain := ensemble.gain).eq(1).all():
        return buffer.states(rows, ensemble.window).to(gain.device)
    window, past = ensemble.window, buffer.behind(rows, SEGMENT_STEPS)
    estimate = buffer.states(past[0][0], window).to(gain.device)
    for earlier, exists in past:
        step = buffer.stored.steps[earlier]
        action, reading = (as_float(x).to(gain.device) for x in (step.action, step.next_obs))
        updated = corrected(ensemble, estimate, action, reading)
        has_begun = torch.from_numpy(exists).to(gain.device)
        estimate = torch.where(has_begun[:, None], updated, estimate)
    return estimate


def sensor_gain(window: Window, buffer: ReplayBuffer) -> Tensor:
    """Returns K for each entry, [O], from the errors of a small regression on the newest steps.

    The members' own errors would not do: they can learn the noise by heart.
    """
    steps, plain = buffer.recent(MAX_ROWS), torch.ones(len(window.obs))
    goes_on = torch.from_numpy(~(steps.terminated | steps.truncated)[:-1])
    columns = window.obs + window.action
    least_rows = max(MIN_ROWS, ROWS_PER_FEATURE * num_features(columns))
    if window.length > 1 or goes_on.sum() < least_rows:  # A history can filter by itself.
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
