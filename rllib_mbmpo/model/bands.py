"""Prediction bands: the members' std and noise, scaled by how wrong they were on unseen steps."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rllib_mbmpo.data.seeds import torch_generator
from rllib_mbmpo.model.ensemble import Ensemble
from rllib_mbmpo.model.forecasting import MAX_STARTS, NEGLIGIBLE_ERROR, STEPS_AHEAD
from rllib_mbmpo.model.learned_model import LearnedModel
from rllib_mbmpo.model.rollout import open_loop

LEVEL = 0.9
MIN_RESIDUALS = 8
NOISY_PATHS = 6  # Per member.
MAX_PATH_VALUES = 2_000_000  # The most entries of states that are rolled out at once.
UNKNOWN = -1.0


class Forecast(NamedTuple):
    """Where H actions lead from N starts, in the env's units.

    Attributes:
        mean: Over the members' likeliest paths; of a category, their most common class. [N, H, O].
        std: The std of all noisy paths, widened outside the data, [N, H, O].
        classes: The categories along the noisy paths, [paths, N, H, categories].
    """

    mean: Tensor
    std: Tensor
    classes: Tensor


def forecast(
    model: LearnedModel, starts: Tensor, actions: Tensor, exogenous: Tensor | None = None
) -> Forecast:
    """Predicts from `starts` [N, S] under `actions` [N, H, A]. Each start gets the same noise.

    `exogenous` [N, H, X] has the exogenous entries, if they are known.
    """
    values_per_start = model.size * (1 + NOISY_PATHS) * actions.shape[1] * starts.shape[1]
    count = max(1, MAX_PATH_VALUES // values_per_start)
    shares = [slice(first, first + count) for first in range(0, len(starts), count)]
    parts = [
        _forecast(model, starts[s], actions[s], None if exogenous is None else exogenous[s])
        for s in shares
    ]
    means, stds, classes = zip(*parts, strict=True)
    return Forecast(torch.cat(means), torch.cat(stds), torch.cat(classes, dim=1))


def _forecast(
    model: LearnedModel, starts: Tensor, actions: Tensor, exogenous: Tensor | None
) -> Forecast:
    (count, length, _), paths = actions.shape, 1 + NOISY_PATHS
    noise = _even_noise(model.ensemble, length)
    noise = torch.cat([torch.zeros_like(noise[:, :1]), noise], dim=1)
    walk = model.walk(
        starts.repeat(paths, 1),
        open_loop(actions.repeat(paths, 1, 1)),
        length,
        noise.repeat_interleave(count, dim=1),
        None if exogenous is None else exogenous.repeat(paths, 1, 1),
    )
    reached = walk.next_obs.unflatten(1, (paths, count))
    likeliest, noisy = reached[:, 0], reached[:, 1:].flatten(0, 1)
    mean, is_category = model.ensemble.mean_obs(likeliest), model.ensemble.is_category
    if is_category.any():
        mean = torch.where(is_category, likeliest.mode(0).values, mean)
    std = model.ensemble.difference(noisy, mean).square().mean(0).sqrt()
    std = std + 1e-3 * model.ensemble.change_stds() + 1e-12 + 1e-6 * mean.abs()
    # Members that have learned the same noise, or the same line, agree even far from the data.
    novelty = model.ensemble.novelty(walk.states[:, :count], walk.actions[:, :count])
    beyond = novelty.mean(0).cummax(-1).values[..., None]
    std = std + beyond * (std + NEGLIGIBLE_ERROR * model.ensemble.change_stds())
    return Forecast(mean, std, noisy[..., is_category])


def _even_noise(ensemble: Ensemble, length: int) -> Tensor:
    """Draws noise [E, paths, H, ...] whose mean is 0 and whose std is 1 at each step, exactly."""
    generator, shape = torch_generator(0), (ensemble.size, NOISY_PATHS)
    noise = torch.stack([ensemble.noise(shape, generator) for _ in range(length)], dim=2)
    first, second = noise[..., : ensemble.num_noisy].chunk(2, dim=1)
    first /= first.square().mean((0, 1), keepdim=True).sqrt()
    second.copy_(-first)
    return noise


def band(
    model: LearnedModel, predicted: Forecast, residuals: Tensor, level: float
) -> tuple[Tensor, Tensor]:
    """Returns the lower and upper ends, [N, H, O], within which the share `level` of values lies.

    Args:
        model: What made the forecast.
        predicted: The forecast.
        residuals: By how many stds earlier forecasts missed at `STEPS_AHEAD`, [M, len(STEPS_AHEAD), O].
        level: Between 0 and 1.
    """
    widths = _widths(residuals.cpu().numpy(), level, predicted.mean.shape[1])
    half = predicted.std * torch.from_numpy(widths).to(predicted.std)
    low, high = predicted.mean - half, predicted.mean + half
    if (is_category := model.ensemble.is_category).any():
        paths, mean = predicted.classes.sort(0).values, predicted.mean[..., is_category]
        outside = int((1 - level) / 2 * len(paths))
        low[..., is_category] = paths[outside].minimum(mean)
        high[..., is_category] = paths[-1 - outside].maximum(mean)
    return low, high


def _widths(residuals: np.ndarray, level: float, length: int) -> np.ndarray:
    """Returns the half-widths in stds, [H, O]: the residuals' quantile, as in conformal prediction."""
    normal = torch.special.ndtri(torch.tensor([(1 + level) / 2], dtype=torch.float64)).item()
    width, table = np.full(residuals.shape[-1], 2 * normal), []
    for ahead, column in zip(STEPS_AHEAD, residuals.transpose(1, 0, 2), strict=True):
        known = column[column[:, 0] != UNKNOWN]
        # A few forecasts can show that a band is too narrow, but not that it is too wide.
        # No residuals narrow the members' own band: they may be of earlier fits, with wider stds.
        least = width if len(known) < MIN_RESIDUALS * ahead else normal
        if len(known) >= MIN_RESIDUALS:
            # Forecasts from neighbouring starts share most of their steps, and count as one.
            count = len(known) / min(ahead, MIN_RESIDUALS)
            # Past the highest level that so many residuals can show, the width grows as a normal's does.
            shown = min(level, count / (count + 1))
            growth = normal / torch.special.ndtri(torch.tensor((1 + shown) / 2)).item()
            width = np.quantile(known, min(1.0, shown * (count + 1) / count), axis=0) * growth
        table.append(width := np.maximum(width, least))
    steps, grid = np.log(np.arange(1, length + 1)), np.log(STEPS_AHEAD)
    return np.stack([np.interp(steps, grid, entry) for entry in np.transpose(table)], axis=1)


class Calibration(nn.Module):
    """Forecast residuals on the newest steps, each taken before the models were fitted to that step.

    Attributes:
        residuals: The errors of two full rounds of forecasts, oldest first; `UNKNOWN` past an episode.
        preview: The real values, the mean and the band over one such stretch, [4, steps, O].
        preview_length: How many of those steps are in use.
    """

    def __init__(self, obs_width: int) -> None:
        super().__init__()
        shape = (2 * MAX_STARTS, len(STEPS_AHEAD), obs_width)
        self.residuals = nn.Buffer(torch.full(shape, UNKNOWN))
        self.preview = nn.Buffer(torch.zeros(4, STEPS_AHEAD[-1], obs_width))
        self.preview_length = nn.Buffer(torch.tensor(0))

    @property
    def count(self) -> int:
        """The number of forecasts whose residuals are kept."""
        return int((self.residuals[:, 0, 0] != UNKNOWN).sum())

    def add(self, residuals: Tensor) -> None:
        """Appends new residuals, and drops the oldest if there is no room."""
        self.residuals.copy_(torch.cat([self.residuals, residuals])[len(residuals) :])
