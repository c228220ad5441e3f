"""Runs one real episode, and keeps its steps whatever goes wrong."""

import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from rllib_mbmpo.control.controller import Driver
from rllib_mbmpo.data.episodes import Transition, Transitions
from rllib_mbmpo.data.journal import JournalFile
from rllib_mbmpo.data.seeds import seeded_globals
from rllib_mbmpo.data.spaces import FlatSpace, read_back, untracked, unusable_entry
from rllib_mbmpo.data.window import Window
from rllib_mbmpo.env import interrupts
from rllib_mbmpo.env.interrupts import Watchdog
from rllib_mbmpo.env.jobs import Episode, EpisodeJob, Position
from rllib_mbmpo.env.recorder import Recorder, is_stepping
from rllib_mbmpo.env.simulator import Simulator
from rllib_mbmpo.errors import InputError, TrainingError

# Where an env that resets itself puts the last observation: Gymnasium, its earlier versions, and SB3.
FINAL_OBS_KEYS = ("final_obs", "final_observation", "terminal_observation")


class Step(NamedTuple):
    """What the env returned, in its own structure. After a reset, `action` is None."""

    obs: Any
    action: Any
    reward: float
    terminated: bool
    truncated: bool
    info: dict[str, Any]


class _BadValue(Exception):
    pass


def run_episode(
    simulator: Simulator,
    job: EpisodeJob,
    watchdog: Watchdog | None = None,
    observer: Callable[[Step], None] | None = None,
    permit: Callable[[], None] = interrupts.check,
) -> Episode:
    """Steps the env until it ends, or the horizon or `job.max_steps` is reached.

    Args:
        simulator: The env.
        job: What to do.
        watchdog: Times each call into the env.
        observer: Is shown the reset and each step.
        permit: Is called before the reset and each step. It may wait, or raise to end the episode.

    Returns:
        The steps taken, and whatever went wrong. Only a signal's exception is raised.
    """
    episode, watchdog = Episode(simulator.no_steps()), watchdog or Watchdog(None)
    seed, rows, file = job.seed + (job.start.step if job.start else 0), list[Transition](), None
    recorder = Recorder(lambda: file, episode.records.append)
    try:
        with interrupts.deferred(), simulator.in_use(job.horizon), seeded_globals(seed):
            with watchdog, _reporting_faults(episode):
                if job.journal and job.journal.parent.is_dir():  # Another node may not see it.
                    file = JournalFile(job.journal)
                share = {} if job.is_evaluation else {"share": job.share}
                recorder.note(job.unit, episode=job.number, evaluation=job.is_evaluation, **share)
                for step in _steps(
                    simulator, job, episode, watchdog.excusing(permit), recorder, rows
                ):
                    if observer:
                        observer(step)
    finally:
        with _reporting_faults(episode):
            _record_end(job, episode, recorder, file)
    if rows:
        episode.transitions = Transitions.of_rows(rows)
        episode.transitions.truncated[-1] |= not (rows[-1].terminated or episode.paused_at)
    return episode


def _record_end(
    job: EpisodeJob, episode: Episode, recorder: Recorder, file: JournalFile | None
) -> None:
    """Counts a fault, and the step that it or a signal has cut short."""
    counts = {
        "env_errors": int(bool(episode.error)),
        "non_finite_steps": int(bool(episode.bad_value)),
    }
    if is_stepping(episode.records):
        kind = "evaluation" if job.is_evaluation else "sampled"
        counts["lost_steps" if episode.interrupted else f"{kind}_steps"] = 1
    if recorder.is_behind:  # The journal takes no more.
        episode.records.append({"counts": counts})
        return
    if any(counts.values()):
        recorder.note(counts=counts)
    if file:
        file.finish()
        episode.is_journalled = True


