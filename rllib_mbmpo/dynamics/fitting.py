"""Fits the ensemble to the real data, at a cost that does not grow with the data."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.core.settings import DynamicsSettings
from rllib_mbmpo.core.trajectories import as_float
from rllib_mbmpo.core.window import Window
from rllib_mbmpo.data.buffer import RealBuffer
from rllib_mbmpo.dynamics.ensemble import Ensemble, Examples
from rllib_mbmpo.nets.adam import Adam

MAX_WORKING_ROWS = 50_000
MAX_VALIDATION_ROWS = 2_000
TERMINAL_SHARE = 0.03


@dataclass(frozen=True)
class FitReport:
    """Errors are mean squares on standardised targets: 1 is no better than predicting the mean.

    Attributes:
        train_loss: The loss of the last step, per example and member.
        member_errors: Each member's error on the next observation, on held-out data.
        reward_error: The error of the members' mean reward, on held-out data.
        disagreement: Mean disagreement of neighbouring members on held-out data.
        usual_disagreement: Its 95th percentile.
        num_validation_rows: How many held-out rows these rest on; with 0, training rows stand in.
    """

    train_loss: float
    member_errors: list[float]
    reward_error: float
    disagreement: float
    usual_disagreement: float
    num_validation_rows: int


def split_rows(
    buffer: RealBuffer, ratio: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Picks the training and validation rows of one fit.

    A small buffer is used whole. From a large one each fit draws afresh, so all of it stays in use.
    Terminal steps are repeated until they are `TERMINAL_SHARE` of the training rows: otherwise a
    goal that was reached once would be lost among thousands of ordinary steps.
    """
    size = len(buffer)
    rows = (
        np.arange(size) if size <= MAX_WORKING_ROWS else rng.integers(size, size=MAX_WORKING_ROWS)
    )
    held_out = buffer.held_out(rows, ratio)
    train = rows[~held_out]
    missing = int(TERMINAL_SHARE * len(train)) - int(buffer.data.terminated[train].sum())
    if len(buffer.terminal_rows) and missing > 0:
        train = np.concatenate([train, rng.choice(buffer.terminal_rows, missing)])
    return train, rng.permutation(rows[held_out])[:MAX_VALIDATION_ROWS]


def gather(buffer: RealBuffer, rows: np.ndarray, window: Window, device: torch.device) -> Examples:
    """Reads `rows` as tensors on `device`."""
    steps = buffer.data[rows]
    values = map(as_float, (steps.action, steps.reward, steps.next_obs))
    tensors = (buffer.states(rows, window), *values, torch.from_numpy(steps.terminated))
    return Examples(*(tensor.to(device) for tensor in tensors))


def fit(
    ensemble: Ensemble,
    optimiser: Adam,
    buffer: RealBuffer,
    settings: DynamicsSettings,
    rng: np.random.Generator,
) -> FitReport:
    """Continues training every member from its present weights, each on its own batches."""
    device = ensemble.weights.device
    train_rows, validation_rows = split_rows(buffer, settings.valid_split_ratio, rng)
    train = gather(buffer, train_rows, ensemble.window, device)
    ensemble.calibrate(train)
    inputs, targets = ensemble.inputs(train.state, train.action), ensemble.targets(train)

    batch_size = min(settings.batch_size, len(train_rows))
    steps_per_epoch = math.ceil(len(train_rows) / batch_size)
    steps = min(settings.train_steps, settings.train_epochs * steps_per_epoch)
    shape = (ensemble.size, batch_size, -1)
    for step in range(steps):
        picks = torch.from_numpy(rng.integers(len(train_rows), size=shape[0] * shape[1])).to(device)
        outputs = ensemble.network(ensemble.members(), inputs.index_select(0, picks).view(shape))
        loss = ensemble.loss(outputs, targets.index_select(0, picks).view(shape)) / batch_size
        (gradient,) = torch.autograd.grad(loss, ensemble.weights)
        lr = settings.lr * min((step + 1) / 10, 1.0) * (1.01 - step / steps)
        optimiser.step(ensemble.weights, gradient, lr, settings.weight_decay)

    checked = validation_rows if len(validation_rows) else train_rows[:MAX_VALIDATION_ROWS]
    examples = gather(buffer, checked, ensemble.window, device)
    return _report(ensemble, examples, loss.item() / ensemble.size, len(validation_rows))


@torch.no_grad()
def outputs_of_all(ensemble: Ensemble, state: Tensor, action: Tensor) -> Tensor:
    """Gives every member the same `state` [N, S] and `action` [N, A]; returns [E, N, D]."""
    inputs = ensemble.inputs(state, action).expand(ensemble.size, -1, -1)
    return ensemble.network(ensemble.members(), inputs)


def _report(ensemble: Ensemble, examples: Examples, loss: float, held_out: int) -> FitReport:
    outputs = outputs_of_all(ensemble, examples.state, examples.action)
    errors = ensemble.expected(outputs) - ensemble.targets(examples)
    disagreement = ensemble.disagreement(outputs, outputs.roll(1, 0))
    return FitReport(
        train_loss=loss,
        member_errors=ensemble.observation_part(errors).square().mean((1, 2)).tolist(),
        reward_error=errors[..., ensemble.num_quantities].mean(0).square().mean().item(),
        disagreement=disagreement.mean().item(),
        usual_disagreement=disagreement.quantile(0.95).item(),
        num_validation_rows=held_out,
    )
