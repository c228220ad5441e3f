"""Reads YAML 1.2 and JSON as people write them."""

import re
from pathlib import Path
from typing import Any

from ruamel import yaml

from rllib_mbmpo.config.text_files import text_opener
from rllib_mbmpo.errors import InputError

MAX_FILE_BYTES = 2**20
MAX_VALUES = 100_000
MAX_DEPTH = 50
TAG = "tag:yaml.org,2002:"
JSON_NUMBERS = {"Infinity": ".inf", "-Infinity": "-.inf", "NaN": ".nan"}  # As Python writes them.
TRUTH_WORDS = re.compile("yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF")  # Those of YAML 1.1.


def read_yaml(path: Path) -> tuple[dict[str, Any], dict[tuple[str, ...], int]]:
    """Returns the mapping in a file, and the line of each key, by its path from the top."""
    if path.is_file() and path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(
            f"{path} is larger than the {MAX_FILE_BYTES:,} bytes that a config may be."
        )
    with text_opener(path)() as file:
        text = file.read()
    return _parse(text.replace("\xa0", " ").rstrip("\x1a"), str(path))


def parse_flag(flag: str, text: str | None) -> dict[str, Any]:
    """Returns the mapping that a flag's JSON or YAML value holds; an empty one for no value."""
    return {} if text is None else _parse(text, flag)[0]


def _parse(text: str, source: str) -> tuple[dict[str, Any], dict[tuple[str, ...], int]]:
    if text.lstrip().startswith("{"):  # JSON may be indented with tabs, which YAML may not.
        text = re.sub(r"(?m)^\t+", " ", text)
    if len(re.findall(r",|\n[ \t]*[^\s#]", text)) > MAX_VALUES:  # Parsing those takes long.
        raise InputError(f"{source} has more values than a config may have.")
    try:
        loader = yaml.YAML(typ="safe", pure=True)
        root = loader.compose(text)
        if not isinstance(root, yaml.MappingNode):
            found = "is empty" if root is None else f"holds {text.strip()[:40]!r}"
            raise InputError(f"{source} must hold `key: value` pairs, but {found}.")
        lines = _key_lines(root, source)
        return loader.constructor.construct_document(root), lines
    except yaml.error.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        start = error.context_mark.line + 1 if error.context_mark else line
        context = f" ({error.context}, from line {start})" if start != line else ""
        hint = " Indent with spaces." if "'\\t'" in str(error.problem) else ""
        raise InputError(f"{source}, line {line}: {error.problem}{context}.{hint}") from None
    except InputError:
        raise
    except (yaml.error.YAMLError, AssertionError, RecursionError, ValueError) as error:
        raise InputError(f"{source} is not valid YAML: {' '.join(str(error).split())}") from None


def _key_lines(root: yaml.Node, source: str) -> dict[tuple[str, ...], int]:
    """Walks the document as if its aliases were expanded, refusing repeats and explosions."""
    lines: dict[tuple[str, ...], int] = {}
    pending: list[tuple[tuple[str, ...], yaml.Node]] = [((), root)]
    for path, node in pending:
        if len(pending) > MAX_VALUES or len(path) > MAX_DEPTH:
            raise InputError(f"{source} expands to more values than a config may have.")
        is_envs = "env_config" in path or "units" in path or source == "--env-config"
        _read_former_spellings(node, source, is_envs)
        if isinstance(node, yaml.SequenceNode):
            pending += [((*path, str(i)), item) for i, item in enumerate(node.value)]
        elif isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                where, line = (*path, str(key.value)), key.start_mark.line + 1
                if where in lines and key.value != "<<":
                    raise InputError(
                        f"{source}, line {line}: {key.value} is set again, after line {lines[where]}."
                    )
                lines[where] = line
                pending.append((where, value))
    return lines


def _read_former_spellings(node: yaml.Node, source: str, is_envs: bool) -> None:
    """Gives Python's `None`, `NaN` and tuples, and YAML 1.1's truth values, the tags of YAML 1.2.

    We know which of our settings are truth values, but not which of an env's.
    """
    word = node.value if isinstance(node, yaml.ScalarNode) and not node.style else ""
    if word == "None":
        node.tag = TAG + "null"
    elif word in JSON_NUMBERS:
        node.tag, node.value = TAG + "float", JSON_NUMBERS[word]
    elif node.tag == TAG + "python/tuple":
        node.tag = TAG + "seq"
    elif TRUTH_WORDS.fullmatch(word):
        if is_envs:
            raise InputError(
                f"{source}, line {node.start_mark.line + 1}: in env_config, {word} may be a word or a "
                "truth value. Put it in quotes, or write true or false."
            )
        node.tag = TAG + "bool"
