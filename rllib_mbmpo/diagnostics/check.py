"""A quick look at an env or a log: what training will use, what it will learn, and what is wrong."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.spaces import Box

from rllib_mbmpo.config.options import parse
from rllib_mbmpo.config.sources import sources_of
from rllib_mbmpo.control.controller import Controller
from rllib_mbmpo.control.exploration import Random
from rllib_mbmpo.control.step_tests import unidentified
from rllib_mbmpo.data.entries import check_name_order, with_indices
from rllib_mbmpo.data.episodes import Transitions
from rllib_mbmpo.data.responses import MOST_ROWS, Response, responses, without_effect
from rllib_mbmpo.data.spaces import FlatSpace
from rllib_mbmpo.data.window import Window
from rllib_mbmpo.diagnostics.sufficiency import (
    INSUFFICIENT,
    coarse_readings,
    linear_step_tests,
    missing_tests,
)
from rllib_mbmpo.env.episodes import run_episode
from rllib_mbmpo.env.functions import disagreements
from rllib_mbmpo.env.interrupts import Watchdog
from rllib_mbmpo.env.jobs import Episode, EpisodeJob
from rllib_mbmpo.env.simulator import Simulator
from rllib_mbmpo.errors import InputError, TrainingError, printable

STEP_TIMEOUT_S = 60.0
if TYPE_CHECKING:
    from rllib_mbmpo.logs.steps import Reading


@dataclass
class EnvReport:
    """What `check_env` found. Printing it gives a readable summary.

    Attributes:
        facts: What will be used or learned, by topic.
        warnings: What training works around.
        errors: What would stop training.
        logs: Each log's steps, as they were understood.
        names: The names of the observation's entries, and then of the action's.
    """

    facts: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    logs: list[Reading] = field(default_factory=list, repr=False, compare=False)
    names: list[str] = field(default_factory=list, repr=False)

    @property
    def ok(self) -> bool:
        """Whether training can start."""
        return not self.errors

    def __str__(self) -> str:
        lines = [f"{topic + ': ':<15}{fact}" for topic, fact in self.facts.items()]
        lines += [f"Warning: {message}" for message in self.warnings]
        lines += [f"Error: {message}" for message in self.errors]
        if self.ok and any(message.startswith(INSUFFICIENT) for message in self.warnings):
            return "\n".join([*lines, "Training can start, but the log alone is insufficient."])
        return "\n".join([*lines, "Ready to train." if self.ok else "Not ready to train."])


def check_env(
    env: object,
    env_config: Mapping[str, Any] | None = None,
    *,
    horizon: int | None = None,
    reward_fn: Callable[..., Any] | None = None,
    termination_fn: Callable[..., Any] | None = None,
    obs_names: Sequence[str] | None = None,
    action_names: Sequence[str] | None = None,
    valid: Mapping[Any, Any] | None = None,
    data: Any = None,
    steps: int = 200,
    verbose: bool = True,
) -> EnvReport:
    """Builds the env as training would, takes random steps, and reports. Starts no Ray.

    Args:
        env: A Gymnasium id, a dotted path, a class, a function or an env.
        env_config: The env's arguments.
        horizon: The most steps of an episode.
        reward_fn: A batched reward function.
        termination_fn: A batched termination function.
        obs_names: A name for each flat entry of the observation.
        action_names: A name for each flat entry of the action.
        valid: The range outside which each entry's reading is dead.
        data: Logs, as for `initial_data`. The report says how each is understood.
        steps: The real steps to take. With 0 the env is only inspected.
        verbose: Whether to print the report as well.

    Returns:
        The findings. A fault in the env or the data is listed in `errors`, and not raised.
    """
    report = EnvReport()
    try:
        options = {"env": env, "env_config": dict(env_config or {}), "horizon": horizon}
        options |= {"reward_fn": reward_fn, "termination_fn": termination_fn}
        if env is None and data is not None:
            options |= _spaces_of(data)
        given = {"obs_names": obs_names, "action_names": action_names, "valid": valid}
        settings = parse(
            options | {key: value for key, value in given.items() if value is not None}
        )
        with closing(Simulator(settings.environment)) as simulator:
            obs, action = simulator.obs, simulator.action
            window = Window.of(obs.columns, action.columns, with_indices(settings, obs, action))
            _describe(simulator, report)
            check_name_order(simulator.obs, simulator.action)
            if data is not None:
                _read_logs(simulator, window, data, report)
            _try_out(simulator, window, steps * simulator.has_env, report)
    except (InputError, TrainingError) as error:
        report.errors.append(str(error))
    except Exception:
        report.errors.append(traceback.format_exc())
    if verbose:
        print(printable(str(report)))
    return report


def _functions(simulator: Simulator) -> dict[str, str]:
    used = {"Reward": simulator.reward, "Termination": simulator.termination}
    return {k: f"{f.name} is used" if f else "learned from real steps" for k, f in used.items()}


def _describe(simulator: Simulator, report: EnvReport) -> None:
    report.facts |= {
        "Observation": " ".join(str(simulator.obs.space).split()),
        "Action": " ".join(str(simulator.action.space).split()),
        "Episode limit": f"{simulator.horizon} steps, from {simulator.horizon_source}",
        **_functions(simulator),
    }
    report.warnings += simulator.notes
    columns = zip(simulator.action.names, simulator.action.columns, strict=True)
    if unbounded := [name for name, column in columns if not column.bounded]:
        report.warnings.append(
            f"{', '.join(unbounded)} has no finite bounds, so exploration there starts at a scale "
            "of 1. Give the action space the actuator's limits."
        )


def _spaces_of(data: Any) -> dict[str, Any]:
    """Returns spaces for a log without an env: an unbounded entry for each column that is named."""
    source = sources_of(data)[0]
    if not (source.obs and source.action):
        raise InputError("To check a log, give its env, or name its obs and action columns.")
    obs, action = (
        names if len(names) > 1 else names[0].split(",") for names in (source.obs, source.action)
    )
    return {
        "observation_space": Box(-np.inf, np.inf, (len(obs),), np.float64),
        "action_space": Box(-1e17, 1e17, (len(action),), np.float64),
        "obs_names": [name.strip() for name in obs],
        "action_names": [name.strip() for name in action],
    }


def _read_logs(simulator: Simulator, window: Window, data: Any, report: EnvReport) -> None:
    from rllib_mbmpo.logs import read_logs
    from rllib_mbmpo.logs.table import Expected, agreed_units

    def no_reward(obs: np.ndarray, *_: np.ndarray) -> np.ndarray:
        report.warnings.append(
            "The log has no reward column, so training needs track or a reward_fn."
        )
        return np.zeros(len(obs))

    reward = simulator.reward.on_rows if simulator.reward else no_reward
    plant = Expected(simulator.obs, simulator.action, simulator.stated_horizon, reward, window.obs)
    report.logs = readings = read_logs(sources_of(data), plant)
    report.names, units = [*plant.obs.names, *plant.action.names], dict[str, str]()
    for number, reading in enumerate(readings, start=1):
        suffix = f" {number}" * (len(readings) > 1)
        units = agreed_units(reading.label, units, reading.units)
        facts, warnings = describe_tags(reading, plant.obs, plant.action, window)
        report.facts |= {topic + suffix: fact for topic, fact in (reading.facts | facts).items()}
        report.warnings += reading.warnings + warnings


def _try_out(simulator: Simulator, window: Window, steps: int, report: EnvReport) -> None:
    episodes: list[Episode] = []
    while (taken := sum(episode.num_steps for episode in episodes)) < steps:
        job = EpisodeJob(
            len(episodes), steps - taken, Controller(window, Random(window, len(episodes)))
        )
        episodes.append(run_episode(simulator, job, Watchdog(STEP_TIMEOUT_S)))
        episodes[-1].check()
    if not episodes:
        return
    real = Transitions.join([episode.transitions for episode in episodes])
    report.facts["Random steps"] = (
        f"{len(real)}, with rewards from {real.reward.min():.4g} to {real.reward.max():.4g} and "
        f"{real.terminated.sum()} termination(s)"
    )
    if notes := simulator.pass_over_failing(real):
        report.warnings += notes
        report.facts |= _functions(simulator)
    report.warnings += disagreements(simulator.reward, simulator.termination, real)
    report.warnings += filter(None, [without_effect(real, simulator.obs, simulator.action)])
    low, high = np.array([(c.low, c.high) for c in simulator.obs.columns]).T
    slack = 1e-6 * np.abs(real.next_obs)
    outside = (real.next_obs < low - slack) | (real.next_obs > high + slack)
    if outside.any():
        row, column = np.argwhere(outside)[0]
        report.warnings.append(
            f"{simulator.obs.names[column]} was {real.next_obs[row, column]:.6g}, outside its "
            f"space's bounds [{low[column]:g}, {high[column]:g}]."
        )


def describe_tags(
    reading: Reading, obs: FlatSpace, action: FlatSpace, window: Window
) -> tuple[dict[str, str], list[str]]:
    """Returns each entry's unit, range and dead share, and each action's effect; and any warnings."""
    facts, warnings = {}, list[str]()
    for flat in (obs, action):
        for index, (name, values) in enumerate(
            zip(flat.names, getattr(reading.steps, flat.role).T, strict=True)
        ):
            key = f"{flat.role}_{index}"
            unit = reading.units.get(key, "(no unit)")
            facts[name] = (
                f"{values.min():.6g} to {values.max():.6g} {unit}, {reading.dead_shares[key]:.1%} dead"
            )
    steps = reading.steps[-MOST_ROWS:]
    found = responses(steps, obs.columns, action.columns)
    if found is None:
        facts |= {name: f"{facts[name]}; too few steps to tell its effect" for name in action.names}
        return facts, warnings
    tests = linear_step_tests(reading.steps, window) if window.readings else None
    unknown = [index for index, response in enumerate(found) if not response.has_effect]
    if tests:
        unknown = unidentified(tests.uncertainty.tolist())
    for index, name in enumerate(action.names):
        delay = tests.first_delays[index] if tests else None
        facts[name] += f"; {_in_words(found[index], index in unknown, delay, reading)}"
    warnings += filter(
        None, [missing_tests(steps, action, unknown), coarse_readings(steps, window)]
    )
    return facts, warnings


def _in_words(response: Response, is_unknown: bool, delay: int | None, reading: Reading) -> str:
    if is_unknown and not response.varies:
        return "does not vary enough to learn from: it is constant, or follows from the readings"
    if is_unknown:
        return "varies, but the log does not show its effect"
    if delay is None:
        return (
            "varies enough to learn from" if response.has_effect else "varies, but nothing responds"
        )
    seconds = f" ({delay * reading.period:g} s)" * ("time" in reading.units)
    return f"varies enough to learn from, with a delay of {delay} step(s){seconds}"
