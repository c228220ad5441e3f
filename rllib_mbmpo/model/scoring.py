"""Measures the models on real steps that they have not been fitted to."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.data.buffer import ReplayBuffer
from rllib_mbmpo.data.episodes import as_float
from rllib_mbmpo.model import bands
from rllib_mbmpo.model.bands import LEVEL, UNKNOWN, Calibration, Forecast
from rllib_mbmpo.model.fitting import gather
from rllib_mbmpo.model.forecasting import MAX_STARTS, STEPS_AHEAD, evenly
from rllib_mbmpo.model.learned_model import LearnedModel
from rllib_mbmpo.model.regression import MAX_ROWS, MIN_ROWS


@dataclass(frozen=True)
class Scorecard:
    """One-step errors of each entry, [O]: root mean squares in its units, or a category's miss rate.

    Attributes:
        error: The error of the members' mean prediction.
        no_change_error: The error of the forecast that nothing changes.
        inside_band: The share of the real values inside the 90% band.
        member_errors: Each member's mean square error on the standardised change, [E].
        num_new_steps: The new steps that were scored. With 0, held-out steps stand in.
    """

    error: list[float]
    no_change_error: list[float]
    inside_band: list[float]
    member_errors: list[float]
    num_new_steps: int


def held_out_rows(buffer: ReplayBuffer, held_out_share: float) -> np.ndarray:
    """Returns the rows that are never trained on."""
    rows = np.arange(len(buffer))
    return rows[buffer.held_out(rows, held_out_share)]


def forecast_at(
    model: LearnedModel, buffer: ReplayBuffer, rows: np.ndarray, length: int
) -> tuple[Forecast, Tensor, Tensor]:
    """Replays the real actions from each of `rows`.

    Returns:
        The forecast; the real observations, [N, H, O], with each angle in the forecast's turn; and
        where the episode had not ended, [N, H].
    """
    later, is_real = buffer.ahead(rows, length)
    steps, device = buffer.data[later], model.device
    starts = buffer.states(rows, model.window)
    exogenous = buffer.exogenous(rows, length, model.window)
    predicted = bands.forecast(model, starts, as_float(steps.action), exogenous)
    real = as_float(steps.next_obs).to(device)
    if model.ensemble.encoder.has_angles:
        nearest = predicted.mean + model.ensemble.difference(real, predicted.mean)
        real = torch.where((nearest - real).abs() > 1e-3 * model.ensemble.obs_stds(), nearest, real)
    return predicted, real, torch.from_numpy(is_real).to(device)


def residuals_at(model: LearnedModel, buffer: ReplayBuffer, rows: np.ndarray) -> Tensor:
    """Returns the residuals from some of `rows`, laid out as `Calibration.residuals`."""
    if not len(rows):
        return torch.zeros(0, len(STEPS_AHEAD), len(model.window.obs), device=model.device)
    rows = evenly(buffer.with_history(rows, model.window.length), MAX_STARTS)
    predicted, real, is_real = forecast_at(model, buffer, rows, STEPS_AHEAD[-1])
    residuals = ((real - predicted.mean).abs() / predicted.std).nan_to_num(1e6, 1e6)
    residuals = torch.where(is_real[..., None], residuals, UNKNOWN)
    return residuals[:, [ahead - 1 for ahead in STEPS_AHEAD]]


def known_residuals(
    model: LearnedModel,
    buffer: ReplayBuffer,
    calibration: Calibration,
    held_out_share: float,
    before: float = np.inf,
) -> Tensor:
    """Returns what scales the bands: the residuals on new steps.

    While the new steps are few, the residuals of held-out steps `before` that row are added.
    """
    if calibration.count >= MIN_ROWS:
        return calibration.residuals
    held_out = held_out_rows(buffer, held_out_share)
    return torch.cat(
        [calibration.residuals, residuals_at(model, buffer, held_out[held_out < before])]
    )


def scorecard(
    model: LearnedModel, buffer: ReplayBuffer, rows: np.ndarray, residuals: Tensor, are_new: bool
) -> Scorecard:
    """Scores one-step predictions at `rows`, with bands that `residuals` scale."""
    picked = evenly(buffer.with_history(rows, model.window.length), MAX_ROWS)
    predicted, real, _ = forecast_at(model, buffer, picked, 1)
    low, high = bands.band(model, predicted, residuals, LEVEL)

    def size(guess: Tensor) -> list[float]:
        error = model.ensemble.difference(guess.to(real), real[:, 0]).double()
        miss_rate, rms = error.ne(0).double().mean(0), error.square().mean(0).sqrt()
        return torch.where(model.ensemble.is_category, miss_rate, rms).tolist()

    inside = ((low <= real) & (real <= high))[:, 0].float().mean(0)
    unchanged = as_float(buffer.data.obs[picked])
    ensemble, examples = model.ensemble, gather(buffer, picked, model.ensemble)
    outputs = ensemble.outputs_of_all(examples.state, examples.action)
    errors = ensemble.observation_part(ensemble.expected(outputs) - ensemble.targets(examples))
    figures = (inside.tolist(), errors.square().mean((1, 2)).tolist(), len(rows) * are_new)
    return Scorecard(size(predicted.mean[:, 0]), size(unchanged), *figures)


def preview_at(
    model: LearnedModel, buffer: ReplayBuffer, rows: np.ndarray, residuals: Tensor
) -> Tensor:
    """Returns the real values, the mean and the band, [4, steps, O], over a long segment of `rows`."""
    _, firsts, counts = np.unique(buffer.first_rows(rows), return_index=True, return_counts=True)
    start = rows[firsts[[counts.argmax()]]]
    predicted, real, is_real = forecast_at(model, buffer, start, STEPS_AHEAD[-1])
    curves = torch.cat([real, predicted.mean, *bands.band(model, predicted, residuals, LEVEL)])
    return curves[:, is_real[0]].nan_to_num()


def unseen_segment(
    model: LearnedModel, buffer: ReplayBuffer, calibration: Calibration, held_out_share: float
) -> Tensor:
    """Returns the report's forecast of unseen steps: the stored one, or else one of held-out rows."""
    if calibration.preview_length:
        return calibration.preview[:, : int(calibration.preview_length)]
    held_out = held_out_rows(buffer, held_out_share)
    runs = np.split(held_out, np.flatnonzero(np.diff(held_out) > 1) + 1)
    rows = max(reversed(runs), key=len) if len(held_out) else np.arange(len(buffer))
    residuals = known_residuals(model, buffer, calibration, held_out_share)
    return preview_at(model, buffer, rows, residuals)[:, : len(rows)]


