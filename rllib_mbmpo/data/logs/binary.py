"""Parquet and NPZ files."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rllib_mbmpo.data.logs.table import CellReader, Table, used_columns
from rllib_mbmpo.errors import InputError


def read_parquet(path: Path) -> Table:
    """Reads a Parquet file. A column of lists, such as `obs`, counts as numbered columns."""
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.read_table(path)
        named = zip(table.column_names, table.columns, strict=True)
        arrays = {name: column.to_numpy() for name, column in named if not name.startswith("__")}
        for name, array in arrays.items():
            if len(array) and isinstance(array[0], np.ndarray):
                arrays[name] = np.stack(list(array))
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{path} is not a readable Parquet table: {error}") from None
    return table_of(path, arrays)


def read_npz(path: Path) -> Table:
    """Reads an NPZ archive. An array with more axes, such as `obs`, counts as numbered columns."""
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = dict(archive)
    except (zipfile.BadZipFile, EOFError, OSError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not an NPZ archive of plain arrays: {error}") from None
    return table_of(path, arrays)


def table_of(path: Path, arrays: Mapping[str, np.ndarray]) -> Table:
    """Converts arrays with a row per step."""
    flat: list[tuple[str, np.ndarray]] = []
    for name, array in arrays.items():
        wide = np.atleast_1d(array).reshape(len(np.atleast_1d(array)), -1) if array.size else None
        if wide is None or wide.shape[1] == 1:
            flat.append((name, array.reshape(-1)))
        else:
            flat += [(f"{name}_{i}", column) for i, column in enumerate(wide.T)]
    positions = used_columns(path, [name for name, _ in flat])
    lengths = {name: len(flat[position][1]) for name, position in positions.items()}
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise InputError(f"{path}: the columns must have one row per step, but {listed}.")
    rows, cells = np.arange(1, max(lengths.values(), default=0) + 1), CellReader(path)
    columns = {}
    for name, position in positions.items():
        array = flat[position][1]
        is_plain = array.dtype.kind in "biuf" and name != "episode"
        columns[name] = (
            array.astype(np.float64) if is_plain else cells.numbers(name, array, rows.tolist())
        )
    cells.check_decimal_marks()
    return Table(path, columns, rows)


def write_parquet(path: Path, columns: Mapping[str, np.ndarray]) -> None:
    """Writes one Parquet column each."""
    import pandas as pd

    pd.DataFrame(columns).to_parquet(path, index=False)


def write_npz(path: Path, columns: Mapping[str, Any]) -> None:
    """Writes one array each."""
    with path.open("wb") as file:
        np.savez(file, **columns)
