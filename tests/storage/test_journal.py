"""The guarantee on real steps, without Ray. A trainer that is simply dropped stands for a kill."""

import errno
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.damage import outcome_of_damage
from rllib_mbmpo import Trainer
from rllib_mbmpo.data.journal import JournalFile
from rllib_mbmpo.env import interrupts
from rllib_mbmpo.errors import InputError, MBMPOWarning, TrainingError
from rllib_mbmpo.storage import archive
from rllib_mbmpo.storage.segments import Segment
from tests.helpers import Run, arrays_of, assert_same_arrays, small
from tests.toy_envs import Faulty, Point, steps_taken

POINT, FAULTY = "tests.toy_envs.Point", "tests.toy_envs.Faulty"


def step_files(journal):
    return [file for segment in Segment.all_in(journal) for file in segment.files]


def test_a_resumed_run_equals_the_unbroken_one_and_takes_its_steps_once(tmp_path):
    run = Run(POINT, journal=tmp_path / "run", seed=None).trained()
    run.save(tmp_path / "run")
    run.collect()
    for _ in range(2):
        again = Run.load(tmp_path / "run")
        assert_same_arrays(arrays_of(again), arrays_of(run))
        again.held.watch()  # The next fit would look at the journalled steps.
        assert again.ledger.account == run.ledger.account
        assert again.ledger.monitor == run.ledger.monitor
    assert again.train()["env_runners"] == run.train()["env_runners"]
    assert_same_arrays(arrays_of(again), arrays_of(run))


def test_a_run_that_never_saved_resumes_by_load_and_by_running_the_script_again(tmp_path):
    run = Run(POINT, journal=tmp_path, seed=None, evaluation_interval=1).trained(2)
    with pytest.warns(MBMPOWarning, match="holds a run of 260 real steps"):
        again = Run(POINT, journal=tmp_path, seed=None)
    for each in (again, Run.load(tmp_path)):
        assert_same_arrays(vars(each.buffer.data), vars(run.buffer.data))
        assert (each.settings.seed, each.ledger.account.evaluation_steps) == (
            run.settings.seed,
            200,
        )


def test_the_journal_holds_only_what_the_last_checkpoint_lacks(tmp_path):
    run = Run(POINT, journal=tmp_path / "journal")
    for _ in range(3):
        assert len(step_files(tmp_path / "journal")) == 0
        run.trained().save(tmp_path / "saved")
    assert sum(file.stat().st_size for file in (tmp_path / "journal").rglob("*.*")) < 500


def test_the_last_save_resumes_and_any_other_checkpoint_rolls_back(tmp_path):
    run = Run(POINT, journal=tmp_path / "steps")
    old, last = (run.trained().save(tmp_path / name) for name in ("old", "last"))
    run.trained()
    loaded = [Run.load(old), Run.load(last), Run.load(last, journal=None), Run.load(tmp_path)]
    assert [len(each.buffer) for each in loaded] == [30, 90, 60, 90]
    run.close()
    with pytest.warns(MBMPOWarning, match="does not continue from the steps in"):
        Run.load(old, journal=tmp_path / "steps").train()
    assert len(step_files(tmp_path / "steps")) == 6
    assert len(Run.load(tmp_path / "steps").buffer) == 60


def test_a_checkpoint_inside_the_runs_folder_is_taken_as_it_is_and_the_folder_may_move(tmp_path):
    run = Run(POINT, journal=tmp_path / "run")
    run.trained().save(tmp_path / "run" / "first")
    run.trained()
    assert len(Run.load(tmp_path / "run" / "first").buffer) == 30
    shutil.move(tmp_path / "run", tmp_path / "moved")
    assert len(Run.load(tmp_path / "moved").buffer) == 60


@given(st.lists(st.sampled_from("aaaoooosrle"), max_size=30))
def test_whatever_a_users_loop_does_a_reload_finds_the_same_run(tmp_path_factory, events):
    folder = tmp_path_factory.mktemp("own")
    spaces = {"observation_space": Point.observation_space, "action_space": Point.action_space}
    run, x = Run(None, journal=folder, **spaces), 0.0
    run.act([x])
    for event in events:
        try:
            if event == "a":
                run.act([x])
            elif event in "oe":
                run.observe([x := x + 0.125], x, truncated=event == "e")
            elif event == "l":
                run.learn()
            elif event == "s":
                run.save(folder)
            else:
                run = Run.load(folder)
        except InputError:
            pass
        loaded = Run.load(folder)
        assert_same_arrays(vars(loaded.buffer.data), vars(run.buffer.data))
        for name in ("real_steps", "episodes", "episodes_started"):
            assert getattr(loaded.ledger.account, name) == getattr(run.ledger.account, name)


SCRIPT = """
import sys
from tests.helpers import Run
from tests.toy_envs import Faulty
Faulty.close = lambda self: print("closed")
config = {"log": sys.argv[1] + "/log", "fault": sys.argv[2], "at": [15]}
Run("tests.toy_envs.Faulty", env_config=config, journal=sys.argv[1], max_real_steps=50).train()
"""


@pytest.mark.parametrize(("name", "status"), [("SIGINT", -2), ("SIGTERM", 143), ("SIGKILL", -9)])
def test_a_signal_loses_at_most_the_step_in_flight_and_the_cap_holds(tmp_path, name, status):
    command = [sys.executable, "-c", SCRIPT, tmp_path, name]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, steps_taken(tmp_path / "log")) == (status, 15)
    if name != "SIGKILL":
        assert done.stdout == "closed\n" and f"To go on: Trainer.load('{tmp_path}')" in done.stderr
    run, lost = Run.load(tmp_path), int(name == "SIGKILL")
    assert (len(run.buffer), run.ledger.account.lost_steps) == (15 - lost, lost)
    while not (result := run.train())["done"]:
        pass
    assert result["num_real_steps_lifetime"] == steps_taken(tmp_path / "log") == 50
    assert len(np.unique(run.buffer.data.obs[:30])) == 30


