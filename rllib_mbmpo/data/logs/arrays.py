"""Logs that come as arrays: Parquet, NPZ, HDF5, workbooks and DataFrames. None is unpickled."""

import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.parquet

from rllib_mbmpo.data.logs import rllib_output
from rllib_mbmpo.data.logs.headings import Request, listed, meaning
from rllib_mbmpo.data.logs.table import MAX_TITLE_ROWS, Table, check_size, find_header, table_of
from rllib_mbmpo.errors import InputError


def read_parquet(parts: Sequence[Path], label: str, request: Request) -> Table:
    """Reads the parts of one Parquet table, in order. A folder `key=value` gives a column."""
    tables, size = [], 0
    try:
        for path in parts:
            with pyarrow.parquet.ParquetFile(path) as file:
                size += 8 * file.metadata.num_rows * file.metadata.num_columns
                check_size(label, size)
                table = file.read()
            columns = dict(zip(table.column_names, map(_stored, table.columns), strict=True))
            for key, value in re.findall(r"/([^/=]+)=([^/]*)(?=/)", path.as_posix()):
                if key not in columns and len(parts) > 1:
                    columns[key] = pyarrow.repeat(value, len(table))
            tables.append(pyarrow.table(columns))
        table = pyarrow.concat_tables(tables, promote_options="permissive")
        named = zip(table.column_names, table.columns, strict=True)
        arrays = {name: column.to_numpy() for name, column in named if not name.startswith("__")}
    except InputError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{label} is not a readable Parquet table: {error}") from None
    if list(arrays) == ["item"]:
        arrays = rllib_output.of_episodes(label, arrays["item"], request)
    return from_arrays(label, arrays, request)


def _stored(column: Any) -> Any:
    """Takes what an extension type stores, since its own conversion may unpickle."""
    if not isinstance(column.type, pyarrow.BaseExtensionType):
        return column
    return pyarrow.chunked_array([c.storage for c in column.chunks], column.type.storage_type)


def read_npz(path: Path, label: str, request: Request) -> Table:
    """Reads an NPZ archive."""
    try:
        with np.load(path, allow_pickle=False) as archive:
            check_size(label, sum(member.file_size for member in archive.zip.infolist()))
            arrays = {name: archive[name] for name in archive if not _is_aside(name)}
    except InputError:
        raise
    except (zipfile.BadZipFile, EOFError, MemoryError, OSError, TypeError, ValueError) as error:
        raise InputError(f"{label} is not an NPZ archive of plain arrays: {error}") from None
    return from_arrays(label, arrays, request)


def _is_aside(name: str) -> bool:
    return re.match(r"(infos|metadata)(/|$)", name) is not None


def read_hdf5(path: Path, label: str, request: Request) -> Table:
    """Reads the datasets at the top of an HDF5 file."""
    import h5py

    try:
        with h5py.File(path) as file:
            own = [name for name in file if isinstance(file.get(name, getlink=True), h5py.HardLink)]
            sets = {name: file[name] for name in own if isinstance(file[name], h5py.Dataset)}
            check_size(label, sum(dataset.nbytes for dataset in sets.values()))
            arrays = {
                name: np.asarray((d.asstr() if h5py.check_string_dtype(d.dtype) else d)[()])
                for name, d in sets.items()
            }
    except OSError as error:
        raise InputError(f"{label} is not a readable HDF5 file: {error}") from None
    return from_arrays(label, arrays, request)


def read_json(path: Path, label: str, request: Request) -> Table:
    """Reads the JSON lines that RLlib's `output` setting writes."""
    return from_arrays(label, rllib_output.of_batches(path, label), request)


