"""Judges models by their forecasts over many steps, from real states and under the real actions."""

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.data.buffer import ReplayBuffer
from rllib_mbmpo.data.episodes import as_float
from rllib_mbmpo.model.ensemble import Ensemble
from rllib_mbmpo.model.rollout import open_loop, rollout

STEPS_AHEAD = (1, 3, 10, 30)
MAX_STARTS = 300
TRUSTS = (0.0, 0.5, 1.0)
NEGLIGIBLE_ERROR = 0.02  # As a share of the error of the forecast that nothing changes.


def evenly(rows: np.ndarray, most: int) -> np.ndarray:
    """Thins `rows` out to at most `most`."""
    return rows[np.linspace(0, len(rows) - 1, min(most, len(rows))).astype(int)]


@torch.no_grad()
def free_run(ensemble: Ensemble, buffer: ReplayBuffer, rows: np.ndarray, length: int) -> Tensor:
    """Returns each member's observations over `length` steps from each of `rows`, [E, N, H, O]."""
    window, actions = ensemble.window, as_float(buffer.data.action[buffer.ahead(rows, length)[0]])
    starts, exogenous = buffer.states(rows, window), buffer.exogenous(rows, length, window)
    return rollout(ensemble, starts, open_loop(actions), length, None, exogenous).next_obs


def forecast_errors(
    ensemble: Ensemble, buffer: ReplayBuffer, rows: np.ndarray, held_out_share: float = 0.0
) -> Tensor:
    """Returns the mean absolute error at each of `STEPS_AHEAD`, [horizons, O].

    Its unit is the error of the forecast that nothing changes. Where no episode goes that far, or the
    entry stands still, it is NaN. Given `held_out_share`, a forecast ends at its first training row.
    """
    rows, ahead = evenly(rows, MAX_STARTS), np.array(STEPS_AHEAD) - 1
    later, is_real = buffer.ahead(rows, STEPS_AHEAD[-1])
    if held_out_share:
        is_real &= buffer.held_out(later, held_out_share).cumprod(1) > 0
    later, is_real = later[:, ahead], is_real[:, ahead]
    predicted = ensemble.mean_obs(free_run(ensemble, buffer, rows, STEPS_AHEAD[-1]))[:, ahead]
    given = (buffer.data.next_obs[later], buffer.data.obs[rows, None], is_real[..., None])
    real, first, counts = (as_float(x).to(predicted) for x in given)
    ours, no_change = (
        (ensemble.difference(x, real).abs() * counts).sum(0) for x in (predicted, first)
    )
    return torch.where(
        no_change > 0, (ours / no_change).nan_to_num(1e3).clamp(1e-3, 1e3), torch.nan
    )


def forecast_error(ensemble: Ensemble, buffer: ReplayBuffer, rows: np.ndarray) -> float:
    """Returns the geometric mean of `forecast_errors` over the readings, 3 and 10 steps ahead.

    One step ahead, extrapolating a smooth curve beats understanding it. Far ahead, the actions of a
    closed loop give the disturbances away.
    """
    errors = forecast_errors(ensemble, buffer, rows)[:, ensemble.window.readings]
    return errors[1:-1].log().nanmean().exp().item()


def margin(count: int) -> float:
    """Returns by what factor two errors on `count` held-out steps must differ to be more than chance."""
    return float(1 + 1.3 / max(count, 1) ** 0.5)


def settle_trust(
    ensemble: Ensemble, buffer: ReplayBuffer, held_out: np.ndarray, share: float
) -> None:
    """Sets how much the networks add to the linear prior, by their forecasts of `held_out` rows.

    A forecast that ran on into training rows would credit the networks for the noise that they recall.
    """
    rows = np.sort(buffer.with_history(held_out, ensemble.window.length))
    if not (ensemble.prior and len(rows)):
        return
    tried = []
    for trust in TRUSTS:
        ensemble.prior.trust.fill_(trust)
        tried.append(forecast_errors(ensemble, buffer, rows, share)[:, ensemble.quantities])
    errors, trusts = torch.stack(tried), ensemble.prior.trust.new_tensor(TRUSTS)
    handicap = (trusts[:, None] > 0) * np.log(margin(len(rows))) / 2
    best = (errors.log().nanmean(1).nan_to_num() + handicap).argmin(0)
    ratio = errors[:, 0].gather(0, best[None])[0] / errors[0, 0]
    ensemble.prior.accept(trusts[best], ratio.nan_to_num(1.0).clamp(max=1))
