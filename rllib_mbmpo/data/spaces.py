"""Converts between a Gymnasium space's own structure and flat rows, a batch at a time.

`gymnasium.spaces.flatten` works on one sample and one-hot encodes categories. We need batches, and
rows in the env's units that read like a log.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from gymnasium import spaces

from rllib_mbmpo.data.columns import Column, Columns, num_features
from rllib_mbmpo.errors import InputError

MAX_FEATURES = 4_096
MASK_KEY = "action_mask"
LARGEST_VALUE = 1e30
MOST_ROUNDING = 0.25  # As a share of a reading's standard deviation.
NEGLIGIBLE_STD = 1e-3  # A large constant may jitter by this much, as from a solver.
LEAF_TYPES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
Path = tuple[str | int, ...]
Leaf = Any  # One of LEAF_TYPES. Their annotations allow a shape of None, which they never have.


class FlatSpace:
    """The flat form of one space: its leaves in order, each in row-major order.

    Attributes:
        columns: What each column holds.
        names: A label for each column: the user's, or one such as `obs[goal][1]`.
    """

    def __init__(
        self, space: spaces.Space[Any], role: str, names: Sequence[str] | None = None
    ) -> None:
        """Refuses a space that MB-MPO cannot model. `role` is "obs" or "action"."""
        self.space, self.role = space, role
        self.leaves = list(_leaves(space, (), role))
        sizes = [math.prod(leaf.shape) for _, leaf in self.leaves]
        _check_size(sum(sizes), space, role)
        self._edges = np.cumsum([0, *sizes]).tolist()
        self.columns: Columns = tuple(c for _, leaf in self.leaves for c in _columns(leaf))
        _check_size(num_features(self.columns), space, role)
        is_mask = [
            role == "obs" and path[-1:] == (MASK_KEY,)
            for (path, _), size in zip(self.leaves, sizes, strict=True)
            for _ in range(size)
        ]
        goals = self._goals() if role == "obs" else {}
        self.columns = tuple(
            replace(column, is_mask=is_mask[index], goal_of=goals.get(index))
            for index, column in enumerate(self.columns)
        )
        self.names = [
            _label(role, (*path, *index))
            for path, leaf in self.leaves
            for index in np.ndindex(leaf.shape)
        ]
        if names is not None:
            self.names = self._checked_names(list(names))

    @property
    def keys(self) -> list[str]:
        """The keys of a `Dict` that lead to each column."""
        paths = [path for path, leaf in self.leaves for _ in range(math.prod(leaf.shape))]
        return [" ".join(key for key in path if isinstance(key, str)) for path in paths]

    def _goals(self) -> dict[int, int]:
        """Pairs the entries of a goal env's `desired_goal` with those of its `achieved_goal`."""
        entries = {
            path: range(start, stop)
            for (path, leaf), (start, stop) in zip(self.leaves, pairwise(self._edges), strict=True)
            if isinstance(leaf, spaces.Box)
        }
        desired, achieved = (entries.get((key,), ()) for key in ("desired_goal", "achieved_goal"))
        return dict(zip(desired, achieved, strict=True)) if len(desired) == len(achieved) else {}

    def _checked_names(self, names: list[str]) -> list[str]:
        if len(names) != len(self.columns):
            raise InputError(
                f"{self.role}_names has {len(names)} name(s), but {self.space!s:.200} has "
                f"{len(self.columns)} entries. Give one name for each, in row-major order."
            )
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise InputError(f"{self.role}_names has {repeated[0]!r} more than once.")
        return names

    def flatten(self, value: Any, count: int | tuple[int, ...] | None = None) -> np.ndarray:
        """Maps one value to [C], or a batch of `count` values to [count, C]. A batch may have axes."""
        lead = () if count is None else (count,) if isinstance(count, int) else count
        rows, value = np.empty((*lead, len(self.columns))), self._by_label(value)
        for (path, leaf), start, stop in zip(
            self.leaves, self._edges, self._edges[1:], strict=False
        ):
            try:
                part = np.asarray(untracked(_pick(value, path)), dtype=np.float64)
                if _is_transposed(part.shape[len(lead) :], leaf.shape):
                    raise ValueError(f"its shape is {part.shape[len(lead) :]}, not {leaf.shape}")
                rows[..., start:stop] = part.reshape(*lead, stop - start)
            except (KeyError, IndexError, TypeError, ValueError) as error:
                raise InputError(
                    f"{_label(self.role, path)} should fit {leaf}, but {self.role} is "
                    f"{value!r:.200} ({error})."
                ) from None
        return rows

    def _by_label(self, value: Any) -> Any:
        """Reorders a pandas table or row by its labels, if the labels are the entries' names."""
        if isinstance(value, list | tuple) and value and all(map(_labels, value)):
            if isinstance(self.space, spaces.Box):
                return [self._by_label(item) for item in value]
        if not (labels := _labels(value)) or (
            isinstance(self.space, spaces.Dict) and set(self.space) <= set(labels)
        ):
            return value
        found = [
            [x for x in labels if x == name] or [x for x in labels if _plain(x) == _plain(name)]
            for name in self.names
        ]
        if all(len(matches) == 1 for matches in found):
            table = np.asarray(value[[label for (label,) in found]], dtype=np.float64)
            return self.unflatten(table, keep_precision=True)
        for index, (name, matches) in enumerate(zip(self.names, found, strict=True)):
            if matches and labels.index(matches[0]) != index:
                raise InputError(
                    f"{self.role} has the labels {labels!s:.200}, with {name!r} out of its place. "
                    f"Label it with all of {self.names!s:.200}."
                )
        return value

    def leading_shape(self, value: Any) -> tuple[int, ...]:
        """Returns the shape of the first array in `value`, batch axes included."""
        value = self._by_label(value)
        try:
            return np.shape(_pick(value, self.leaves[0][0]))
        except (KeyError, IndexError, TypeError, ValueError):
            return ()

    def batch_size(self, value: Any) -> int | None:
        """Returns the length of `value` if it is a batch, or None if it is one value."""
        shape = self.leading_shape(value)
        return shape[0] if len(shape) > len(self.leaves[0][1].shape) else None

    def wrong_class(self, rows: np.ndarray) -> str | None:
        """Describes the first category in `rows` [..., C] that is none of its classes."""
        for index, column in enumerate(self.columns):
            if column.classes:
                values = np.ravel(rows[..., index])
                bad = values[
                    (values != values.round()) | (values < column.low) | (values > column.high)
                ]
                if len(bad):
                    return (
                        f"{self.names[index]} = {bad[0]:g}, but it must be a whole number from "
                        f"{column.low:g} to {column.high:g}"
                    )
        return None

    def unflatten(
        self,
        rows: np.ndarray,
        clip: bool = False,
        saturate: bool = False,
        keep_precision: bool = False,
    ) -> Any:
        """Maps [C] to one value, or [N, C] to a batch, with the space's structure and dtypes.

        `clip` enforces the bounds in the space's own precision, which rounding could overstep.
        `saturate` only keeps whole numbers from wrapping around in their dtype.
        `keep_precision` gives the structure alone.
        """
        parts = []
        for (_, leaf), start, stop in zip(self.leaves, self._edges, self._edges[1:], strict=False):
            part = rows[..., start:stop].reshape((*rows.shape[:-1], *leaf.shape))
            if keep_precision:
                parts.append(part)
                continue
            part = part if np.issubdtype(leaf.dtype, np.floating) else np.rint(part)
            if clip and isinstance(leaf, spaces.Box):
                part = np.clip(part.astype(np.float64), leaf.low, leaf.high)
            if saturate and np.issubdtype(leaf.dtype, np.integer):
                part = np.clip(part, np.iinfo(leaf.dtype).min, np.iinfo(leaf.dtype).max)
            part = np.array(part, dtype=leaf.dtype)
            parts.append(part[()] if isinstance(leaf, spaces.Discrete) else part)
        return _assemble(self.space, iter(parts))


