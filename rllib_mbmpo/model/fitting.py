"""Fits the ensemble to the real data, at a cost that does not grow with the data."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.config.settings import DynamicsSettings
from rllib_mbmpo.data.buffer import ReplayBuffer
from rllib_mbmpo.data.episodes import as_float
from rllib_mbmpo.data.seeds import torch_generator
from rllib_mbmpo.model.descent import FitJob, Learners, TrainingSet
from rllib_mbmpo.model.ensemble import Ensemble, Examples
from rllib_mbmpo.model.forecasting import settle_trust
from rllib_mbmpo.model.loss import ModelLoss, model_loss
from rllib_mbmpo.model.regression import MAX_ROWS
from rllib_mbmpo.model.rewards import rare_rewards, reward_bounds, terminal_jumps
from rllib_mbmpo.nets.compiling import STEPS_TO_COMPILE
from rllib_mbmpo.nets.optimisers import LIGHT_DECAY, Adam

MAX_WORKING_ROWS = 50_000
RARE_SHARE, MOST_REPEATS = 0.04, 10
STALE_SHARE = 0.1
CLEAN_DECAY, NOISE_DECAY = 0.3, 3_000
LEFT_OUT_SHARE = 0.1  # Each member skips another such part of the data, so that they differ.
GOOD, POOR = 0.04, 0.12  # Held-out disagreements, in standard deviations of a step's change.


@dataclass(frozen=True)
class FitReport:
    """Errors are mean squares on standardised targets: 1 is no better than predicting the mean.

    Attributes:
        train_loss: The loss of the last step, per example and member.
        member_errors: Each member's error on the next observation, on held-out data.
        reward_error: The error of the learned reward, on held-out data.
        disagreement: Mean disagreement of neighbouring members on held-out data.
        usual_disagreement: The 95th percentile of that disagreement.
        divergence: The median gap between their predictions, in standard deviations of the observation.
        noise: Each reading's median squared error, averaged. A median leaves out contacts and surprises.
        num_validation_rows: How many held-out rows these rest on; with 0, training rows stand in.
    """

    train_loss: float
    member_errors: list[float]
    reward_error: float
    disagreement: float
    usual_disagreement: float
    divergence: float
    noise: float
    num_validation_rows: int

    @property
    def doubt(self) -> float:
        """Rises from 0 to 1 as the disagreement goes from `GOOD` to `POOR`."""
        return float(np.interp(self.disagreement, (GOOD, POOR), (0, 1)))

    @property
    def has_diverged(self) -> bool:
        """Whether the loss or a prediction has left all bounds."""
        return not (
            self.train_loss < 1e4 and math.isfinite(sum(self.member_errors) + self.disagreement)
        )


def split_rows(
    buffer: ReplayBuffer, ratio: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Picks the training and validation rows of one fit.

    A small buffer is used whole. From a large one each fit draws afresh, so all of it stays in use.
    """
    rows = np.arange(len(buffer))
    rows = buffer.sound(
        rows if len(rows) <= MAX_WORKING_ROWS else rng.choice(rows, MAX_WORKING_ROWS)
    )
    held_out = buffer.held_out(rows, ratio)
    return rows[~held_out], rng.permutation(rows[held_out])[:MAX_ROWS]


