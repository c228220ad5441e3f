"""Logs that come as arrays: Parquet, NPZ, HDF5, MATLAB, LabVIEW, workbooks and DataFrames."""

import datetime
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import lvm_read
import numpy as np
import openpyxl
import pandas as pd
import pyarrow
import pyarrow.parquet
import scipy.io
from openpyxl.utils.datetime import to_excel

from rllib_mbmpo.config.text_files import text_opener
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.logs import rllib_output
from rllib_mbmpo.logs.converting import MAX_TITLE_ROWS, find_header, table_of
from rllib_mbmpo.logs.layout import Request, listed, meaning
from rllib_mbmpo.logs.table import Table, check_size

NPZ = "an NPZ archive of plain arrays"
MAX_SPARE_COLUMNS = 100  # Right of the last one that was named, among which a time is looked for.


@contextmanager
def _reading(label: str, kind: str) -> Iterator[None]:
    """Names the file in a library's error. A damaged file can cause any kind of exception."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        advice = "Save it again, or read it yourself and pass a DataFrame."
        raise InputError(f"{label} is not {kind}: {str(error).rstrip('.')}. {advice}") from None


def read_parquet(parts: Sequence[Path], label: str, request: Request) -> Table:
    """Reads the parts of one Parquet table, in order. A folder `key=value` gives a column."""
    tables, size = [], 0
    with _reading(label, "a readable Parquet table"):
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
        # An index with no name is stored as a column whose name begins so.
        is_time = pyarrow.types.is_temporal
        arrays = {n: c.to_pandas() for n, c in named if n[:2] != "__" or is_time(c.type)}
    if list(arrays) == ["item"]:
        arrays = rllib_output.of_episodes(label, arrays["item"].to_numpy(), request)
    return from_arrays(label, arrays, request)


def _stored(column: Any) -> Any:
    """Takes what an extension type stores, since its own conversion may unpickle."""
    if not isinstance(column.type, pyarrow.BaseExtensionType):
        return column
    return pyarrow.chunked_array([c.storage for c in column.chunks], column.type.storage_type)


def read_npz(path: Path, label: str, request: Request) -> Table:
    """Reads an NPZ archive."""
    with _reading(label, NPZ), np.load(path, allow_pickle=False) as archive:
        check_size(label, sum(member.file_size for member in archive.zip.infolist()))
        arrays = {n: archive[n] for n in archive if not re.match(r"(infos|metadata)(/|$)", n)}
        if others := [name for name, array in arrays.items() if isinstance(array, bytes)]:
            raise ValueError(f"it holds {others[0]}. If it is a checkpoint, load or export it.")
    return from_arrays(label, arrays, request)


def read_hdf5(path: Path, label: str, request: Request) -> Table:
    """Reads the datasets at the top of an HDF5 file."""
    import h5py

    with _reading(label, "a readable HDF5 file"), h5py.File(path) as file:
        own = [name for name in file if isinstance(file.get(name, getlink=True), h5py.HardLink)]
        sets = {name: file[name] for name in own if isinstance(file[name], h5py.Dataset)}
        check_size(label, sum(dataset.nbytes for dataset in sets.values()))
        arrays = {
            name: np.asarray((d.asstr() if h5py.check_string_dtype(d.dtype) else d)[()])
            for name, d in sets.items()
        }
    return from_arrays(label, arrays, request)


def read_matlab(path: Path, label: str, request: Request) -> Table:
    """Reads the numeric vectors and matrices of a MAT-file up to version 7."""
    with _reading(label, "a MAT-file up to version 7"):
        check_size(label, sum(8 * np.prod(shape) for _, shape, _ in scipy.io.whosmat(path)))
        found = {k: np.asarray(v) for k, v in scipy.io.loadmat(path, squeeze_me=True).items()}
        arrays = {k: v for k, v in found.items() if v.size > 1 and v.dtype.kind in "biuf"}
        if not arrays:
            raise ValueError("it holds no plain vector, only such as structs and tables")
    return from_arrays(label, arrays, request)


def read_labview(path: Path, label: str, request: Request) -> Table:
    """Reads all segments of a LabVIEW measurement file, each channel with its own times and unit."""
    with _reading(label, "a LabVIEW measurement file"), text_opener(path)() as file:
        content = lvm_read.read_str(file.read())
        channels = [c for number in range(content["Segments"]) for c in _channels(content[number])]
        rows = pd.concat(channels, ignore_index=True)
        tags = [tag.reset_index(drop=True) for _, tag in rows.groupby("Tag", sort=False)]
    if all(tag.X_Value.equals(tags[0].X_Value) for tag in tags):
        rows = pd.DataFrame({"X_Value": tags[0].X_Value} | {tag.Tag[0]: tag.Value for tag in tags})
    return from_arrays(label, dict(rows.items()), request)


def _channels(segment: dict[str, Any]) -> Iterator[pd.DataFrame]:
    """Yields each channel's rows of time, tag and value. A channel's header is in its own column."""
    names, times = segment["Channel names"], None
    for place, (name, values) in enumerate(zip(names, segment["data"].T, strict=False)):
        if name == "X_Value":
            times = values
        elif name not in ("Comment", ""):
            at = place - (names[0] == "X_Value")
            start, interval = segment["X0"][at], segment["Delta_X"][at]
            unit = "".join(segment.get("Y_Unit_Label", [])[at : at + 1])
            own = start + interval * np.arange(len(values)) if times is None else times
            rows = {"X_Value": own, "Tag": name + f" [{unit}]" * bool(unit), "Value": values}
            yield pd.DataFrame(rows).dropna(subset="X_Value")


def read_json(path: Path, label: str, request: Request) -> Table:
    """Reads the JSON lines that RLlib's `output` setting writes."""
    return from_arrays(label, rllib_output.of_batches(path, label), request)


