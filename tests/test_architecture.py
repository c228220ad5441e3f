import re

from tests.helpers import ROOT, python

PACKAGE = ROOT / "rllib_mbmpo"


def test_only_the_rllib_layer_and_the_command_import_ray():
    paths = [path.relative_to(ROOT).with_suffix("") for path in PACKAGE.rglob("*.py")]
    core = [".".join(p.parts) for p in paths if p.parts[1] not in ("mbmpo", "cli", "__main__")]
    assert {"rllib_mbmpo.imagination", "rllib_mbmpo.maml.objective"} < set(core)
    loaded = python(f"import sys, {', '.join(core)}; print(*sys.modules)").split()
    upper = ("ray", "rllib_mbmpo.mbmpo", "rllib_mbmpo.cli")
    assert [name for name in loaded if name in upper] == []


def test_the_rllib_layer_does_not_import_the_command():
    for path in (PACKAGE / "mbmpo").glob("*.py"):
        assert not re.search(r"rllib_mbmpo\.cli", path.read_text()), path


def test_tune_knows_the_name_whichever_is_imported_first():
    check = (
        "from ray.rllib.algorithms.registry import ALGORITHMS as A; print(A['MBMPO']()[0].__name__)"
    )
    assert python(f"import rllib_mbmpo; {check}").split()[-1] == "MBMPO"
    assert python(f"import ray.rllib, rllib_mbmpo; {check}").split()[-1] == "MBMPO"