def read_workbook(path: Path, label: str, request: Request) -> Table:
    """Reads the named sheet, or the only one that has the columns."""
    try:
        with zipfile.ZipFile(path) as archive:
            check_size(label, sum(member.file_size for member in archive.infolist()))
        sheets = pd.read_excel(
            path, None, header=None, dtype=object, engine="openpyxl", na_filter=False
        )
    except InputError:
        raise
    except (zipfile.BadZipFile, KeyError, OSError, SyntaxError, ValueError) as error:
        raise InputError(f"{label} is not a readable Excel workbook: {error}") from None
    tops = {name: sheet[:MAX_TITLE_ROWS].to_numpy().tolist() for name, sheet in sheets.items()}
    likeness = {name: max(map(request.likeness, top), default=0) for name, top in tops.items()}
    best = [name for name in sheets if likeness[name] == max(likeness.values())]
    name = request.source.sheet or best[0]
    if name not in sheets or (len(best) > 1 and likeness[name] > 1 and not request.source.sheet):
        raise InputError(
            f"{label} has the sheets {listed(list(sheets))}. Name one of them as sheet."
        )
    header = find_header(label, tops[name], request)
    rows = sheets[name][header + 1 :].rename(index=lambda row: row + 1)
    rows = rows[(rows != "").any(axis=1)].replace("", None).infer_objects()
    return table_of(label, tops[name][header], [rows], request)


def read_frame(frame: pd.DataFrame, request: Request) -> Table:
    """Reads a DataFrame. An index that has a name, or holds the times, counts as a column."""
    if any(frame.index.names) or isinstance(frame.index, pd.DatetimeIndex):
        names = [name or "index" for name in frame.index.names]
        extra = {n: frame.index.get_level_values(i) for i, n in enumerate(names) if n not in frame}
        frame = frame.assign(**extra)
    if frame.columns.has_duplicates:
        twice = frame.columns[frame.columns.duplicated()][0]
        raise InputError(f"The DataFrame has the column {twice} twice.")
    return from_arrays("The DataFrame", {str(k): v for k, v in frame.items()}, request)


def from_arrays(label: str, arrays: Mapping[str, Any], request: Request) -> Table:
    """Converts arrays with a row per step. One with more axes counts as numbered columns."""
    flat: list[tuple[str, Any]] = []
    for name, array in arrays.items():
        array = _widened(label, name, array, request)
        if array.ndim == 1:
            flat.append((name, array))
        else:
            wide = np.atleast_1d(array)
            columns = wide.reshape(len(wide), wide[:1].size).T
            flat += [
                (f"{name}_{i}" if len(columns) > 1 else name, c) for i, c in enumerate(columns)
            ]
    headings = [name for name, _ in flat]
    positions = sorted(set(request.positions(label, headings)[0].values()))
    if len({len(flat[position][1]) for position in positions}) > 1:
        lengths = ", ".join(f"{flat[p][0]} has {len(flat[p][1])}" for p in positions)
        raise InputError(f"{label}: the columns must have one row per step, but {lengths}.")
    block = pd.DataFrame(
        {p: getattr(flat[p][1], "array", flat[p][1]) for p in positions}, copy=False
    )
    block.index += 1
    flags = block.select_dtypes("bool").columns
    return table_of(label, headings, [block.astype(dict.fromkeys(flags, np.int8))], request)


def _widened(label: str, name: str, array: Any, request: Request) -> Any:
    """Stacks a column whose cells are lists, dicts or RLlib's packed arrays."""
    meant, is_text = meaning(name)[0] or "", array.dtype.kind in "OU"
    is_used = meant in ("obs_0", "action_0", "next_obs_0")
    if not (is_text and array.ndim == 1 and len(array)):
        return array
    if not is_used and name not in (*request.source.obs, *request.source.action):
        return array
    cells = list(array)
    if rllib_output.is_packed(cells[0]):
        cells = [rllib_output.unpacked(label, cell) for cell in cells]
    if isinstance(cells[0], dict | tuple):
        space = request.action if meant == "action_0" else request.obs
        return np.stack([space.flatten(cell) for cell in cells])
    if not isinstance(cells[0], list | np.ndarray):
        return array
    try:
        return np.array([_nested(cell) for cell in cells], dtype=np.float64)
    except (TypeError, ValueError):
        raise InputError(f"{label}: the cells of {name} must be equally many numbers.") from None


def _nested(cell: Any) -> Any:
    return list(map(_nested, cell)) if getattr(cell, "dtype", None) == np.dtype(object) else cell


def write_parquet(path: Path, columns: Mapping[str, np.ndarray]) -> None:
    """Writes one Parquet column each."""
    pd.DataFrame(columns).to_parquet(path, index=False)


def write_npz(path: Path, columns: Mapping[str, Any]) -> None:
    """Writes one array each."""
    with path.open("wb") as file:
        np.savez(file, **columns)
