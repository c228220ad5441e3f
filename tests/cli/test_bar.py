"""The progress bar, on a terminal and off one."""

import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

import pytest

from rllib_mbmpo.cli.bar import Bar, share_done
from tests.helpers import SMALL_CONFIG, rllib_command

TEXT = "[bold]:smile: " + "long/path/" * 20
SCRIPT = f"""
from rllib_mbmpo.cli.bar import Bar
with Bar("[red]name") as bar:
    bar.show(0.25)
    print({TEXT!r})
"""


def on_a_terminal(command, stdout=None):
    """Returns what the command writes to its terminal, without the control codes."""
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "80", "RAY_ADDRESS": "local"}
    process = subprocess.Popen(command, stdout=stdout or theirs, stderr=theirs, env=env)
    os.close(theirs)
    shown = b""
    with suppress(OSError):  # Linux ends a terminal with EIO.
        while chunk := os.read(ours, 4096):
            shown += chunk
    os.close(ours)
    assert process.wait() == 0, shown
    return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", shown.decode())


@pytest.mark.parametrize(
    ("result", "share"),
    [
        ({"training_iteration": 1, "timesteps_total": 600, "episode_reward_mean": 99}, 0.6),
        ({"training_iteration": 8, "timesteps_total": 600}, 0.8),
        ({"timesteps_total": 1200}, 1.0),
        ({"training_iteration": 1, "done": True}, 1.0),
        ({"episode_reward_mean": 99}, 0.0),
    ],
)
def test_the_nearest_counted_limit_gives_the_share(result, share):
    limits = {"training_iteration": 10, "timesteps_total": 1000, "episode_reward_mean": 100}
    assert share_done(result, limits) == share


def test_off_a_terminal_it_adds_nothing(capsys):
    with Bar("name") as bar:
        bar.show(0.5)
        print("row")
    assert capsys.readouterr() == ("row\n", "")


def test_names_and_printed_lines_stay_as_they_are():
    shown = on_a_terminal([sys.executable, "-c", SCRIPT])
    assert "[red]name" in shown and "25%" in shown and TEXT in shown


def test_redirected_output_still_goes_to_its_file(tmp_path):
    with (tmp_path / "log").open("w") as file:
        shown = on_a_terminal([sys.executable, "-c", SCRIPT], stdout=file)
    assert (tmp_path / "log").read_text() == TEXT + "\n"
    assert "25%" in shown and "long/path" not in shown


@pytest.mark.slow
def test_a_run_fills_it(tmp_path):
    options = ["--config", json.dumps(SMALL_CONFIG), "--stop", '{"training_iteration": 2}']
    options += ["--local-dir", tmp_path, "--experiment-name", "swing"]
    shown = on_a_terminal(rllib_command("train", "--env", "Pendulum-v1", *options))
    assert re.search(r"Starting Ray.*swing[^\n]* 50%.*100%", shown, re.DOTALL)
    assert re.search(rf"Checkpoint: {re.escape(str(tmp_path))}\S+checkpoint_\d+\r\n", shown)
