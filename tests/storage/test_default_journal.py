"""Where steps go with no `journal` setting, and that runs, saves and threads do not harm one another."""

import os
import re
import shutil
import signal
import threading

import numpy as np
import pytest

from benchmarks.trainer_kills import kill_and_recover
from rllib_mbmpo import load_policy
from rllib_mbmpo.config.privacy import state_folder
from rllib_mbmpo.errors import MBMPOWarning
from rllib_mbmpo.storage import archive, journal_folders
from rllib_mbmpo.storage.resuming import latest_state
from tests.helpers import DATA, Run, arrays_of, assert_same_arrays, small
from tests.toy_envs import Point

pytestmark = pytest.mark.filterwarnings("ignore::rllib_mbmpo.errors.MBMPOWarning")
POINT = "tests.toy_envs.Point"


def step(run, count, reward=1.0):
    for _ in range(count):
        run.observe(run.act([0.0]), reward)
    return run


def rewards(folder):
    return latest_state(folder)[0].transitions().reward.tolist()


def homeless():
    return list((state_folder() / "journals").glob("*"))


def test_it_begins_with_the_first_step_and_moves_to_each_checkpoint(tmp_path):
    run = Run(POINT)
    assert not homeless()
    assert rewards(step(run, 3) and homeless()[0]) == [1] * 3
    run.save(tmp_path / "a")
    assert not homeless() and os.listdir(tmp_path / "a") == [archive.FILE_NAME]
    step(run, 2)
    assert rewards(tmp_path / "a") == rewards(tmp_path) == [1] * 5
    step(Run.load(run.save(tmp_path / "b")), 1).close()
    assert (rewards(tmp_path / "a"), rewards(tmp_path / "b")) == ([1] * 3, [1] * 6)


def test_a_close_keeps_unsaved_steps_in_little_space_and_is_not_announced(recwarn):
    with Run(POINT, {}) as run:
        step(run, 40)
    Run(POINT)
    assert rewards(homeless()[0]) == [1] * 40 and not recwarn
    assert sum(path.stat().st_size for path in homeless()[0].rglob("*")) < 100_000


def test_a_run_that_died_is_announced_once_and_its_journal_goes_with_a_save(recwarn):
    with pytest.raises(ZeroDivisionError), Run(POINT) as run:
        step(run, 2).learn() and 1 / 0
    with pytest.warns(MBMPOWarning, match="1 earlier run") as said:
        Run(POINT)
    folder = re.search(r"Trainer.load\('(.*?)'\)", str(said[0].message))[1]
    Run(POINT)
    assert not recwarn
    with Run.load(folder) as again:
        assert step(again, 1).learn()["training_iteration"] == 2
    assert rewards(folder) == [1] * 3
    Run.load(folder).save(state_folder() / "kept")
    assert not homeless()


def test_two_runs_from_one_checkpoint_keep_apart_even_when_both_save_there(tmp_path):
    start = step(Run(POINT), 1, 0.0).save(tmp_path / "shared")
    first = step(Run.load(start), 2, 1.0)
    second = step(Run.load(start), 2, 2.0)
    assert (rewards(start), rewards(homeless()[0])) == ([0, 1, 1], [0, 2, 2])
    with pytest.warns(MBMPOWarning, match=r"That is now in .*shared\.former-"):
        second.save(start)
    step(first, 1)
    (former,) = tmp_path.glob("shared.former-*")
    assert (rewards(start), rewards(former)) == ([0, 2, 2], [0, 1, 1, 1])


@pytest.mark.parametrize("scheme", ["", "file://", "fsspec+local://"])
def test_a_save_replaces_only_earlier_states_of_its_own_run(tmp_path, scheme):
    target = f"{scheme}{tmp_path}/best"
    old = step(run := Run(POINT), 1).save(tmp_path / "old")
    step(run, 1).save(target)
    step(Run.load(step(run, 1).save(tmp_path / "last")), 1).save(target)
    assert not list(tmp_path.glob("*.former-*"))
    os.link(tmp_path / "best" / archive.FILE_NAME, tmp_path / "link")
    content = (tmp_path / "link").read_bytes()
    Run.load(old).save(target)
    assert [rewards(path) for path in tmp_path.glob("best.former-*")] == [[1] * 4]
    assert (tmp_path / "link").read_bytes() == content and rewards(tmp_path / "best") == [1]


@pytest.mark.parametrize("named", [False, True])
def test_it_follows_a_folder_that_is_renamed_while_the_run_goes_on(tmp_path, named):
    run = Run(POINT, journal=tmp_path / "a" / "steps" if named else None)
    step(run, 1).save(tmp_path / "a" / "saved")
    (tmp_path / "a").rename(tmp_path / "b")
    step(run, 1)
    (tmp_path / "b").rename(tmp_path / "c")
    run.trained().close()
    assert len(Run.load(tmp_path / "c" / "saved").buffer) == len(run.buffer) > 30
    assert os.listdir(tmp_path) == ["c"]