def unusable_entry(values: np.ndarray, names: Sequence[str]) -> str | None:
    """Describes the first of `values` [..., C] that is NaN or too large for the networks."""
    usable = np.abs(values) < LARGEST_VALUE
    if usable.all():
        return None
    first = int(usable.argmin())
    return f"{names[first % len(names)]} = {values.flat[first]}"


def untracked(value: Any) -> Any:
    """Lets NumPy read a torch tensor that has a gradient, or is on another device."""
    return value.detach().cpu() if hasattr(value, "detach") else value


def _labels(value: Any) -> list[str]:
    """Returns the text labels of a DataFrame's columns or of a Series, without importing pandas."""
    if not (hasattr(value, "columns") or hasattr(value, "iloc")):
        return []
    labels = list(value.columns if hasattr(value, "columns") else value.index)
    return labels if all(isinstance(label, str) for label in labels) else []


def _plain(label: str) -> str:
    return label.strip().casefold()


def _is_transposed(shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Says whether `shape` has its axes in another order than `wanted`. Axes of 1 are ignored."""
    if shape == wanted:
        return False
    ours, theirs = ([side for side in sides if side != 1] for sides in (shape, wanted))
    return min(len(ours), len(theirs)) > 1 and ours != theirs


def _label(role: str, path: Path) -> str:
    return role + "".join(f"[{key}]" for key in path)


def _pick(value: Any, path: Path) -> Any:
    for key in path:
        value = value[key]
    return value


def _check_size(size: int, space: spaces.Space[Any], role: str) -> None:
    if not 0 < size <= MAX_FEATURES:
        raise InputError(
            f"The {role} space {space!s:.200} makes {size:,} network inputs; MB-MPO takes 1 to "
            f"{MAX_FEATURES:,}. Give the env a compact state vector."
        )


def _leaves(space: spaces.Space[Any], path: Path, role: str) -> Iterator[tuple[Path, Leaf]]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        items = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        for key, child in items:
            yield from _leaves(child, (*path, key), role)
    elif not isinstance(space, LEAF_TYPES):
        raise InputError(
            f"{_label(role, path)} has the space {space!r}, which MB-MPO cannot model. Use Box, "
            "Discrete, MultiDiscrete or MultiBinary, alone or in a Dict or Tuple."
        )
    elif role == "obs" and _is_image(space):
        raise InputError(
            f"{_label(role, path)} looks like an image ({space.shape}, {space.dtype}). MB-MPO "
            "models state vectors, not pixels: give it positions, velocities or other features."
        )
    else:
        yield path, space


def _is_image(leaf: Leaf) -> bool:
    sides = sorted(leaf.shape)[-2:]
    if not isinstance(leaf, spaces.Box) or len(sides) < 2:
        return False
    if np.issubdtype(leaf.dtype, np.integer) and leaf.high.max() < 32:  # A board of pieces.
        return False
    return sides[0] >= (8 if leaf.dtype == np.uint8 else 32 if len(leaf.shape) == 2 else 16)


def _bounds(box: Leaf) -> tuple[list[Any], list[Any]]:
    """Returns the flat bounds. A Box of whole numbers holds an infinite one as its dtype's extreme."""
    sides = [(box.low, box.bounded_below, -math.inf), (box.high, box.bounded_above, math.inf)]
    low, high = (
        [x.item() if is_bound else none for x, is_bound in zip(side.flat, flags.flat, strict=True)]
        for side, flags, none in sides
    )
    return low, high


def _columns(leaf: Leaf) -> list[Column]:
    if isinstance(leaf, spaces.Box):
        integer = not np.issubdtype(leaf.dtype, np.floating)
        bounds = zip(*_bounds(leaf), strict=True)
        return [Column(float(low), float(high), integer=integer) for low, high in bounds]
    if isinstance(leaf, spaces.MultiBinary):
        return [Column(0.0, 1.0, classes=2)] * math.prod(leaf.shape)
    counts = leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec
    pairs = zip(np.ravel(leaf.start), np.ravel(counts), strict=True)
    return [Column(float(start), float(start + n - 1), classes=int(n)) for start, n in pairs]


def _assemble(space: spaces.Space[Any], parts: Iterator[Any]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _assemble(child, parts) for key, child in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_assemble(child, parts) for child in space)
    return next(parts)


def read_back(
    applied: Any, asked: np.ndarray, space: FlatSpace, count: int | None = None
) -> np.ndarray:
    """Flattens `applied`, with the entry of `asked` wherever the readback is missing or dead.

    A readback is dead if it is NaN, or lies outside the space by more than the space's width.
    """
    if applied is None or (isinstance(applied, float) and np.isnan(applied)):
        return asked
    rows = space.flatten(applied, count)
    low, high = np.array([(column.low, column.high) for column in space.columns]).T
    is_alive = (np.abs(rows) < LARGEST_VALUE) & (np.maximum(low - rows, rows - high) <= high - low)
    rows = np.where(is_alive, rows, asked)
    if problem := space.wrong_class(np.where(np.isnan(rows), low, rows)):
        raise InputError(f"The applied action has {problem}.")
    return rows


def space_to_json(space: spaces.Space[Any]) -> dict[str, Any]:
    """Describes `space` in plain values. Bounds are text, since JSON has no infinity."""
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "items": [[k, space_to_json(s)] for k, s in space.items()]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "items": [space_to_json(child) for child in space]}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.array(space.n).tolist()}
    details: dict[str, Any]
    if isinstance(space, spaces.Box):
        low, high = ([str(x) for x in side] for side in _bounds(space))
        details = {"type": "Box", "low": low, "high": high, "shape": list(space.shape)}
    elif isinstance(space, spaces.Discrete):
        details = {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    else:
        assert isinstance(space, spaces.MultiDiscrete)
        details = {"type": "MultiDiscrete", "n": space.nvec.tolist(), "start": space.start.tolist()}
    return details | {"dtype": str(space.dtype)}


def space_from_json(data: Mapping[str, Any]) -> spaces.Space[Any]:
    """Rebuilds a Gymnasium space from its description by `space_to_json`."""
    kind = data["type"]
    if kind == "Dict":
        return spaces.Dict([(key, space_from_json(child)) for key, child in data["items"]])
    if kind == "Tuple":
        return spaces.Tuple([space_from_json(child) for child in data["items"]])
    if kind == "MultiBinary":
        return spaces.MultiBinary(data["n"])
    dtype = np.dtype(data["dtype"]).type
    if kind == "Discrete":
        return spaces.Discrete(data["n"], start=data["start"], dtype=dtype)
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(data["n"], start=data["start"], dtype=dtype)
    parse: Any = {"f": float, "b": "True".__eq__}.get(np.dtype(dtype).kind, int)
    if parse is int and "inf" in "".join(data["low"] + data["high"]):
        parse = float
    low, high = (
        np.array([parse(x) for x in data[side]], dtype=float if parse is float else dtype).reshape(
            data["shape"]
        )
        for side in ("low", "high")
    )
    if np.issubdtype(dtype, np.floating):
        low, high = low.astype(dtype), high.astype(dtype)
    return spaces.Box(low, high, dtype=dtype)


def check_resolution(space: FlatSpace, rows: np.ndarray) -> None:
    """Refuses readings `rows` [N, O] whose changes are lost in float32, beside their large offset."""
    stds = rows.std(0)
    rounding = np.sqrt(np.square(rows - rows.astype(np.float32)).mean(0))
    for index in np.flatnonzero((rounding > MOST_ROUNDING * stds) & (stds > NEGLIGIBLE_STD)):
        raise InputError(
            f"{space.names[index]} varies by about {stds[index]:.3g} around {rows[:, index].mean():.6g}, "
            "which the networks' float32 cannot resolve. Subtract that offset from the reading. The "
            "steps so far are kept: `rllib export` writes them out, to be shifted and given as a log."
        )
