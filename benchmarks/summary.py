"""Prints the tables of benchmarks/results, and draws return against real steps and against time.

python -m benchmarks.summary
"""

import math
from pathlib import Path
from statistics import median

import pandas as pd
from matplotlib.figure import Figure

from benchmarks import tables
from benchmarks.learning import CURVES, ROOT
from benchmarks.tasks import TASKS

Curves = dict[str, list[pd.DataFrame]]
COLUMNS = (
    "Task",
    "Method",
    "Steps to target",
    "Median",
    "Median s",
    "Last return",
    "Lowest since",
    "Whole run, s",
    "Peak MB",
)
PLOTTED = {"mbmpo": "MB-MPO", "sbx-sac": "SAC (SBX)", "sb3-ppo": "PPO (SB3)"}


def load(task: str) -> Curves:
    """Reads one task's curves by method, in the order of their seeds."""
    rows, curves = pd.read_csv(CURVES), Curves()
    for (method, _), run in rows[rows["task"] == task].groupby(["method", "seed"]):
        # On one core, CPU time is the wall time of an otherwise idle machine.
        timed = run if method.endswith("-cores") else run.assign(seconds=run["cpu_seconds"])
        curves.setdefault(method, []).append(timed)
    return curves


def row(task: str, method: str, runs: list[pd.DataFrame]) -> str:
    """Summarises one method. A seed that missed the target counts as infinitely slow."""
    target = TASKS[task].target
    after = [run[(run["return"] >= target).cummax()] for run in runs]
    steps, seconds = (
        [part[column].iloc[0] if len(part) else math.inf for part in after]
        for column in ("real_steps", "seconds")
    )
    cells = [
        task,
        method,
        " / ".join("miss" if n == math.inf else f"{n:,.0f}" for n in steps),
        f"{median(steps):,.0f}",
        f"{median(seconds):.1f}",
        " / ".join(f"{run['return'].iloc[-1]:.4g}" for run in runs),
        " / ".join(f"{part['return'].min():.4g}" if len(part) > 1 else "-" for part in after),
        " / ".join(f"{run['seconds'].iloc[-1]:.0f}" for run in runs),
        f"{max(run['peak_mb'].max() for run in runs):,}",
    ]
    return f"| {' | '.join(cells)} |"


def plot(task: str, curves: Curves, path: Path) -> None:
    """Draws every seed."""
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, column in zip(panels, ("real_steps", "seconds"), strict=True):
        for number, (method, runs) in enumerate(curves.items()):
            for seed, run in enumerate(runs):
                style = {"color": f"C{number}", "linewidth": 1.0, "alpha": 0.6, "marker": "o"}
                label = None if seed else method
                axes.plot(run[column], run["return"], label=label, markevery=[-1], ms=4, **style)
        axes.axhline(TASKS[task].target, color="grey", linestyle=":")
        axes.set(xlabel=column.replace("_", " "), xscale="log")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel(f"return on {task}")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    """Covers every task that has results, and plots Pendulum."""
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for task in TASKS:
        for method, runs in load(task).items():
            print(row(task, method, runs))
    curves = load("pendulum")
    shown = {label: curves[method] for method, label in PLOTTED.items()}
    plot("pendulum", shown, ROOT.parent / "docs" / "images" / "pendulum.png")
    suite = (tables.suite, tables.suite_change)
    for table in (*suite, tables.gymnasium, tables.equal_time, tables.fleets):
        print(f"\n{table()}")


if __name__ == "__main__":
    main()
