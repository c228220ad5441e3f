"""Ends a step of an env that hangs, and keeps signals away from a step that is being stored."""

from __future__ import annotations

import faulthandler
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType, TracebackType
from typing import Any

from rllib_mbmpo.config.settings import DEFAULT_TIMEOUT_S
from rllib_mbmpo.errors import TrainingError, warn

PATIENCE_S = 2.0
GRACE_S = 2.0


ENDING = (signal.SIGINT, signal.SIGTERM)
# A program may also save or step in a handler of these signals, which Windows lacks.
OTHERS = [
    signal.Signals[n] for n in ("SIGHUP", "SIGALRM", "SIGUSR1", "SIGUSR2") if hasattr(signal, n)
]


class _Deferral:
    """Stands in for the signals' handlers.

    Attributes:
        pending: What a handler has raised, kept until the code reaches a safe point.
        holds: For each enclosing block in which no handler may run, whether even a second signal
            must wait.
        is_over: Whether its block has ended. An interrupt may have left it installed even so.
    """

    def __init__(self, handlers: dict[signal.Signals, Any]) -> None:
        self.pending: BaseException | None = None
        self.holds: list[bool] = []
        self.is_over, self._handlers = False, handlers
        self._waiting: dict[int, FrameType | None] = {}
        self._timer: threading.Timer | None = None

    def handle(self, number: int, frame: FrameType | None) -> None:
        if self.is_over:
            signal.signal(number, self._handlers[signal.Signals(number)])
            signal.raise_signal(number)
            return
        is_urgent = self._timer is not None  # A second signal, or our patience has run out.
        self._waiting[number] = frame
        if any(self.holds):
            return
        if self.holds and not is_urgent:
            self._repeat_later(number)
            return
        self.run_handlers()
        if is_urgent and self.pending is not None:
            raise self.pending

    def run_handlers(self) -> None:
        while self._waiting and self.pending is None:
            self.stop_timer()
            number, frame = self._waiting.popitem()
            try:
                if (handler := self._handlers[signal.Signals(number)]) == signal.SIG_DFL:
                    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
                handler(number, frame)  # If the user's handler raises nothing, the work goes on.
            except BaseException as error:
                self.pending = error
                self._repeat_later(number)

    def _repeat_later(self, number: int) -> None:
        self.stop_timer()
        self._timer = threading.Timer(PATIENCE_S, _repeat, (threading.get_ident(), number))
        self._timer.daemon = True
        self._timer.start()

    def stop_timer(self) -> None:
        timer, self._timer = self._timer, None
        if timer is not None:
            timer.cancel()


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
    handlers = {number: signal.getsignal(number) for number in (*ENDING, *OTHERS)}
    handlers = {
        number: handler
        for number, handler in handlers.items()
        if callable(handler) or (handler == signal.SIG_DFL and number in ENDING)
    }
    deferral = _Deferral(handlers)
    try:
        try:
            _active.append(deferral)
            for number in handlers:
                signal.signal(number, deferral.handle)
            yield
        finally:  # Even if a signal raises here, what follows is done.
            deferral.holds.append(True)
    finally:
        deferral.stop_timer()
        _active.clear()
        deferral.is_over = True
        for number, handler in handlers.items():
            signal.signal(number, handler)
        deferral.run_handlers()
        deferral.stop_timer()
        if deferral.pending is not None:
            raise deferral.pending


@contextmanager
def held(firmly: bool = False) -> Iterator[None]:
    """Defers signals for a block, and runs no handler within it: a handler might save or close the run.

    Args:
        firmly: Whether a second signal and `PATIENCE_S` change nothing. Only for code that ends.
    """
    with deferred():
        is_main = threading.current_thread() is threading.main_thread()
        holds = _active[0].holds if is_main else []
        depth = len(holds)
        try:
            holds.append(firmly)
            yield
        finally:
            del holds[depth:]
            if is_main and not depth:
                _active[0].run_handlers()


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
            warn(
                "sample_timeout_s needs a timer's signal, which only the main thread gets, and none "
                "on Windows. Here it has no effect. Step the env on a remote env runner."
            )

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


class Turns:
    """A re-entrant lock that its last holder cannot take back ahead of a thread that is waiting.

    With a plain one, a loop of `train()` calls could keep a saving thread out for good.
    """

    def __init__(self) -> None:
        self._queue, self._lock = threading.RLock(), threading.RLock()
        self._holder: int | None = None

    @property
    def is_ours(self) -> bool:
        """Whether the calling thread holds the lock."""
        return self._holder == threading.get_ident()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        """Holds the lock for a block."""
        is_nested = self.is_ours
        if not is_nested:
            with self._queue, self._lock:  # Whoever holds the queue is next.
                pass
        with self._lock:
            try:
                self._holder = threading.get_ident()
                yield
            finally:
                self._holder = self._holder if is_nested else None
