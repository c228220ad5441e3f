import json
import signal
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from gymnasium import spaces

from rllib_mbmpo import Trainer
from rllib_mbmpo.errors import InputError, TrainingError
from rllib_mbmpo.storage.archive import DESCRIPTION, FILE_NAME
from rllib_mbmpo.storage.checkpoint import Checkpoint
from rllib_mbmpo.storage.run_folders import find_checkpoint
from tests.helpers import Run, arrays_of, assert_same_arrays, small
from tests.toy_envs import BOX, AnySpaces, Point


@pytest.fixture
def folder(tmp_path):
    return Run().trained().saved(tmp_path)


def test_it_is_plain_arrays_and_json(folder):
    with np.load(folder / FILE_NAME, allow_pickle=False) as archive:
        assert json.loads(archive[DESCRIPTION])["format_version"] == 4
        assert archive["data/obs"].shape == (30, 1)
        assert all(archive[name].dtype != object for name in archive if name != DESCRIPTION)


def test_a_kill_during_a_save_leaves_the_previous_checkpoint(folder):
    before = Checkpoint.read(folder)
    code = f"""
import os, numpy, pathlib
from tests.helpers import Run
run, write, calls = Run().trained(2), numpy.lib.format.write_array, []
def dying(*args, **options):
    calls.append(write(*args, **options))
    if len(calls) == 10: os.kill(os.getpid(), 9)
numpy.lib.format.write_array = dying
run.saved({str(folder)!r})
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    assert_same_arrays(Checkpoint.read(folder).arrays, before.arrays)


@pytest.mark.parametrize("damage", ["cut", "flipped", "empty"])
def test_damage_is_reported(folder, damage):
    content = bytearray((folder / FILE_NAME).read_bytes())
    content[content.index(Checkpoint.read(folder).arrays["data/obs"].tobytes())] ^= 1
    kept = {"cut": len(content) // 2, "flipped": len(content), "empty": 0}[damage]
    (folder / FILE_NAME).write_bytes(content[:kept])
    with pytest.raises(InputError, match="is damaged"):
        Checkpoint.read(folder)


def test_a_newer_format_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / FILE_NAME, "w") as archive:
        archive.writestr(DESCRIPTION, '{"format_version": 99}')
    with pytest.raises(InputError, match=r"format version 99.*Upgrade"):
        Checkpoint.read(tmp_path)


def test_nan_is_never_saved(folder):
    run = Run().trained()
    run.agent.critic.weights.data[0, 0] = np.nan
    with pytest.raises(TrainingError, match=r"critic\.weights"):
        run.saved(folder)
    assert np.isfinite(Checkpoint.read(folder).arrays["state/agent.critic.weights"]).all()


def test_a_misfit_is_named_and_other_task_counts_are_fine(folder):
    with pytest.raises(InputError, match=r"ensemble_size'\]=3 \(here 4\)"):
        Trainer.load(folder, Point, dynamics_model={"ensemble_size": 4})
    with pytest.raises(InputError, match="other spaces"):
        Trainer.load(folder, "Pendulum-v1")
    trainer = Trainer.load(folder, Point, num_tasks=7, inner_adaptation_steps=2)
    assert trainer.train()["timesteps_total"] == 60
    assert arrays_of(trainer)["state/agent.adapted"].shape[0] == 7


def test_entries_in_another_order_are_refused(tmp_path):
    def env(*keys):
        return lambda: AnySpaces(spaces.Dict([(key, BOX) for key in keys]), BOX)

    Run(env("x", "t")).save(tmp_path)
    with pytest.raises(InputError, match=r"obs\[x\]\[0\].*in that order"):
        Trainer.load(tmp_path, env("t", "x"))


def test_it_holds_what_the_defaults_came_to(tmp_path):
    checkpoint = Checkpoint.read(Trainer("Pendulum-v1").save(tmp_path))
    assert checkpoint.shapes.member_hiddens == (80, 80, 80)
    assert isinstance(checkpoint.options["seed"], int)


def test_a_run_folder_means_its_furthest_whole_checkpoint(tmp_path):
    run, trial = Run().trained(), "trial_20260102-000000_000"
    run.save(tmp_path / trial / "checkpoint_000002")
    wanted = run.trained().saved(tmp_path / f"{trial}+1" / "checkpoint_000000")
    run.trained().save(tmp_path / "trial_20260101-000000_000" / "checkpoint_000008")
    (run.saved(tmp_path / f"{trial}+1" / "checkpoint_000001") / FILE_NAME).write_bytes(b"PK")
    assert find_checkpoint(tmp_path) == wanted
    run.save(tmp_path / "trial_20260102-000000_001" / "checkpoint_000000")
    with pytest.raises(InputError, match="several trials"):
        find_checkpoint(tmp_path)


def test_a_run_with_a_schedule_resumes_exactly(tmp_path):
    settings = small(
        entropy_coeff_schedule=((0, 0.2), (200, 0.0)),
    )
    first = Run(settings=settings).trained(2)
    second = Run.load(first.save(f"file://{tmp_path}/by-uri"), Point)
    assert second.settings == first.settings
    assert_same_arrays(arrays_of(first.trained(2)), arrays_of(second.trained(2)))
