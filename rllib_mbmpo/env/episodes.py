"""Runs one real episode, and keeps its steps whatever goes wrong."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rllib_mbmpo.control.controllers import Controller, real_action
from rllib_mbmpo.core.spaces import unusable_entry
from rllib_mbmpo.core.trajectories import Transition, Transitions, as_float
from rllib_mbmpo.env.simulator import Simulator
from rllib_mbmpo.env.watchdog import SimulatorTimeout, Watchdog
from rllib_mbmpo.errors import InputError, TrainingError


@dataclass(frozen=True)
class EpisodeJob:
    """All that a runner needs for one episode.

    Attributes:
        seed: For the env's reset.
        max_steps: The most calls to `step()`.
        controller: Picks the actions.
        horizon: The episode's limit, if not the simulator's.
    """

    seed: int
    max_steps: int
    controller: Controller
    horizon: int | None = None


class Step(NamedTuple):
    """What the env returned, in its own structure. After a reset, `action` is None."""

    obs: Any
    action: Any
    reward: float
    terminated: bool
    truncated: bool
    info: dict[str, Any]


@dataclass
class Episode:
    """The outcome of an `EpisodeJob`.

    Attributes:
        transitions: The usable steps.
        num_steps: The calls to `step()`, one that failed included.
        complete: Whether the env or the horizon ended it, so that its return is meaningful.
        bad_value: Describes the NaN or infinity that ended it early.
        error: The traceback of the exception that ended it early.
        interrupted: Whether Ctrl-C ended it.
    """

    transitions: Transitions
    num_steps: int = 0
    complete: bool = False
    bad_value: str | None = None
    error: str | None = None
    interrupted: bool = False


class _BadValue(Exception):
    pass


def run_episode(
    simulator: Simulator,
    job: EpisodeJob,
    watchdog: Watchdog | None = None,
    observer: Callable[[Step], None] | None = None,
) -> Episode:
    """Steps the env until it ends, or the horizon or `job.max_steps` is reached. Never raises."""
    episode = Episode(simulator.no_steps())
    rows: list[Transition] = []
    try:
        with simulator.in_use(job.horizon), watchdog or Watchdog(None) as guard:
            for step, row in _steps(simulator, job, episode):
                if row:
                    rows.append(row)
                if observer:
                    observer(step)
                guard.feed()
    except _BadValue as error:
        episode.bad_value = str(error)
    except (InputError, TrainingError) as error:
        episode.error = str(error)
    except (Exception, SimulatorTimeout):
        episode.error = traceback.format_exc()
    except KeyboardInterrupt:
        episode.interrupted = True
    if rows:
        episode.transitions = Transitions.of_rows(rows)
        episode.transitions.truncated[-1] |= not episode.transitions.terminated[-1]
    return episode


def _steps(
    simulator: Simulator, job: EpisodeJob, episode: Episode
) -> Iterator[tuple[Step, Transition | None]]:
    env, window, horizon = simulator.env, job.controller.window, job.horizon or simulator.horizon
    raw_obs, info = _unpack(env.reset(seed=job.seed), "reset", "obs, info")
    obs = _finite(simulator.obs.flatten(raw_obs), simulator.obs.names, "reset()")
    yield Step(raw_obs, None, 0.0, False, False, info), None
    state = window.start(as_float(obs[None]))
    while not episode.complete and episode.num_steps < job.max_steps:
        raw_action = real_action(job.controller, state, episode.num_steps, simulator.action)
        action = simulator.action.flatten(raw_action)
        episode.num_steps += 1
        raw_obs, reward, terminated, truncated, info = _unpack(
            env.step(raw_action), "step", "obs, reward, terminated, truncated, info"
        )
        next_obs = _finite(simulator.obs.flatten(raw_obs), simulator.obs.names, "step()")
        reward = _finite(_scalar(reward), ["reward"], "step()")[0]
        terminated = bool(terminated)
        truncated = bool(truncated) or episode.num_steps >= horizon
        episode.complete = terminated or truncated
        row = Transition(obs, action, reward, next_obs, terminated, truncated)
        yield Step(raw_obs, raw_action, reward, terminated, truncated, info), row
        obs = next_obs
        state = window.shift(state, *(as_float(np.array([x])) for x in (action, reward, obs)))


def _unpack(result: Any, method: str, names: str) -> Any:
    if not isinstance(result, tuple | list) or len(result) != len(names.split()):
        raise InputError(f"{method}() must return ({names}), but returned {result!r:.200}.")
    return result


def _scalar(reward: Any) -> np.ndarray:
    if reward is None or np.size(reward) != 1:
        raise InputError(f"step() must return one number as the reward, not {reward!r:.200}.")
    return np.asarray(reward, dtype=np.float64).reshape(1)


def _finite(values: np.ndarray, names: list[str], source: str) -> np.ndarray:
    if problem := unusable_entry(values, names):
        raise _BadValue(f"{source} returned {problem}")
    return values
