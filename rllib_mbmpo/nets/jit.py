"""Turns Python functions on rows of float32 into vector code for this CPU, through LLVM.

Such a function runs once. Its arithmetic and its loops write the instructions, as in a trace.
"""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import llvmlite.binding as llvm
from torch import Tensor

FEATURES = llvm.get_host_cpu_features()
LANES = 16 if FEATURES.get("avx512f") else 8 if FEATURES.get("avx") else 4
REGISTERS = 16 if FEATURES.get("sse2") and not FEATURES.get("avx512f") else 32
ROUNDER = 1.5 * 2**23  # A float32 sum with it has no bit left for a fraction.
Index = str | int  # The name of an integer in the code, or a constant.
Step = Callable[[], object]
Kernel = Callable[..., Step]  # Binds its code to some tensors.


def vector(kind: str = "float") -> str:
    """Names the type of one register."""
    return f"<{LANES} x {kind}>"


def _mask(count: int) -> str:
    return f"{vector('i1')} <{', '.join(f'i1 {int(lane < count)}' for lane in range(LANES))}>"


@dataclass(frozen=True)
class Row:
    """`width` numbers in registers. With a width of 0, one number that stands for any count."""

    code: Code
    parts: list[str]
    width: int = 0

    def each(self, template: str, *others: Row | float) -> Row:
        """Applies an instruction to the registers of this row, `{0}`, and of the `others`."""
        rows = [self, *(row if isinstance(row, Row) else self.code.number(row) for row in others)]
        widest = max(rows, key=lambda row: row.width)
        columns = [row.parts if row.width else row.parts * len(widest.parts) for row in rows]
        text = (template.format(*names, v=vector()) for names in zip(*columns, strict=True))
        return replace(widest, parts=[*map(self.code.add, text)])

    def __add__(self, other: Row | float) -> Row:
        return self.each("fadd contract {v} {0}, {1}", other)

    def __sub__(self, other: Row | float) -> Row:
        return self.each("fsub contract {v} {0}, {1}", other)

    def __mul__(self, other: Row | float) -> Row:
        return self.each("fmul contract {v} {0}, {1}", other)

    def __rtruediv__(self, other: float) -> Row:
        return self.each("fdiv {v} {1}, {0}", other)

    def if_below(self, limit: float, then: Row | float, otherwise: Row | float) -> Row:
        """Chooses for each entry. NaN is not below any limit."""
        is_below = self.each("fcmp olt {v} {0}, {1}", limit)
        return is_below.each(
            f"select {vector('i1')} {{0}}, {{v}} {{1}}, {{v}} {{2}}", then, otherwise
        )

    def clamp(self, low: float, high: float) -> Row:
        """Leaves NaN as it is."""
        return (self * -1).if_below(-high, high, self.if_below(low, low, self))

    def sqrt(self) -> Row:
        """Returns the roots."""
        return self.each("call {v} @llvm.sqrt({v} {0})")

    def exp(self) -> Row:
        """Is 2**n * exp(rest), by the rest's Taylor series. For entries within +-87."""
        # Its last bits are float32's exponent.
        shifted = self * (1 / math.log(2)) + (ROUNDER + 127)
        whole = shifted - (ROUNDER + 127)
        rest = self - whole * 0.693359375 - whole * (math.log(2) - 0.693359375)
        series = rest._series([1 / math.factorial(n) for n in range(7)])
        bits = shifted.each(f"bitcast {{v}} {{0}} to {vector('i32')}")
        bits = bits.each(f"shl {vector('i32')} {{0}}, splat (i32 23)")
        return series * bits.each(f"bitcast {vector('i32')} {{0}} to {{v}}")

    def sin_and_cos(self) -> tuple[Row, Row]:
        """Doubles half of the angle that is left after whole turns, by its Taylor series."""
        turns = self * (0.5 / math.pi) + ROUNDER - ROUNDER
        half = self * 0.5 - turns * 3.140625 - turns * (math.pi - 3.140625)
        square = half * half
        sine, cosine = (
            square._series([(-1) ** n / math.factorial(2 * n + odd) for n in range(7)])
            for odd in (1, 0)
        )
        sine *= half
        return sine * cosine * 2, cosine * cosine - sine * sine

    def _series(self, factors: list[float]) -> Row:
        total = self.code.number(factors[-1])
        for factor in reversed(factors[:-1]):
            total = total * self + factor
        return total

    def mean(self) -> Row:
        """Returns that of the entries."""
        *whole, last = self.parts
        mask = _mask(self.width - LANES * len(whole))
        last = self.code.add(f"select {mask}, {vector()} {last}, {vector()} zeroinitializer")
        (total,) = sum((Row(self.code, [part]) for part in whole), Row(self.code, [last])).parts
        call = f"call reassoc float @llvm.vector.reduce.fadd(float -0.0, {vector()} {total})"
        return self.code.spread(self.code.add(call)) * (1 / self.width)


