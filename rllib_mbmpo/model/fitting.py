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
from rllib_mbmpo.model.descent import FitJob, Learners, SingleSteps, TrainingSet
from rllib_mbmpo.model.ensemble import Ensemble, Examples
from rllib_mbmpo.model.filtering import estimates, sensor_gain
from rllib_mbmpo.model.loss import ModelLoss, model_loss
from rllib_mbmpo.model.rewards import rare_rewards, reward_bounds, sparsity
from rllib_mbmpo.model.stretches import STRETCH_STEPS, Stretches
from rllib_mbmpo.model.terminations import jumps, platt_scaling
from rllib_mbmpo.nets.optimisers import Adam

MAX_WORKING_ROWS = 50_000
MAX_VALIDATION_ROWS = 2_000
TERMINAL_SHARE = 0.03
STALE_SHARE = 0.1
CALIBRATED_ROWS = 3_000
RARE_REWARD_SHARE, MOST_REPEATS = 0.05, 10
SCORED_ROWS, MOST_HARDNESS = 10_000, 20.0  # The latter in mean errors.
HARD_ROWS = 0.5  # For each training row, at most.
NOISE_DECAY = 10.0
EXAMPLES_PER_STRETCH = 4


@dataclass(frozen=True)
class FitReport:
    """Errors are mean squares on standardised targets: 1 is no better than predicting the mean.

    Attributes:
        train_loss: The loss of the last step, per example and member.
        member_errors: Each member's error on the next observation, on held-out data.
        reward_error: The error of the learned reward, on held-out data.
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
    buffer: ReplayBuffer, ratio: float, rng: np.random.Generator, block: int = 1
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
    rows = buffer.sound(rows)
    held_out = buffer.held_out(rows, ratio, block)
    train = rows[~held_out]
    rare = train[rare_rewards(buffer.data.reward[train]) & ~buffer.data.terminated[train]]
    if len(rare) and (wanted := int(RARE_REWARD_SHARE * len(train)) - len(rare)) > 0:
        train = np.concatenate([train, rng.choice(rare, min(wanted, MOST_REPEATS * len(rare)))])
    missing = int(TERMINAL_SHARE * len(train)) - int(buffer.data.terminated[train].sum())
    if len(buffer.terminal_rows) and missing > 0:
        train = np.concatenate([train, rng.choice(buffer.terminal_rows, missing)])
    return train, rng.permutation(rows[held_out])[:MAX_VALIDATION_ROWS]


def gather(buffer: ReplayBuffer, rows: np.ndarray, ensemble: Ensemble) -> Examples:
    """Reads `rows` as tensors on the ensemble's device, with the states that it works on."""
    steps = buffer.completed(rows, ensemble.window)
    states = estimates(ensemble, buffer, rows, ensemble.gain)
    values = map(as_float, (steps.action, ensemble.learned_rewards(steps), steps.next_obs))
    tensors = (*values, torch.from_numpy(steps.terminated))
    return Examples(states, *(tensor.to(states.device) for tensor in tensors))


