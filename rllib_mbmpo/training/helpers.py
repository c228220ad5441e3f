"""Learners that are child processes, for this machine's other cores.

Threads would not do: our operations are so small that they would queue for Python's lock.
"""

from __future__ import annotations

import os
import select
import socket
import subprocess
import sys
import weakref

from rllib_mbmpo.errors import warn
from rllib_mbmpo.training.link import Link

UP = b"!"
PROGRAM = f"""
import socket, sys
from rllib_mbmpo import importing
with importing.quickly():
    from rllib_mbmpo.training.link import Link, serve
connection = socket.socket(fileno=int(sys.argv[1]))
try:
    connection.sendall({UP!r})
except ConnectionError:
    sys.exit()
serve(Link(connection), int(sys.argv[2]))
"""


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
        ours, theirs = socket.socketpair()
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
        self._starting: socket.socket | None = ours
        self._link = Link(ours)
        self._end = weakref.finalize(self, _end, self.process, self._link, os.getpid())

    def connect(self) -> Link | None:
        """See `Learner`."""
        if self._starting is None or not _is_readable(self._starting):
            return None
        is_up, self._starting = self._starting.recv(1) == UP, None
        if not is_up:
            warn("A helper process did not start, so fewer cores are in use.")
        return self._link if is_up else None

    def close(self) -> None:
        """See `Learner`."""
        if hasattr(self, "_end"):
            self._end()


def _is_readable(connection: socket.socket) -> bool:
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(0))


def _end(process: subprocess.Popen[bytes], link: Link, owner: int) -> None:
    if os.getpid() == owner:  # And not a fork of it, such as an env's.
        process.kill()
        process.wait()
        link.close()
