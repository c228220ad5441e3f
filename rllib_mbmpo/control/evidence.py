"""Evidence from real steps: each controller's reward, and the models' error in replays."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.special import stdtrit
from torch import Tensor

from rllib_mbmpo.control.limits import violated
from rllib_mbmpo.data.buffer import ReplayBuffer
from rllib_mbmpo.data.columns import Columns
from rllib_mbmpo.data.episodes import as_float
from rllib_mbmpo.data.ledger import IN_SERVICE, Monitor
from rllib_mbmpo.data.seeds import torch_generator
from rllib_mbmpo.model.forecasting import evenly
from rllib_mbmpo.model.learned_model import LearnedModel
from rllib_mbmpo.model.rollout import Act, closed_loop, open_loop
from rllib_mbmpo.nets.actions import ActionHead

BLOCK_STEPS = 100
REPLAYS = 64
# Feedback hides part of a model's error. But without it, no model can follow an unstable plant.
HIDDEN_BY_FEEDBACK = 3.0


def mean_interval(values: np.ndarray) -> list[float]:
    """Returns the mean of independent `values` and its 95% interval, which one value leaves open."""
    mean, count = float(values.mean()), len(values)
    if count < 2:
        return [mean, -np.inf, np.inf]
    half = float(stdtrit(count - 1, 0.975) * values.std(ddof=1) / count**0.5)
    return [mean, mean - half, mean + half]


Intervals = dict[str, list[float]]


def real_figures(
    buffer: ReplayBuffer, monitor: Monitor, obs: Columns, share: float | None
) -> tuple[Intervals, int]:
    """Sums up the stored steps since the last drift at a policy `share` of control; None means logs."""
    data, rows = buffer.data, rows_at(monitor, len(buffer), share)
    if not len(rows):
        return {}, 0
    ((before, _),) = buffer.behind(rows, 1)
    steps = {
        "reward": data.reward[rows],
        "violations": violated(obs, data.next_obs[rows]),
        "move": np.abs(data.action[rows] - data.action[before]).mean(1),
    }
    return {name: mean_interval(_blocks(values)) for name, values in steps.items()}, len(rows)


def real_gain(buffer: ReplayBuffer, monitor: Monitor) -> list[float] | None:
    """Returns the policy's real reward per step less the baseline's, and Welch's 95% interval.

    It compares like with like: the policy in service with a log, or else both as they were perturbed
    for learning. Without enough steps of such a pair, it is None.
    """
    rewards = buffer.data.reward
    pairs = (
        [_blocks(rewards[rows_at(monitor, len(buffer), share)]) for share in shares]
        for shares in ((IN_SERVICE, None), (1.0, 0.0))
    )
    if (samples := next((pair for pair in pairs if min(map(len, pair)) > 1), None)) is None:
        return None
    parts = np.array([blocks.var(ddof=1) / len(blocks) for blocks in samples]) + 1e-30
    freedom = parts.sum() ** 2 / (parts**2 / [len(blocks) - 1 for blocks in samples]).sum()
    gain, half = samples[0].mean() - samples[1].mean(), stdtrit(freedom, 0.975) * parts.sum() ** 0.5
    return [float(gain), float(gain - half), float(gain + half)]


def rows_at(monitor: Monitor, size: int, share: float | None) -> np.ndarray:
    """Returns the rows since the last drift in which the policy had `share`, of `size` in all."""
    stretches, since = monitor.shares, monitor.drift_row
    stops = [first for first, _ in stretches[1:]] + [size]
    pairs = zip(stretches, stops, strict=False)
    rows = [np.arange(max(first, since), stop) for (first, own), stop in pairs if own == share]
    return np.concatenate([np.zeros(0, dtype=int), *rows])


def _blocks(values: np.ndarray) -> np.ndarray:
    """Returns the means of runs of steps, which are long enough to count as independent."""
    runs = np.array_split(values, max(1, len(values) // BLOCK_STEPS))
    return np.array([run.mean() for run in runs if len(run)])


class ReplayErrors(NamedTuple):
    """How far replays of real actions stray from what really followed.

    The error that the members' own process noise explains is subtracted.

    Attributes:
        reward: The mean error of a step's reward.
        span: The steps of the longest replay.
    """

    reward: float
    span: int


@torch.no_grad()
def replay_errors(
    model: LearnedModel, buffer: ReplayBuffer, first_row: int, policy: Act, length: int, seed: int
) -> ReplayErrors:
    """Replays up to `length` steps from `first_row` on: as they were, and under the policy's feedback."""
    window, device = model.window, model.device
    rows = buffer.with_history(buffer.sound(np.arange(first_row, len(buffer))), window.length)
    rows = evenly(rows, REPLAYS)
    later, is_real = buffer.ahead(rows, length)
    is_real &= ~np.isin(later, buffer.spoilt_rows).cumsum(1).astype(bool)
    steps, states = buffer.data[later.ravel()], buffer.states(later.ravel(), window).to(device)
    parts = [as_float(x).to(device) for x in (steps.obs, steps.action, steps.next_obs)]
    earned = model.known.reward(*parts) if model.known.reward else as_float(steps.reward).to(device)
    states, taken, earned, usual = (
        x.unflatten(0, later.shape) for x in (states, parts[1], earned, policy(states))
    )
    exogenous, head = buffer.exogenous(rows, length, window), ActionHead(window.action).to(device)

    def corrected(state: Tensor, step: int) -> Tensor:
        own = closed_loop(policy)(state, step)
        change = own - usual[:, step]
        wanted = torch.where(head.is_category & (change != 0), own, taken[:, step] + change)
        return head.limited(wanted, None)

    noise = model.ensemble.noise((model.size, len(rows), length), torch_generator(seed))
    errors = []
    for act in (open_loop(taken), corrected):
        paths, noisy = (
            model.roll_out(states[:, 0], act, length, each, exogenous) for each in (None, noise)
        )
        counts = paths.valid & torch.from_numpy(is_real).to(device)
        residuals, spread = (
            (paths.rewards - x).abs().nan_to_num() for x in (earned, noisy.rewards)
        )
        chance = residuals[..., 0].median().maximum(spread[counts].mean())
        errors.append(float(residuals[counts].mean() - chance))
    reward = max(0.0, min(errors[0], HIDDEN_BY_FEEDBACK * errors[1]))
    return ReplayErrors(reward, int(is_real.sum(1).max()))