@dataclass(frozen=True)
class Matrix:
    """One of a tensor's stack, in memory. Its strides count numbers."""

    code: Code
    address: str
    rows: Index
    columns: Index
    row_stride: Index
    column_stride: Index

    def _at(self, row: Index, column: Index) -> str:
        address = self.address
        for index, stride in ((row, self.row_stride), (column, self.column_stride)):
            offset = self.code.add(f"mul i64 {index}, {stride}")
            address = self.code.add(f"getelementptr float, ptr {address}, i64 {offset}")
        return address

    def _registers(self, row: Index) -> Iterator[tuple[str, str]]:
        """Yields the address of each register's worth of a row, and which of its lanes exist."""
        for first in range(0, int(self.columns), LANES):
            yield self._at(row, first), _mask(int(self.columns) - first)

    def part(self, first: int, count: int) -> Matrix:
        """Returns at most `count` columns, from `first` on."""
        return replace(
            self, address=self._at(0, first), columns=min(count, int(self.columns) - first)
        )

    def entry(self, row: Index, column: Index) -> Row:
        """Loads one number."""
        return self.code.spread(self.code.add(f"load float, ptr {self._at(row, column)}"))

    def __getitem__(self, row: Index) -> Row:
        assert self.column_stride == 1
        parts = []
        for address, mask in self._registers(row):
            arguments = f"ptr align 4 {address}, {mask}, {vector()} zeroinitializer"
            parts.append(self.code.add(f"call {vector()} @llvm.masked.load({arguments})"))
        return Row(self.code, parts, int(self.columns))

    def __setitem__(self, row: Index, values: Row) -> None:
        assert self.column_stride == 1
        for (address, mask), part in zip(self._registers(row), values.parts, strict=True):
            arguments = f"{vector()} {part}, ptr align 4 {address}, {mask}"
            self.code.lines.append(f"call void @llvm.masked.store({arguments})")


