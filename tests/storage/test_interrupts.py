"""Drives a `Trainer` at random, with interrupts and failing writes, beside a plain list of its steps.

For a long search: pytest tests/storage/test_interrupts.py --hypothesis-profile long
"""

import errno
import itertools
import os
import re
import resource
import shutil
import signal
import sys
import tempfile
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rllib_mbmpo import Trainer
from rllib_mbmpo.errors import InputError, TrainingError
from rllib_mbmpo.storage.resuming import latest_state
from tests.helpers import ROOT, arrays_of, small
from tests.toy_envs import Point

pytestmark = pytest.mark.filterwarnings("ignore")
SETTINGS = small(dynamics={"train_steps": 2}, num_maml_steps=1, history_length=1)
SETTINGS |= {"observation_space": Point.observation_space, "action_space": Point.action_space}
# About how many lines of ours each call runs, so that an interrupt may land on any of them.
LINES = {"act": 600, "observe": 600, "learn": 12_000, "close": 80, "add_data": 7_000}
LINES |= {"save a": 5_000, "save b": 5_000, "load": 7_000}


@contextmanager
def interrupted(line, presses, in_storage):
    """Presses Ctrl-C at that line of the package, or of its storage. A second press does not wait."""
    root = ROOT / "rllib_mbmpo"
    files = ["storage/run", "storage/seg", "storage/loc", "storage/jou", "data/dataset", "data/jou"]
    files = [*files, "data/ledger", "env/rec", "env/int", "persistence"] if in_storage else [""]
    prefixes, lines = tuple(f"{root}/{file}" for file in files), itertools.count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(prefixes):
            return None
        if event == "line" and next(lines) == line:
            sys.settrace(None)
            for _ in range(presses):
                signal.raise_signal(signal.SIGINT)
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


@contextmanager
def full_disk(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def failing(name, number):
    """Lets that call of a function of `os` fail."""
    original, calls = getattr(os, name), itertools.count()

    def call(*arguments, **options):
        if next(calls) == number:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return original(*arguments, **options)

    return mock.patch.object(os, name, call)


def fault_of(call, kind, where):
    if kind.startswith("ctrl-c"):
        in_storage = kind.endswith("in storage")
        lines = min(LINES[call], 700) if in_storage else LINES[call]
        return interrupted(where * lines // 1_000, 1 if kind == "ctrl-c" else 2, in_storage)
    if kind == "full disk":
        return full_disk(where * (1 + where % 2 * 30))
    return failing(kind, where % 5) if kind else nullcontext()


class Rig:
    """A user's program. Each step's reward is its serial number.

    Attributes:
        taken: The steps that it knows to be stored.
        on_disk: How many of those came before a call that ended well and wrote to the disk.
    """

    def __init__(self, folder, is_named, units):
        self.folder, self.units, self.is_named = folder, units, is_named
        self.settings = SETTINGS | {"journal": folder / "run" if is_named else None}
        self.settings |= {"units": {"a": {}}} if units[0] else {}
        self.trainer, self.numbers = Trainer(**self.settings), itertools.count(1)
        self.taken, self.on_disk, self.in_flight, self.home = [], 0, [], None
        self.readings, self.dropped = dict.fromkeys(units, 0.0), set()

    def call(self, name, unit):
        self.in_flight = []
        if name == "act":
            self.trainer.act([self.readings[unit]], unit=unit)
        elif name == "observe":
            self.in_flight = [number := next(self.numbers)]
            self.readings[unit] = number / 1_000
            self.trainer.observe([number / 1_000], number, truncated=number % 5 == 0, unit=unit)
        elif name == "add_data":
            self.in_flight = [next(self.numbers) for _ in range(3)]
            x = np.array(self.in_flight) / 1_000
            log = {"obs_0": x - 0.001, "action_0": 0.0, "reward": self.in_flight, "next_obs_0": x}
            self.trainer.add_data(pd.DataFrame(log), unit=unit)
        elif name.startswith("save"):
            self.home = None
            self.home = Path(self.trainer.save(self.folder / name[-1]))
        elif name == "load":
            self.trainer = Trainer.load(self.source)
        else:
            getattr(self.trainer, name)()

    def step(self, name, unit, kind, where):
        if name == "load":
            self.trainer.close()
            self.source, found = self.read_disk()
            if self.source is None:
                return
        try:
            with fault_of(name, kind, where):
                self.call(name, unit)
        except InputError as error:  # A call out of order; or a journal that met the fault.
            assert kind or re.search(r"call act|again before|no real step", str(error))
            self.note_failure(name)
        except (KeyboardInterrupt, OSError, TrainingError):
            assert kind
            self.note_failure(name)
        else:
            self.taken = found if name == "load" else self.taken + self.in_flight
            if name == "observe" or name.startswith("save"):
                self.on_disk = len(self.taken)
        self.check()

    def note_failure(self, name):
        if name == "load":
            self.trainer = Trainer.load(self.source)
            self.taken = self.read_disk()[1]
        elif self.stored() != self.taken:
            self.taken = self.taken + self.in_flight
        else:
            self.dropped.update(self.in_flight)

    def stored(self):
        return arrays_of(self.trainer)["data/reward"].tolist()

    def read_disk(self):
        """Returns where a user would find the run after a kill, and its steps."""
        places = [self.folder / "run"] if self.is_named else [self.folder / "a", self.folder / "b"]
        found = [(None, [])]
        for place in [*places, *sorted(self.folder.glob("state/*/journals/*"))]:
            if any(place.glob("segment-*")) or any(place.glob("*.npz")):
                arrays = latest_state(place)[0].arrays
                found.append((place, arrays["data/reward"].tolist()))
        return max(reversed(found), key=lambda each: (len(each[1]), each[0] == self.home))

    def check(self):
        arrays = arrays_of(self.trainer)
        assert arrays["data/reward"].tolist() == self.taken
        np.testing.assert_allclose(
            arrays["data/next_obs"][:, 0], np.array(self.taken) / 1_000, 1e-6
        )
        _, found = self.read_disk()
        assert len(found) >= self.on_disk
        # A step that a failed call left out of the memory may have reached the journal.
        sure = [number for number in found if number not in self.dropped]
        assert sure == [number for number in self.taken if number not in self.dropped][: len(sure)]


FAULTS = ["", "", "", "ctrl-c", "ctrl-c twice", "ctrl-c twice in storage", "full disk"]
FAULTS += ["", "fsync", "replace", "rename"]
CALLS = st.tuples(
    st.sampled_from(["step", "step", "step", *LINES]),
    st.integers(0, 1),
    st.sampled_from(FAULTS),
    st.integers(0, 999).map(lambda number: number * 617 % 1_000),  # Spread out, not mostly small.
)


@given(st.booleans(), st.booleans(), st.lists(CALLS, min_size=15, max_size=40))
def test_the_stored_steps_are_those_taken_but_for_the_one_in_flight(is_named, is_fleet, calls):
    folder, units = Path(tempfile.mkdtemp()).resolve(), ["a", "b"] if is_fleet else [None, None]
    with mock.patch.dict(os.environ, XDG_STATE_HOME=str(folder / "state")):
        rig = Rig(folder, is_named, units)
        try:
            for name, unit, kind, where in calls:
                if name == "step":
                    rig.step("act", units[unit], "", 0)
                rig.step("observe" if name == "step" else name, units[unit], kind, where)
            rig.trainer.close()
            assert rig.read_disk()[1] == rig.taken or not rig.on_disk
        finally:
            with suppress(Exception):
                rig.trainer.close()
            shutil.rmtree(folder)
