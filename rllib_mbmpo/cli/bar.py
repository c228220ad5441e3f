"""A progress bar at the foot of a terminal. It needs neither Ray nor torch, so it shows at once."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from rich import progress
from rich.console import Console

# The result keys that count up from 0. A return may start anywhere, so it tells no share.
COUNTED = (
    "num_env_steps_sampled_lifetime",
    "num_real_steps_lifetime",
    "time_total_s",
    "timesteps_total",
    "training_iteration",
)


class Bar:
    """A context that shows what is being done, how far it is, and for how long it has run.

    What is printed meanwhile goes above it. Off a terminal it shows nothing.
    """

    def __init__(self, text: str) -> None:
        console = Console(stderr=True, soft_wrap=True, markup=False, emoji=False, highlight=False)
        self._display = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            console=console,
            refresh_per_second=2,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
            disable=not (sys.stderr.isatty() and console.is_interactive),
        )
        self._task = self._display.add_task(text, total=None)

    def __enter__(self) -> Bar:
        if not self._display.disable:
            self._display.start()
            self._display.console.show_cursor()  # A killed process could not bring it back.
        return self

    def __exit__(self, *error: object) -> None:
        if not self._display.disable:
            self._display.stop()

    def begin(self, text: str) -> None:
        """Starts afresh, with a pulse until a share is known."""
        self._display.remove_task(self._task)
        self._task = self._display.add_task(text, total=None)

    def show(self, share: float) -> None:
        """Fills `share` of the bar."""
        self._display.update(self._task, total=1.0, completed=share, refresh=True)


def share_done(result: Mapping[str, Any], limits: Mapping[str, float | None]) -> float:
    """Returns how near a trial's `result` is to the first of its counted `limits`; 0 without one."""
    shares = [result.get(key, 0) / limit for key in COUNTED if (limit := limits.get(key))]
    return 1.0 if result.get("done") else min(1.0, max(shares, default=0.0))
