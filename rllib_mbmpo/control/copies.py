"""Copies a user's controller whole, so that a rehearsal cannot disturb the one in service."""

import dis
import gc
import sysconfig
from copy import deepcopy
from functools import cache
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

LIBRARIES = (*(sysconfig.get_path(k) for k in ("stdlib", "purelib", "platlib")), "<frozen")


def isolated(controller: Any) -> Any:
    """Deep-copies a controller, together with the objects that the user's functions refer to.

    `deepcopy` shares a function, and so the PID in `lambda obs: pid(obs[0])`. Classes, modules and the
    globals of libraries stay shared.
    """
    memo: dict[int, Any] = {}
    functions, seen, waiting = list[FunctionType](), set[int](), [controller]
    while waiting:
        part = waiting.pop()
        if id(part) in seen or isinstance(part, type):
            continue
        seen.add(id(part))
        if isinstance(part, ModuleType):
            memo[id(part)] = part
        elif not isinstance(part, FunctionType):
            waiting += gc.get_referents(part)
        elif not _is_of_a_library(part):
            namespace = memo.setdefault(id(part.__globals__), dict(part.__globals__))
            cells = tuple(memo.setdefault(id(c), CellType()) for c in part.__closure__ or ())
            memo[id(part)] = FunctionType(part.__code__, namespace, part.__name__, None, cells)
            functions.append(part)
            waiting += [*_globals_of(part).values(), *(part.__closure__ or ())]
            waiting += [part.__defaults__, part.__kwdefaults__, part.__dict__]
    for function in functions:
        _fill(memo[id(function)], function, memo)
    return deepcopy(controller, memo)


def _is_of_a_library(function: FunctionType) -> bool:
    is_ours = str(function.__module__).startswith("rllib_mbmpo.")
    return is_ours or function.__code__.co_filename.startswith(LIBRARIES)


def _globals_of(function: FunctionType) -> dict[str, Any]:
    """Returns the globals that a function's code reads or writes, nested functions included."""
    codes, names = [function.__code__], set[str]()
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        names |= _global_names(code)
    return {name: function.__globals__[name] for name in names & function.__globals__.keys()}


@cache
def _global_names(code: CodeType) -> set[str]:
    return {each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")}


def _fill(copy: FunctionType, function: FunctionType, memo: dict[int, Any]) -> None:
    copy.__globals__.update({k: deepcopy(v, memo) for k, v in _globals_of(function).items()})
    for name in ("__defaults__", "__kwdefaults__", "__dict__"):
        setattr(copy, name, deepcopy(getattr(function, name), memo))
    for new, old in zip(copy.__closure__ or (), function.__closure__ or (), strict=True):
        for content in gc.get_referents(old):  # A cell may be empty.
            new.cell_contents = deepcopy(content, memo)
