"""Finds how many past steps it takes to predict the plant: the order of its ARX model."""

from dataclasses import replace

import numpy as np
import torch

from rllib_mbmpo.data.buffer import ReplayBuffer
from rllib_mbmpo.data.columns import num_features
from rllib_mbmpo.data.episodes import as_float
from rllib_mbmpo.data.window import Window
from rllib_mbmpo.model.ensemble import Ensemble
from rllib_mbmpo.model.forecasting import free_run
from rllib_mbmpo.model.loss import LEAST_SCALE
from rllib_mbmpo.model.regression import MAX_ROWS, MIN_ROWS, MOST_INPUTS, random_features
from rllib_mbmpo.nets.encoder import Encoder

LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16, 20, 24, 32, 48)
ROWS_PER_INPUT = 3
AS_GOOD = 0.01  # A difference in the logarithm of the residual variance.
OPPOSITE = -0.12  # The mean product of two signs. A noisy sensor on an integrator gives -1/3.


def arx_order(window: Window, buffer: ReplayBuffer, first_row: int = 0) -> int:
    """Returns the shortest ARX history length that fits as well as any, by Akaike's criterion (AICc).

    The regression is nonlinear in the present step. Otherwise the past would stand in for the
    curvature of a plant that is fully observed.
    """
    rows = buffer.sound(np.arange(max(first_row, len(buffer) - MAX_ROWS), len(buffer)))
    positions, width = buffer.positions(rows), num_features(window.frame)
    room = min(MOST_INPUTS, len(rows) / ROWS_PER_INPUT) / width
    lengths = [n for n in LENGTHS if n <= min(room, np.median(positions) + 1)]
    if len(lengths) < 2 or len(rows) < MIN_ROWS or not window.readings:
        return 1
    rows, longest = rows[positions >= lengths[-1] - 1], replace(window, length=lengths[-1])
    steps = buffer.data[rows]
    present = Encoder.standardised(
        window.obs + window.action, as_float(np.hstack([steps.obs, steps.action]))
    )
    states = Encoder.standardised(longest.columns, buffer.states(rows, longest), longest.successors)
    past = states[:, num_features(window.obs) :][:, : width * (lengths[-1] - 1)]
    features = torch.cat([random_features(present), past], dim=1)
    change = torch.from_numpy(steps.next_obs - steps.obs)[:, window.readings]
    change = (change - change.mean(0)) / (change.std(0) + 1e-30)

    # With the features in order of age, one Cholesky factor gives the residuals of every length.
    penalty = 1e-8 * len(rows)
    factor = torch.linalg.cholesky(features.T @ features + penalty * torch.eye(features.shape[1]))
    explained = torch.linalg.solve_triangular(factor, features.T @ change, upper=False).square()
    ends = [features.shape[1] - 1 - width * (lengths[-1] - n) for n in lengths]
    # A residual below the least that the members resolve needs no longer history.
    variances = (1 - explained.cumsum(0)[ends] / len(rows)).clamp(min=0) + LEAST_SCALE**2
    counts = (factor.diagonal().square() > 100 * penalty).cumsum(0)[ends]
    scores = variances.log().mean(1) + 2 * counts / (len(rows) - counts - 1).clamp(min=1)
    return lengths[int((scores <= scores.min() + AS_GOOD).int().argmax())]


def shows_sensor_noise(ensemble: Ensemble, buffer: ReplayBuffer, rows: np.ndarray) -> bool:
    """Says whether the errors at `rows` and at the steps after them tend to have opposite signs.

    A reading that is too high makes the step before look long, and the next one short. A model's own
    errors keep their sign from step to step.
    """
    pairs, is_real = buffer.ahead(rows, 2)
    rows = pairs[is_real[:, 1]].ravel()
    predicted = ensemble.mean_obs(free_run(ensemble, buffer, rows, 1))[:, 0]
    errors = ensemble.difference(predicted, as_float(buffer.data.next_obs[rows]).to(predicted))
    signs = errors[:, ensemble.window.readings].sign()
    return bool((signs[::2] * signs[1::2]).mean() < OPPOSITE)
