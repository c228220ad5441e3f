"""Pickles tensors as arrays. Torch's own way is slow, and sends all of the storage behind a view."""

import io
import pickle
from typing import Any

import numpy as np
import torch
from torch import nn


def pack(value: Any) -> bytes:
    """Returns what `pickle.loads` turns into a copy of `value`."""
    file = io.BytesIO()
    _Packer(file, protocol=5).dump(value)
    return file.getvalue()


class _Packer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        rebuild = _parameter if isinstance(value, nn.Parameter) else _tensor
        return rebuild, (value.detach().numpy(),)


def _tensor(values: np.ndarray) -> torch.Tensor:
    """Copies them, since BLAS rounds differently at another alignment in memory."""
    return torch.from_numpy(values).clone()


def _parameter(values: np.ndarray) -> nn.Parameter:
    return nn.Parameter(_tensor(values))
