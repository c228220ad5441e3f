"""Lets Ctrl-C and SIGTERM end training between two steps, so that the one in flight is kept."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

from rllib_mbmpo.errors import TrainingError

PATIENCE_S = 2.0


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