def test_a_signal_ends_a_step_that_does_not_return(tmp_path, monkeypatch):
    class Stuck(Point):
        def step(self, action):
            signal.raise_signal(signal.SIGINT)
            time.sleep(20)
            returned.append(True)

    returned = []
    monkeypatch.setattr(interrupts, "PATIENCE_S", 0.05)
    run = Run(Stuck, journal=tmp_path)
    with pytest.raises(KeyboardInterrupt), pytest.warns(MBMPOWarning, match="Interrupted"):
        run.train()
    assert Run.load(tmp_path).ledger.account.lost_steps == 1 and not returned
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_users_own_handler_that_raises_nothing_lets_training_go_on(tmp_path):
    seen = []
    before = signal.signal(signal.SIGTERM, lambda *_: seen.append(1))
    try:
        run = Run(Faulty, env_config={"log": tmp_path / "log", "fault": "SIGTERM", "at": [5]})
        assert (run.train()["timesteps_total"], seen) == (30, [1])
    finally:
        signal.signal(signal.SIGTERM, before)


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_kill_during_a_save_leaves_a_checkpoint_with_its_journal(tmp_path, monkeypatch, moment):
    run, write = Run(POINT, journal=tmp_path / "run").trained(), archive.write
    run.save(tmp_path / "run")
    run.train()

    def copying(*arguments):
        if moment == "after":
            write(*arguments)
        shutil.copytree(tmp_path / "run", tmp_path / "killed")

    with monkeypatch.context() as patch:
        patch.setattr(archive, "write", copying)
        run.save(tmp_path / "run")
    shutil.rmtree(tmp_path / "run")
    again = Run.load(tmp_path / "killed")
    assert_same_arrays(vars(again.buffer.data), vars(run.buffer.data))
    again.trained(2)
    assert len(Segment.all_in(tmp_path / "killed")) == 1
    assert len(Run.load(tmp_path / "killed").buffer) == len(again.buffer)


def test_a_save_that_fails_names_its_cause_and_the_steps_survive(tmp_path, monkeypatch):
    run = Run(POINT, journal=tmp_path).trained()

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with (
        monkeypatch.context() as patch,
        pytest.raises(OSError, match=r"No space.*state.npz") as caught,
    ):
        patch.setattr("os.fsync", full)
        run.save(tmp_path / "saved")
    assert "still in the journal" in caught.value.__notes__[0]
    assert len(Run.load(tmp_path).buffer) == 30 and not any((tmp_path / "saved").iterdir())


def test_a_journal_that_cannot_be_written_stops_the_stepping(tmp_path, monkeypatch):
    run = Run(Faulty, env_config={"log": tmp_path / "log"}, journal=tmp_path)
    write = JournalFile.write

    def on_a_full_disk(file, record):
        if steps_taken(tmp_path / "log") == 4 and "step" in record:
            file._file = open("/dev/full", "wb", buffering=0)
        write(file, record)

    monkeypatch.setattr(JournalFile, "write", on_a_full_disk)
    with pytest.raises(TrainingError, match=r"Cannot write the journal .*No space left"):
        run.train()
    assert len(run.buffer) == steps_taken(tmp_path / "log") == 4


@pytest.mark.parametrize("fault", ["damaged", "newer", "deleted"])
def test_a_run_whose_checkpoint_is_unreadable_is_refused_and_not_begun_again(tmp_path, fault):
    run = Run(POINT, journal=tmp_path)
    run.trained().save(tmp_path / "checkpoint_0")
    file = run.trained().saved(tmp_path / "checkpoint_1") / archive.FILE_NAME
    if fault == "newer":
        archive.write(file.parent, {"format_version": 99}, {})
    else:
        file.write_bytes(b"PK") if fault == "damaged" else file.unlink()
    cause = {"damaged": "checkpoint_1/.* is damaged", "newer": "version 99", "deleted": "is gone"}
    for resume in (lambda: Trainer.load(tmp_path), lambda: Run(POINT, journal=tmp_path)):
        with pytest.raises(InputError, match=cause[fault]):
            resume()


def test_a_torn_last_record_is_dropped_and_the_run_goes_on(tmp_path):
    Run(POINT, journal=tmp_path).trained()
    last = step_files(tmp_path)[-1]
    lines = last.read_bytes().splitlines(keepends=True)
    last.write_bytes(b"".join(lines[:12]) + lines[12][:20])
    again = Run.load(tmp_path)
    assert (len(again.buffer), again.ledger.account.lost_steps) == (25, 1)
    assert len(Run.load(again.trained() and tmp_path).buffer) == 35


@pytest.fixture(scope="module")
def whole_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    run = Run(POINT, small(), journal=folder)
    run.trained().save(folder / "checkpoint_0")
    run.train()
    return folder


@pytest.mark.parametrize("seed", range(3))
def test_damage_to_any_file_is_named_or_does_no_harm(whole_run, seed):
    rng = np.random.default_rng(seed)
    outcomes = {outcome_of_damage(whole_run, Trainer.load, rng) for _ in range(20)}
    assert "named" in outcomes and outcomes <= {"named", "whole", "torn end dropped"}


@pytest.mark.parametrize(
    ("journal", "message"), [("s3://bucket/run", "a folder"), (True, "a path")]
)
def test_a_journal_must_be_a_folder(journal, message, tmp_path):
    with pytest.raises(InputError, match=f"journal must be {message}"):
        Run(journal=journal)
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot be kept in"):
        Run(journal=tmp_path / "file")
