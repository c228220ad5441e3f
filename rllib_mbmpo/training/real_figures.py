"""What the policy and the baseline have earned on the plant itself."""

from __future__ import annotations

import numpy as np

from rllib_mbmpo.dynamics.constraints import violated
from rllib_mbmpo.training.agent import Agent
from rllib_mbmpo.training.intervals import mean_interval

BLOCK_STEPS = 100
Intervals = dict[str, list[float]]


def real_figures(agent: Agent, share: float | None) -> tuple[Intervals, int]:
    """Sums up the stored steps since the last drift in which the policy had `share`; None is a log."""
    data, stretches = agent.buffer.data, agent.counters.stretches
    stops, rows = [first for first, _ in stretches[1:]] + [len(data)], np.zeros(0, dtype=int)
    for (first, own), stop in zip(stretches, stops, strict=False):
        if own == share:
            rows = np.append(rows, np.arange(max(first, agent.counters.drift_row), stop))
    if not len(rows):
        return {}, 0
    before = np.maximum(rows - 1, agent.buffer.first_rows(rows))
    steps = {
        "reward": data.reward[rows],
        "violations": violated(agent.window.obs, data.next_obs[rows]),
        "move": np.abs(data.action[rows] - data.action[before]).mean(1),
    }
    count = max(1, len(rows) // BLOCK_STEPS)
    means = {k: np.array([b.mean() for b in np.array_split(v, count)]) for k, v in steps.items()}
    return {name: mean_interval(values) for name, values in means.items()}, len(rows)
