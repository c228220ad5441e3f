"""Starts the policy from the baseline, and hands it control as far as the models bear that out."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.core.seeding import Purpose, derive_seed, torch_generator
from rllib_mbmpo.core.trajectories import as_float
from rllib_mbmpo.dynamics.constraints import move_sizes, violated
from rllib_mbmpo.dynamics.model import LearnedModel
from rllib_mbmpo.maml.cloning import clone
from rllib_mbmpo.training.agent import Agent
from rllib_mbmpo.training.counters import Comparison
from rllib_mbmpo.training.intervals import mean_interval

CLONED_ROWS = 5_000
STARTS, LONGEST = 16, 100
SHARE_STEP = 0.5
LEAST_VARIATION = 0.02  # Of an action's range.
NOVEL, MOST_NOVEL_SHARE = 1.0, 0.2
BETTER, WORSE, UNCLEAR = "better", "worse", "unclear"


def start_from_baseline(agent: Agent) -> None:
    """Teaches the policy what the baseline would have done at each stored step."""
    buffer, actions = agent.buffer, []
    rows = np.arange(max(0, len(buffer) - CLONED_ROWS), len(buffer))
    for row, first in zip(rows, buffer.first_rows(rows), strict=True):
        if row in (first, rows[0]):
            baseline = agent.new_baseline()
        actions.append(baseline(buffer.data.obs[row]))
    states = buffer.states(rows, agent.window).to(agent.device)
    generator = torch_generator(derive_seed(agent.seed, Purpose.CLONE))
    clone(agent.policy, states, as_float(np.array(actions)).to(agent.device), generator)


def compare(agent: Agent, model: LearnedModel, horizon: int) -> Comparison:
    """Runs both controllers in every member, from the same real states and with the same noise."""
    seed = derive_seed(agent.seed, Purpose.COMPARE, agent.counters.fits)
    buffer, window, head = agent.buffer, agent.window, agent.policy.head
    length, size = min(horizon, LONGEST), model.size
    rows = buffer.draw_starts(STARTS, 1.0, 0.25, np.random.default_rng(seed))
    starts = buffer.states(rows, window).expand(size, -1, -1).to(agent.device)
    outside = buffer.outside(rows, length, window).expand(size, -1, -1, -1).to(agent.device)
    noise = model.noise((size, STARTS, length), torch_generator(seed)).to(agent.device)
    baselines = [agent.new_baseline() for _ in range(size * STARTS)]

    def in_service(state: Tensor) -> Tensor:
        seen = window.latest(state).cpu().numpy()
        wanted = np.array([baseline(obs) for baseline, obs in zip(baselines, seen, strict=True)])
        return head.limited(as_float(wanted).to(state.device), window.last_action(state))

    def run(act: Callable[[Tensor], Tensor]) -> dict[str, np.ndarray]:
        paths = replace(model, shaping=None).roll_out(
            torch.arange(size, device=agent.device),
            starts,
            lambda state, _: act(state.flatten(0, 1)).unflatten(0, (size, -1)),
            length,
            noise,
            outside=outside,
        )
        states, actions, valid = paths.states[:, :, :-1], paths.actions, paths.valid
        gains = model.episode_gains(paths.rewards, paths.terminated)
        if model.move_cost:
            gains = gains - model.move_cost * move_sizes(window, states, actions)
        reached = window.latest(paths.states[:, :, 1:]).cpu().numpy()
        moves = torch.cat([0 * actions[:, :, :1], actions.diff(dim=2)], dim=2).abs().mean(-1)
        figures = {
            "reward": paths.rewards,
            "gain": gains,
            "violations": torch.from_numpy(violated(window.obs, reached)).to(valid.device),
            "move": moves,
            "novel": model.ensemble.novelty(states, actions) > NOVEL,
        }
        return {k: (v * valid).double().mean(-1).cpu().numpy() for k, v in figures.items()}

    ours, theirs = run(agent.policy.forward), run(in_service)
    gains = ours["gain"] - theirs["gain"]
    intervals = [mean_interval(member) for member in gains]
    low, high = min(i[1] for i in intervals), max(i[2] for i in intervals)
    verdict, reason = _verdict(agent, ours, theirs, low, high)
    shown = ("reward", "violations", "move")
    ours_shown, theirs_shown = (
        {k: mean_interval(x[k].mean(0)) for k in shown} for x in (ours, theirs)
    )
    return Comparison(
        verdict, reason, [float(gains.mean()), low, high], ours_shown, theirs_shown, length
    )


def _verdict(
    agent: Agent,
    ours: dict[str, np.ndarray],
    theirs: dict[str, np.ndarray],
    low: float,
    high: float,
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
    if (ours["violations"].mean(1) > theirs["violations"].mean(1)).any():
        return WORSE, "in some member it breaks a limit more often"
    if high < 0:
        return WORSE, "it earns less in every member"
    if (novel := ours["novel"].mean()) > MOST_NOVEL_SHARE:
        return UNCLEAR, f"{novel:.0%} of its steps lie far outside the data"
    if low <= 0:
        return UNCLEAR, "in some member its gain may be none"
    return BETTER, "in every member it earns more, and breaks no limit more often"


def next_share(share: float, comparison: Comparison) -> float:
    """Returns how much of the next real actions is the policy's."""
    if comparison.verdict == WORSE:
        return 0.0
    return min(1.0, max(0.0, share + (SHARE_STEP if comparison.verdict == BETTER else -SHARE_STEP)))
