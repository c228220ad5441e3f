"""Gives a user's `torch.nn.Module` the interface of our stacked networks."""

from collections.abc import Callable
from functools import partial
from itertools import chain

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rllib_mbmpo.data.seeds import seeded_globals
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.nets.networks import MLP, Layers


class CustomNetwork(nn.Module):
    """Evaluates `make(num_inputs, num_outputs)` with each row of a stack of flat weights.

    A row holds the module's parameters, each transposed as in `MLP`, and then a bias for the inputs.
    So `unpack` gives one layer, whose bias a context moves as it does the first one of an `MLP`.
    The module's buffers and frozen parameters are this network's buffers, so checkpoints hold them.
    """

    def __init__(self, make: Callable[[int, int], nn.Module], inputs: int, outputs: int) -> None:
        super().__init__()
        self._make, self.sizes = make, (inputs, outputs)
        module = _checked(self._built(0), make, inputs, outputs)
        self._call = partial(torch.func.functional_call, module)
        self._shapes = {name: p.shape for name, p in _learned(module).items()}
        tensors = chain(module.named_parameters(), module.named_buffers())
        fixed = {name: tensor for name, tensor in tensors if name not in self._shapes}
        self._fixed_names = list(fixed)
        for index, tensor in enumerate(fixed.values()):
            # A checkpoint holds no infinity, which an attention mask may.
            is_stored = bool(tensor.isfinite().all())
            self.register_buffer(f"fixed_{index}", tensor.detach().clone(), is_stored)
        self._pieces = [shape.numel() for shape in self._shapes.values()]
        self.num_weights = sum(self._pieces) + inputs
        self.fingerprint = nn.Buffer(self._fingerprint())

    @torch.no_grad()
    def _fingerprint(self) -> Tensor:
        """Returns the outputs for fixed weights and inputs. Other code would give others."""
        numbers = torch.arange(self.num_weights + 3 * self.sizes[0], dtype=torch.float64)
        weights, x = numbers.square().sin().float().split([self.num_weights, 3 * self.sizes[0]])
        with seeded_globals(0):
            return self.forward(self.unpack(0.2 * weights[None]), x.view(3, -1)).nan_to_num()

    def is_as_stored(self) -> bool:
        """Says whether the module's code is that of the checkpoint which has just been loaded."""
        tolerance = 1e-3 * self.fingerprint.abs().max().item()
        return torch.allclose(self._fingerprint(), self.fingerprint.cpu(), atol=tolerance)

    def _built(self, seed: int) -> nn.Module:
        try:
            with seeded_globals(seed):
                return self._make(*self.sizes)
        except TypeError as error:
            raise InputError(
                f"custom_model is called with (num_inputs, num_outputs), which failed: {error}."
            ) from error

    def initial(self, count: int, generator: torch.Generator, last_scale: float = 1.0) -> Tensor:
        """Builds the module `count` times, and keeps its own initial weights."""
        seeds = torch.randint(2**31, (count,), generator=generator).tolist()
        modules = [_learned(self._built(seed)).values() for seed in seeds]
        rows = [torch.cat([_as_matrix(p).T.flatten() for p in module]) for module in modules]
        return F.pad(torch.stack(rows).detach().float(), (0, self.sizes[0]))

    def unpack(self, weights: Tensor) -> Layers:
        """Views `weights` [K, P] as the module's, [K, 1, P - I], and the inputs' bias, [K, 1, I]."""
        own, bias = weights.unsqueeze(1).split([sum(self._pieces), self.sizes[0]], dim=2)
        return [(own, bias)]

    @property
    def block_shapes(self) -> list[tuple[int, int]]:
        """A weight vector is one matrix for each parameter, and then the inputs' bias."""
        widths = [shape[0] if shape else 1 for shape in self._shapes.values()]
        matrices = [
            (size // width, width) for size, width in zip(self._pieces, widths, strict=True)
        ]
        return [*matrices, (1, self.sizes[0])]

    def forward(self, layers: Layers, x: Tensor) -> Tensor:
        """Maps `x` [K, N, I] to [K, N, O]. A stack of one network serves any leading axes."""
        ((own, bias),) = layers
        if len(own) == 1:
            rows = (x + bias[0, 0]).reshape(-1, self.sizes[0])
            return self._evaluate(own[0, 0], rows).reshape(*x.shape[:-1], self.sizes[1])
        return torch.stack([self._evaluate(own[k, 0], x[k] + bias[k]) for k in range(len(own))])

    def _evaluate(self, weights: Tensor, x: Tensor) -> Tensor:
        pieces = zip(self._shapes.items(), weights.split(self._pieces), strict=True)
        parameters = {
            name: piece.view(-1, shape[0] if shape else 1).T.reshape(shape)
            for (name, shape), piece in pieces
        }
        fixed = dict(zip(self._fixed_names, self.buffers(recurse=False), strict=False))
        outputs: Tensor = self._call(parameters | fixed, (x,))
        return outputs


Network = MLP | CustomNetwork


def _learned(module: nn.Module) -> dict[str, Tensor]:
    return {name: p for name, p in module.named_parameters() if p.requires_grad}


def _as_matrix(parameter: Tensor) -> Tensor:
    return parameter.reshape(len(parameter) if parameter.dim() else 1, -1)


def _checked(module: object, make: object, inputs: int, outputs: int) -> nn.Module:
    if not isinstance(module, nn.Module) or not _learned(module):
        raise InputError(f"custom_model must build a torch.nn.Module with parameters: {make!r}.")
    shape = getattr(module.eval()(torch.zeros(3, inputs)), "shape", None)
    if shape != (3, outputs):
        raise InputError(
            f"custom_model must map a batch of shape (3, {inputs}) to one tensor of shape "
            f"(3, {outputs}), but {type(module).__name__} gave {shape and tuple(shape)}."
        )
    return module
