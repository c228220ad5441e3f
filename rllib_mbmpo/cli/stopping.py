"""Makes SIGTERM end `rllib train` as Ctrl-C does."""

import os
import shlex
import signal
import sys
import threading
import time
from types import FrameType

from rllib_mbmpo import ray_hooks

SILENT_POLLS = 3


class Stopping:
    """Knows which signal came.

    Attributes:
        status: What the command exits with if it is interrupted.
    """

    def __init__(self) -> None:
        self.status, self._has_said = 128 + signal.SIGINT, False

    def listen(self) -> None:
        """Takes over SIGTERM. Call it again after `ray.init`, which puts in a handler of its own."""
        signal.signal(signal.SIGTERM, self._as_ctrl_c)

    def _as_ctrl_c(self, number: int, frame: FrameType | None) -> None:
        self.status = 128 + number
        if "ray.experimental.internal_kv" in sys.modules:
            threading.Thread(target=self._leave_if_ray_is_gone, daemon=True).start()
        handler = signal.getsignal(signal.SIGINT)  # Tune's, while it runs.
        (handler if callable(handler) else signal.default_int_handler)(signal.SIGINT, frame)

    def _leave_if_ray_is_gone(self) -> None:
        """Exits if Ray's daemons got the signal too. Tune would wait a minute for an answer."""
        silent = 0
        while silent < SILENT_POLLS:
            time.sleep(0.5)
            silent = silent + 1 if ray_hooks.shared("any key") == ray_hooks.NO_ANSWER else 0
        if not self._has_said:
            self.say_how_to_resume()
            os._exit(self.status)

    def say_how_to_resume(self) -> None:
        """Prints the command that resumes this run."""
        words = ["rllib", *(word for word in sys.argv[1:] if word != "--resume"), "--resume"]
        advice = (
            f"\nInterrupted. To continue with the data collected so far:\n  {shlex.join(words)}"
        )
        if not self._has_said:
            self._has_said = True
            print(advice, flush=True)
