"""Turns the stored results into the tables of docs/benchmarks.md that combine several runs."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

from benchmarks.cases import RESULTS
from benchmarks.fleets import FAMILIES
from benchmarks.tasks import BRO

# A default or a mechanism was chosen with these control-suite tasks in view.
TUNED_ON = {
    "ball_in_cup-catch",
    "cartpole-swingup",
    "cheetah-run",
    "finger-spin",
    "finger-turn_easy",
    "hopper-hop",
    "pendulum-swingup",
    "quadruped-walk",
    "reacher-easy",
    "walker-run",
    "walker-walk",
}
GYMNASIUM = (
    *("halfcheetah", "walker2d", "bipedal-walker", "hopper", "lunarlander"),
    *("swimmer", "ant", "humanoid"),
)
KEPT_SHARE = 0.9


def markdown(*rows: tuple[object, ...]) -> str:
    """Takes the first row for the heading, and rounds numbers to whole ones."""
    cells = ([c if isinstance(c, str) else f"{c:,.0f}" for c in row] for row in rows)
    heading, *lines = (f"| {' | '.join(row)} |" for row in cells)
    return "\n".join([heading, "|---" * len(rows[0]) + "|", *lines])


def _curves(task: str, label: str = "mbmpo") -> dict[Path, pd.DataFrame]:
    paths = sorted(RESULTS.glob(f"{task}/*.csv"))
    return {path: pd.read_csv(path) for path in paths if path.stem.rpartition("-")[0] == label}


def _ends(task: str, label: str = "mbmpo") -> tuple[str, float, float]:
    """Returns the last return of each seed as text, their mean, and the first seed's CPU minutes."""
    last = pd.DataFrame(run.iloc[-1] for run in _curves(task, label).values())
    by_seed = " / ".join(f"{value:,.0f}" for value in last["return"])
    return by_seed, last["return"].mean(), last["cpu_seconds"].iloc[0] / 60


def suite() -> str:
    """Holds each control-suite task against BRO, the tuned tasks and the others apart."""
    rows = {task: (task, *_ends(task), BRO[task]) for task in BRO}

    def mean(label: str, tasks: list[str]) -> tuple[object, ...]:
        return f"**Mean of {label}**", "", *np.mean([rows[task][2:] for task in tasks], axis=0)

    tuned, others = sorted(TUNED_ON), sorted(BRO.keys() - TUNED_ON)
    return markdown(
        ("Task", "Return, by seed", "Mean", "CPU minutes", "BRO"),
        *map(rows.__getitem__, others),
        mean(f"these {len(others)}, not tuned on", others),
        *map(rows.__getitem__, tuned),
        mean(f"these {len(tuned)}, tuned on", tuned),
        mean(f"all {len(BRO)}", [*BRO]),
    )


def gymnasium() -> str:
    """Does the same for the larger Gymnasium tasks."""
    rows = ((task, *_ends(task)) for task in GYMNASIUM if _curves(task))
    return markdown(("Task", "Return, by seed", "Mean", "CPU minutes"), *rows)


def equal_time() -> str:
    """Gives each run's return, with its real steps, after 1, 3 and 10 CPU minutes."""
    rows = (
        (task, method, *(f"{at['return']:,.0f} ({at.real_steps:,.0f})" for _, at in run.iterrows()))
        for task in BRO
        for method in ("mbmpo", "sbx-sac", "sbx-crossq")
        for run in _curves(task, f"timed-{method}").values()
    )
    return markdown(("Task", "Method", "1 minute", "3 minutes", "10 minutes"), *rows)


def setbacks() -> str:
    """Lists the larger tasks' runs that end below `KEPT_SHARE` of their best gain.

    A gain is counted from 0, or from the first evaluation if that is lower.
    """
    runs, rows = {p: run for task in (*BRO, *GYMNASIUM) for p, run in _curves(task).items()}, []
    for path, run in runs.items():
        gains = run["return"] - min(0, run["return"].iloc[0])
        if gains.iloc[-1] < KEPT_SHARE * gains.max():
            name = f"{path.parent.name}, {path.stem}"
            rows.append((name, run["return"].max(), run["return"].iloc[-1]))
    return markdown((f"{len(rows)} of {len(runs)} runs", "Best", "Last"), *rows)


def _cases(name: str) -> dict[str, pd.DataFrame]:
    rows = pd.DataFrame(map(json.loads, (RESULTS / f"{name}.jsonl").read_text().splitlines()))
    return {str(case): own.dropna(axis=1) for case, own in rows.groupby("case", sort=False)}


def fleets() -> str:
    """Gives each policy's mean return, and what joining gains with 95% intervals over the seeds."""
    cases = _cases("fleets")
    families = [cases[name].drop(columns=["case", "seed"]).map(np.mean) for name in FAMILIES]

    def interval(gains: pd.Series) -> str:
        return f"{gains.mean():,.0f} ± {stats.t.ppf(0.975, len(gains) - 1) * gains.sem():,.0f}"

    def share(runs: pd.DataFrame) -> str:
        gains = runs.mean() - runs["unadapted"].mean()
        return f"{gains['adapting'] / gains['adapted']:.0%}"

    return markdown(
        ("Policy", *FAMILIES),
        *((key, *(runs[key].mean() for runs in families)) for key in families[0]),
        *(
            (f"adapted less {key}", *(interval(runs["adapted"] - runs[key]) for runs in families))
            for key in ("unadapted", "pooled", "from_nothing")
        ),
        ("adapting's share of the gain over unadapted", *map(share, families)),
    )
