"""Uses this machine's other cores, through learners that are child processes.

Threads would not do: our operations are so small that they would queue for Python's lock.
"""

from __future__ import annotations

import os
import subprocess
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe

import torch

from rllib_mbmpo.algorithm.agent import Agent
from rllib_mbmpo.algorithm.learners import Learners, Server
from rllib_mbmpo.config.choosing import THREADS
from rllib_mbmpo.errors import warn

WEIGHTS_FOR_CORES = 25_000  # Of one member. Below that, a second core gains next to nothing.
MOST_PROCESSES = 5
PROGRAM = """
from rllib_mbmpo import importing
with importing.quickly():
    from rllib_mbmpo.algorithm.processes import serve
serve()
"""


def serve() -> None:
    """Is a helper's whole life: it answers until the main process is gone."""
    connection, server = Connection(int(sys.argv[1])), Server(int(sys.argv[2]))
    with suppress(EOFError, ConnectionError):
        connection.send_bytes(b"up")
        while True:
            connection.send_bytes(server.reply(connection.recv_bytes()))


def can_start() -> bool:
    """Says whether there is a Python to run. A program that embeds or freezes one has none."""
    return os.name == "posix" and os.path.basename(sys.executable).lower().startswith("python")


class Helper:
    """A `Learner` that ends with this object, or with this process."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.restart()

    def restart(self) -> None:
        """See `Learner`."""
        self.close()
        self._connection, theirs = Pipe()
        paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", PROGRAM, str(theirs.fileno()), str(self.threads)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": paths},
                start_new_session=True,  # Ctrl-C is for the main process to deal with.
            )
        self._has_started: bool | None = None
        self._end = weakref.finalize(self, _end, self.process, self._connection, os.getpid())

    def is_up(self) -> bool:
        """See `Learner`."""
        if self._has_started is None and self._connection.poll():
            try:
                self._has_started = bool(self.receive())
            except (OSError, EOFError):
                self._has_started = False
                warn("A helper process did not start, so fewer cores are in use.")
        return bool(self._has_started)

    def send(self, request: bytes) -> None:
        """See `Learner`."""
        self._connection.send_bytes(request)

    def receive(self) -> bytes:
        """See `Learner`."""
        return self._connection.recv_bytes()

    def close(self) -> None:
        """See `Learner`."""
        if hasattr(self, "_end"):
            self._end()


def _end(process: subprocess.Popen[bytes], connection: Connection, owner: int) -> None:
    if os.getpid() == owner:  # And not a fork of it, such as an env's.
        process.kill()
        process.wait()
        connection.close()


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
    can_share = gains and agent.device.type == "cpu" and can_start()
    count = min(cores, max(2, agent.ensemble.size), MOST_PROCESSES) if can_share else 1
    if not learners.are_remote and learners.count != count:
        learners.close()
        learners = Learners([Helper(cores // count) for _ in range(count - 1)])
    torch.set_num_threads(cores // count)
    try:
        yield learners
    finally:
        torch.set_num_threads(before)
