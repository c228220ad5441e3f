"""What RLlib's `output` setting writes: packed columns, whole episodes, or JSON lines of batches."""

import base64
import io
import json
import pickle
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import lz4.frame
import msgpack
import numpy as np

from rllib_mbmpo.core.text_files import open_text
from rllib_mbmpo.data.logs.headings import meaning
from rllib_mbmpo.errors import InputError

PACKED = "BCJNG"  # An LZ4 frame's magic number, in Base64.
MAX_UNPACKED_BYTES = 2**28
_FAULTS = (AttributeError, EOFError, IndexError, KeyError, RuntimeError, TypeError, ValueError)


class _Dtype:
    """Stands in for a pickled dtype, whose own state could make NumPy read bytes as objects."""

    def __init__(self, code: str, *_: object) -> None:
        self.dtype = _numeric(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    """Stands in for a pickled array, in either of NumPy's two forms."""

    def __init__(self, data: Any, kind: Any, shape: Any, order: Any = "C") -> None:
        if isinstance(kind, _Dtype):
            self.array = np.frombuffer(data, kind.dtype).reshape(shape, order=order)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, kind, is_fortran, data = state
        self.array = _Array(data, kind, shape, "F" if is_fortran else "C").array


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name == "dtype":
            return _Dtype
        if module.partition(".")[0] == "numpy" and name in (
            "_frombuffer",
            "_reconstruct",
            "ndarray",
        ):
            return _Array
        raise ValueError(f"it asks for {module}.{name}, and only arrays of numbers are unpickled")


def _numeric(code: Any) -> np.dtype[Any]:
    if (dtype := np.dtype(code)).kind not in "biuf":
        raise ValueError(f"it holds {dtype}, and only arrays of numbers are unpickled")
    return dtype


def is_packed(cell: Any) -> bool:
    """Says whether RLlib has compressed this cell."""
    return isinstance(cell, str) and cell.startswith(PACKED)


def unpacked(label: str, cell: str) -> np.ndarray:
    """Returns the array in a packed cell. Its pickle can name no function of its own."""
    try:
        data = lz4.frame.LZ4FrameDecompressor().decompress(
            base64.b64decode(cell), MAX_UNPACKED_BYTES
        )
        return np.asarray(_ArraysOnly(io.BytesIO(data)).load().array)
    except (pickle.UnpicklingError, *_FAULTS) as error:
        raise InputError(f"{label} has a packed cell that is refused: {error}.") from None


def _decoded(value: dict[Any, Any]) -> Any:
    """Undoes msgpack-numpy's encoding, but for arrays of objects, which it pickles."""
    if b"nd" not in value:
        return value
    if value.get(b"kind"):
        return None
    array = np.frombuffer(value[b"data"], np.dtype(value[b"type"]))
    return array.reshape(value[b"shape"]) if value[b"nd"] else array[0]


def _as_arrays(columns: dict[str, list[Any]]) -> dict[str, np.ndarray]:
    return {name: np.fromiter(cells, object, len(cells)) for name, cells in columns.items()}


def of_episodes(label: str, items: Iterable[bytes]) -> dict[str, np.ndarray]:
    """Lays out the chunks of episodes that `output_write_episodes` gives, each episode's in order."""
    columns: dict[str, list[Any]] = defaultdict(list)
    try:
        chunks = [msgpack.unpackb(x, object_hook=_decoded, strict_map_key=False) for x in items]
        order = {name: i for i, name in enumerate(dict.fromkeys(chunk["id_"] for chunk in chunks))}
        for chunk in sorted(chunks, key=lambda chunk: (order[chunk["id_"]], chunk["t_started"])):
            seen, actions, rewards = (
                list(chunk[key]["data"][chunk[key]["lookback"] :])
                for key in ("observations", "actions", "rewards")
            )
            is_last = [step == len(rewards) - 1 for step in range(len(rewards))]
            parts = {"obs": seen[:-1], "next_obs": seen[1:], "action": actions, "reward": rewards}
            parts["episode"] = [chunk["id_"]] * len(rewards)
            for end in ("terminated", "truncated"):
                parts[end] = [last and chunk[f"is_{end}"] for last in is_last]
            for name, cells in parts.items():
                columns[name] += cells
    except _FAULTS as error:
        raise InputError(f"{label} does not hold RLlib's episodes: {error!r}.") from None
    return _as_arrays(columns)


def of_batches(path: Path, label: str) -> dict[str, np.ndarray]:
    """Joins a file's lines, each a `SampleBatch` or one step."""
    columns: dict[str, list[Any]] = defaultdict(list)
    with open_text(path) as file:
        for number, line in enumerate(file, start=1):
            try:
                batch = json.loads(line) if line.strip() else {}
                is_batch = batch.get("type") in ("SampleBatch", "MultiAgentBatch")
                if "policy_batches" in batch:
                    (batch,) = batch["policy_batches"].values()
                for name, cells in batch.items():
                    if not is_batch:
                        columns[name].append(cells)
                    elif meaning(name)[0]:
                        columns[name] += list(unpacked(label, cells) if is_packed(cells) else cells)
            except InputError:
                raise
            except _FAULTS as error:
                raise InputError(
                    f"{label}, line {number}, is not one agent's batch from RLlib: {error}."
                ) from None
    return _as_arrays(columns)
