"""The figures by which an engineer can hold the models and a log against what they know of the plant."""

from __future__ import annotations

import math
from pathlib import Path
from textwrap import fill

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rllib_mbmpo.diagnostics.check import EnvReport
from rllib_mbmpo.diagnostics.figures import styled
from rllib_mbmpo.errors import printable
from rllib_mbmpo.holdings import Holdings
from rllib_mbmpo.model import bands
from rllib_mbmpo.model.learned_model import LearnedModel
from rllib_mbmpo.model.scoring import evenly, known_residuals

MAX_ACTIONS, MAX_ENTRIES, MAX_HISTOGRAMS = 3, 4, 12
STEPS, STEP_AT, STEP_SHARE = 30, 5, 0.1
MOST_TAGS, MOST_POINTS = 24, 20_000


def _shown_entries(held: Holdings, most: int) -> list[int]:
    """Puts those with a limit first."""
    own = [i for i, column in enumerate(held.state.window.obs) if not column.exogenous]
    return sorted(own, key=lambda i: i not in held.state.window.limited)[:most]


def step_responses(held: Holdings) -> Figure:
    """A row per action, and a panel per observed entry."""
    model = LearnedModel(held.state.dynamics.ensemble)
    buffer = held.buffer()
    window = held.state.window
    rows = evenly(np.arange(held.ledger.monitor.drift_row, len(buffer)), 5_000)
    steps = np.hstack([buffer.data.obs[rows], buffer.data.action[rows]])
    typical = rows[[np.square((steps - steps.mean(0)) / (steps.std(0) + 1e-12)).sum(1).argmin()]]
    columns, entries = window.action[:MAX_ACTIONS], _shown_entries(held, MAX_ENTRIES)
    plans = torch.tensor(buffer.data.action[typical]).float().repeat(len(columns) + 1, STEPS, 1)
    for index, column in enumerate(columns):
        level = plans[-1, 0, index].item()
        size = STEP_SHARE * (column.high - column.low) if column.bounded else 1.0
        size = max(1, round(size)) if column.classes or column.integer else size
        plans[index, STEP_AT:, index] += size if level + size <= column.high else -size
    predicted = bands.forecast(model, buffer.states(typical, window).repeat(len(plans), 1), plans)
    residuals = known_residuals(
        model, buffer, held.state.dynamics.calibration, held.settings.dynamics.valid_split_ratio
    )
    low, high = bands.band(model, predicted, residuals, bands.LEVEL)
    figure = Figure(figsize=(12.0, 0.5 + 2.4 * len(columns)), layout="constrained")
    ahead = range(1, STEPS + 1)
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
            title = f"{held.obs.names[entry]}, {held.action.names[index]} {move:+.3g}"
            axes.set_title(printable(title), parse_math=False, fontsize=10)
            axes.set_xlabel("steps ahead")
    figure.legend(
        *axes.get_legend_handles_labels(), frameon=False, loc="outside upper center", ncols=3
    )
    return figure


def coverage(held: Holdings) -> Figure:
    """A histogram for each observed entry and each action."""
    data, obs = held.buffer().data, held.state.window.obs
    entries = [*_shown_entries(held, MAX_HISTOGRAMS), *held.state.window.exogenous][
        : MAX_HISTOGRAMS - 2
    ]
    panels = [(held.obs.names[i], data.obs[:, i], obs[i].limits) for i in entries]
    panels += [
        (name, values, (math.inf,) * 2)
        for name, values in zip(held.action.names, data.action.T, strict=True)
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
        axes.set_title(printable(name), parse_math=False, fontsize=10)
    return figure


def plot_logs(report: EnvReport, path: Path) -> None:
    """Draws a panel for each tag and a column for each log, with the gaps left open."""
    count = min(len(report.names), MOST_TAGS)
    logs = report.logs[:4]
    figure = Figure((4 + 6 * len(logs), 0.8 + 1.7 * count), layout="constrained")
    panels = figure.subplots(count, len(logs), sharex="col", squeeze=False)
    for number, (column, log) in enumerate(zip(panels.T, logs, strict=True), start=1):
        steps, suffix = log.steps, f" {number}" * (len(report.logs) > 1)
        times = log.times[0] - log.times[0].min() if log.times else np.arange(float(len(steps)))
        segments = np.append(0, np.cumsum(steps.terminated | steps.truncated)[:-1])
        rows = np.arange(0, len(steps), 1 + len(steps) // MOST_POINTS)
        breaks = np.flatnonzero(np.diff(segments[rows])) + 1
        table = np.column_stack([times[rows], steps.obs[rows], steps.action[rows]])
        at, *curves = np.insert(table, breaks, np.nan, axis=0).T
        for index, (axes, name, values) in enumerate(
            zip(column, report.names, curves, strict=False)
        ):
            is_action = index >= steps.obs.shape[1]
            style = {"color": "C1", "drawstyle": "steps-post"} if is_action else {"color": "C0"}
            axes.plot(
                at, values, linewidth=0.8, color=style["color"], drawstyle=style.get("drawstyle")
            )
            axes.vlines(
                at[breaks + np.arange(len(breaks)) - 1],
                0,
                1,
                "0.75",
                lw=0.6,
                transform=axes.get_xaxis_transform(),
            )
            title = fill(f"{name}: {report.facts[name + suffix]}", 130 // len(logs) + 20)
            axes.set_title(printable(title), loc="left", fontsize=8, parse_math=False)
        period = report.facts.get(f"Period{suffix}")
        unit = log.units.get("time", "its own unit")
        column[-1].set_xlabel(f"Time in {unit}. The period is {period}" if period else "Step")
    figure.savefig(path)
