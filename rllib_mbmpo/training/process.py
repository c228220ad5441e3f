"""Fits this process's threads and its allocator to the learning."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rllib_mbmpo.core.choosing import THREADS
from rllib_mbmpo.training.agent import Agent

WEIGHTS_FOR_THREADS = 30_000  # Of one member. Below that, a second thread only slows it.
KEPT_BYTES = 31 * 2**20  # Just under glibc's DEFAULT_MMAP_THRESHOLD_MAX.


def keep_freed_memory() -> None:
    """Spares each meta-step the page faults of fetching its scratch memory from the kernel anew.

    glibc keeps up to twice the largest block that it has seen freed; see mallopt(3).
    """
    torch.empty(KEPT_BYTES, dtype=torch.uint8)


@contextmanager
def torch_threads(agent: Agent) -> Iterator[None]:
    """Uses the cores that were asked for. Large networks otherwise keep torch's own count.

    That is all cores, or under Tune those that the trial has reserved. Beside learners, its waiting
    threads would take the cores from them.
    """
    before, asked = torch.get_num_threads(), max(1, int(agent.settings.num_cpus_for_main_process))
    is_large = agent.ensemble.network.num_weights > WEIGHTS_FOR_THREADS
    is_open = THREADS in agent.counters.left_open and not agent.settings.cluster.num_learners
    torch.set_num_threads(before if is_large and is_open else asked)
    try:
        yield
    finally:
        torch.set_num_threads(before)
