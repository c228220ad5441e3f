"""Shields our tensors from the global modes that the user's program has given torch."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def own_torch_modes() -> Iterator[None]:
    """Makes float32 the default and turns gradients on, and then puts the user's modes back."""
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.set_default_dtype(dtype)
