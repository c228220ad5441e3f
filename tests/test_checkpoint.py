import json
import signal
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from rllib_mbmpo.checkpoint import DESCRIPTION, FILE_NAME, State
from rllib_mbmpo.errors import InputError, TrainingError
from rllib_mbmpo.run_folders import find_checkpoint
from tests.helpers import Run, assert_same_arrays, small


@pytest.fixture
def folder(tmp_path):
    return Run().train().save(tmp_path)


def test_it_is_plain_arrays_and_json(folder):
    with np.load(folder / FILE_NAME, allow_pickle=False) as archive:
        assert json.loads(archive[DESCRIPTION])["format_version"] == 1
        assert archive["data/obs"].shape == (30, 1)
        assert all(archive[name].dtype != object for name in archive if name != DESCRIPTION)


def test_a_kill_during_a_save_leaves_the_previous_checkpoint(folder):
    before = State.read(folder)
    code = f"""
import os, numpy, pathlib
from tests.helpers import Run
run, write, calls = Run().train(2), numpy.lib.format.write_array, []
def dying(*args, **options):
    calls.append(write(*args, **options))
    if len(calls) == 10: os.kill(os.getpid(), 9)
numpy.lib.format.write_array = dying
run.save({str(folder)!r})
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    assert_same_arrays(State.read(folder).arrays, before.arrays)


@pytest.mark.parametrize("damage", ["cut", "flipped", "empty"])
def test_damage_is_reported(folder, damage):
    content = bytearray((folder / FILE_NAME).read_bytes())
    content[content.index(State.read(folder).arrays["data/obs"].tobytes())] ^= 1
    kept = {"cut": len(content) // 2, "flipped": len(content), "empty": 0}[damage]
    (folder / FILE_NAME).write_bytes(content[:kept])
    with pytest.raises(InputError, match="is damaged"):
        State.read(folder)


def test_a_newer_format_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / FILE_NAME, "w") as archive:
        archive.writestr(DESCRIPTION, '{"format_version": 99}')
    with pytest.raises(InputError, match=r"format version 99.*Upgrade"):
        State.read(tmp_path)


def test_nan_is_never_saved(folder):
    run = Run().train()
    run.agent.critic.weights.data[0, 0] = np.nan
    with pytest.raises(TrainingError, match=r"critic\.weights"):
        run.save(folder)
    assert np.isfinite(State.read(folder).arrays["agent/critic.weights"]).all()


def test_a_misfit_is_named_and_other_task_counts_are_fine(folder):
    state = State.read(folder)
    with pytest.raises(InputError, match=r"ensemble_size'\]=3 \(here 4\)"):
        state.load_into(Run(settings=small(dynamics={"ensemble_size": 4})).agent)
    with pytest.raises(InputError, match="other spaces"):
        state.load_into(Run("Pendulum-v1").agent)
    run = Run(settings=small(num_tasks=7, meta={"inner_adaptation_steps": 2}))
    state.load_into(run.agent)
    assert len(run.train().agent.buffer) == 60


def test_a_run_folder_means_its_furthest_whole_checkpoint(tmp_path):
    run, trial = Run().train(), "trial_20260102-000000_000"
    run.save(tmp_path / "trial_20260101-000000_000" / "checkpoint_000008", iteration=9)
    run.save(tmp_path / trial / "checkpoint_000002", iteration=3)
    wanted = run.save(tmp_path / f"{trial}+1" / "checkpoint_000000", iteration=4)
    (run.save(tmp_path / f"{trial}+1" / "checkpoint_000001") / FILE_NAME).write_bytes(b"PK")
    assert find_checkpoint(tmp_path) == wanted
    run.save(tmp_path / "trial_20260102-000000_001" / "checkpoint_000000")
    with pytest.raises(InputError, match="several trials"):
        find_checkpoint(tmp_path)


def test_a_preconditioned_probabilistic_run_resumes_exactly(tmp_path):
    meta = {"precondition_critic": True, "entropy_coeff_schedule": ((0, 0.2), (200, 0.0))}
    settings = small(dynamics={"precondition": True, "probabilistic": True}, meta=meta)
    first, second = Run(settings=settings).train(2), Run(settings=settings)
    state = State.read(first.save(tmp_path))
    assert state.settings == settings
    state.load_into(second.agent)
    ends = [State.read(run.train(2).save(tmp_path)).arrays for run in (first, second)]
    assert_same_arrays(*ends)
    with pytest.raises(
        InputError, match=r"_critic=True.*precondition'\]=True.*probabilistic'\]=True"
    ):
        state.load_into(Run().agent)
