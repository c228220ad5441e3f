"""The plot of `rllib check --data`: each tag as it was understood."""

from __future__ import annotations

from pathlib import Path
from textwrap import fill

import numpy as np
from matplotlib.figure import Figure

from rllib_mbmpo.env.check import EnvReport

MOST_TAGS, MOST_POINTS = 24, 20_000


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
            axes.set_title(title, loc="left", fontsize=8, parse_math=False)
        period = report.facts.get(f"Period{suffix}")
        unit = log.units.get("time", "its own unit")
        column[-1].set_xlabel(f"Time in {unit}. The period is {period}" if period else "Step")
    figure.savefig(path)
