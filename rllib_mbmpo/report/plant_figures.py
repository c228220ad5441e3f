"""The figures by which an engineer can hold the models against what they know of the plant."""

from __future__ import annotations

import math

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rllib_mbmpo.dynamics import bands
from rllib_mbmpo.dynamics.model import LearnedModel
from rllib_mbmpo.dynamics.scoring import evenly, held_out_rows, known_misses
from rllib_mbmpo.report.figures import styled
from rllib_mbmpo.training.agent import Agent

MAX_ACTIONS, MAX_ENTRIES, MAX_HISTOGRAMS = 3, 4, 12
STEPS, STEP_AT, STEP_SHARE = 30, 5, 0.1


def _shown_entries(agent: Agent, most: int) -> list[int]:
    """Puts those with a limit first."""
    own = [i for i, column in enumerate(agent.window.obs) if not column.exogenous]
    return sorted(own, key=lambda i: i not in agent.window.limited)[:most]


def step_responses(agent: Agent) -> Figure:
    """A row per action, and a panel per observed entry."""
    model, buffer, window = LearnedModel(agent.ensemble), agent.buffer, agent.window
    rows = evenly(np.arange(agent.counters.drift_row, len(buffer)), 5_000)
    steps = np.hstack([buffer.data.obs[rows], buffer.data.action[rows]])
    typical = rows[[np.square((steps - steps.mean(0)) / (steps.std(0) + 1e-12)).sum(1).argmin()]]
    columns, entries = window.action[:MAX_ACTIONS], _shown_entries(agent, MAX_ENTRIES)
    plans = torch.tensor(buffer.data.action[typical]).float().repeat(len(columns) + 1, STEPS, 1)
    for index, column in enumerate(columns):
        held = plans[-1, 0, index].item()
        size = STEP_SHARE * (column.high - column.low) if column.bounded else 1.0
        size = max(1, round(size)) if column.classes or column.integer else size
        plans[index, STEP_AT:, index] += size if held + size <= column.high else -size
    predicted = bands.forecast(model, buffer.states(typical, window).repeat(len(plans), 1), plans)
    held_out = held_out_rows(buffer, agent.settings.dynamics)
    misses = known_misses(model, buffer, agent.calibration, held_out)
    low, high = bands.band(model, predicted, misses, bands.LEVEL)
    figure, ahead = (
        Figure(figsize=(12.0, 0.5 + 2.4 * len(columns)), layout="constrained"),
        range(1, STEPS + 1),
    )
    for index, line in enumerate(figure.subplots(len(columns), len(entries), squeeze=False)):
        move = (plans[index, -1, index] - plans[index, 0, index]).item()
        for entry, axes in zip(entries, map(styled, line), strict=True):
            axes.fill_between(
                ahead,
                low[index, :, entry],
                high[index, :, entry],
                color="C1",
                alpha=0.25,
                label="90% band",
            )
            axes.plot(
                ahead,
                predicted.mean[index, :, entry],
                color="C1",
                label=f"moved after step {STEP_AT}",
            )
            axes.plot(ahead, predicted.mean[-1, :, entry], "--", color="C0", label="not moved")
            title = f"{agent.obs.names[entry]}, {agent.action.names[index]} {move:+.3g}"
            axes.set_title(title, parse_math=False, fontsize=10)
            axes.set_xlabel("steps ahead")
    figure.legend(
        *axes.get_legend_handles_labels(), frameon=False, loc="outside upper center", ncols=3
    )
    return figure


def coverage(agent: Agent) -> Figure:
    """A histogram for each observed entry and each action."""
    data, obs = agent.buffer.data, agent.window.obs
    entries = [*_shown_entries(agent, MAX_HISTOGRAMS), *agent.window.exogenous][
        : MAX_HISTOGRAMS - 2
    ]
    panels = [(agent.obs.names[i], data.obs[:, i], obs[i].limits) for i in entries]
    panels += [
        (name, values, (math.inf,) * 2)
        for name, values in zip(agent.action.names, data.action.T, strict=True)
    ]
    panels = panels[:MAX_HISTOGRAMS]
    width, lines = min(len(panels), 4), math.ceil(len(panels) / 4)
    figure = Figure(figsize=(12.0, 2.3 * lines), layout="constrained")
    for number, (name, values, limits) in enumerate(panels, start=1):
        axes = styled(figure.add_subplot(lines, width, number, ylabel="steps"))
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.hist(values, bins=30 if np.ptp(values) > 1e-9 * np.abs(values).max() else 1, log=True)
        for limit in filter(math.isfinite, limits):
            axes.axvline(limit, color="C3", linestyle="--")
        axes.set_title(name, parse_math=False, fontsize=10)
    return figure
