"""The parts of a layer as kernels for the CPU: its product, and all that follows on each row.

Torch spends more on its calls and their passes through memory than a small layer's arithmetic takes.
"""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from rllib_mbmpo.nets.jit import LANES, REGISTERS, Code, Kernel, Row, Step

FOURIER_FREQUENCY = 1.5  # In radians per unit of a standardised input.
NORM_EPSILON = 1e-5  # That of `F.layer_norm`.
SATURATED = 30.0  # Beyond it, products with a sigmoid would soon be subnormal, and slow.
WIDEST = 1_024  # The code grows with a row.
MOST_TILE_ROWS = 8
PLAIN = (Tensor, torch.nn.Parameter)


def serves(*tensors: Tensor) -> bool:
    """Says whether they are plain numbers for a kernel, and not a GPU's or those of an export."""
    for tensor in tensors:
        if not (type(tensor) in PLAIN and tensor.is_cpu and tensor.dtype is torch.float32):
            return False
    return tensors[0].numel() > 0 and not torch.jit.is_tracing()  # type: ignore[attr-defined]


def _sigmoid(x: Row) -> Row:
    return 1 / ((x * -1).clamp(-SATURATED, SATURATED).exp() + 1)


def _silu(x: Row) -> tuple[Row, Row]:
    gate = x.if_below(-SATURATED, 0, _sigmoid(x))
    y = x * gate
    return y, gate - y * (gate - 1)


def _tanh(x: Row) -> tuple[Row, Row]:
    y = _sigmoid(x * 2) * 2 - 1
    return y, (y * y - 1) * -1


def _elu(x: Row) -> tuple[Row, Row]:
    grown = x.clamp(-SATURATED, 0).exp()
    return x.if_below(0, grown - 1, x), grown


def _hardswish(x: Row) -> tuple[Row, Row]:
    gate = (x * (1 / 6) + 0.5).clamp(0, 1)
    return x * gate, gate + x.if_below(-3, 0, x.if_below(3, x * (1 / 6), 0))


# Each returns its value and its derivative.
ACTIVATIONS: dict[str, Callable[[Row], tuple[Row, Row]]] = {
    "elu": _elu,
    "hardswish": _hardswish,
    "relu": lambda x: (x.if_below(0, 0, x), (x * -1).if_below(0, 1, 0)),
    "silu": _silu,
    "swish": _silu,
    "tanh": _tanh,
}


@cache
def _product(width: int) -> Kernel:
    """Sets out = start + left @ right, one tile of sums at a time, which stays in registers."""
    code = Code()
    left = code.operand(is_dense=False)
    operands = [code.operand(rows, width) for rows in (left.columns, left.rows, left.rows)]
    registers = math.ceil(width / LANES)
    across = math.ceil(registers / math.ceil(registers / (REGISTERS // 6)))
    down = min(MOST_TILE_ROWS, (REGISTERS - 1 - across) // across)
    last = code.plus(left.rows, -1)
    for first in code.loop(0, left.rows, down):
        rows = [code.plus(first, row, last) for row in range(down)]  # The last one may repeat.
        for column in range(0, width, across * LANES):
            right, start, out = (each.part(column, across * LANES) for each in operands)
            sums = [start[row] for row in rows]
            for index in code.loop(0, left.columns, carried=sums):
                factors = right[index]
                for place, row in enumerate(rows):
                    sums[place] += left.entry(row, index) * factors
            for row, total in zip(rows, sums, strict=True):
                out[row] = total
    return code.compiled()


def product(left: Tensor, right: Tensor, start: Tensor | None, out: Tensor) -> Step:
    """Returns what sets `out` [K, N, W] to `start + left @ right`, on any device."""
    width = right.shape[2]
    if width > WIDEST or not serves(left, right):
        return lambda: out.copy_(
            left @ right if start is None else torch.baddbmm(start, left, right)
        )
    start = _zeros(width) if start is None else start
    if right.stride(2) == 1:
        return _product(width)(left, right, start, out)
    right = right[:1] if right.stride(0) == 0 else right
    step = _product(width)(left, dense := right.new_empty(right.shape), start, out)
    return lambda: (dense.copy_(right), step())


@cache
def _zeros(width: int) -> Tensor:
    return torch.zeros((1, 1, width), dtype=torch.float32, device="cpu")


@cache
def copy(width: int, fourier_inputs: int = 0) -> Kernel:
    """Copies the first tensor's rows to the second, and their Fourier features after them."""
    code, count = Code(), fourier_inputs
    source = code.operand(columns=width)
    out = code.operand(source.rows, width + 2 * count)
    for row in code.loop(0, source.rows):
        out.part(0, width)[row] = source[row]
        if count:
            sines, cosines = (source.part(0, count)[row] * FOURIER_FREQUENCY).sin_and_cos()
            out.part(width, count)[row], out.part(width + count, count)[row] = sines, cosines
    return code.compiled()


@cache
def activate(width: int, activation: str, is_normed: bool, adds: bool, keeps: bool) -> Kernel:
    """Applies the layer norm and the activation in place. If it `adds`, that is the next tensor.

    If it `keeps`, the last tensors get what `through` needs: derivatives, and the normed rows.
    """
    code = Code()
    values = code.operand(columns=width)
    addends = code.operand(values.rows, width) if adds else None
    kept = [code.operand(values.rows, width) for _ in range(keeps * (1 + is_normed))]
    for row in code.loop(0, values.rows):
        summed, scale = values[row], code.number(1)
        if is_normed:
            centred = summed - summed.mean()
            scale = 1 / ((centred * centred).mean() + NORM_EPSILON).sqrt()
            summed = centred * scale
        value, derivative = ACTIVATIONS[activation](summed)
        values[row] = value + addends[row] if addends else value
        for matrix, entries in zip(kept, (derivative * scale, summed), strict=False):
            matrix[row] = entries
    return code.compiled()


@cache
def through(width: int, is_normed: bool) -> Kernel:
    """Takes the gradient after `activate`, and replaces the kept derivatives by the one before it."""
    code = Code()
    after = code.operand(columns=width)
    kept = [code.operand(after.rows, width) for _ in range(1 + is_normed)]
    for row in code.loop(0, after.rows):
        gradient = after[row] * kept[0][row]
        if is_normed:
            normed = kept[1][row]
            gradient = gradient - gradient.mean() - normed * (gradient * normed).mean()
        kept[0][row] = gradient
    return code.compiled()


@cache
def column_sums(width: int) -> Kernel:
    """Sets the one row of the second tensor to the sum of the first one's."""
    code = Code()
    values, out = code.operand(columns=width), code.operand(1, width)
    total = [Row(code, ["zeroinitializer"] * math.ceil(width / LANES), width)]
    for row in code.loop(0, values.rows, carried=total):
        total[0] += values[row]
    out[0] = total[0]
    return code.compiled()
