"""Notices what the ensemble cannot learn from the state that it is given."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.core.settings import DynamicsSettings
from rllib_mbmpo.data.buffer import RealBuffer
from rllib_mbmpo.dynamics.ensemble import Ensemble
from rllib_mbmpo.dynamics.fitting import MAX_WORKING_ROWS, FitReport, gather
from rllib_mbmpo.nets.encoder import Encoder

MIN_HELD_OUT_ROWS = 15
MAX_ROWS = 3_000
TRIED_HISTORY = 4
BARELY = 0.85


def reward_is_unpredictable(report: FitReport) -> bool:
    """Says whether the reward is badly predicted, and not only because the whole model still is."""
    limit = np.clip(5 * np.mean(report.member_errors), 0.25, 0.7)
    return report.num_validation_rows >= MIN_HELD_OUT_ROWS and bool(report.reward_error > limit)


def unpredictable_entries(ensemble: Ensemble, buffer: RealBuffer, rows: np.ndarray) -> list[int]:
    """Returns the entries on which, at the held-out `rows`, the models barely beat a mean.

    That is the mean value, or the last value plus the mean change, whichever is better.
    """
    if len(rows) < MIN_HELD_OUT_ROWS:
        return []
    examples, data = gather(buffer, rows, ensemble), buffer.data[-MAX_WORKING_ROWS:]
    outputs = ensemble.outputs_of_all(examples.state, examples.action)
    predicted = ensemble.next_obs(outputs, examples.state).mean(0).cpu().numpy()
    steps = buffer.data[rows]
    guesses = (predicted, data.next_obs.mean(0), steps.obs + (data.next_obs - data.obs).mean(0))
    ours, *plain = (np.square(guess - steps.next_obs).mean(0) for guess in guesses)
    # An entry that seldom moves may have stood still in all of these rows.
    moves = (steps.next_obs != steps.obs).sum(0) >= MIN_HELD_OUT_ROWS / 2
    varies = np.minimum(*plain) > np.square(1e-3 * data.next_obs.std(0))
    moves[ensemble.window.exogenous] = False
    return np.flatnonzero(moves & varies & (ours > BARELY * np.minimum(*plain))).tolist()


def history_gain(ensemble: Ensemble, buffer: RealBuffer, settings: DynamicsSettings) -> float:
    """Returns how many times smaller a short history makes the error of some observation entry.

    The contender is only a linear fit on `TRIED_HISTORY` steps. It must beat both the ensemble and
    a linear fit without history, on held-out data, on an entry that the ensemble gets clearly wrong.
    """
    rows = np.arange(max(0, len(buffer) - MAX_ROWS), len(buffer))
    rows = rows[rows - buffer.first_rows(rows) >= TRIED_HISTORY - 1]
    device = ensemble.weights.device
    is_held_out = buffer.held_out(rows, settings.valid_split_ratio, settings.valid_block_length)
    held_out = torch.from_numpy(is_held_out).to(device)
    window = replace(ensemble.window, length=TRIED_HISTORY, with_last_action=False)
    encoder = Encoder(window.columns + window.action, window.successors).to(device)
    if held_out.sum() < MIN_HELD_OUT_ROWS or (~held_out).sum() < 3 * encoder.width:
        return 1.0

    examples = gather(buffer, rows, ensemble)
    targets = ensemble.observation_part(ensemble.targets(examples))
    outputs = ensemble.outputs_of_all(examples.state, examples.action)
    predicted = ensemble.observation_part(ensemble.expected(outputs)).mean(0)
    with_history = torch.cat([buffer.states(rows, window).to(device), examples.action], dim=-1)
    encoder.calibrate(with_history)

    def linear_error(features: Tensor) -> Tensor:
        x, y = torch.cat([features, torch.ones_like(features[:, :1])], 1).double(), targets.double()
        seen = x[~held_out]
        ridge = 1e-4 * torch.eye(x.shape[1], device=device)
        solution = torch.linalg.solve(seen.T @ seen + ridge, seen.T @ y[~held_out])
        return (x @ solution - y)[held_out].square().mean(0).float()

    without = torch.minimum(
        (predicted - targets)[held_out].square().mean(0),
        linear_error(ensemble.inputs(examples.state, examples.action)),
    )
    gains = without / linear_error(encoder(with_history)).clamp(min=1e-4)
    return torch.where(without > 0.05, gains, 1.0).max().item()
