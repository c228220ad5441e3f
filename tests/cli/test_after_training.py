"""`rllib check`, `evaluate`, `export` and `report`."""

import pickle
import re
import shelve

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import onnxruntime
import pytest
from typer.testing import CliRunner

from rllib_mbmpo import load_policy
from rllib_mbmpo.cli import app
from rllib_mbmpo.diagnostics.report import render
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.storage.checkpoint import Checkpoint
from tests.helpers import DATA, Run, assert_same_arrays, read_log, small
from tests.toy_envs import BOX, AnySpaces

CHECKPOINT = DATA / "checkpoint-v1"


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_check_exits_non_zero_on_a_problem():
    good, bad = (command("check", "--env", name) for name in ("Pendulum-v1", "Pendulum-v9"))
    assert good.exit_code == 0 and "200 steps, from TimeLimit" in good.output
    assert bad.exit_code == 1 and "Did you mean 'Pendulum-v1'" in bad.output


def test_evaluate_reports_the_real_return_and_saves_the_steps(tmp_path):
    policy, env, returns = load_policy(CHECKPOINT), gym.make("Pendulum-v1"), [0, 0]
    for index in range(2):
        obs, _ = env.reset(seed=4 + index)
        for _ in range(30):
            obs, reward, *_ = env.step(policy(obs))
            returns[index] += reward
    flags = ["--episodes", 2, "--seed", 4, "--run", "MBMPO", "--save-info", "--out"]
    output = command("evaluate", CHECKPOINT, *flags, tmp_path / "steps.pkl").output
    assert f"Mean return {np.mean(returns):.6g}, standard deviation {np.std(returns):.4g}" in output
    episodes = pickle.loads((tmp_path / "steps.pkl").read_bytes())
    assert [sum(step[3] for step in episode) for episode in episodes] == pytest.approx(returns)
    command("evaluate", CHECKPOINT, *flags, tmp_path / "shelf", "--use-shelve")
    with shelve.open(tmp_path / "shelf") as shelf:
        assert shelf["num_episodes"] == 2 and len(shelf["1"][0]) == 7


@pytest.mark.parametrize("name", ["clip.mp4", "clip.gif"])
def test_evaluate_records_a_video_and_keeps_to_its_steps(tmp_path, name):
    flags = ["--env", "Pendulum-v1", "--steps", 5, "--video", tmp_path / name]
    assert "cut after 5 steps" in command("evaluate", CHECKPOINT, *flags).output
    frames = imageio.mimread(tmp_path / name)
    assert len(frames) == 6 and np.any(frames[0] != frames[-1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["evaluate", CHECKPOINT, "--env", "CartPole-v1"], "not trained for the spaces"),
        (["evaluate", CHECKPOINT, "--config", "{lr: 1}"], "--config takes"),
        (["evaluate", CHECKPOINT, "--video", "clip.txt"], "must end in .mp4"),
        (["evaluate", CHECKPOINT, "--save-info"], "need --out"),
        (["export", CHECKPOINT, "-o", "policy.pt"], "must end in .onnx"),
        (["report", DATA.parent / "model"], "holds no MB-MPO checkpoint"),
    ],
)
def test_bad_requests_are_explained(arguments, message):
    with pytest.raises(InputError, match=message):
        command(*arguments)


def test_export_writes_the_policy_and_the_data(tmp_path):
    state = Checkpoint.read(CHECKPOINT)
    command("export", CHECKPOINT, "-o", tmp_path / "new" / "data.csv")
    again = read_log(tmp_path / "new" / "data.csv", *state.spaces())
    assert_same_arrays(vars(again), vars(state.transitions()))
    command("export", CHECKPOINT, "-o", tmp_path / "policy.onnx")
    obs = again.obs.astype(np.float32)
    (actions,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(None, {"obs": obs})
    np.testing.assert_allclose(actions, load_policy(CHECKPOINT)(obs), atol=1e-5)


def test_the_report_is_one_self_contained_page(tmp_path):
    command("report", CHECKPOINT, "-o", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert re.findall(r'(?:src|href)="(.{14})', page) == ["data:image/svg"] * 8
    assert "<dt>Real training steps</dt><dd>60</dd>" in page


def test_the_report_keeps_the_users_names_as_text(tmp_path):
    space = gym.spaces.Dict({"<b>$\\frac{$": BOX})
    state = Checkpoint.read(
        Run(lambda: AnySpaces(space, BOX), small(history_length=2)).trained().saved(tmp_path)
    )
    page = render(
        state.holdings(state.settings), state.progress, "<script>alert(1)</script>", "<img src=x>"
    )
    assert "&lt;script&gt;" in page and "&lt;img src=x&gt;" in page
    assert "<script" not in page and "<b>" not in page


def test_a_file_uri_means_the_same_to_the_commands_as_to_python(tmp_path):
    folder = Run().trained().saved(tmp_path / "my run")
    assert "%20" in folder.as_uri()
    assert "real steps" in command("export", folder.as_uri(), "-o", tmp_path / "steps.csv").output
    with pytest.raises(InputError, match="names the host 'fileserver'"):
        command("export", f"file://fileserver{folder}", "-o", tmp_path / "steps.csv")
