"""Adds logs to a run, each step once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from rllib_mbmpo.core.sources import Source
from rllib_mbmpo.env.simulator import Simulator
from rllib_mbmpo.errors import InputError, warn
from rllib_mbmpo.training.agent import Agent
from rllib_mbmpo.training.watch import watch

if TYPE_CHECKING:
    from rllib_mbmpo.data.logs import Reading

SAME_PERIOD = 0.1  # Two periods may differ by this share.


def read(sources: list[Source], agent: Agent, simulator: Simulator) -> list[Reading]:
    """Reads all of `sources` before anything is added, and says what they leave out."""
    from rllib_mbmpo.data.logs import Plant, read_logs  # pandas is slow to import.

    reward = simulator.reward.on_rows if simulator.reward else None
    known = (simulator.stated_horizon, reward, agent.window.obs, agent.counters.log_period)
    readings = read_logs(sources, Plant(agent.obs, agent.action, *known))
    for reading in readings:
        for message in reading.warnings:
            warn(message)
    return readings


def add(readings: Sequence[Reading], agent: Agent) -> int:
    """Adds the steps that `agent` lacks, and counts them. They stand in for the next collection."""
    from rllib_mbmpo.data.logs import agreed_units, overlap

    buffer, counters, before = agent.buffer, agent.counters, len(agent.buffer)
    period, units = counters.log_period, counters.log_units
    for reading in readings:
        period, units = period or reading.period, agreed_units(reading.label, units, reading.units)
        if reading.period and abs(reading.period - period) > SAME_PERIOD * period:
            unit = " s" * ("time" in reading.units)
            raise InputError(
                f"{reading.label} has a step every {reading.period:g}{unit}, but the run's other logs "
                f"have a period of {period:g}. One model cannot learn both. Give period={period:g} to "
                "resample a finer log, or time_unit if its times are not in seconds."
            )
    buffer.check_room(sum(len(reading.steps) for reading in readings))
    counters.log_period, counters.log_units = period, units
    watch(agent)
    for reading in readings:
        held, is_new = agent.logged_keys.cpu().numpy(), np.ones(len(reading.steps), dtype=bool)
        if not reading.times or (counters.logged_steps and not len(held)):
            is_discrete = all(column.classes or column.integer for column in agent.obs.columns)
            is_new = overlap.unseen(reading.steps, buffer.data, is_discrete)
        if reading.times:
            keys = np.stack([overlap.timed_keys(reading.steps, times) for times in reading.times])
            is_known = np.isin(keys, held).any(0)
            agent.logged_keys = torch.from_numpy(np.append(held, keys[:, ~is_known])).to(
                agent.device
            )
            is_new &= ~is_known
        if is_new.any():
            buffer.end_episode()
            buffer.add(overlap.only(reading.steps, is_new))
    if added := len(buffer) - before:
        counters.logged_steps += added
        counters.unfitted_steps += added
        counters.is_collected = True
        watch(agent, is_logged=True)
    return added
