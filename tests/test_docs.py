"""Runs the manual's code, each page from top to bottom in a folder of its own."""

import ast
import os
import re
import shutil
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

from rllib_mbmpo import MBMPOConfig
from rllib_mbmpo.cli.experiments import read_experiments
from rllib_mbmpo.cli.planning import plan
from rllib_mbmpo.settings import DynamicsSettings, MetaSettings, NetworkSettings
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(python|sh|yaml)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def shell(command):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "RAY_ADDRESS": "local"}
    done = subprocess.run(command, shell=True, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, f"{command}\n{done.stderr}"
    return done.stdout


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    for folder in ("examples", "tuned_examples"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text())], ids=lambda p: p.stem
)
def test_the_code_of_a_page_runs(page, checkout, ray_cluster):
    names, printed = {}, ""
    for language, code in BLOCK.findall(page.read_text()):
        if language == "python":
            exec(code, names)
        elif language == "yaml":
            Path("block.yaml").write_text(code)
            assert plan(*read_experiments(Path("block.yaml")), resume=False)
        else:
            for line in code.splitlines():
                if line.startswith(("rllib ", "python examples/")):
                    printed += shell(line)
    for score in re.findall(r"(?:Real return:|Mean return) (-?[\d.]+)", printed):
        assert float(score) > -400


@pytest.mark.slow
def test_the_own_env_example_learns_to_open_the_valve(checkout):
    assert float(re.search(r"for 1.5 m: \[(.*)\]", shell("python examples/own_env.py"))[1]) > 90


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_config_reference_has_todays_defaults():
    config, seen = MBMPOConfig(), set()
    for section in (ROOT / "docs" / "config.md").read_text().split("\n#"):
        nested = re.match(r"## `(\w+)`", section)
        values = getattr(config, nested[1]) if nested else vars(config)
        for name, default in re.findall(r"^\| `(\w+)` \| `(.*?)` \|", section, re.MULTILINE):
            assert values[name] == ast.literal_eval(default), name
            seen.add(name)
    kinds = (DynamicsSettings, MetaSettings, NetworkSettings)
    assert {field.name for kind in kinds for field in fields(kind)} <= seen
