"""Says whether the policy is better than the baseline, or that the data cannot tell."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.data.episodes import as_float
from rllib_mbmpo.data.ledger import IN_SERVICE
from rllib_mbmpo.data.progress import Comparison
from rllib_mbmpo.data.seeds import Purpose, derive_seed, torch_generator
from rllib_mbmpo.model.learned_model import Act, LearnedModel
from rllib_mbmpo.model.learner import ModelLearner
from rllib_mbmpo.nets.actions import ActionHead
from rllib_mbmpo.plant.baseline import Baseline
from rllib_mbmpo.plant.evidence import Misses, mean_interval, real_figures, real_gain, replay_misses
from rllib_mbmpo.plant.limits import excess, move_sizes, violated

STARTS, LONGEST = 32, 100
SETTLING_STEPS = 200
LEAST_VARIATION = 0.02  # Of an action's range.
LEAST_SETTINGS = 5  # Of an exogenous entry, one after the other.
NOVEL, MOST_NOVEL_SHARE = 1.0, 0.2
LEAST_TRIED, UNTRIED = 200, "the models favour the policy, but it has hardly acted on the plant yet"
BETTER, WORSE, UNCLEAR = "better", "worse", "unclear"


class Figures(NamedTuple):
    """Of imagined runs, by member and start, [E, N]. Each is a mean over all steps of the span.

    Attributes:
        reward: The env's; 0 after a termination.
        gain: The same as the policy learns from it, less any cost of moves.
        violations: Whether a limit is broken.
        risk: Whether one would be if the models' error is added, though it was not at the start.
        move: The size of the action's change.
        novel: Whether the step lies far outside the data.
        alive: Whether the episode has not yet terminated.
    """

    reward: np.ndarray
    gain: np.ndarray
    violations: np.ndarray
    risk: np.ndarray
    move: np.ndarray
    novel: np.ndarray
    alive: np.ndarray


def compare(
    learner: ModelLearner, model: LearnedModel, policy: Act, in_service: Act, horizon: int
) -> Comparison:
    """Runs both controllers in every member, from the same real states and with the same noise.

    `in_service` is the `policy` with its memory, at an episode's start.
    """
    seed = derive_seed(learner.seed, Purpose.COMPARE, learner.fit_state.fits)
    buffer, window, device = learner.buffer, learner.window, learner.device
    model, length, size = replace(model, shaping=None), min(horizon, LONGEST), model.size
    rows = buffer.draw_starts(STARTS, 1.0, 0.25, np.random.default_rng(seed))
    starts = buffer.states(rows, window).to(device)
    outside = buffer.outside(rows, length, window).expand(size, -1, -1, -1).to(device)
    noise = model.noise((size, STARTS, length), torch_generator(seed)).to(device)
    misses = replay_misses(learner, model, policy, length)
    margins = as_float(misses.obs[window.limited]).to(device)

    def run(act: Act) -> Figures:
        each = starts.expand(size, -1, -1)
        return _figures(
            model, act, each, noise, outside, margins, learner.settings.action_change_cost
        )

    def run_copies(baselines: list[Baseline]) -> Figures:
        return run(_acting(learner, [one.copy() for _ in range(size) for one in baselines]))

    # It may be reset with each episode, or have run for months. The policy must beat either.
    fresh = run_copies([_replayed(learner, row) for row in rows])
    settled = run_copies(_settled(learner, model, starts))
    theirs = Figures._make(np.where(fresh.gain.mean(0) > settled.gain.mean(0), fresh, settled))
    ours = run(in_service)
    gains = ours.gain - theirs.gain
    intervals = [mean_interval(member) for member in gains]
    low, high = min(i[1] for i in intervals), max(i[2] for i in intervals)
    verdict, reason = _verdict(learner, ours, theirs, low, high)
    if verdict == BETTER and (doubt := _doubt(learner, ours, theirs, low, misses, length)):
        verdict, reason = UNCLEAR, doubt
    shown = (
        {
            name: mean_interval(getattr(each, name).mean(0))
            for name in ("reward", "violations", "move")
        }
        for each in (ours, theirs)
    )
    return Comparison(
        verdict,
        reason,
        [float(gains.mean()), low, high],
        next(shown),
        next(shown),
        length,
        real_gain(learner),
    )


def _acting(learner: ModelLearner, baselines: list[Baseline]) -> Act:
    window, head = learner.window, ActionHead(learner.window.action).to(learner.device)

    def act(state: Tensor) -> Tensor:
        seen = window.latest(state).cpu().numpy()
        wanted = np.array([baseline(obs) for baseline, obs in zip(baselines, seen, strict=True)])
        return head.limited(as_float(wanted).to(state.device), window.last_action(state))

    return act


def _replayed(learner: ModelLearner, row: int) -> Baseline:
    """Returns a baseline that has seen the real steps of the episode before `row`."""
    baseline, dataset = Baseline.imagined(learner), learner.ledger.dataset
    for obs in dataset.rows.steps.obs[dataset.episode_until(row, SETTLING_STEPS + 1)[:-1]]:
        baseline(obs)
    return baseline


def _settled(learner: ModelLearner, model: LearnedModel, starts: Tensor) -> list[Baseline]:
    """Returns a baseline for each of `starts` [N, S], whose integral has had time to fill there."""
    baselines = [Baseline.imagined(learner) for _ in starts]
    act, members = _acting(learner, baselines), torch.arange(len(starts), device=starts.device)
    model.walk(
        members % model.size, starts[:, None], lambda s, _: act(s[:, 0])[:, None], SETTLING_STEPS
    )
    return baselines


def _figures(
    model: LearnedModel,
    act: Act,
    starts: Tensor,
    noise: Tensor,
    outside: Tensor,
    margins: Tensor,
    move_cost: float,
) -> Figures:
    window, size = model.window, model.size
    paths = model.roll_out(
        torch.arange(size, device=model.device),
        starts,
        lambda state, _: act(state.flatten(0, 1)).unflatten(0, (size, -1)),
        noise.shape[2],
        noise,
        outside=outside,
    )
    states, actions, valid = paths.states[:, :, :-1], paths.actions, paths.valid
    gains = model.episode_gains(paths.rewards, paths.terminated)
    if move_cost:
        gains = gains - move_cost * move_sizes(window, states, actions)
    reached = window.latest(paths.states[:, :, 1:])
    is_near = excess(model.ensemble, window.latest(paths.states)) > -margins
    per_step = (
        paths.rewards,
        gains,
        torch.from_numpy(violated(window.obs, reached.cpu().numpy())).to(valid.device),
        (is_near[:, :, 1:] & ~is_near[:, :, :1]).any(-1),
        torch.cat([0 * actions[:, :, :1], actions.diff(dim=2)], dim=2).abs().mean(-1),
        model.ensemble.novelty(states, actions) > NOVEL,
        valid,
    )
    return Figures._make((values * valid).double().mean(-1).cpu().numpy() for values in per_step)


def _verdict(
    learner: ModelLearner, ours: Figures, theirs: Figures, low: float, high: float
) -> tuple[str, str]:
    data = learner.buffer.data
    for name, column, values in zip(
        learner.action.names, learner.action.columns, data.action.T, strict=True
    ):
        if values.std() <= LEAST_VARIATION * (column.high - column.low) * column.bounded:
            return UNCLEAR, f"{name} hardly moves in the data, so its effect is not known"
    for index in learner.window.exogenous:
        if (count := 1 + np.count_nonzero(np.diff(data.obs[:, index]))) < LEAST_SETTINGS:
            return UNCLEAR, f"{learner.obs.names[index]} takes only {count} value(s) in the data"
    if (ours.violations.mean(1) > theirs.violations.mean(1)).any():
        return WORSE, "in some member it breaks a limit more often"
    if high < 0:
        return WORSE, "it earns less in every member"
    if (novel := ours.novel.mean()) > MOST_NOVEL_SHARE:
        return UNCLEAR, f"{novel:.0%} of its steps lie far outside the data"
    if low <= 0:
        return UNCLEAR, "in some member its gain may be none"
    return BETTER, "in every member it earns more, and breaks no limit more often"


def _doubt(
    learner: ModelLearner,
    ours: Figures,
    theirs: Figures,
    least_gain: float,
    misses: Misses,
    span: int,
) -> str | None:
    """Returns why the real steps do not bear out the models, in which the policy is better."""
    if misses.span < span / 2 and not len(learner.buffer.terminal_rows):
        return f"the longest real stretch has {misses.span} steps, too few to check {span} against"
    if not least_gain > misses.reward:
        return (
            f"over {span} real steps the models miss the reward by {misses.reward:.3g} a step, and "
            f"the gain may be only {least_gain:.3g}"
        )
    if (real := real_gain(learner)) and real[2] < 0:
        return "the models favour the policy, but the real steps do not"
    usual = real_figures(learner, 0.0)[0] or real_figures(learner, None)[0]
    imagined = mean_interval(theirs.reward.sum(0) / theirs.alive.sum(0).clip(1e-9))
    is_misjudged = bool(usual) and imagined[2] < usual["reward"][1] - least_gain
    if is_misjudged or theirs.novel.mean() > MOST_NOVEL_SHARE:
        return "in the models, the baseline does not behave as it does on the plant"
    if ours.risk.mean() > (usual["violations"][0] if usual else 0.0):
        return "it comes nearer to a limit than the models can predict"
    if learner.window.length > 1 and learner.ledger.account.sampled_steps:
        tried = sum(real_figures(learner, share)[1] for share in (0.5, 1.0, IN_SERVICE))
        return UNTRIED if tried < LEAST_TRIED else None
    return None
