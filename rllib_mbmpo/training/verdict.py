"""Says whether the policy is better than the baseline, or that the data cannot tell."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.control.baseline import Baseline
from rllib_mbmpo.core.seeding import Purpose, derive_seed, torch_generator
from rllib_mbmpo.core.trajectories import as_float
from rllib_mbmpo.dynamics.constraints import excess, move_sizes, violated
from rllib_mbmpo.dynamics.model import LearnedModel
from rllib_mbmpo.training.agent import Agent
from rllib_mbmpo.training.counters import Comparison
from rllib_mbmpo.training.intervals import mean_interval
from rllib_mbmpo.training.real_figures import real_figures
from rllib_mbmpo.training.validation import Misses, replay_misses

STARTS, LONGEST = 16, 100
SETTLING_STEPS = 200
LEAST_VARIATION = 0.02  # Of an action's range.
NOVEL, MOST_NOVEL_SHARE = 1.0, 0.2
BETTER, WORSE, UNCLEAR = "better", "worse", "unclear"
Act = Callable[[Tensor], Tensor]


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


def compare(agent: Agent, model: LearnedModel, horizon: int) -> Comparison:
    """Runs both controllers in every member, from the same real states and with the same noise."""
    seed = derive_seed(agent.seed, Purpose.COMPARE, agent.counters.fits)
    buffer, window, device = agent.buffer, agent.window, agent.device
    model, length, size = replace(model, shaping=None), min(horizon, LONGEST), model.size
    rows = buffer.draw_starts(STARTS, 1.0, 0.25, np.random.default_rng(seed))
    starts = buffer.states(rows, window).to(device)
    outside = buffer.outside(rows, length, window).expand(size, -1, -1, -1).to(device)
    noise = model.noise((size, STARTS, length), torch_generator(seed)).to(device)
    misses = replay_misses(agent, model, length)
    margins = as_float(misses.obs[window.limited]).to(device)

    def run(act: Act) -> Figures:
        return _figures(model, act, starts.expand(size, -1, -1), noise, outside, margins)

    def run_copies(baselines: list[Baseline]) -> Figures:
        return run(_acting(agent, [one.copy() for _ in range(size) for one in baselines]))

    # It may be reset with each episode, or have run for months. The policy must beat either.
    fresh = run_copies([agent.new_baseline() for _ in starts])
    settled = run_copies(_settled(agent, model, starts))
    theirs = Figures._make(np.where(fresh.gain.mean(0) > settled.gain.mean(0), fresh, settled))
    ours = run(agent.policy.forward)
    gains = ours.gain - theirs.gain
    intervals = [mean_interval(member) for member in gains]
    low, high = min(i[1] for i in intervals), max(i[2] for i in intervals)
    verdict, reason = _verdict(agent, ours, theirs, low, high)
    if verdict == BETTER and (doubt := _doubt(agent, ours, theirs, low, misses, length)):
        verdict, reason = UNCLEAR, doubt
    shown = (
        {
            name: mean_interval(getattr(each, name).mean(0))
            for name in ("reward", "violations", "move")
        }
        for each in (ours, theirs)
    )
    return Comparison(
        verdict, reason, [float(gains.mean()), low, high], next(shown), next(shown), length
    )


def _acting(agent: Agent, baselines: list[Baseline]) -> Act:
    window, head = agent.window, agent.policy.head

    def act(state: Tensor) -> Tensor:
        seen = window.latest(state).cpu().numpy()
        wanted = np.array([baseline(obs) for baseline, obs in zip(baselines, seen, strict=True)])
        return head.limited(as_float(wanted).to(state.device), window.last_action(state))

    return act


def _settled(agent: Agent, model: LearnedModel, starts: Tensor) -> list[Baseline]:
    """Returns a baseline for each of `starts` [N, S], whose integral has had time to fill there."""
    baselines = [agent.new_baseline() for _ in starts]
    act, members = _acting(agent, baselines), torch.arange(len(starts), device=starts.device)
    model.walk(
        members % model.size, starts[:, None], lambda s, _: act(s[:, 0])[:, None], SETTLING_STEPS
    )
    return baselines


def _figures(
    model: LearnedModel, act: Act, starts: Tensor, noise: Tensor, outside: Tensor, margins: Tensor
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
    if model.move_cost:
        gains = gains - model.move_cost * move_sizes(window, states, actions)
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
    agent: Agent, ours: Figures, theirs: Figures, low: float, high: float
) -> tuple[str, str]:
    data = agent.buffer.data
    for name, column, values in zip(
        agent.action.names, agent.action.columns, data.action.T, strict=True
    ):
        if values.std() <= LEAST_VARIATION * (column.high - column.low) * column.bounded:
            return UNCLEAR, f"{name} hardly moves in the data, so its effect is not known"
    for index in agent.window.exogenous:
        if np.ptp(data.obs[:, index]) == 0:
            return UNCLEAR, f"{agent.obs.names[index]} has only one value in the data"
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
    agent: Agent, ours: Figures, theirs: Figures, least_gain: float, misses: Misses, span: int
) -> str | None:
    """Returns why the real steps do not bear out the models, in which the policy is better."""
    if misses.span < span / 2 and not len(agent.buffer.terminal_rows):
        return f"the longest real stretch has {misses.span} steps, too few to check {span} against"
    if not least_gain > misses.reward:
        return (
            f"over {span} real steps the models miss the reward by {misses.reward:.3g} a step, and "
            f"the gain may be only {least_gain:.3g}"
        )
    real, usual = real_figures(agent, 1.0)[0], real_figures(agent, 0.0)[0]
    if real and usual and real["reward"][2] < usual["reward"][1]:
        return "the models favour the policy, but the real steps do not"
    usual = usual or real_figures(agent, None)[0]
    imagined = mean_interval(theirs.reward.sum(0) / theirs.alive.sum(0).clip(1e-9))
    is_misjudged = bool(usual) and imagined[2] < usual["reward"][1] - least_gain
    if is_misjudged or theirs.novel.mean() > MOST_NOVEL_SHARE:
        return "in the models, the baseline does not behave as it does on the plant"
    if ours.risk.mean() > (max(0.0, usual["violations"][1]) if usual else 0.0):
        return "it comes nearer to a limit than the models can predict"
    return None
