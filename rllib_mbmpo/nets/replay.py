"""Replays a function's GPU kernels as one CUDA graph.

Our networks are small, so launching a kernel from Python takes longer than running it.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import is_dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    result: Any


class Replay:
    """Runs the repeated calls of one function. On a GPU, it records the second and replays the rest.

    A replay runs no Python. So all that differs between calls must be in tensors: in the arguments,
    or changed in place. The function may not read a value back, nor copy one from the CPU.
    A user's code may do either, so set `is_allowed` only if the function calls none.
    """

    def __init__(self, is_allowed: bool = False) -> None:
        self._is_allowed = is_allowed
        self._by_shapes: dict[tuple[torch.Size, ...], _Recording | None] = {}

    def __call__(self, function: Callable[..., Result], *arguments: object) -> Result:
        """Returns `function(*arguments)`. The next call may overwrite the result's tensors."""
        tensors = list(_tensors(*arguments)) if self._is_allowed else []
        if not (tensors and tensors[0].is_cuda):
            return function(*arguments)
        shapes = tuple(tensor.shape for tensor in tensors)
        if shapes not in self._by_shapes:  # The first call loads, and may compile, the kernels.
            self._by_shapes[shapes] = None
            return function(*arguments)
        recording = self._by_shapes[shapes] or _recorded(function, deepcopy(arguments))
        self._by_shapes[shapes] = recording
        for own, tensor in zip(recording.inputs, tensors, strict=True):
            own.copy_(tensor)
        recording.graph.replay()
        result: Result = recording.result
        return result


def _recorded(function: Callable[..., object], arguments: tuple[object, ...]) -> _Recording:
    graph = torch.cuda.CUDAGraph()
    with ExitStack() as recording:
        if gc.isenabled():  # Freeing an earlier graph meanwhile would spoil the recording.
            recording.callback(gc.enable)
            gc.disable()
        recording.enter_context(torch.cuda.graph(graph, capture_error_mode="thread_local"))
        return _Recording(graph, list(_tensors(*arguments)), function(*arguments))


def _tensors(*values: object) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif is_dataclass(value):
            yield from _tensors(*vars(value).values())
