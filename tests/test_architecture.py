import ast
import graphlib
import re

from rllib_mbmpo.config.options import DECLARED
from tests.helpers import ROOT, python

PACKAGE = ROOT / "rllib_mbmpo"
# Each part imports only from those before it.
ORDER = (
    "errors legacy ray_hooks config data nets model algorithm control state holdings learning env logs "
    "diagnostics run storage loading background persistence trainer mbmpo cli __main__"
).split()


def imports():
    """Maps each module to those of ours that it imports anywhere, inside functions too."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in PACKAGE.rglob("*.py")
    }
    graph = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                graph[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{name} has a relative import"
                full = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[name] |= {each if each in paths else node.module for each in full}
    return {name: used & paths.keys() for name, used in graph.items()}


def test_each_part_imports_only_from_those_before_it():
    graph = imports()
    del graph["rllib_mbmpo"]  # It only hands out the public names.
    assert {name.split(".")[1] for name in graph} == set(ORDER)
    for name, used in graph.items():
        for other in used:
            assert ORDER.index(other.split(".")[1]) <= ORDER.index(name.split(".")[1]), (
                name,
                other,
            )


def test_there_is_no_import_cycle():
    graph = imports()
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)


def test_only_the_rllib_layer_and_the_command_import_ray():
    core = [name for name in imports() if not re.search(r"\.(mbmpo|cli|__main__)\b", name)]
    assert "rllib_mbmpo.trainer" in core
    loaded = python(f"import sys, {', '.join(core)}; print(*sys.modules)").split()
    assert not {"ray", "rllib_mbmpo.mbmpo", "rllib_mbmpo.cli"} & set(loaded)


def test_private_parts_of_ray_and_the_stack_are_left_alone():
    for path in PACKAGE.rglob("*.py"):
        text = path.read_text()
        assert not re.search(r"currentframe|_getframe|inspect\.stack", text), path
        if path.name != "ray_hooks.py":
            assert not re.search(r"\bray(\.\w+)*\._|from ray\S* import .*\b_", text), path


def test_the_learner_keeps_to_its_lines_and_constants_and_the_config_to_its_settings():
    sources = [
        p.read_text()
        for name in ("nets", "model", "algorithm")
        for p in (PACKAGE / name).glob("*.py")
    ]
    assert sum(text.count("\n") for text in sources) <= 4_500
    assigned = re.findall(r"(?m)^([A-Z_, ]+) = ", "".join(sources))
    assert sum(len(names.split(",")) for names in assigned) <= 100
    assert len(DECLARED) <= 88
