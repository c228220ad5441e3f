"""Adds logs to a run, each step once."""

import zlib
from collections.abc import Sequence
from copy import copy
from dataclasses import replace

import numpy as np
import pandas as pd

from rllib_mbmpo.config.sources import Source
from rllib_mbmpo.data.columns import Columns
from rllib_mbmpo.data.dataset import Dataset, Logs
from rllib_mbmpo.data.episodes import Transitions
from rllib_mbmpo.data.ledger import Ledger
from rllib_mbmpo.data.set_points import tracking_rewards
from rllib_mbmpo.env.simulator import Simulator
from rllib_mbmpo.errors import InputError, warn
from rllib_mbmpo.holdings import Holdings
from rllib_mbmpo.logs import read_logs
from rllib_mbmpo.logs.steps import Reading
from rllib_mbmpo.logs.table import Expected, agreed_units

SAME_PERIOD = 0.1  # Two periods may differ by this share.


def _hashes(steps: Transitions, *more: np.ndarray) -> np.ndarray:
    """Hashes each step, without its reward, which another `reward_fn` would change."""
    values = (
        c.astype(np.float32) + 0.0 for a in (steps.obs, steps.action, steps.next_obs) for c in a.T
    )
    frame = pd.DataFrame(dict(enumerate([*values, *more])), copy=False)
    return np.asarray(pd.util.hash_pandas_object(frame, index=False)).view(np.int64)


def timed_keys(steps: Transitions, times: np.ndarray) -> np.ndarray:
    """Identifies each step by its time and its values."""
    return _hashes(steps, times.round(3))


def _untimed_keys(steps: Transitions, is_discrete: bool) -> np.ndarray:
    """Identifies each step by its values, and by how many equal ones came before it."""
    starts, stops = np.arange(len(steps)), np.arange(len(steps)) + 1
    if is_discrete:  # Such steps repeat by chance, so only whole episodes can be recognised.
        starts, stops = steps.episode_bounds()
    places = np.arange(len(steps)) - starts.repeat(stops - starts)
    keys = np.add.reduceat(_hashes(steps, places), starts)
    return np.repeat(keys + pd.Series(keys).groupby(keys).cumcount().to_numpy(), stops - starts)


def unseen(steps: Transitions, held: Transitions, is_discrete: bool) -> np.ndarray:
    """Says which of `steps`, which have no times, are not among `held`."""
    if not len(held):
        return np.ones(len(steps), dtype=bool)
    return ~np.isin(_untimed_keys(steps, is_discrete), _untimed_keys(held, is_discrete))


def only(steps: Transitions, is_kept: np.ndarray) -> Transitions:
    """Returns the kept steps, with an episode's end wherever the next one is missing."""
    if is_kept.all():
        return steps
    kept = steps[is_kept]
    kept.truncated[:] |= ~np.append(is_kept[1:], False)[is_kept] & ~kept.terminated
    return kept


def read(sources: list[Source], held: Holdings, simulator: Simulator) -> list[Reading]:
    """Reads all of `sources` before anything is added, and says what they leave out."""
    window, period = held.state.window, held.ledger.dataset.rows.logs.period
    units = [held.settings.unit(source.unit) for source in sources]
    implied = (
        (lambda obs, _, reached: tracking_rewards(window, obs, reached)) if window.targets else None
    )
    reward = simulator.reward.on_rows if simulator.reward else implied
    known = (simulator.stated_horizon, reward, window.obs, period)
    plant, readings = Expected(held.obs, held.action, *known), []
    for unit in dict.fromkeys(units):
        own = [source for source, name in zip(sources, units, strict=True) if name == unit]
        readings += [replace(reading, unit=unit) for reading in read_logs(own, plant)]
    for reading in readings:
        for message in reading.warnings:
            warn(message)
    return readings


def add(readings: Sequence[Reading], dataset: Dataset, obs: Columns) -> int:
    """Adds all the steps that `dataset` lacks, or none, and counts them."""
    grown, logs = copy(dataset), dataset.rows.logs
    period, units, held = logs.period, logs.units, logs.keys
    for reading in readings:
        period, units = period or reading.period, agreed_units(reading.label, units, reading.units)
        if reading.period and abs(reading.period - period) > SAME_PERIOD * period:
            unit = " s" * ("time" in reading.units)
            raise InputError(
                f"{reading.label} has a step every {reading.period:g}{unit}, but the run's other logs "
                f"have a period of {period:g}. One model cannot learn both. Give period={period:g} to "
                "resample a finer log, or time_unit if its times are not in seconds."
            )
    dataset.check_room(sum(len(reading.steps) for reading in readings))
    for reading in readings:
        is_new = np.ones(len(reading.steps), dtype=bool)
        if not reading.times or (logs.num_steps and not len(held)):
            is_discrete = all(column.classes or column.integer for column in obs)
            is_new = unseen(reading.steps, Ledger(grown).steps_of(reading.unit), is_discrete)
        if reading.times:
            keys = np.stack([timed_keys(reading.steps, times) for times in reading.times])
            keys ^= zlib.crc32(reading.unit.encode())
            is_known = np.isin(keys, held).any(0)
            held, is_new = np.append(held, keys[:, ~is_known]), is_new & ~is_known
        if is_new.any():
            grown.extend(only(reading.steps, is_new), reading.unit)
    added = len(grown) - len(dataset)
    last_size = len(grown) if added else logs.last_size
    logs = Logs(held, period, units, logs.num_steps + added, last_size)
    dataset.rows = replace(grown.rows, logs=logs)
    return added
