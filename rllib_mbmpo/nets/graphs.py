"""CUDA graphs. Our operations are so small that launching them takes longer than running them."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import is_dataclass, replace
from functools import partial, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

KEPT_GRAPHS = 2  # For each function.
Function = TypeVar("Function", bound=Callable[..., Any])


def graphed(function: Function) -> Function:
    """On a GPU, replays `function` as one graph when it is called with like arguments again.

    Those are tensors of the same shapes, any floats, and otherwise the same objects. It may change
    tensors of those objects in place, and nothing else.
    """
    graphs: dict[tuple[Any, ...], Graph] = {}

    @wraps(function)
    def call(*arguments: Any) -> Any:
        leaves = _leaves(arguments)
        if not any(isinstance(leaf, Tensor) and leaf.is_cuda for leaf in leaves):
            return function(*arguments)
        key = tuple(getattr(leaf, "shape", ()) if _is_input(leaf) else id(leaf) for leaf in leaves)
        graphs[key] = graphs.pop(key) if key in graphs else Graph(function, arguments)
        if len(graphs) > KEPT_GRAPHS:
            del graphs[next(iter(graphs))]
        return graphs[key](arguments)

    return cast(Function, call)


class Graph:
    """Runs a first call as usual. It records the second, unless the host had a part in the first."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._function, self._arguments = function, arguments
        self._graph: torch.cuda.CUDAGraph | None = None
        self._needs_host: bool | None = None

    def __call__(self, arguments: tuple[Any, ...]) -> Any:
        """Returns tensors that the next call leaves alone."""
        if self._needs_host is None:
            result, self._needs_host = watched(partial(self._function, *arguments))
            return result
        if self._needs_host:
            return self._function(*arguments)
        if self._graph is None:
            self._arguments, graph = _mapped(_on_gpu, arguments), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                self._result = self._function(*self._arguments)
            self._graph = graph
        for own, new in zip(_leaves(self._arguments), _leaves(arguments), strict=True):
            if _is_input(new):
                own.copy_(new.detach()) if isinstance(new, Tensor) else own.fill_(new)
        self._graph.replay()
        return _mapped(
            lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, self._result
        )


def watched(call: Callable[[], Any]) -> tuple[Any, bool]:
    """Returns the result, and whether the host waited for the GPU, as for a NumPy reward it must."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            result = call()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    for each in caught:
        if "synchroniz" not in str(each.message).lower():
            warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
    return result, any("called a synchronizing" in str(each.message) for each in caught)


def _is_input(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | float)


def _on_gpu(leaf: Any) -> Any:
    if isinstance(leaf, float):
        return torch.zeros((), device="cuda")
    return leaf.detach().clone() if isinstance(leaf, Tensor) else leaf


def _leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    _mapped(lambda leaf: found.append(leaf) or leaf, value)  # type: ignore[func-returns-value]
    return found


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Maps the leaves of sequences, dicts and dataclasses of tensors."""
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(_mapped(function, part) for part in value)
    if isinstance(value, dict):
        return {name: _mapped(function, part) for name, part in value.items()}
    if is_dataclass(value) and any(isinstance(part, Tensor) for part in vars(value).values()):
        return replace(cast(Any, value), **_mapped(function, vars(value)))
    return function(value)
