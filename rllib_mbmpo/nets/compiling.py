"""`torch.compile` for a hot function, where the machine can compile."""

from collections.abc import Callable
from functools import cache
from typing import ParamSpec

import torch
from torch import Tensor

from rllib_mbmpo.errors import warn

Arguments = ParamSpec("Arguments")
# Gradient steps after which compiling has repaid itself, with a cold cache.
STEPS_TO_COMPILE = 25_000


@cache
def _can_compile() -> bool:
    try:
        torch.compile(lambda x: x + 1, options={"compile_threads": 1})(torch.ones(2))
    except RuntimeError as error:
        warn(f"The fit runs uncompiled, since torch.compile failed: {str(error).splitlines()[0]}")
        return False
    warn("Compiling the fit. With a cold cache that takes about half a minute.")
    return True


def compiled(function: Callable[Arguments, Tensor]) -> Callable[Arguments, Tensor]:
    """Returns `function` compiled for fixed shapes, or unchanged if there is no C++ compiler."""
    if not _can_compile():
        return function
    return torch.compile(function, dynamic=False, options={"compile_threads": 1})
