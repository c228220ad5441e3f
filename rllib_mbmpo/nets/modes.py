"""Torch's global modes and allocator, as our networks need them."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

KEPT_BYTES = 31 * 2**20  # Just under glibc's DEFAULT_MMAP_THRESHOLD_MAX.


def keep_freed_memory() -> None:
    """Spares each meta-step the page faults of fetching its scratch memory from the kernel anew.

    glibc keeps up to twice the largest block that it has seen freed; see mallopt(3).
    """
    torch.empty(KEPT_BYTES, dtype=torch.uint8)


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
