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


def read(sources: list[Source], agent: Agent, simulator: Simulator) -> list[Reading]:
    """Reads all of `sources` before anything is added, and says what they leave out."""
    from rllib_mbmpo.data.logs import Plant, read_logs  # pandas is slow to import.

    reward = simulator.reward.on_rows if simulator.reward else None
    readings = read_logs(sources, Plant(agent.obs, agent.action, simulator.stated_horizon, reward))
    for reading in readings:
        for message in reading.warnings:
            warn(message)
    return readings


def add(readings: Sequence[Reading], agent: Agent) -> int:
    """Adds the steps that `agent` lacks, and counts them. They stand in for the next collection."""
    from rllib_mbmpo.data.logs import overlap, times

    buffer, counters, before = agent.buffer, agent.counters, len(agent.buffer)
    period = counters.log_period
    for reading in readings:
        period = period or reading.period
        if reading.period and abs(reading.period - period) > times.JITTER * period:
            raise InputError(
                f"{reading.label} has a step every {reading.period:g} s, but the run's other logs "
                f"have one every {period:g} s. One model cannot learn both: resample it."
            )
    buffer.check_room(sum(len(reading.steps) for reading in readings))
    counters.log_period = period
    watch(agent)
    for reading in readings:
        if reading.times is None:
            is_discrete = all(column.classes or column.integer for column in agent.obs.columns)
            is_new = overlap.unseen(reading.steps, buffer.data, is_discrete)
        else:
            held = agent.logged_keys.cpu().numpy()
            keys = overlap.timed_keys(reading.steps, reading.times)
            is_new = ~np.isin(keys, held)
            agent.logged_keys = torch.from_numpy(np.append(held, keys[is_new])).to(agent.device)
        if is_new.any():
            buffer.end_episode()
            buffer.add(overlap.only(reading.steps, is_new))
    if added := len(buffer) - before:
        counters.logged_steps += added
        counters.unfitted_steps += added
        counters.is_collected = True
        watch(agent, is_logged=True)
    return added