def read_workbook(path: Path, label: str, request: Request) -> Table:
    """Reads the named sheet, or the only one that has the columns."""
    with _reading(label, "a readable Excel workbook"):
        with zipfile.ZipFile(path) as archive:
            check_size(label, sum(member.file_size for member in archive.infolist()))
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as book:
            if not book.worksheets:
                raise ValueError("no sheet is found in it, as in Strict Open XML")
            return _read_sheet({sheet.title: sheet for sheet in book.worksheets}, label, request)


def _read_sheet(sheets: Mapping[str, Any], label: str, request: Request) -> Table:
    tops = {}
    for title, sheet in sheets.items():
        sheet.reset_dimensions()  # Stored dimensions may be wrong, or reach to a stray cell.
        rows = sheet.iter_rows(max_row=MAX_TITLE_ROWS, values_only=True)
        tops[title] = [["" if cell is None else cell for cell in row] for row in rows]
    likeness = {name: max(map(request.likeness, top), default=0) for name, top in tops.items()}
    best = [name for name in sheets if likeness[name] == max(likeness.values())]
    name = request.source.sheet or best[0]
    if name not in sheets or (len(best) > 1 and likeness[name] > 1 and not request.source.sheet):
        raise InputError(f"{label} has the sheets {listed([*sheets])}. Name one of them as sheet.")
    header = find_header(label, tops[name], request)
    headings = tops[name][header]
    used = request.layout(label, headings).positions.values()
    headings = headings[: max(used) + MAX_SPARE_COLUMNS]
    rows = sheets[name].iter_rows(header + 2, None, 1, len(headings), values_only=True)
    # Of a run of empty rows the last stays, since without times only that shows a gap.
    pairs = enumerate(pairwise(chain(rows, [(None,)])), header + 2)
    kept = {n: row for n, (row, later) in pairs if {*row, *later} != {None}}
    block = pd.DataFrame(list(kept.values()), list(kept), range(len(headings)), dtype=object)
    for place, cells in block.items():  # An elapsed time is a time of day, and then a date in 1900.
        if {datetime.time, datetime.datetime} <= set(map(type, cells)):
            days = cells.map(lambda cell: to_excel(cell) if hasattr(cell, "hour") else None)
            block[place] = pd.to_timedelta(days.astype(float), unit="D").dt.round("ms")
    layout = request.layout(label, headings, block[:MAX_TITLE_ROWS])
    block = block if layout.is_trend and not layout.stamps else block.dropna(how="all")
    return table_of(label, headings, [block.infer_objects()], request)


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
    """Converts arrays with a row per step. An array with more axes becomes numbered columns."""
    flat: list[tuple[str, Any]] = []
    for name, array in arrays.items():
        array = _widened(label, name, array, request)
        if array.ndim == 1:
            flat.append((name, array))
        else:
            wide = np.atleast_1d(array)
            columns = wide.reshape(len(wide), wide[:1].size).T
            flat += [(name + f"_{i}" * (len(columns) > 1), c) for i, c in enumerate(columns)]
    headings = [name for name, _ in flat]
    positions = sorted(set(request.layout(label, headings).positions.values()))
    if len({len(flat[position][1]) for position in positions}) > 1:
        lengths = ", ".join(f"{flat[p][0]} has {len(flat[p][1])}" for p in positions)
        raise InputError(f"{label}: the columns must have one row per step, but {lengths}.")
    count = len(flat[positions[0]][1]) if positions else 0
    whole = {p: getattr(c, "array", c) for p, (_, c) in enumerate(flat) if len(c) == count}
    block = pd.DataFrame(whole, copy=False)
    block.index += 1
    flags = block.select_dtypes("bool").columns
    table = table_of(label, headings, [block.astype(dict.fromkeys(flags, np.int8))], request)
    rllib_output.in_env_units(table, dict(arrays), request)
    return table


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
