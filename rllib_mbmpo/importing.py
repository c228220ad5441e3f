"""Shortens the import of torch and Ray."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quickly() -> Iterator[None]:
    """Pauses the garbage collector, which would spend a fifth of the time finding nothing."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            if not gc.get_freeze_count():
                # This files all that is new with the oldest objects, which are seldom searched.
                gc.freeze()
                gc.unfreeze()
            gc.enable()
