import pytest
from typer.testing import CliRunner

from rllib_mbmpo.cli import app
from rllib_mbmpo.cli.experiments import read_experiments
from rllib_mbmpo.cli.planning import plan
from rllib_mbmpo.cli.yaml_files import parse_flag
from rllib_mbmpo.errors import InputError
from tests.helpers import ROOT

NAMED = """swing:
  run: MBMPO
  env: Pendulum-v1
  stop: {training_iteration: 2}
  config:
    lr: 1e-3
    use_gae: True
    grad_clip: None
"""
BOMB = "a: &a [1,1,1,1,1,1,1,1,1]\n" + "".join(
    f"{b}: &{b} [{', '.join([f'*{a}'] * 9)}]\n" for a, b in zip("abcdefgh", "bcdefghi", strict=True)
)


def planned(tmp_path, content, name="file.yaml"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    plans = []
    for experiment in read_experiments(tmp_path / name):
        with experiment.naming_the_line():
            plans += [trial.config for trial in plan(experiment, resume=False)]
    return plans


@pytest.mark.parametrize(
    "content",
    [
        NAMED,
        NAMED.replace("\n", "\r\n").replace("True", "true").encode("utf-8-sig"),
        NAMED.encode("utf-16"),
        ("# Größe\n" + NAMED).encode("cp1252"),
        NAMED.partition("\n")[2],
        "env: Pendulum-v1\nlr: 1.0E-3\nuse_gae: yes\ngrad_clip:\n",
        '{\n\t"env": "Pendulum-v1",\n\t"config": {"lr": 1e-3, "use_gae": true, "grad_clip": null}}',
    ],
)
def test_reads_yaml_as_people_write_it(tmp_path, content):
    expected = {"env": "Pendulum-v1", "lr": 0.001, "use_gae": True, "grad_clip": None}
    assert planned(tmp_path, content) == [expected]


def test_several_experiments_and_grids_expand(tmp_path):
    grid = NAMED.replace("swing", "grid").replace("1e-3", "{grid_search: [1e-2, 1e-1]}")
    assert [config["lr"] for config in planned(tmp_path, NAMED + grid)] == [0.001, 0.01, 0.1]


def test_a_python_file_gives_config_and_stop(tmp_path):
    code = (
        "from rllib_mbmpo import MBMPOConfig\nconfig = MBMPOConfig().environment('CartPole-v1')\n"
    )
    assert (
        planned(tmp_path, code + "stop = {'timesteps_total': 5}", "run.py")[0]["env"]
        == "CartPole-v1"
    )
    with pytest.raises(InputError, match=r"run\.py, line 3: NameError"):
        planned(tmp_path, code + "oops", "run.py")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (NAMED.replace("    lr", "\tlr"), "line 6: .*Indent with spaces"),
        (NAMED.replace("2}", "2"), r"line 5: .*from line 4"),
        (NAMED + "    lr: 2\n", "line 9: lr is set again, after line 6"),
        (NAMED.replace("use_gae", "use_gea"), "line 7: .*Did you mean 'use_gae'"),
        (NAMED.replace("1e-3", "-1"), "line 6: lr must be"),
        (NAMED.replace("stop", "stpo"), "line 4: .*Did you mean 'stop'"),
        (
            NAMED.replace("training_iteration", "episode_reward_man"),
            "line 4: .*'episode_reward_mean'",
        ),
        (
            NAMED.replace("training_iteration", "evaluation/episode_reward_mean"),
            "evaluation_interval",
        ),
        (NAMED.replace(": 2}", ": soon}"), "line 4: .*must be a number"),
        (NAMED.replace("MBMPO", "mbmpo"), "line 2: .*Did you mean 'MBMPO'"),
        (NAMED.replace("v1", "v7"), "line 3: No env is registered"),
        (NAMED.replace("1e-3", "{grid_search: 3}"), "grid_search"),
        (NAMED.replace("MBMPO", "PPO").replace("use_gae", "use_gea"), "line 7: PPO has no setting"),
        ("x: !!python/object/apply:os.getcwd []", "line 1: could not determine a constructor"),
        ("", "is empty"),
        ("just words", "must hold `key: value` pairs"),
        pytest.param("#" * 2**21, "larger than", id="huge"),
        pytest.param(BOMB, "expands to more values", id="aliases"),
        (b"\x89PNG\x01\x02", "must hold `key: value` pairs"),
    ],
)
def test_a_broken_file_is_named_with_its_line_and_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=rf"file\.yaml.*{message}"):
        planned(tmp_path, content)


@pytest.mark.parametrize(
    "path", sorted((ROOT / "tuned_examples").glob("*.yaml")), ids=lambda p: p.stem
)
def test_the_tuned_examples_are_valid(path):
    (experiment,) = read_experiments(path)
    assert experiment.name == path.stem and experiment.stop
    assert len(plan(experiment, resume=False)) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--scheduler", "asha"], "--scheduler is gone: pass a scheduler"),
        (["--upload-dir=s3://x"], "give the URI to --local-dir"),
        (["--checkpoint-frq", "2"], "Did you mean '--checkpoint-freq'"),
        (["--config", "{lr: "], "--config, line 1"),
        (["--stop", "5"], "--stop must hold"),
        (["--keep-checkpoints-num", "0"], "whole number from 1"),
        (["file", "missing.yaml"], "Cannot read missing.yaml"),
        (["--ray-address", "auto", "--ray-num-cpus", "2"], "joins a running cluster"),
    ],
)
def test_flags_get_a_one_line_answer(arguments, message):
    error = CliRunner().invoke(app, ["train", *arguments]).exception
    assert isinstance(error, InputError) and message in str(error) and "\n" not in str(error)


def test_an_experiments_name_cannot_leave_its_folder(tmp_path):
    (tmp_path / "a.yaml").write_text("../up:\n  run: MBMPO\n  env: Pendulum-v1\n")
    with pytest.raises(InputError, match=r"\.\./up"):
        plan(*read_experiments(tmp_path / "a.yaml"), resume=False)


def test_json_as_python_writes_it_keeps_its_numbers():
    assert parse_flag("--env-config", '{"top": -Infinity}') == {"top": -float("inf")}
