"""Signal handlers, full disks, shares and buckets cost no step and no checkpoint."""

import errno
import fcntl
import os
import signal
import zipfile
from unittest import mock

import pyarrow.fs
import pytest
from fsspec.implementations.local import LocalFileSystem

from rllib_mbmpo.errors import InputError, TrainingError
from rllib_mbmpo.storage.archive import FILE_NAME
from rllib_mbmpo.storage.checkpoint import Checkpoint
from rllib_mbmpo.storage.locations import folder_for
from rllib_mbmpo.storage.resuming import latest_state
from tests.helpers import Run, small
from tests.storage.test_default_journal import POINT, homeless, rewards, step
from tests.storage.test_interrupts import full_disk
from tests.toy_envs import Point

pytestmark = pytest.mark.filterwarnings("ignore::rllib_mbmpo.errors.MBMPOWarning")


def test_a_handler_may_save_and_close_while_a_call_is_under_way(tmp_path):
    def baseline(obs):
        if obs[0] > 0:
            signal.raise_signal(signal.SIGUSR1)
        return [0.0]

    run = step(Run(POINT, baseline=baseline), 1)
    run.observe(run.act([0.0]) * 0, 2.0, truncated=True)
    before = signal.signal(signal.SIGUSR1, lambda *_: (run.save(tmp_path / "a"), run.close()))
    try:
        run.act([1.0])
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert rewards(tmp_path / "a") == [1, 2]


def test_a_step_that_met_a_full_disk_is_written_once_there_is_room():
    run = step(Run(POINT), 2)
    action = run.act([0.0])
    with full_disk(0), pytest.raises(TrainingError):
        run.observe(action, 7.0)
    step(run, 1)
    assert rewards(homeless()[0]) == [1, 1, 7, 1]


def test_a_share_without_locks_keeps_its_journal(tmp_path, monkeypatch, recwarn):
    def no_lock_daemon(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", no_lock_daemon)
    step(Run(POINT, journal=tmp_path / "share"), 3).close()
    assert rewards(tmp_path / "share") == [1] * 3 and not homeless()


def test_an_upload_that_is_cut_short_leaves_a_whole_checkpoint(tmp_path):
    class Interrupted(LocalFileSystem):
        def open(self, path, mode="rb", **options):
            file = super().open(path, mode, **options)
            if "w" in mode:
                signal.raise_signal(signal.SIGINT)
            return file

    run = step(Run(POINT), 2)
    run.save(tmp_path)
    bucket = pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(Interrupted()))
    with pytest.raises(KeyboardInterrupt), folder_for(str(tmp_path), bucket) as local:
        Checkpoint.of(step(run, 1)._run).write(local)
    assert zipfile.ZipFile(tmp_path / FILE_NAME).testzip() is None


def test_a_file_uri_with_a_host_is_refused(tmp_path):
    with pytest.raises(InputError, match="fileserver"):
        Run(POINT).save(f"file://fileserver{tmp_path}/run")
    assert not os.listdir(tmp_path)


def test_the_history_of_a_long_run_is_bounded():
    progress = Run(POINT)._run.progress
    for number in range(1, 2_001):
        progress.iteration = number
        progress.remember({})
    numbers = [each["training_iteration"] for each in progress.history]
    assert len(numbers) <= 200 and (numbers[0], numbers[-1]) == (1, 2_000)


@pytest.mark.parametrize(
    "config",
    [
        {"db_password_old": "tr0ub4dor"},
        {"argv": ("--api-key", "tr0ub4dor")},
        {"x": "{'token': 'tr0ub4dor'}"},
    ],
)
def test_a_secret_stays_out_wherever_its_name_stands(tmp_path, config):
    Run(lambda **_: Point(), small(), config).save(tmp_path)
    with zipfile.ZipFile(tmp_path / FILE_NAME) as archive:
        assert not any(b"tr0ub4dor" in archive.read(name) for name in archive.namelist())


def test_learning_from_stored_steps_imports_no_env_that_only_the_checkpoint_names(
    tmp_path, monkeypatch
):
    Run(POINT).trained().save(tmp_path)
    monkeypatch.setattr("tests.toy_envs.Point.__init__", lambda *_: pytest.fail(), raising=False)
    assert Run.load(tmp_path).learn()["training_iteration"] == 2


def test_two_saves_that_fail_in_a_row_leave_the_journal_with_its_checkpoint(tmp_path, monkeypatch):
    run = Run(POINT)
    run.save(tmp_path)
    run.collect()
    with monkeypatch.context() as patch:
        patch.setattr("os.replace", mock.Mock(side_effect=OSError("The disk is gone.")))
        for _ in range(2):
            with pytest.raises(OSError):
                run.save(tmp_path)
    assert len(latest_state(tmp_path)[0].transitions()) == len(run.buffer) > 0


def test_a_named_journal_stays_in_use_after_a_close_that_found_it_empty(tmp_path):
    run = Run(POINT, journal=tmp_path)
    run._persistence.journal.rescue_folder()  # It is claimed, and nothing is written.
    run.close()
    run.collect()
    assert len(latest_state(tmp_path)[0].transitions()) == len(run.buffer) > 0