def score_new_steps(
    model: LearnedModel,
    buffer: ReplayBuffer,
    rows: np.ndarray,
    calibration: Calibration,
    held_out_share: float,
    recalibrates: bool,
) -> Scorecard:
    """Scores the new `rows` before their fit. If it `recalibrates`, their errors scale the bands."""
    residuals = known_residuals(model, buffer, calibration, held_out_share, before=rows[0])
    card = scorecard(model, buffer, rows, residuals, are_new=True)
    preview = preview_at(model, buffer, rows, residuals)
    calibration.preview[:, : preview.shape[1]] = preview
    calibration.preview_length.fill_(preview.shape[1])
    if recalibrates:
        # Forecasts from neighbouring rows say nearly the same, so a full record needs only some.
        is_full = calibration.count == len(calibration.residuals)
        calibration.add(residuals_at(model, buffer, rows[::4] if is_full else rows))
    return card


def score_held_out(
    model: LearnedModel, buffer: ReplayBuffer, calibration: Calibration, held_out_share: float
) -> Scorecard:
    """Scores the held-out steps, for a round that has no new steps or no earlier fit."""
    rows = held_out_rows(buffer, held_out_share)
    rows = rows if len(rows) else np.arange(len(buffer))
    residuals = known_residuals(model, buffer, calibration, held_out_share)
    return scorecard(model, buffer, rows, residuals, are_new=False)
