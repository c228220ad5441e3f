"""Turns the stored results into the tables of docs/benchmarks.md that combine several runs."""

import json

import numpy as np
import pandas as pd
from scipy import stats

from benchmarks.cases import RESULTS
from benchmarks.fleets import FAMILIES
from benchmarks.learning import stored_curves
from benchmarks.tasks import BRO

# A default or a mechanism was chosen with these control-suite tasks in view.
TUNED_ON = {
    "ball_in_cup-catch",
    "cartpole-swingup",
    "cheetah-run",
    "finger-spin",
    "finger-turn_easy",
    "fish-swim",
    "hopper-hop",
    "pendulum-swingup",
    "quadruped-walk",
    "reacher-easy",
    "walker-run",
    "walker-walk",
}
GYMNASIUM = ("halfcheetah", "walker2d", "bipedal-walker", "hopper", "lunarlander", "swimmer", "ant")
RELEASE = "mbmpo-0.3.0"


def markdown(*rows: tuple[object, ...]) -> str:
    """Takes the first row for the heading, and rounds numbers to whole ones."""
    cells = ([c if isinstance(c, str) else f"{c:,.0f}" for c in row] for row in rows)
    heading, *lines = (f"| {' | '.join(row)} |" for row in cells)
    return "\n".join([heading, "|---" * len(rows[0]) + "|", *lines])


def _ends(task: str, label: str = "mbmpo") -> tuple[str, float, float]:
    """Returns the last return of each seed as text, their mean, and the first seed's CPU minutes."""
    last = pd.DataFrame(run.iloc[-1] for run in stored_curves(task, label).values())
    by_seed = " / ".join(f"{value:,.0f}" for value in last["return"])
    return by_seed, last["return"].mean(), last["cpu_seconds"].iloc[0] / 60


def suite() -> str:
    """Holds each control-suite task against BRO, the tuned tasks and the others apart."""
    figures = {task: (*_ends(task)[1:], _ends(task, RELEASE)[1], BRO[task]) for task in BRO}

    def rows(tasks: list[str]) -> list[tuple[object, ...]]:
        return [(task, *figures[task]) for task in tasks]

    def mean(label: str, tasks: list[str]) -> tuple[object, ...]:
        columns = np.transpose([figures[task] for task in tasks])
        return f"**Mean of {label}**", _interval(pd.Series(columns[0])), *columns[1:].mean(1)

    tuned, others = sorted(TUNED_ON), sorted(BRO.keys() - TUNED_ON)
    return markdown(
        ("Task", "Return", "CPU minutes", "Version 0.3.0", "BRO"),
        *rows(others),
        mean(f"these {len(others)}, not tuned on", others),
        *rows(tuned),
        mean(f"these {len(tuned)}, tuned on", tuned),
        mean(f"all {len(BRO)}", [*BRO]),
    )


def suite_change() -> str:
    """Gives the mean over tasks of today's return less that of the last release."""
    changes = pd.Series([_ends(task)[1] - _ends(task, RELEASE)[1] for task in BRO])
    return f"Today's return less that of {RELEASE}: {_interval(changes)}"


def gymnasium() -> str:
    """Gives the last returns on the larger Gymnasium tasks, for each version that has run them."""
    rows = (
        (task, method, *_ends(task, method))
        for task in GYMNASIUM
        for method in ("mbmpo", RELEASE)
        if stored_curves(task, method)
    )
    return markdown(("Task", "Method", "Return, by seed", "Mean", "CPU minutes"), *rows)


def equal_time() -> str:
    """Gives each run's return, with its real steps, after 1, 3 and 10 CPU minutes."""
    rows = (
        (task, method, *(f"{at['return']:,.0f} ({at.real_steps:,.0f})" for _, at in run.iterrows()))
        for task in BRO
        for method in ("mbmpo", RELEASE, "sbx-sac", "sbx-crossq")
        for run in stored_curves(task, f"timed-{method}").values()
    )
    return markdown(("Task", "Method", "1 minute", "3 minutes", "10 minutes"), *rows)


def _interval(values: pd.Series) -> str:
    """Returns the mean, and the half-width of its 95% interval."""
    return f"{values.mean():,.0f} ± {stats.t.ppf(0.975, len(values) - 1) * values.sem():,.0f}"


def _cases(name: str) -> dict[str, pd.DataFrame]:
    rows = pd.DataFrame(map(json.loads, (RESULTS / f"{name}.jsonl").read_text().splitlines()))
    return {str(case): own.dropna(axis=1) for case, own in rows.groupby("case", sort=False)}


def fleets() -> str:
    """Gives each policy's mean return, and what joining gains with 95% intervals over the seeds."""
    cases = _cases("fleets")
    families = [cases[name].drop(columns=["case", "seed"]).map(np.mean) for name in FAMILIES]

    def share(runs: pd.DataFrame) -> str:
        gains = runs.mean() - runs["unadapted"].mean()
        return f"{gains['adapting'] / gains['adapted']:.0%}"

    return markdown(
        ("Policy", *FAMILIES),
        *((key, *(runs[key].mean() for runs in families)) for key in families[0]),
        *(
            (f"adapted less {key}", *(_interval(runs["adapted"] - runs[key]) for runs in families))
            for key in ("unadapted", "pooled", "from_nothing")
        ),
        ("adapting's share of the gain over unadapted", *map(share, families)),
    )
