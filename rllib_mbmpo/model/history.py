"""Finds how many past steps it takes to predict the plant: for hidden state, lags and dead time.

Regression proposes a length. It is fitted to one step and judged over several, on its own
predictions, by cross-validation. A history also helps it with a nonlinear plant that is fully observed.
There it stays far behind the members, which tells most such cases apart. Members that are fitted with
that length have the last word.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.data.buffer import BLOCK, ReplayBuffer
from rllib_mbmpo.data.columns import num_features
from rllib_mbmpo.data.episodes import as_float
from rllib_mbmpo.data.responses import responses
from rllib_mbmpo.data.window import Window
from rllib_mbmpo.model.ensemble import Ensemble
from rllib_mbmpo.model.filtering import estimates
from rllib_mbmpo.model.regression import CLEARLY, MAX_ROWS, MIN_ROWS, random_features, ridge
from rllib_mbmpo.nets.encoder import Encoder

LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16, 20, 24, 32, 48)
STEPS_AHEAD = 6
MOST_INPUTS, ROWS_PER_INPUT, RANDOM_FEATURES, FOLDS = 200, 3, 48, 4
# Errors are relative to those of the forecast that nothing changes.
NEGLIGIBLE_ERROR = 0.04
AS_GOOD = 1.05
LEAST_DELAY, PAST_THE_DELAY = 3, 4

Predictor = Callable[[Tensor, Tensor], Tensor]  # From states and actions to next observations.


@torch.no_grad()
def history_needed(ensemble: Ensemble, buffer: ReplayBuffer, first_row: int = 0) -> int:
    """Returns the length of history that the rows from `first_row` on call for, or the present one."""
    window = ensemble.window
    rows = buffer.sound(np.arange(max(first_row, len(buffer) - MAX_ROWS), len(buffer)))
    earlier = buffer.positions(rows)
    room = min(MOST_INPUTS, len(rows) / ROWS_PER_INPUT) / num_features(window.frame)
    longer = [n for n in LENGTHS if window.length < n <= min(room, np.median(earlier) + 1)]
    if not longer or not _judged_entries(window):
        return window.length
    rows = rows[earlier >= longer[-1] - 1]
    is_judged = buffer.ahead(rows, STEPS_AHEAD)[1][:, -1]
    if is_judged.sum() < MIN_ROWS / 2:
        return window.length

    present = _members_error(ensemble, buffer, rows[is_judged])
    if present < NEGLIGIBLE_ERROR:
        return window.length
    delay = dead_time(window, buffer, first_row) or 0
    if delay >= max(LEAST_DELAY, window.length - PAST_THE_DELAY + 1):
        return next((n for n in longer if n >= delay + PAST_THE_DELAY), longer[-1])
    errors = {
        length: _cross_validated(ensemble, buffer, replace(window, length=length), rows, is_judged)
        + NEGLIGIBLE_ERROR / 4
        for length in (window.length, *longer)
    }
    best = min(errors.values())
    if CLEARLY * best >= errors[window.length] or best >= CLEARLY * present:
        return window.length
    return next(length for length, error in errors.items() if error <= AS_GOOD * best)


@torch.no_grad()
def is_preferred(new: Ensemble, old: Ensemble, buffer: ReplayBuffer, unseen: np.ndarray) -> bool:
    """Judges from the rows `unseen`, to which neither was fitted. A longer history must clearly win."""
    rows = buffer.sound(unseen[buffer.ahead(unseen, STEPS_AHEAD)[1][:, -1]])[-MAX_ROWS:]
    is_longer = new.window.length > old.window.length
    if not len(rows):
        return is_longer
    factor = CLEARLY if is_longer else 1 / AS_GOOD
    return factor * _members_error(new, buffer, rows) < _members_error(old, buffer, rows)


def _members_error(ensemble: Ensemble, buffer: ReplayBuffer, rows: np.ndarray) -> float:
    states = estimates(ensemble, buffer, rows)
    return _error(ensemble, buffer, rows, ensemble.window, states, ensemble.mean_next_obs)


def dead_time(window: Window, buffer: ReplayBuffer, first_row: int) -> int | None:
    """Returns the longest of any action, in steps, if the rows from `first_row` on can tell."""
    found = responses(buffer.recent(MAX_ROWS, first_row), window.obs, window.action) or []
    return max((each.delay for each in found if each.delay is not None), default=None)


def _cross_validated(
    ensemble: Ensemble,
    buffer: ReplayBuffer,
    window: Window,
    rows: np.ndarray,
    is_judged: np.ndarray,
) -> float:
    folds, errors = np.arange(len(rows)) // (2 * BLOCK) % FOLDS, []
    for fold in np.unique(folds[is_judged]):
        predict = _regression(ensemble, window, buffer, rows[folds != fold])
        tried = rows[is_judged & (folds == fold)]
        errors.append(
            _error(ensemble, buffer, tried, window, buffer.states(tried, window), predict)
        )
    return float(np.mean(errors))


def _judged_entries(window: Window) -> list[int]:
    return [i for i, column in enumerate(window.obs) if not (column.classes or column.exogenous)]


def _regression(
    ensemble: Ensemble, window: Window, buffer: ReplayBuffer, rows: np.ndarray
) -> Predictor:
    """Fits one that is linear in the past, and nonlinear in the present observation and action."""
    device, step = ensemble.weights.device, buffer.data[rows]
    obs, action, next_obs = (as_float(x).to(device) for x in (step.obs, step.action, step.next_obs))
    states = buffer.states(rows, window).to(device)
    past = Encoder(window.columns, window.successors).to(device)
    present = Encoder(window.obs + window.action, {}).to(device)
    past.calibrate(states)
    present.calibrate(torch.cat([obs, action], dim=-1))
    count = min(RANDOM_FEATURES, len(rows) // 10)

    def features(state: Tensor, action: Tensor) -> Tensor:
        now = present(torch.cat([window.latest(state), action], dim=-1))
        return torch.cat([past(state), random_features(now, count).float()], dim=-1)

    weights = ridge(features(states, action), ensemble.difference(next_obs, obs))
    return lambda state, action: window.latest(state) + features(state, action) @ weights


def _error(
    ensemble: Ensemble,
    buffer: ReplayBuffer,
    rows: np.ndarray,
    window: Window,
    state: Tensor,
    predict: Predictor,
) -> float:
    """Replays the real actions from `rows`, and returns the mean over the entries of the error."""
    steps, device = buffer[buffer.ahead(rows, STEPS_AHEAD)[0]], ensemble.weights.device
    obs, action, reward, real = (
        as_float(x).to(device) for x in (steps.obs, steps.action, steps.reward, steps.next_obs)
    )
    entries, state, predicted = _judged_entries(window), state.to(device), real.clone()
    for step in range(STEPS_AHEAD):
        predicted[:, step, entries] = predict(state, action[:, step])[:, entries]
        state = window.shift(state, action[:, step], reward[:, step], predicted[:, step])
    ours, no_change = (
        ensemble.difference(guess, real).abs().mean((0, 1))[entries]
        for guess in (predicted, obs[:, :1])
    )
    return (ours / no_change)[no_change > 0].nan_to_num(1e3).clamp(max=2).mean().nan_to_num().item()


def length_to_try(ensemble: Ensemble, buffer: ReplayBuffer, first_row: int) -> int | None:
    """Returns a history's length that members should be tried with: a longer one, or else none at all."""
    window, length = ensemble.window, history_needed(ensemble, buffer, first_row)
    if length > window.length:
        return length
    # Near a steady state, held-out steps may not show what a dead time does.
    is_needless = window.length > 1 and (dead_time(window, buffer, first_row) or 0) < LEAST_DELAY
    return 1 if is_needless else None
