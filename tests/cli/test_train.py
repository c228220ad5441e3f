"""`rllib train`, in processes of its own."""

import json
import re

import pytest

from benchmarks.kills import CAP, stop_and_resume
from rllib_mbmpo.storage.checkpoint import Checkpoint
from tests.helpers import DATA, SMALL_CONFIG, rllib
from tests.toy_envs import steps_taken

pytestmark = pytest.mark.slow


def train(tmp_path, env_config, iterations):
    config = SMALL_CONFIG | {"env_config": {"log": str(tmp_path / "log"), **env_config}}
    return [
        *("train", "--env", "tests.toy_envs.Faulty", "--config", json.dumps(config)),
        *("--stop", json.dumps({"training_iteration": iterations}), "--local-dir", tmp_path),
    ]


def last_state(output):
    return Checkpoint.read(re.findall(r"^Checkpoint.*: (\S+)$", output, re.MULTILINE)[-1])


def test_a_2023_file_runs_quietly_and_stops_on_its_reward(tmp_path):
    file = DATA / "cartpole-2023.yaml"
    options = [
        "--config",
        '{"seed": 7}',
        "--local-dir",
        tmp_path,
        "--ray-num-cpus",
        1,
        "--queue-trials",
    ]
    done = rllib("train", "file", file, *options)
    assert done.returncode == 0, done.stderr
    run = last_state(done.stdout).progress
    assert run.iteration < 20 and run.history[-1]["env_runners/episode_return_mean"] >= 190
    lines = (done.stdout + done.stderr).splitlines()
    notices = [line for line in lines if "Warning" in line]
    assert len(notices) == 3 and all(
        word in "".join(notices) for word in ("queue", "small", "effect")
    )
    (chosen,) = re.findall(r"^Chosen for this env.*(?:\n  \S.*)*", done.stdout, re.MULTILINE)
    assert len(lines) == len(notices) + len(chosen.splitlines()) + run.iteration + 3, done.stderr
    assert len(list(tmp_path.glob("*/*/checkpoint_*"))) == 3


@pytest.mark.parametrize(
    ("name", "runners"), [("SIGTERM", 0), pytest.param("SIGKILL", 2, marks=pytest.mark.thorough)]
)
def test_a_stopped_run_resumes_with_every_step_and_within_its_cap(tmp_path, name, runners):
    audit = stop_and_resume(
        tmp_path, name, "stepping", runners, whole_group=not runners, seed=runners
    )
    assert 0 < audit["paid_at_stop"] < CAP
    assert audit["paid"] <= audit["reported"] == CAP
    assert audit["paid"] - runners <= audit["kept"] == audit["distinct"]
    if name == "SIGTERM":
        assert (audit["status"], audit["says_how_to_resume"], audit["envs_left_open"]) == (
            143,
            True,
            0,
        )


@pytest.mark.thorough
def test_a_failed_trial_gives_its_cause_and_its_steps_can_be_restored(tmp_path):
    arguments = train(tmp_path, {"fault": "raise", "at": [45]}, iterations=2)
    failed = rllib(*arguments)
    assert failed.returncode == 1
    assert failed.stderr.startswith("Error: A real episode failed.")
    assert "the valve is stuck" in failed.stderr and "site-packages" not in failed.stderr
    done = rllib(*arguments, "--restore", tmp_path / "default")
    assert len(last_state(done.stdout).transitions()) == steps_taken(tmp_path / "log") - 1


@pytest.mark.thorough
def test_a_grid_runs_each_trial(tmp_path):
    config = SMALL_CONFIG | {"env": "tests.toy_envs.Point", "num_tasks": {"grid_search": [1, 2]}}
    (tmp_path / "grid.json").write_text(json.dumps(config | {"stop": {"training_iteration": 1}}))
    done = rllib("train", "-f", "grid.json", "--local-dir", "runs", cwd=tmp_path)
    folders = sorted(tmp_path.glob("runs/grid/*/checkpoint_000000"))
    assert [Checkpoint.read(folder).settings.num_tasks for folder in folders] == [1, 2], done.stderr


@pytest.mark.thorough
def test_rllibs_own_algorithms_run_with_old_keys_on_a_small_machine(tmp_path):
    config = '{"num_workers": 15, "train_batch_size": 200, "num_sgd_iter": 1}'
    stop = '{"episode_reward_mean": 1000, "timesteps_total": 400}'
    flags = ["--config", config, "--stop", stop, "--local-dir", tmp_path, "--ray-num-cpus", 1]
    done = rllib("train", "--run=PPO", "--env=CartPole-v1", *flags)
    assert done.returncode == 0, done.stderr
    assert "num_env_runners=0 instead of 15" in done.stderr
    assert done.stdout.splitlines()[-2].split()[:2] == ["2", "400"]


def test_a_broken_file_ends_without_a_traceback(tmp_path):
    (tmp_path / "bad.yaml").write_text("a: [1\nb: 2\n")
    done = rllib("train", "-f", "bad.yaml", cwd=tmp_path)
    assert done.returncode == 1 and re.fullmatch(r"Error: bad.yaml, line 2: .*\n", done.stderr)


@pytest.mark.thorough
def test_a_running_cluster_is_named_and_gets_the_env_from_the_current_folder(ray_cluster, tmp_path):
    (tmp_path / "my_plant.py").write_text(
        "from tests.toy_envs import Point\nclass Plant(Point): ...\n"
    )
    address = ray_cluster.get_runtime_context().gcs_address
    flags = ["--config", json.dumps(SMALL_CONFIG), "--stop", '{"training_iteration": 1}']
    place = ["--local-dir", f"fsspec+local://{tmp_path}/runs", "--ray-address", address]
    done = rllib("train", "--env", "my_plant.Plant", *flags, *place, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert f"Using the Ray cluster at {address}" in done.stdout
    flags[-1] = '{"training_iteration": 2}'
    done = rllib("train", "--env", "my_plant.Plant", *flags, *place, "--resume", cwd=tmp_path)
    assert last_state(done.stdout).account.real_steps == 60, done.stderr
