"""The figures by which an engineer can hold the models and a log against what they know of the plant."""

import math
from pathlib import Path
from textwrap import fill

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rllib_mbmpo.control.linear import Margins, loop_margins
from rllib_mbmpo.control.step_tests import step_tests, typical_row
from rllib_mbmpo.data.seeds import torch_generator
from rllib_mbmpo.diagnostics.check import EnvReport
from rllib_mbmpo.diagnostics.figures import styled
from rllib_mbmpo.errors import printable
from rllib_mbmpo.holdings import Holdings
from rllib_mbmpo.model.learned_model import LearnedModel
from rllib_mbmpo.model.rollout import closed_loop

MAX_ACTIONS, MAX_ENTRIES, MAX_HISTOGRAMS = 4, 6, 12
SHORT_TEST, LONG_TEST = 30, 100  # Steps. Only a linear prior keeps a long one meaningful.
BAND_STDS = 1.645  # 90% of a normal distribution.
MOST_TAGS, MOST_POINTS = 24, 20_000


def _plotted_entries(held: Holdings) -> list[int]:
    """Returns the entries to plot, those with a limit first."""
    own = [i for i, column in enumerate(held.state.window.obs) if not column.exogenous]
    return sorted(own, key=lambda i: i not in held.state.window.limited)


def step_responses(held: Holdings) -> Figure | None:
    """A row for each reading and a column for each action, with each gain and dead time."""
    dynamics, window = held.state.dynamics, held.state.window
    entries = [i for i in _plotted_entries(held) if i in window.readings][:MAX_ENTRIES]
    if not entries:
        return None
    length = LONG_TEST if dynamics.ensemble.prior else SHORT_TEST
    tests = step_tests(dynamics.ensemble, held.buffer(), dynamics.findings.stale_rows, length)
    actions, ahead = held.action.names[:MAX_ACTIONS], range(1, length + 1)
    figure = Figure(figsize=(12.0, 2.4 * len(entries)), layout="constrained")
    panels = figure.subplots(len(entries), len(actions), sharex=True, squeeze=False)
    for (row, action), axes in np.ndenumerate(panels):
        reading, move = window.readings.index(entries[row]), tests.moves[action].item()
        mean, half = tests.mean[action, :, reading], BAND_STDS * tests.std[action, :, reading]
        styled(axes).fill_between(ahead, mean - half, mean + half, color="C1", alpha=0.25)
        axes.plot(ahead, mean, color="C1")
        axes.axhline(0, color="0.5", linewidth=0.8)
        delay = int(tests.delays[action, reading])
        title = (
            f"{held.obs.names[entries[row]]} after {actions[action]} {move:+.3g}\n"
            f"gain {mean[-1] / move:.3g} ± {half[-1] / abs(move):.2g}, "
            + (f"dead time {delay}" if delay >= 0 else "no clear response")
        )
        axes.set_title(
            "\n".join(map(printable, title.rsplit("\n", 1))), parse_math=False, fontsize=10
        )
    figure.supxlabel("steps after the move", fontsize=10)
    return figure


def margins(held: Holdings) -> dict[str, Margins]:
    """Returns the stability margins of each actuator's loop, if the policy was refined."""
    state, buffer = held.state, held.buffer()
    if not state.agent.record.is_refined:
        return {}
    ensemble, policy = state.dynamics.ensemble, state.agent.policy
    row = typical_row(buffer, state.dynamics.findings.stale_rows)
    starts = buffer.states(row, state.window)
    noise = ensemble.noise((ensemble.size, 1, LONG_TEST), torch_generator(0))
    held_still = buffer.exogenous(row, 1, state.window).expand(1, LONG_TEST, -1)
    walk = LearnedModel(ensemble).walk(starts, closed_loop(policy), LONG_TEST, noise, held_still)
    settled = walk.states[:, 0, LONG_TEST // 2 :].flatten(0, 1).clone()
    return dict(zip(held.action.names, loop_margins(ensemble, policy, settled), strict=True))


def coverage(held: Holdings) -> Figure:
    """A histogram for each observed entry and each action."""
    data, obs = held.buffer().data, held.state.window.obs
    entries = [*_plotted_entries(held), *held.state.window.exogenous][: MAX_HISTOGRAMS - 2]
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
        gaps = at[breaks + np.arange(len(breaks)) - 1]
        tags = zip(column, report.names, curves, strict=False)
        for index, (axes, name, values) in enumerate(tags):
            is_action = index >= steps.obs.shape[1]
            color, style = ("C1", "steps-post") if is_action else ("C0", "default")
            axes.plot(at, values, linewidth=0.8, color=color, drawstyle=style)
            axes.vlines(gaps, 0, 1, "0.75", lw=0.6, transform=axes.get_xaxis_transform())
            title = fill(f"{name}: {report.facts[name + suffix]}", 130 // len(logs) + 20)
            axes.set_title(printable(title), loc="left", fontsize=8, parse_math=False)
        period = report.facts.get(f"Period{suffix}")
        unit = log.units.get("time", "its own unit")
        column[-1].set_xlabel(f"Time in {unit}. The period is {period}" if period else "Step")
    figure.savefig(path)
