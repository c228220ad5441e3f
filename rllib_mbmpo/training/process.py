"""Decides how a run uses this machine's cores."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rllib_mbmpo.core.choosing import THREADS
from rllib_mbmpo.training.agent import Agent
from rllib_mbmpo.training.helpers import Helper, can_start
from rllib_mbmpo.training.learners import Learners

WEIGHTS_FOR_CORES = 25_000  # Of one member. Below that, a second core gains next to nothing.
MOST_PROCESSES = 5


def _granted_cores() -> int:
    """Counts those that a container's quota allows. Torch counts the host's."""
    import joblib

    return int(joblib.cpu_count())


@contextmanager
def using_cores(agent: Agent, learners: Learners) -> Iterator[Learners]:
    """Uses the cores that were asked for. Large networks otherwise take torch's own count.

    That is all cores, or under Tune those that the trial has reserved. They go first to processes that
    take a part of the work each, and then to torch's threads, which split each operation.

    Yields:
        The `learners`, or others in their place.
    """
    before, asked = torch.get_num_threads(), max(1, int(agent.settings.num_cpus_for_main_process))
    gains = agent.ensemble.network.num_weights > WEIGHTS_FOR_CORES and not learners.are_remote
    cores = (
        min(before, _granted_cores()) if gains and THREADS in agent.counters.left_open else asked
    )
    can_spread = gains and agent.device.type == "cpu" and can_start()
    count = min(cores, max(2, agent.ensemble.size), MOST_PROCESSES) if can_spread else 1
    if not learners.are_remote and learners.count != count:
        learners.close()
        learners = Learners([Helper(cores // count) for _ in range(count - 1)])
    torch.set_num_threads(cores // count)
    try:
        yield learners
    finally:
        torch.set_num_threads(before)
