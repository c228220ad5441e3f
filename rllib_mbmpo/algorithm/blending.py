"""Starts the policy from the baseline, and hands it control as far as the models bear that out."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.algorithm.agent import Agent
from rllib_mbmpo.algorithm.policy import Policy, clone
from rllib_mbmpo.data.buffer import ReplayBuffer
from rllib_mbmpo.data.episodes import as_float
from rllib_mbmpo.data.progress import Comparison
from rllib_mbmpo.data.seeds import Purpose, derive_seed, torch_generator
from rllib_mbmpo.plant.baseline import Baseline
from rllib_mbmpo.plant.verdict import BETTER, UNTRIED, WORSE

CLONED_ROWS = 5_000
SHARE_STEP = 0.5


def start_from_baseline(agent: Agent) -> None:
    """Teaches the policy what the baseline would have done at each stored step."""
    buffer, actions = agent.buffer, []
    rows = np.arange(max(0, len(buffer) - CLONED_ROWS), len(buffer))
    readings = buffer.data.obs[rows]
    Baseline.imagined(agent).check_copies(readings[[*readings.argmin(0), *readings.argmax(0)]])
    rows = rows[np.argsort(buffer.first_rows(rows), kind="stable")]
    for row, begins in zip(rows, np.diff(buffer.first_rows(rows), prepend=-1), strict=True):
        if begins:
            baseline = Baseline.imagined(agent)
        actions.append(baseline(buffer.data.obs[row]))
    _teach(agent, rows, as_float(np.array(actions)))


@torch.no_grad()
def _actions_of(policy: Policy, buffer: ReplayBuffer, rows: np.ndarray) -> Tensor:
    return policy.forward(buffer.states(rows, policy.window).to(policy.weights.device))


def start_from(agent: Agent, former: Policy) -> None:
    """Teaches the policy of rebuilt networks what the `former` one does at each stored step."""
    rows = np.arange(max(0, len(agent.buffer) - CLONED_ROWS), len(agent.buffer))
    _teach(agent, rows, _actions_of(former, agent.buffer, rows))


def _teach(agent: Agent, rows: np.ndarray, actions: Tensor) -> None:
    states = agent.buffer.states(rows, agent.window).to(agent.device)
    clone(
        agent.policy,
        states,
        actions.to(states),
        torch_generator(derive_seed(agent.seed, Purpose.CLONE)),
    )


def next_share(share: float, comparison: Comparison) -> float:
    """Returns how much of the next real actions is the policy's."""
    if comparison.verdict == WORSE:
        return 0.0
    is_favoured = comparison.verdict == BETTER or comparison.reason == UNTRIED
    return min(1.0, max(0.0, share + (SHARE_STEP if is_favoured else -SHARE_STEP)))