class Code:
    """A kernel that is being written. It runs on each matrix of its tensors' stacks in turn."""

    def __init__(self) -> None:
        self.lines, self._block, self._operands = ["start:"], "start", 0
        self.stacks = self._argument(1)
        self._stacking = self.loop(0, self.stacks)
        self._stack = next(self._stacking)

    def add(self, instruction: str) -> str:
        """Writes one, and returns the name of its result."""
        self.lines.append(f"%v{len(self.lines)} = {instruction}")
        return f"%v{len(self.lines) - 1}"

    def number(self, value: float) -> Row:
        """Returns a constant."""
        (rounded,) = struct.unpack("f", struct.pack("f", value))
        return Row(self, [f"splat (float 0x{struct.pack('>d', rounded).hex()})"])

    def spread(self, name: str) -> Row:
        """Copies a number to all lanes."""
        full, lanes = vector(), f"{vector('i32')} zeroinitializer"
        first = self.add(f"insertelement {full} poison, float {name}, i32 0")
        return Row(self, [self.add(f"shufflevector {full} {first}, {full} poison, {lanes}")])

    def plus(self, index: Index, amount: int, most: Index | None = None) -> str:
        """Adds to an index, up to `most`."""
        total = self.add(f"add i64 {index}, {amount}")
        return total if most is None else self.add(f"call i64 @llvm.smin(i64 {total}, i64 {most})")

    def operand(
        self, rows: Index | None = None, columns: int | None = None, is_dense: bool = True
    ) -> Matrix:
        """Declares the next tensor, [K, rows, columns]. The kernel stops at one of another shape.

        A tensor with one matrix or one row serves for all. Sizes that are not given are its own.
        """
        first, self._operands = 7 * self._operands, self._operands + 1
        address, *sizes, per_stack, per_row, per_column = map(
            self._argument, range(first, first + 7)
        )
        rows, strides = sizes[1] if rows is None else rows, []
        for size, wanted, stride in ((sizes[0], self.stacks, per_stack), (sizes[1], rows, per_row)):
            is_single = self.add(f"icmp eq i64 {size}, 1")
            self._require(self.add(f"select i1 {is_single}, i64 {wanted}, i64 {size}"), wanted)
            strides.append(self.add(f"select i1 {is_single}, i64 0, i64 {stride}"))
        if columns is not None:
            self._require(sizes[2], columns)
        if is_dense and columns != 1:
            self._require(per_column, 1)
        start = self.add(f"inttoptr i64 {address} to ptr")
        start = Matrix(self, start, self.stacks, 1, strides[0], 1)._at(self._stack, 0)
        width = sizes[2] if columns is None else columns
        return Matrix(self, start, rows, width, strides[1], 1 if is_dense else per_column)

    def loop(
        self, start: Index, stop: Index, step: int = 1, carried: list[Row] | None = None
    ) -> Iterator[str]:
        """Yields the index of a loop that runs at least once. Its body may replace the `carried`."""
        before, carried = self._block, carried or []
        self._enter("br label {}")
        head, place, firsts = self._block, len(self.lines), [*carried]
        index = self.add("")
        carried[:] = [replace(row, parts=[self.add("") for _ in row.parts]) for row in firsts]
        yield index
        following = self.plus(index, step)
        sources = [("i64", start, following)]
        for first, last in zip(firsts, carried, strict=True):
            sources += [(vector(), *pair) for pair in zip(first.parts, last.parts, strict=True)]
        for line, (kind, at_first, later) in enumerate(sources, place):
            self.lines[line] += f"phi {kind} [{at_first}, %{before}], [{later}, %{self._block}]"
        goes_on = self.add(f"icmp slt i64 {following}, {stop}")
        self._enter(f"br i1 {goes_on}, label %{head}, label {{}}")

    def compiled(self) -> Kernel:
        """Ends the code. It takes float32 tensors of the CPU, none of them empty."""
        next(self._stacking, None)
        body = "\n".join([*self.lines, "ret i32 0", "refuse:", "ret i32 1"])
        wide = '"min-legal-vector-width"="512" "prefer-vector-width"="512"'
        module = llvm.parse_assembly(f"define i32 @run(ptr %given) nounwind {wide} {{\n{body}\n}}")
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        target = llvm.Target.from_triple(llvm.get_process_triple())
        machine = target.create_target_machine(
            llvm.get_host_cpu_name(), FEATURES.flatten(), jit=True
        )
        engine = llvm.create_mcjit_compiler(module, machine)
        code = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_char_p)(engine.get_function_address("run"))
        pack = struct.Struct(f"{7 * self._operands}q").pack

        def kernel(*tensors: Tensor) -> Step:
            given: list[int] = []
            for tensor in tensors:
                given += tensor.data_ptr(), *tensor.shape, *tensor.stride()
            return partial(_call, code, pack(*given), tensors, engine)

        return kernel

    def _argument(self, index: int) -> str:
        address = self.add(f"getelementptr i64, ptr %given, i64 {index}")
        return self.add(f"load i64, ptr {address}, align 1")

    def _require(self, found: Index, wanted: Index) -> None:
        is_right = self.add(f"icmp eq i64 {found}, {wanted}")
        self._enter(f"br i1 {is_right}, label {{}}, label %refuse")

    def _enter(self, branch: str) -> None:
        self._block = f"b{len(self.lines)}"
        self.lines += branch.format(f"%{self._block}"), f"{self._block}:"


def run(steps: list[Step]) -> None:
    """Takes them in order."""
    for step in steps:
        step()


def _call(
    code: Callable[[bytes], int], given: bytes, tensors: tuple[Tensor, ...], _: object
) -> None:
    """A step holds on to the tensors and to the code, which are otherwise freed."""
    if code(given):
        found = [(tuple(tensor.shape), tensor.stride()) for tensor in tensors]
        raise RuntimeError(f"A kernel cannot take these shapes and strides: {found}.")
