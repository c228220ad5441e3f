"""Reads and writes logs of real steps. docs/logged-data.md describes the formats."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.fs

from rllib_mbmpo.core.sources import Source, is_frame, is_minari_id
from rllib_mbmpo.core.trajectories import Transitions
from rllib_mbmpo.data.logs import arrays, delimited, minari_data
from rllib_mbmpo.data.logs.cells import TEXT
from rllib_mbmpo.data.logs.headings import Request
from rllib_mbmpo.data.logs.steps import Plant, Reading, to_columns, to_reading
from rllib_mbmpo.data.logs.table import Table, check_size
from rllib_mbmpo.errors import InputError

__all__ = ["WRITERS", "Plant", "Reading", "read_logs", "write_log"]

READERS = {
    **dict.fromkeys([".csv", ".tsv", ".txt"], delimited.read),
    **dict.fromkeys([".xlsx", ".xlsm"], arrays.read_workbook),
    **dict.fromkeys([".h5", ".hdf5"], arrays.read_hdf5),
    **dict.fromkeys([".json", ".jsonl"], arrays.read_json),
    ".npz": arrays.read_npz,
}
SUFFIXES = (*READERS, ".parquet")
WRITERS = {
    ".csv": delimited.write,
    ".tsv": delimited.write,
    ".parquet": arrays.write_parquet,
    ".npz": arrays.write_npz,
}


def read_logs(sources: list[Source], plant: Plant) -> list[Reading]:
    """Reads every table of every source. Runs no code from them."""
    return [
        to_reading(table, source, plant)
        for source in sources
        for table in _tables(Request(source, plant.obs, plant.action))
    ]


def _tables(request: Request) -> list[Table]:
    source = request.source
    if not source.time and (source.dayfirst is not None or source.period):
        raise InputError("A log's dayfirst and period need its time column. Name that as time.")
    if is_frame(source.path):
        if not source.time and isinstance(source.path.index, pd.DatetimeIndex):
            request = replace(
                request, source=replace(source, time=(source.path.index.name or "index",))
            )
        return [arrays.read_frame(source.path, request)]
    with _local(source.path) as path:
        if minari_data.is_dataset(path) or (is_minari_id(source.path) and not path.exists()):
            return [minari_data.read(path, request)]
        files = _files(path, source.path)
        if source.sheet and not any(file.suffix.lower().startswith(".xls") for file in files):
            raise InputError(f"{source.path} is no workbook, so it has no sheet {source.sheet!r}.")
        parts = [file for file in files if file.suffix.lower() == ".parquet"]
        tables = [arrays.read_parquet(parts, source.path, request)] if parts else []
        for file in files:
            if reader := READERS.get(file.suffix.lower()):
                label = source.path if file == path else f"{source.path}/{file.relative_to(path)}"
                tables.append(reader(file, label, request))
    return _joined(tables, source.path)


def _files(path: Path, label: str) -> list[Path]:
    if not path.exists():
        raise InputError(f"The data file {label} does not exist.")
    found = [path]
    if path.is_dir():
        shown = [f for f in path.rglob("*") if not re.search(r"/[._~]", f"/{f.relative_to(path)}")]
        found = sorted(shown, key=lambda f: re.sub(r"\d+", lambda n: n[0].zfill(20), str(f)))
    if not (files := [f for f in found if f.suffix.lower() in SUFFIXES and f.is_file()]):
        raise InputError(
            f"{label} must end in {', '.join(SUFFIXES)}; or be a folder of such files, or of a "
            "Minari dataset."
        )
    check_size(label, sum(file.stat().st_size for file in files))
    return files


@contextmanager
def _local(location: str) -> Iterator[Path]:
    if "://" not in location:
        yield Path(location)
        return
    with tempfile.TemporaryDirectory() as folder:
        try:
            filesystem, path = pyarrow.fs.FileSystem.from_uri(location)
            copy = Path(path)
            if filesystem.type_name != "local":
                entries = [filesystem.get_file_info(path)]
                copy = Path(folder, entries[0].base_name)
                if entries[0].type == pyarrow.fs.FileType.Directory:
                    entries = filesystem.get_file_info(
                        pyarrow.fs.FileSelector(path, recursive=True)
                    )
                    copy.mkdir()
                check_size(location, sum(entry.size or 0 for entry in entries))
                pyarrow.fs.copy_files(path, str(copy), source_filesystem=filesystem)
        except (OSError, pyarrow.ArrowException) as error:
            raise InputError(f"Cannot read {location}: {error}") from None
        yield copy


def _joined(tables: list[Table], label: str) -> list[Table]:
    """Makes one series of the files of a folder, if dates say how their rows follow one another."""
    first = tables[0]
    for table in tables:
        is_alike = table.columns.keys() == first.columns.keys() and "episode" not in table.columns
        if len(tables) == 1 or not is_alike or not _has_dates(table):
            return tables
    return [
        replace(
            first,
            label=f"{label} (rows are numbered in each file)",
            columns={n: np.concatenate([t.columns[n] for t in tables]) for n in first.columns},
            rows=np.concatenate([table.rows for table in tables]),
            is_dead=np.concatenate([table.is_dead for table in tables]),
            times=pd.concat([table.times for table in tables], ignore_index=True),
        )
    ]


def _has_dates(table: Table) -> bool:
    times = table.times
    return times is not None and times[:9].astype(TEXT).str.contains(r"\d[-/. ]\w+[-/. ]\d").any()


def write_log(path: Path, steps: Transitions) -> None:
    """Writes `steps` in the format that the suffix of `path`, one of `WRITERS`, names."""
    WRITERS[path.suffix.lower()](path, to_columns(steps))
