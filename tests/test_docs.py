"""Runs the manual's code, each page from top to bottom in a folder of its own."""

import re
from pathlib import Path

import pytest

from ci import config_tables, pages
from rllib_mbmpo.cli.experiments import read_experiments
from rllib_mbmpo.cli.planning import plan
from rllib_mbmpo.config.options import FLAT, NESTED
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
YAML = re.compile(r"^```yaml\n(.*?)^```", re.MULTILINE | re.DOTALL)
# What the policy that a page trains and then runs must reach.
LEAST_RETURN = {"README": -200, "deployment": 195, "logged-data": -300, "rllib-and-tune": -400}
LONG_PAGES = "clusters command-line deployment fleets logged-data own-parts rllib-and-tune".split()


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    pages.copy_examples(tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=[pytest.mark.thorough] * (page.stem in LONG_PAGES))
        for page in PAGES
        if pages.BLOCK.search(page.read_text())
    ],
)
def test_the_code_of_a_page_runs(page, checkout, ray_cluster):
    printed = "".join(pages.run(page.read_text()))
    for experiment in YAML.findall(page.read_text()):
        Path("block.yaml").write_text(experiment)
        assert plan(*read_experiments(Path("block.yaml")), resume=False)
    for plot in re.findall(r"images/(.*\.png)", page.read_text()) * (
        page.parent.name == "tutorials"
    ):
        assert Path(plot).exists()
    scores = re.findall(r"(?:Real return:|Mean return) (-?[\d.]+)", printed)
    assert len(scores) == (page.stem in LEAST_RETURN)
    assert all(float(score) > LEAST_RETURN[page.stem] for score in scores)


@pytest.mark.slow
def test_the_own_env_example_learns_to_open_the_valve(checkout):
    assert (
        float(re.search(r"for 1.5 m: \[(.*)\]", pages.shell("python examples/own_env.py"))[1]) > 90
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_config_reference_is_what_the_declarations_give():
    text = config_tables.PAGE.read_text()
    assert config_tables.updated(text) == text, "Run python -m ci.config_tables."
    declared = [*FLAT, *(key for group in NESTED.values() for key in group)]
    assert sorted(re.findall(r"^\| `(\w+)` \|", text, re.MULTILINE)) == sorted(declared)
