"""Ends a call into a simulator that has hung."""

from __future__ import annotations

import faulthandler
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import TracebackType

from rllib_mbmpo.core.settings import DEFAULT_TIMEOUT_S
from rllib_mbmpo.errors import warn

GRACE_S = 2.0


class SimulatorTimeout(BaseException):
    """Raised inside a hung call. Not an Exception, so a retry loop in the env does not swallow it."""


def _can_interrupt() -> bool:
    """Says whether signals can reach this thread."""
    return hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()


class Watchdog:
    """Allows `timeout` seconds from each `feed()`, however long the whole episode takes.

    A signal interrupts Python code, sleeps and socket waits, and the episode so far is kept. Native
    code may never look at signals. For that, an `expendable` process prints its stack and exits.
    """

    def __init__(self, timeout: float | None, expendable: bool = False) -> None:
        self._timeout = timeout or 0.0
        self._signals = bool(timeout) and _can_interrupt()
        self._exits = bool(timeout) and expendable
        self._armed_at = -GRACE_S
        if timeout not in (None, DEFAULT_TIMEOUT_S) and not (self._signals or self._exits):
            warn("The env's time-out only works in the main thread, or on a remote env runner.")

    def __enter__(self) -> Watchdog:
        if self._signals:
            self._other_timer = signal.setitimer(signal.ITIMER_REAL, 0)
            self._other_handler = signal.signal(signal.SIGALRM, self._interrupt)
            self._entered_at = time.monotonic()
        self.feed()
        return self

    def feed(self) -> None:
        """Restarts the countdown."""
        if self._signals:
            signal.setitimer(signal.ITIMER_REAL, self._timeout)
        # Arming starts a thread, which is too slow to do at every step.
        if self._exits and time.monotonic() - self._armed_at > GRACE_S / 2:
            self._armed_at = time.monotonic()
            faulthandler.dump_traceback_later(
                self._timeout + GRACE_S, exit=True, file=sys.__stderr__ or 2
            )

    def excusing(self, wait: Callable[[], None]) -> Callable[[], None]:
        """Returns `wait` as a call that restarts the countdown when it ends."""

        def wait_and_feed() -> None:
            wait()
            self.feed()

        return wait_and_feed

    def _interrupt(self, *_: object) -> None:
        raise SimulatorTimeout(
            f"The env did not answer within sample_timeout_s={self._timeout:g} seconds. If it is "
            "only slow, raise that setting."
        )

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        if self._exits:
            faulthandler.cancel_dump_traceback_later()
        if self._signals:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, self._other_handler or signal.SIG_DFL)
            delay, interval = self._other_timer
            if delay:
                left = delay - (time.monotonic() - self._entered_at)
                signal.setitimer(signal.ITIMER_REAL, max(left, 1e-3), interval)