def hard_rows(
    ensemble: Ensemble, buffer: ReplayBuffer, rows: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Draws `count` of `rows`, in proportion to the members' error on the next observation.

    Their loss is all but the absolute error, which lets them pass over a rare event such as a contact.
    """
    rows = rng.permutation(rows)[:SCORED_ROWS]
    misses = ensemble.observation_part(_misses(ensemble, gather(buffer, rows, ensemble)))
    errors = misses.square().mean((0, 2)).sqrt().double().cpu().numpy() + 1e-12
    errors = np.minimum(errors, MOST_HARDNESS * errors.mean())
    return rng.choice(rows, count, p=errors / errors.sum())


def _balanced(buffer: ReplayBuffer, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Repeats the rows of units that have few, towards the mean count."""
    _, places, counts = np.unique(buffer.regimes_of(rows), return_inverse=True, return_counts=True)
    repeats = np.clip(counts.mean() / counts, 1, MOST_REPEATS)[places]
    return rows.repeat((repeats + rng.random(len(rows))).astype(int))


def _batches(
    buffer: ReplayBuffer,
    rows: np.ndarray,
    shape: tuple[int, int, int],
    settings: DynamicsSettings,
    rng: np.random.Generator,
) -> np.ndarray:
    """Draws positions in `rows` for all batches; `shape` is (members, steps, batch size)."""
    members = shape[0]
    share, block = settings.leave_out_share * (members > 1), settings.valid_block_length
    pools = [
        np.flatnonzero(~buffer.left_out(rows, share, block, member)) for member in range(members)
    ]
    return np.stack([rng.choice(pool if len(pool) else len(rows), shape[1:]) for pool in pools])


def fit(
    ensemble: Ensemble,
    optimiser: Adam,
    buffer: ReplayBuffer,
    settings: DynamicsSettings,
    rng: np.random.Generator,
    stale_rows: int = 0,
    learners: Learners | None = None,
    codes: Tensor | None = None,
    loss: ModelLoss = model_loss,
) -> FitReport:
    """Continues training every member from its present weights, each on its own batches.

    The first `stale_rows`, if the plant changed after them, make up little of those batches. A
    fleet's `codes` are learned too, in place.
    """
    device = ensemble.weights.device
    block = settings.valid_block_length
    train_rows, validation_rows = split_rows(buffer, settings.valid_split_ratio, rng, block)
    plain_rows = np.unique(np.append(train_rows, validation_rows))
    if stale_rows and len(since := train_rows[train_rows >= stale_rows]):
        count = min(MAX_WORKING_ROWS, round((len(train_rows) - len(since)) / STALE_SHARE))
        train_rows = np.concatenate(
            [train_rows, rng.choice(since, max(0, count - len(train_rows)))]
        )
        is_fresh = validation_rows >= stale_rows
        validation_rows = validation_rows[is_fresh] if is_fresh.any() else validation_rows
    if codes is not None:
        train_rows = _balanced(buffer, train_rows, rng)
    recent = buffer.data[-MAX_WORKING_ROWS:]
    # What leads to a rare reward is rare too.
    if optimiser.steps > 0 and (
        count := int(HARD_ROWS * sparsity(recent.reward) * len(train_rows))
    ):
        train_rows = np.append(train_rows, hard_rows(ensemble, buffer, train_rows, count, rng))
    ensemble.reward_bounds, ensemble.final_reward = reward_bounds(recent), None
    if settings.separate_endings and jumps(recent).any():
        ensemble.final_reward = float(np.median(recent.reward[~recent.terminated]))
    ensemble.gain.fill_(1.0)  # The scaling is taken from the readings themselves.
    train = gather(buffer, train_rows, ensemble)
    if settings.filter_noise:
        ensemble.gain.copy_(sensor_gain(ensemble.window, buffer))
    noisy_share = ensemble.gain.lt(1).float().mean().item()
    is_whole = buffer.positions(train_rows) >= ensemble.window.length - 1
    ensemble.calibrate(train, torch.from_numpy(is_whole | (is_whole.mean() < 0.5)).to(device))
    inputs, targets = ensemble.inputs(train.state, train.action), ensemble.targets(train)

    batch_size = min(settings.batch_size, len(train_rows))
    steps_per_epoch = math.ceil(len(train_rows) / batch_size)
    steps = min(settings.train_steps, settings.train_epochs * steps_per_epoch)
    length = STRETCH_STEPS if noisy_share or ensemble.window.length > 1 else 1
    if length > 1 or codes is not None:
        batch_size = math.ceil(batch_size / min(length, EXAMPLES_PER_STRETCH))
        data: TrainingSet = Stretches.of(buffer, train_rows, settings, ensemble, length)
    else:
        unknown = torch.from_numpy(buffer.data[train_rows].is_unfinished).to(device)
        data = SingleSteps(inputs, targets, unknown if unknown.any() else None)
    # The noisier and the fewer the readings, the less each of them may move the weights.
    decay = settings.weight_decay + NOISE_DECAY * noisy_share / math.sqrt(len(buffer))
    picks = _batches(buffer, train_rows, (ensemble.size, steps, batch_size), settings, rng)
    batches = torch.from_numpy(picks).to(device)
    job = FitJob(
        ensemble, ensemble.weights, optimiser, data, batches, loss, settings.lr, decay, codes
    )
    last_loss = job.run_on(learners)
    if ensemble.outcomes:
        whole_steps = (inputs, ensemble.window.latest(train.state), train.next_obs)
        generator = torch_generator(int(rng.integers(2**31)))
        ensemble.outcomes.fit(whole_steps, ensemble.outcome_part(targets), steps, generator)
    if codes is not None:
        buffer = replace(buffer, codes=codes.cpu())
    if ensemble.can_terminate and ensemble.num_noisy:
        calibrate_terminations(ensemble, buffer, plain_rows[plain_rows >= stale_rows])

    checked = validation_rows if len(validation_rows) else train_rows[:MAX_VALIDATION_ROWS]
    examples = gather(buffer, checked, ensemble)
    return _report(ensemble, examples, last_loss.item() / ensemble.size, len(validation_rows))


def calibrate_terminations(ensemble: Ensemble, buffer: ReplayBuffer, rows: np.ndarray) -> None:
    """Makes the chance of a termination right on `rows`, among which none is repeated."""
    ended = buffer.data.terminated[rows]
    others = rows[~ended]
    thinning = math.ceil(len(others) / CALIBRATED_ROWS) or 1
    rows = np.append(rows[ended][-CALIBRATED_ROWS:], others[::thinning])
    examples = gather(buffer, rows, ensemble)
    outputs = ensemble.outputs_of_all(examples.state, examples.action)
    logits = ensemble.outcome(outputs, examples.state, examples.action, examples.next_obs)[..., 1]
    counts = torch.where(examples.terminated, max(1, ended.sum() / CALIBRATED_ROWS), thinning)
    ensemble.termination_scale.copy_(platt_scaling(logits, examples.terminated, counts))


def member_errors(ensemble: Ensemble, examples: Examples) -> Tensor:
    """Returns each member's mean square error on each standardised target, [E, targets]."""
    return _misses(ensemble, examples).square().mean(1)


def _misses(ensemble: Ensemble, examples: Examples) -> Tensor:
    outputs = ensemble.outputs_of_all(examples.state, examples.action)
    return ensemble.expected(outputs) - ensemble.targets(examples)


def _report(ensemble: Ensemble, examples: Examples, loss: float, held_out: int) -> FitReport:
    outputs = ensemble.outputs_of_all(examples.state, examples.action)
    targets = ensemble.targets(examples)
    errors = ensemble.expected(outputs) - targets
    disagreement = ensemble.disagreement(outputs, outputs.roll(1, 0))
    reached = ensemble.mean_obs(ensemble.next_obs(outputs, examples.state))
    misses = ensemble.difference(examples.next_obs, reached).abs()
    ensemble.usual_errors.copy_(misses.nan_to_num().quantile(0.9, dim=0))
    outcome = ensemble.outcome(outputs.mean(0), examples.state, examples.action, examples.next_obs)
    reward_errors = (
        outcome[:, 0] * (ensemble.target_std[-1] > 0) - targets[:, ensemble.num_quantities]
    )
    return FitReport(
        train_loss=loss,
        member_errors=ensemble.observation_part(errors).square().mean((1, 2)).tolist(),
        reward_error=reward_errors.square().mean().item(),
        disagreement=disagreement.mean().item(),
        usual_disagreement=disagreement.quantile(0.95).item(),
        num_validation_rows=held_out,
    )
