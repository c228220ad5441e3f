"""Torch's global modes, CPU libraries and allocator, as our networks need them."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

import torch

LARGE = 3_000_000  # Multiplications. Below that, oneDNN's cost per call outweighs its speed.
KEPT_BYTES = 31 * 2**20  # Just under glibc's DEFAULT_MMAP_THRESHOLD_MAX.
# Torch and oneDNN would each keep 1,024 kernels of half a megabyte, most for sizes that never recur.
KEPT_KERNELS = {"LRU_CACHE_CAPACITY": "96", "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "96"}
_AS_USUAL = nullcontext()


def keep_freed_memory() -> None:
    """Spares each meta-step the page faults of fetching its scratch memory from the kernel anew.

    glibc keeps up to twice the largest block that it has seen freed; see mallopt(3).
    """
    torch.empty(KEPT_BYTES, dtype=torch.uint8)


def for_products(multiplications: int) -> AbstractContextManager[None]:
    """Returns the context in which float32 products of that size are quickest."""
    is_large = not torch.compiler.is_compiling() and multiplications >= LARGE
    return _one_dnn() if is_large and _prepare_one_dnn() else _AS_USUAL


@cache
def _prepare_one_dnn() -> bool:
    """Says whether it is quicker: on AMD's Zen 4 and later, where MKL leaves AVX-512 unused."""
    cpu = torch.cpu.get_capabilities()
    is_zen = "AMD" in cpu.get("cpu_name", "") and cpu.get("avx512_bf16", False)
    if not is_zen or cpu.get("amx_bf16"):
        return False
    for name, value in KEPT_KERNELS.items():
        os.environ.setdefault(name, value)
    return True


@contextmanager
def _one_dnn() -> Iterator[None]:
    """Torch's only switch for it permits rounding to bfloat16. Without AMX, none takes place."""
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        yield
    finally:
        matmul.fp32_precision = before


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