@pytest.mark.parametrize("loss", ["deleted", "read-only"])
def test_steps_go_to_the_state_folder_if_the_checkpoint_cannot_take_them(tmp_path, loss):
    run = step(Run(POINT), 2)
    run.save(tmp_path / "saved")
    if loss == "deleted":
        shutil.rmtree(tmp_path / "saved")
    else:
        (tmp_path / "saved" / "journal").touch()  # Permissions do not stop root.
    step(run, 1)
    assert rewards(homeless()[0]) == [1] * 3


def test_a_second_writer_and_a_copy_cost_a_live_run_nothing(tmp_path):
    live = step(Run(POINT, journal=tmp_path / "steps"), 2)
    shutil.copytree(live.save(tmp_path / "saved"), tmp_path / "copy")
    step(live, 1)
    with pytest.warns(MBMPOWarning, match="in use by another run"):
        step(Run.load(tmp_path / "steps"), 1, 2.0).save(tmp_path / "other")
    step(Run.load(tmp_path / "copy"), 1, 3.0).save(tmp_path / "copy")
    step(live, 1)
    assert journal_folders.is_live(tmp_path / "steps")
    assert [rewards(tmp_path / name) for name in ("steps", "other", "copy")] == [
        [1, 1, 1, 1],
        [1, 1, 1, 2],
        [1, 1, 3],
    ]


def test_a_checkpoint_and_its_folders_are_synced_while_the_journal_has_the_steps(
    tmp_path, monkeypatch
):
    run, synced, sync = step(Run(POINT), 2), set(), os.fsync
    (journal,) = homeless()
    monkeypatch.setattr(
        os, "fsync", lambda fd: (sync(fd), journal.exists() and synced.add(os.fstat(fd).st_ino))
    )
    folder = run.saved(tmp_path / "new" / "saved")
    needed = [folder / archive.FILE_NAME, folder, folder.parent, tmp_path]
    assert {path.stat().st_ino for path in needed} <= synced


def test_a_thread_that_keeps_saving_loses_no_step(tmp_path):
    run = step(Run(POINT), 1)
    saver = threading.Thread(target=lambda: [run.save(tmp_path) for _ in range(10)])
    saver.start()
    count = 1
    while saver.is_alive():
        count += bool(step(run, 1))
    assert rewards(tmp_path) == [1] * count


def test_a_save_in_mid_episode_keeps_the_episodes_steps(tmp_path):
    class Saving(Point):
        steps = 0

        def step(self, action):
            Saving.steps += 1
            if Saving.steps == 15:
                run.save(tmp_path / "saved")
            if Saving.steps == 18:
                shutil.copytree(tmp_path / "saved", tmp_path / "killed")
            return super().step(action)

    run = Run(Saving)
    run.save(tmp_path / "saved")
    run.train()
    assert (len(rewards(tmp_path / "killed")), len(rewards(tmp_path / "saved"))) == (17, 30)


@pytest.mark.parametrize("stop", [ZeroDivisionError, KeyboardInterrupt])
def test_a_round_that_is_cut_short_is_undone_and_can_be_done_again(tmp_path, stop):
    calls = []

    def cost(obs, action, next_obs):
        calls.append(1)
        if len(calls) == fatal:
            signal.raise_signal(signal.SIGINT) if stop is KeyboardInterrupt else 1 / 0
        return -np.abs(next_obs[:, 0])

    fatal, settings = 0, small(num_maml_steps=8, reward_fn=cost)
    whole, run = (Run(POINT, settings, journal=tmp_path / name).trained() for name in "ab")
    accepted, fatal = run.act([1.0], explore=False), len(calls) + 6
    with pytest.raises(stop):
        run.train()
    assert run.act([1.0], explore=False) == load_policy(tmp_path / "b")([1.0]) == accepted
    assert_same_arrays(arrays_of(run.trained()), arrays_of(whole.trained()))


@pytest.mark.parametrize("seed", range(4))
def test_a_kill_loses_at_most_the_step_in_flight(tmp_path, seed):
    audit = kill_and_recover(tmp_path, seed)
    assert audit["paid"] - audit["kept"] in (0, 1) and audit["each_once_in_order"]


def test_a_journal_of_0_2_opens_whole_and_goes_on(tmp_path):
    shutil.copytree(DATA / "journal-0.2.0", tmp_path, dirs_exist_ok=True)
    run = Run.load(tmp_path / "run")
    np.testing.assert_array_equal(run.buffer.data.action, np.load(tmp_path / "actions.npy"))
    run.observe(np.zeros(3) + run.act([1, 0, 3]), 5.0)
    assert rewards(tmp_path / "run")[-4:] == [0, -1, -2, 5]