def with_rare_steps(buffer: ReplayBuffer, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Repeats terminal steps, and those with a rare reward, until each kind is `RARE_SHARE` of `rows`.

    Otherwise a goal that was reached once would be lost among thousands of ordinary steps.
    """
    terminated, wanted = buffer.data.terminated[rows], int(RARE_SHARE * len(rows))
    rewarded = rows[rare_rewards(buffer.data.reward[rows]) & ~terminated]
    kinds = [(rewarded, min(wanted - len(rewarded), MOST_REPEATS * len(rewarded)))]
    kinds += [(buffer.terminal_rows, wanted - int(terminated.sum()))]
    repeats = [rng.choice(own, count) for own, count in kinds if len(own) and count > 0]
    return np.concatenate([rows, *repeats])


def gather(buffer: ReplayBuffer, rows: np.ndarray, ensemble: Ensemble) -> Examples:
    """Reads `rows` as tensors on the ensemble's device, with the states that it works on."""
    steps = buffer.completed(rows, ensemble.window)
    states = buffer.states(rows, ensemble.window).to(ensemble.weights.device)
    values = map(as_float, (steps.action, ensemble.learned_rewards(steps), steps.next_obs))
    tensors = (*values, torch.from_numpy(steps.terminated))
    return Examples(states, *(tensor.to(states.device) for tensor in tensors))


def calibrate(ensemble: Ensemble, buffer: ReplayBuffer, rows: np.ndarray) -> Examples:
    """Fits the ensemble's scaling and its linear prior to `rows`, and returns those steps."""
    examples = gather(buffer, rows, ensemble)
    is_whole = torch.from_numpy(np.isin(rows, buffer.with_history(rows, ensemble.window.length)))
    ensemble.calibrate(examples, is_whole.to(examples.state.device))
    return examples


def _balanced(buffer: ReplayBuffer, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Repeats the rows of units that have few, towards the mean count."""
    _, places, counts = np.unique(buffer.regimes_of(rows), return_inverse=True, return_counts=True)
    repeats = np.clip(counts.mean() / counts, 1, MOST_REPEATS)[places]
    return rows.repeat((repeats + rng.random(len(rows))).astype(int))


def _favouring_fresh(rows: np.ndarray, stale_rows: int, rng: np.random.Generator) -> np.ndarray:
    """Repeats the rows from `stale_rows` on, until the earlier ones are `STALE_SHARE` of all."""
    fresh = rows[rows >= stale_rows]
    count = min(MAX_WORKING_ROWS, round((len(rows) - len(fresh)) / STALE_SHARE)) - len(rows)
    return np.append(rows, rng.choice(fresh, count)) if len(fresh) and count > 0 else rows


def _batches(
    buffer: ReplayBuffer, rows: np.ndarray, shape: tuple[int, int, int], rng: np.random.Generator
) -> np.ndarray:
    """Draws positions in `rows` for all batches; `shape` is (members, steps, batch size)."""
    share = LEFT_OUT_SHARE if shape[0] > 1 else 0.0
    pools = [np.flatnonzero(~buffer.left_out(rows, share, member)) for member in range(shape[0])]
    return np.stack([rng.choice(pool if len(pool) else len(rows), shape[1:]) for pool in pools])


def fit(
    ensemble: Ensemble,
    optimiser: Adam,
    buffer: ReplayBuffer,
    settings: DynamicsSettings,
    rng: np.random.Generator,
    stale_rows: int = 0,
    noise: float = 0.0,
    learners: Learners | None = None,
    codes: Tensor | None = None,
    loss: ModelLoss = model_loss,
    is_compiled: bool | None = False,
) -> FitReport:
    """Continues training every member from its present weights, each on its own batches.

    The first `stale_rows`, if the plant changed after them, make up little of those batches. A
    fleet's `codes` are learned too, in place. `noise` is the last fit's `FitReport.noise`, and
    `is_compiled` the setting `torch_compile_learner`.
    """
    device = ensemble.weights.device
    plain_rows, validation_rows = split_rows(buffer, settings.valid_split_ratio, rng)
    plain_rows = _favouring_fresh(plain_rows, stale_rows, rng)
    if (validation_rows >= stale_rows).any():
        validation_rows = validation_rows[validation_rows >= stale_rows]
    if codes is not None:
        plain_rows = _balanced(buffer, plain_rows, rng)
    train_rows, recent = with_rare_steps(buffer, plain_rows, rng), buffer.data[-MAX_WORKING_ROWS:]
    ensemble.reward_bounds, ensemble.final_reward = reward_bounds(recent), None
    if terminal_jumps(recent).any():
        ensemble.final_reward = float(np.median(recent.reward[~recent.terminated]))
    train = calibrate(ensemble, buffer, train_rows)
    inputs, targets = ensemble.inputs(train.state, train.action), ensemble.targets(train)

    batch_size = min(settings.batch_size, len(train_rows))
    steps_per_epoch = math.ceil(len(train_rows) / batch_size)
    steps = min(settings.train_steps, settings.train_epochs * steps_per_epoch)
    regimes, unknown = (
        torch.from_numpy(column).to(device)
        for column in (buffer.regimes_of(train_rows), buffer.data[train_rows].is_unfinished)
    )
    data = TrainingSet(inputs, targets, regimes, unknown if unknown.any() else None)
    picks = _batches(buffer, train_rows, (ensemble.size, steps, batch_size), rng)
    batches = torch.from_numpy(picks).to(device)
    may_replay = is_compiled is True
    if is_compiled is None:
        is_compiled = int(optimiser.steps) + steps >= STEPS_TO_COMPILE
    # While the data is smaller than a batch, each fit has a new shape and would compile again.
    is_compiled = is_compiled and batch_size == settings.batch_size
    # Members memorise the steps that they see often. Few, noisy steps need more decay, as in ridge.
    epochs = steps * batch_size / len(train_rows)
    decay = min(LIGHT_DECAY * epochs, max(CLEAN_DECAY, NOISE_DECAY * noise / len(train_rows)))
    how = (loss, settings.lr, decay, is_compiled, may_replay, codes)
    last_loss = FitJob(ensemble, ensemble.weights, optimiser, data, batches, *how).run_on(learners)
    if ensemble.outcomes:
        whole_steps = (inputs, ensemble.window.latest(train.state), train.next_obs)
        generator = torch_generator(int(rng.integers(2**31)))
        outcomes = ensemble.outcome_part(targets)
        ensemble.outcomes.fit(whole_steps, outcomes, steps, generator, may_replay)
    if codes is not None:
        buffer = replace(buffer, codes=codes.cpu())
    settle_trust(ensemble, buffer, validation_rows, settings.valid_split_ratio)
    if ensemble.can_terminate:  # The repeats have raised the odds of a termination by this factor.
        repeated, plain = (buffer.data.terminated[x].mean() for x in (train_rows, plain_rows))
        factor = max(1.0, repeated / max(plain, 1 / len(buffer)))
        ensemble.termination_scale.copy_(torch.tensor([1.0, -math.log(factor)]))

    checked = validation_rows if len(validation_rows) else train_rows[:MAX_ROWS]
    examples = gather(buffer, buffer.with_history(checked, ensemble.window.length), ensemble)
    return _report(ensemble, examples, last_loss.item() / ensemble.size, len(validation_rows))


def _report(ensemble: Ensemble, examples: Examples, loss: float, held_out: int) -> FitReport:
    outputs = ensemble.outputs_of_all(examples.state, examples.action)
    targets = ensemble.targets(examples)
    errors = ensemble.expected(outputs) - targets
    disagreement = ensemble.disagreement(outputs, outputs.roll(1, 0))
    predicted = ensemble.next_obs(outputs, examples.state)
    gaps = ensemble.difference(predicted, predicted.roll(1, 0)) / ensemble.obs_stds()
    residuals = ensemble.difference(examples.next_obs, ensemble.mean_obs(predicted)).abs()
    ensemble.usual_errors.copy_(residuals.nan_to_num().quantile(0.9, dim=0))
    medians = (residuals.median(0).values / ensemble.change_stds())[ensemble.window.readings]
    outcome = ensemble.outcome(outputs.mean(0), examples.state, examples.action, examples.next_obs)
    reward = outcome[:, 0] * (ensemble.target_std[-1] > 0)
    return FitReport(
        train_loss=loss,
        member_errors=ensemble.observation_part(errors).square().mean((1, 2)).tolist(),
        reward_error=(reward - targets[:, ensemble.num_quantities]).square().mean().item(),
        disagreement=disagreement.mean().item(),
        usual_disagreement=disagreement.quantile(0.95).item(),
        divergence=gaps.square().mean(-1).sqrt().median().item(),
        noise=medians.nan_to_num(0, 0).clamp(max=1).square().mean().nan_to_num().item(),
        num_validation_rows=held_out,
    )
