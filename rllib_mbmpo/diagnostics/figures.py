"""The report's figures of how training went."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rllib_mbmpo.data.buffer import ReplayBuffer
from rllib_mbmpo.errors import printable
from rllib_mbmpo.holdings import Holdings
from rllib_mbmpo.model.forecasting import free_run
from rllib_mbmpo.model.learned_model import LearnedModel
from rllib_mbmpo.model.scoring import unseen_segment

REPLAY_STEPS = 50
REPLAY_SEGMENTS = 200
MAX_PANELS = 36
History = Sequence[Mapping[str, Any]]


def series(history: History, key: str) -> np.ndarray:
    """Returns one metric over the iterations, with NaN where it was not known."""
    return np.array([result.get(key) for result in history], dtype=np.float64)


def _plot(x: np.ndarray, lines: Mapping[str, np.ndarray], x_label: str, y_label: str) -> Figure:
    figure = Figure(figsize=(6.0, 3.4), layout="constrained")
    axes = styled(figure.add_subplot(xlabel=x_label, ylabel=y_label))
    for label, y in lines.items():
        if (known := np.isfinite(y)).any():
            axes.plot(x[known], y[known], marker="o", markersize=3, label=label)
    if axes.lines:
        axes.legend(frameon=False)
    else:
        axes.text(0.5, 0.5, "No real episode has been run.", ha="center", transform=axes.transAxes)
    return figure


def styled(axes: Axes) -> Axes:
    """Gives `axes` the report's look."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.grid(alpha=0.25)
    return axes


def _iterations(history: History) -> np.ndarray:
    return series(history, "training_iteration")


def learning_curve(history: History) -> Figure:
    """Return against real steps."""
    is_fresh = np.diff(series(history, "num_env_steps_evaluated_lifetime"), prepend=0) > 0
    evaluated = series(history, "evaluation/env_runners/episode_return_mean")
    lines = {
        "training episodes, with noise": series(history, "env_runners/new_episode_return_mean"),
        "evaluation": np.where(is_fresh, evaluated, np.nan),
    }
    return _plot(series(history, "num_env_steps_sampled_lifetime"), lines, "real steps", "return")


def imagined_against_real(history: History) -> Figure:
    """Each iteration's policies: their return in the models, and then in the next real episodes."""
    real, when = series(history, "env_runners/new_episode_return_mean"), _iterations(history)
    real = np.interp(when + 1, when, real, right=np.nan) if history else real
    lines = {"real": real, "imagined": series(history, "imagination/episode_return_mean")}
    return _plot(_iterations(history), lines, "iteration", "episode return")


def adaptation(history: History) -> Figure:
    """Imagined return before and after the inner step."""
    lines = {w: series(history, f"imagination/return_{w}_adaptation") for w in ("before", "after")}
    return _plot(_iterations(history), lines, "iteration", "return of a short rollout")


def time_per_phase(history: History) -> Figure:
    """Seconds of each iteration, stacked by phase."""
    figure = Figure(figsize=(6.0, 3.4), layout="constrained")
    axes = styled(figure.add_subplot(xlabel="iteration", ylabel="seconds"))
    below = np.zeros(len(history))
    for key in [key for key in (history[-1] if history else ()) if key.startswith("timers/")]:
        label = key.removeprefix("timers/").removesuffix("_s").replace("_", " ")
        axes.bar(_iterations(history), series(history, key), bottom=below, label=label)
        below = below + series(history, key)
    if history:
        figure.legend(frameon=False, loc="outside right upper")
    return figure


def error_against_length(held: Holdings) -> Figure:
    """How the error grows when members are fed their own predictions."""
    rows, length = segment_starts(held.buffer(), REPLAY_STEPS)
    rows = np.random.default_rng(0).permutation(rows)[:REPLAY_SEGMENTS]
    predicted = free_run(held.state.dynamics.ensemble, held.buffer(), rows, length).numpy()
    real = held.buffer().data.next_obs[held.buffer().ahead(rows, length)[0]]
    std = held.buffer().data.obs.std(0)
    unit = np.where(std > 0, std, np.inf)

    def size(difference: np.ndarray) -> np.ndarray:
        return np.asarray(np.sqrt(np.square(difference / unit).mean(axis=(0, 1, 3))))

    lines = {
        "members against the real steps": size(predicted - real),
        "members against their mean": size(predicted - predicted.mean(0)),
    }
    return _plot(
        np.arange(1, length + 1), lines, "steps ahead", "RMS error / standard deviation of the data"
    )


def trajectories(held: Holdings, names: Sequence[str]) -> Figure:
    """A real stretch that the models had not seen, in the band that they gave it, entry by entry."""
    real, mean, low, high = unseen_segment(
        LearnedModel(held.state.dynamics.ensemble),
        held.buffer(),
        held.state.dynamics.calibration,
        held.settings.dynamics.valid_split_ratio,
    ).numpy()
    entries = [i for i, c in enumerate(held.state.window.obs) if not c.exogenous][:MAX_PANELS]
    columns = min(len(entries), 4)
    lines = math.ceil(len(entries) / columns)
    figure = Figure(figsize=(12.0, 0.5 + 2.3 * lines), layout="constrained")
    steps = np.arange(1, len(real) + 1)
    for number, i in enumerate(entries, start=1):
        axes = styled(figure.add_subplot(lines, columns, number, xlabel="steps ahead"))
        axes.fill_between(steps, low[:, i], high[:, i], color="C1", alpha=0.25, label="90% band")
        axes.plot(steps, real[:, i], ".-", color="C0", label="real")
        axes.plot(steps, mean[:, i], "--", color="C1", label="predicted")
        axes.set_title(printable(names[i]), parse_math=False, fontsize=10)
    figure.legend(
        *axes.get_legend_handles_labels(), frameon=False, loc="outside upper center", ncols=3
    )
    return figure


def segment_starts(buffer: ReplayBuffer, longest: int) -> tuple[np.ndarray, int]:
    """Returns a length of at most `longest`, and all rows with that many steps left in their episode."""
    rows = np.arange(len(buffer))
    episodes, positions = buffer.first_rows(rows), buffer.positions(rows)
    steps_left = np.bincount(episodes)[episodes] - positions
    length = min(longest, int(steps_left.max()))
    return np.flatnonzero(steps_left >= length), length
