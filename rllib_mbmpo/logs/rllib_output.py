"""What RLlib's `output` setting writes: packed columns, whole episodes, or JSON lines of batches."""

import base64
import io
import json
import pickle
from collections import defaultdict
from pathlib import Path
from typing import Any

import lz4.frame
import msgpack
import numpy as np
import pandas as pd

from rllib_mbmpo.config.text_files import text_opener
from rllib_mbmpo.data.spaces import FlatSpace
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.logs.layout import Request, meaning
from rllib_mbmpo.logs.table import Table

PACKED = "BCJNG"  # An LZ4 frame's magic number, in Base64.
MAX_UNPACKED_BYTES = 2**28
CHUNKS_AT_ONCE = 200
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
        stand_ins = dict.fromkeys(["_frombuffer", "_reconstruct", "ndarray"], _Array)
        if module.partition(".")[0] == "numpy" and name in ("dtype", *stand_ins):
            return stand_ins.get(name, _Dtype)
        raise ValueError(f"it asks for {module}.{name}, and only arrays of numbers are unpickled")


def _numeric(code: Any) -> np.dtype[Any]:
    if (dtype := np.dtype(code)).kind not in "biuf":
        raise ValueError(f"it holds {dtype}, and only arrays of numbers are unpickled")
    return dtype


def is_packed(cell: Any) -> bool:
    """Says whether RLlib has compressed this cell."""
    return isinstance(cell, str) and cell.startswith(PACKED)


def unpacked(label: str, cell: str) -> np.ndarray:
    """Returns the array in a packed cell. The unpickler refuses everything but arrays."""
    try:
        packed = base64.b64decode(cell)
        data = lz4.frame.LZ4FrameDecompressor().decompress(packed, MAX_UNPACKED_BYTES)
        return np.asarray(_ArraysOnly(io.BytesIO(data)).load().array)
    except (pickle.UnpicklingError, *_FAULTS) as error:
        raise InputError(f"{label} has a packed cell that is refused: {error}.") from None


def _decoded(value: dict[Any, Any]) -> Any:
    """Decodes an array of msgpack-numpy. An array of objects gives None, since it is pickled."""
    if b"nd" not in value:
        return value
    if value.get(b"kind"):
        return None
    array = np.frombuffer(value[b"data"], np.dtype(value[b"type"]))
    return array.reshape(value[b"shape"]) if value[b"nd"] else array[0]


def in_env_units(table: Table, arrays: dict[str, Any], request: Request) -> None:
    """Scales RLlib's normalised actions, from -1 to 1, back to the env's range."""
    scaled = {
        f"action_{i}": c
        for i, c in enumerate(request.action.columns)
        if c.bounded and not (c.classes or c.integer)
    }
    if not scaled or not scaled.keys() <= table.columns.keys():
        return
    sizes = np.abs([table.columns[name] for name in scaled])
    wanted = request.source.normalized_actions
    if wanted is None:  # Without a policy's own outputs beside them, they may be anyone's actions.
        outputs = arrays.get("action_logp", arrays.get("action_dist_inputs", [None]))
        is_drawn = pd.notna(outputs).any()
        is_rllibs = is_drawn or {"action_logp", "eps_id"} & arrays.keys()
        wanted = bool(is_rllibs and (np.nanmedian(sizes) < 3 if is_drawn else (sizes <= 1).all()))
        if wanted and any((c.low, c.high) != (-1, 1) for c in scaled.values()):
            table.warnings.append(
                f"{table.label}: its actions are taken as normalised, as RLlib stores them by default, "
                "and are scaled to the env's range. If they are not, give normalized_actions=False."
            )
    for name, column in scaled.items() if wanted else ():
        radius = (column.high - column.low) / 2
        table.columns[name] = column.centre + table.columns[name].clip(-1, 1) * radius


def of_episodes(label: str, items: np.ndarray, request: Request) -> dict[str, np.ndarray]:
    """Lays out the chunks of episodes that `output_write_episodes` gives, each episode's in order."""
    columns: dict[str, list[np.ndarray]] = defaultdict(list)
    numbers: dict[Any, int] = {}
    try:
        for block in range(0, len(items), CHUNKS_AT_ONCE):
            parts = [_chunk(item, numbers, request) for item in items[block:][:CHUNKS_AT_ONCE]]
            for name in parts[0]:
                columns[name].append(np.concatenate([part[name] for part in parts]))
        whole = {name: np.concatenate(blocks) for name, blocks in columns.items()}
        order = np.lexsort((whole.pop("start"), whole["episode"]))
    except _FAULTS as error:
        raise InputError(f"{label} does not hold RLlib's episodes: {error!r}.") from None
    return {name: column[order] for name, column in whole.items()}


def _chunk(item: bytes, numbers: dict[Any, int], request: Request) -> dict[str, np.ndarray]:
    chunk = msgpack.unpackb(item, object_hook=_decoded, strict_map_key=False)

    def rows(key: str, space: FlatSpace) -> np.ndarray:
        data = chunk[key]["data"]
        if isinstance(data, list) and not chunk[key].get("finalized"):
            return np.array([space.flatten(cell) for cell in data[chunk[key]["lookback"] :]])
        return space.flatten(data, space.leading_shape(data)[0])[chunk[key]["lookback"] :]

    rewards = np.asarray(chunk["rewards"]["data"], float)[chunk["rewards"]["lookback"] :]
    seen, count = rows("observations", request.obs), len(rewards)
    is_last = np.arange(count) == count - 1
    return {
        "action_logp": np.full(count, 0.0 if chunk.get("extra_model_outputs") else np.nan),
        "episode": np.full(count, numbers.setdefault(chunk["id_"], len(numbers))),
        "start": np.full(count, chunk["t_started"]),
        "obs": seen[:-1],
        "next_obs": seen[1:],
        "action": rows("actions", request.action).reshape(count, len(request.action.columns)),
        "reward": rewards,
        "terminated": is_last & bool(chunk["is_terminated"]),
        "truncated": is_last & bool(chunk["is_truncated"]),
    }


def of_batches(path: Path, label: str) -> dict[str, np.ndarray]:
    """Joins a file's lines, each a `SampleBatch` or one step."""
    columns: dict[str, list[Any]] = defaultdict(list)
    with text_opener(path)() as file:
        for number, line in enumerate(file, start=1):
            try:
                batch = json.loads(line) if line.strip() else {}
                is_batch = batch.get("type") in ("SampleBatch", "MultiAgentBatch")
                if "policy_batches" in batch:
                    (batch,) = batch["policy_batches"].values()
                for name, cells in batch.items():
                    if not is_batch:
                        columns[name].append(cells)
                    elif meaning(name)[0] or name == "action_logp":
                        columns[name] += list(unpacked(label, cells) if is_packed(cells) else cells)
            except InputError:
                raise
            except _FAULTS as error:
                raise InputError(
                    f"{label}, line {number}, is not one agent's batch from RLlib: {error}."
                ) from None
    return {name: np.fromiter(cells, object, len(cells)) for name, cells in columns.items()}
