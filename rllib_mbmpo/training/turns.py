"""Lets threads use one run in turn."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Turns:
    """A re-entrant lock that its last holder cannot take back ahead of a thread that is waiting.

    With a plain one, a loop of `train()` calls could keep a saving thread out for good.
    """

    def __init__(self) -> None:
        self._queue, self._lock = threading.RLock(), threading.RLock()
        self._holder: int | None = None

    @contextmanager
    def __call__(self) -> Iterator[None]:
        """Holds it for a block."""
        if self._holder == threading.get_ident():
            yield
            return
        with self._queue:
            self._lock.acquire()
        try:
            self._holder = threading.get_ident()
            yield
        finally:
            self._holder = None
            self._lock.release()
