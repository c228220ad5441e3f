"""Ends a step of an env that hangs, and lets Ctrl-C and SIGTERM end training between two steps."""

from __future__ import annotations

import faulthandler
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType, TracebackType
from typing import Any

from rllib_mbmpo.config.settings import DEFAULT_TIMEOUT_S
from rllib_mbmpo.errors import TrainingError, warn

PATIENCE_S = 2.0
GRACE_S = 2.0


class _Deferral:
    """What a signal's handler raised, kept until the code reaches a safe point."""

    def __init__(self) -> None:
        self.pending: BaseException | None = None
        self.timer: threading.Timer | None = None

    def handle(self, handler: Any, number: int, frame: FrameType | None) -> None:
        if self.pending is not None:  # A second signal, or our patience has run out.
            raise self.pending
        try:
            if handler == signal.SIG_DFL:
                raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
            handler(number, frame)  # One of the user's that raises nothing lets training go on.
        except BaseException as error:
            self.pending = error
            self.timer = threading.Timer(PATIENCE_S, _repeat, (threading.get_ident(), number))
            self.timer.daemon = True
            self.timer.start()


def _repeat(thread: int, number: int) -> None:
    if hasattr(signal, "pthread_kill"):  # This ends a blocking call too, but Windows lacks it.
        signal.pthread_kill(thread, number)
    else:
        signal.raise_signal(number)


_active: list[_Deferral] = []


@contextmanager
def deferred() -> Iterator[None]:
    """Holds back what a signal would raise until `check`, the block's end, or `PATIENCE_S`."""
    if _active or threading.current_thread() is not threading.main_thread():
        yield
        return
    deferral = _Deferral()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    handlers = {
        n: handler for n, handler in handlers.items() if handler not in (None, signal.SIG_IGN)
    }
    _active.append(deferral)
    try:
        for number, handler in handlers.items():
            signal.signal(number, partial(deferral.handle, handler))
        yield
    finally:
        if deferral.timer is not None:
            deferral.timer.cancel()
        _active.clear()
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if deferral.pending is not None:
            raise deferral.pending


def pending() -> BaseException | None:
    """Returns what a signal has asked to be raised, if anything."""
    return next((deferral.pending for deferral in _active), None)


def check() -> None:
    """Marks a safe point: raises what is pending."""
    if (error := pending()) is not None:
        raise error


@contextmanager
def exit_as_error(source: str) -> Iterator[None]:
    """Turns a `sys.exit()` in the user's code into an error. A real SIGTERM still ends the process."""
    with deferred():
        try:
            yield
        except SystemExit as error:
            check()
            raise TrainingError(f"{source} called sys.exit({error.code!r}).") from error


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
