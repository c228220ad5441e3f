"""Lets a step that diverged be undone."""

import torch
from torch import nn


class Snapshot:
    """A copy of some modules' state, to go back to."""

    def __init__(self, *modules: nn.Module) -> None:
        self._tensors = [t for module in modules for t in module.state_dict().values()]
        self._copies = [tensor.clone() for tensor in self._tensors]

    def still_finite(self) -> bool:
        """Says whether the modules hold no NaN or infinity now."""
        values = torch.cat([tensor.flatten() for tensor in self._tensors])
        return bool(values.mul_(0).sum() == 0)  # Several times quicker than `isfinite`.

    def restore(self) -> None:
        """Gives them back the copied state."""
        for tensor, copy in zip(self._tensors, self._copies, strict=True):
            tensor.copy_(copy)