@contextmanager
def _reporting_faults(episode: Episode) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if error is interrupts.pending() or isinstance(error, KeyboardInterrupt):
            episode.interrupted = True
        elif isinstance(error, _BadValue):
            episode.bad_value = str(error)
        elif isinstance(error, InputError | TrainingError):
            episode.error = str(error)
        else:  # SystemExit too: an env does not get to end the program.
            episode.error = traceback.format_exc()


def _steps(
    simulator: Simulator,
    job: EpisodeJob,
    episode: Episode,
    permit: Callable[[], None],
    recorder: Recorder,
    rows: list[Transition],
) -> Iterator[Step]:
    env, window, horizon = simulator.env, job.controller.window, job.horizon or simulator.horizon
    if job.start is None:
        permit()
        raw_obs, info = _unpack(env.reset(seed=job.seed), "reset", "obs, info")
        obs = _reading(simulator, window, raw_obs, "reset()")
        yield Step(raw_obs, None, 0.0, False, False, info)
        first, driver = 0, Driver()
    else:
        obs, first, driver = job.start
    for step in range(first, first + job.max_steps):
        if step - first == job.pause_after:
            episode.paused_at = Position(obs, step, driver)
            return
        raw_action = simulator.within_space(
            real_action(driver.act(job.controller, obs, step), simulator.action)
        )
        action = simulator.action.flatten(raw_action)
        permit()
        recorder.begin(job.unit)
        result = env.step(raw_action)
        raw_obs, reward, terminated, truncated, info = _unpack(
            result, "step", "obs, reward, terminated, truncated, info"
        )
        notes = info if isinstance(info, Mapping) else {}
        if terminated or truncated:
            raw_obs = next((notes[k] for k in FINAL_OBS_KEYS if notes.get(k) is not None), raw_obs)
        next_obs, reward = _reading(simulator, window, raw_obs, "step()"), _reward(reward)
        is_time_up = step + 1 >= horizon
        action = read_back(notes.get("applied_action"), action, simulator.action)
        # An env that ends itself just then is reporting its time limit.
        terminated, truncated = bool(terminated) and not is_time_up, bool(truncated) or is_time_up
        episode.complete = terminated or truncated
        rows.append(Transition(obs, action, reward, next_obs, terminated, truncated))
        marks: dict[str, float] = {"reset": True} if step == 0 else {}
        if (
            episode.complete
            and (success := notes.get("is_success", notes.get("success"))) is not None
        ):
            episode.success = marks["success"] = float(np.all(success))
        if job.is_evaluation:
            recorder.note(counts={"evaluation_steps": 1})
        else:
            recorder.end(job.unit, rows[-1], **marks)
        yield Step(raw_obs, raw_action, reward, terminated, truncated, info)
        if episode.complete:
            return
        driver.observe(rows[-1])
        obs = next_obs


def real_action(chosen: np.ndarray, space: FlatSpace) -> Any:
    """Returns a controller's action [A] in the env's structure: finite, and within the space."""
    if not np.isfinite(chosen).all():
        problem = unusable_entry(chosen, space.names)
        raise TrainingError(f"The policy's action is not finite ({problem}); it was not applied.")
    return space.unflatten(chosen, clip=True)


def _unpack(result: Any, method: str, names: str) -> Any:
    if not isinstance(result, tuple | list) or len(result) != len(names.split()):
        raise InputError(f"{method}() must return ({names}), but returned {result!r:.200}.")
    return result


def _reward(reward: Any) -> float:
    if reward is None or (values := np.asarray(untracked(reward), dtype=np.float64)).size != 1:
        raise InputError(f"step() must return one number as the reward, not {reward!r:.200}.")
    if problem := unusable_entry(values, ["reward"]):
        raise _BadValue(f"step() returned {problem}")
    return float(values.item())


def _reading(simulator: Simulator, window: Window, obs: Any, source: str) -> np.ndarray:
    row = simulator.obs.flatten(obs)
    if problem := window.dead_reading(row, simulator.obs.names):
        raise _BadValue(f"{source} returned {problem}")
    return row
