"""Reads logs of real steps. docs/logged-data.md describes the formats."""

import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.fs

from rllib_mbmpo.config.sources import Source, is_frame, is_minari_id
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.logs import arrays, delimited, minari_data
from rllib_mbmpo.logs.cells import TEXT
from rllib_mbmpo.logs.layout import NoColumns, Request
from rllib_mbmpo.logs.stamps import CLOCK, DAY, read_stamps
from rllib_mbmpo.logs.steps import Reading, to_reading
from rllib_mbmpo.logs.table import Expected, Table, agreed_units, check_size

READERS: dict[str, Callable[[Path, str, Request], Table]] = {
    **dict.fromkeys([".csv", ".tsv", ".txt"], delimited.read),
    **dict.fromkeys([".xlsx", ".xlsm"], arrays.read_workbook),
    **dict.fromkeys([".h5", ".hdf5"], arrays.read_hdf5),
    **dict.fromkeys([".json", ".jsonl"], arrays.read_json),
    ".lvm": arrays.read_labview,
    ".mat": arrays.read_matlab,
    ".npz": arrays.read_npz,
    ".parquet": lambda path, *rest: arrays.read_parquet([path], *rest),
}
SUFFIXES, HIDDEN = tuple(READERS), re.compile(r"(^|/)[._~]")


def read_logs(sources: list[Source], plant: Expected) -> list[Reading]:
    """Reads every table of every source. Runs no code from them."""
    readings: list[Reading] = []
    for options, alike in groupby(sources, lambda source: replace(source, path=None)):
        paths = [source.path for source in alike]
        request = Request(options, plant.obs, plant.action)
        tables = [table for path in paths for table in _tables(path, request, len(paths) > 1)]
        if any(_is_partial(table, plant) for table in tables):
            label = tables[0].label + " and the rest" * (len(tables) > 1)
            tables = [_joined([table.as_long(request.tags()) for table in tables], label)]
        for table in tables:
            period = plant.period or next((reading.period for reading in readings), 0.0)
            readings.append(to_reading(table, options, replace(plant, period=period)))
    return readings


def _is_partial(table: Table, plant: Expected) -> bool:
    """Says whether `table` must be joined with others by time, since it may lack tags."""
    needed = {f"{f.role}_{i}" for f in (plant.obs, plant.action) for i in range(len(f.names))}
    is_timed = table.is_trend and table.times is not None
    return "tag" in table.columns or (is_timed and not needed <= table.positions.keys())


def _tables(location: Any, request: Request, has_others: bool) -> list[Table]:
    if is_frame(location):
        request = replace(request, stem="DataFrame" if has_others else None)
        return [arrays.read_frame(location, request)]
    with _local(location) as path:
        if minari_data.is_dataset(path) or (is_minari_id(location) and not path.exists()):
            return [minari_data.read(path, request)]
        files, sheet = _files(path, location), request.source.sheet
        if sheet and not any(file.suffix.lower().startswith(".xls") for file in files):
            raise InputError(f"{location} is no workbook, so it has no sheet {sheet!r}.")
        parts = [file for file in files if file.suffix.lower() == ".parquet"]
        # Parquet files are parts of one table, unless each may hold other tags of a trend.
        is_alone = len(parts) == 1 and not has_others
        is_one = parts and (not request.source.obs or is_alone or "=" in parts[0].parent.name)
        tables = [arrays.read_parquet(parts, location, request)] if is_one else []
        passed = []
        for file in [file for file in files if not (is_one and file in parts)]:
            label = location if file == path else f"{location}/{file.relative_to(path)}"
            stem = file.stem if file == path else file.relative_to(path).with_suffix("").as_posix()
            own = replace(request, stem=stem if has_others or len(files) > 1 else None)
            try:
                tables.append(READERS[file.suffix.lower()](file, label, own))
            except NoColumns as error:
                passed.append(error)
    if not tables:
        raise passed[0]
    if passed:
        tables[0].warnings.append(
            f"{len(passed):,} file(s) are passed over. The first: {passed[0]}"
        )
    first = tables[0]
    are_alike = all(
        t.columns.keys() == first.columns.keys() and _has_dates(t, request.source) for t in tables
    )
    is_series = are_alike and first.is_trend and not {"episode", "tag"} & first.columns.keys()
    return [_joined(tables, location)] if is_series and len(tables) > 1 else tables


def _files(path: Path, label: str) -> list[Path]:
    if not path.exists():
        raise InputError(f"The data file {label} does not exist.")
    found = [path]
    if path.is_dir():
        if (path / "meta" / "info.json").exists():  # A LeRobot dataset describes its steps there.
            path = path / "data"
        shown = [f for f in path.rglob("*") if not HIDDEN.search(f.relative_to(path).as_posix())]
        found = sorted(shown, key=lambda f: re.sub(r"\d+", lambda n: n[0].zfill(20), str(f)))
    if not (files := [f for f in found if f.suffix.lower() in SUFFIXES and f.is_file()]):
        raise InputError(
            f"{label} must end in {', '.join(SUFFIXES)}; or be a folder of such files, or of a "
            "Minari dataset. Read any other format yourself, and pass a DataFrame."
        )
    tabular = [file for file in files if file.suffix.lower() != ".json"]
    files = tabular or files  # Beside tables, a .json file only describes them.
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
                    selector = pyarrow.fs.FileSelector(path, recursive=True)
                    entries = filesystem.get_file_info(selector)
                    copy.mkdir()
                check_size(location, sum(entry.size or 0 for entry in entries))
                pyarrow.fs.copy_files(path, str(copy), source_filesystem=filesystem)
        except (OSError, pyarrow.ArrowException) as error:
            raise InputError(f"Cannot read {location}: {error}") from None
        yield copy


def _joined(tables: list[Table], label: str) -> Table:
    """Makes one table of several with the same columns, whose times say how their rows follow."""
    first, units = tables[0], dict[str, str]()
    for table in tables:
        units = agreed_units(table.label, units, table.units)
    return replace(
        first,
        label=f"{label} (rows are numbered in each file)" if len(tables) > 1 else first.label,
        columns={n: np.concatenate([t.columns[n] for t in tables]) for n in first.columns},
        rows=np.concatenate([table.rows for table in tables]),
        is_dead=np.concatenate([table.is_dead for table in tables]),
        times=pd.concat([table.times for table in tables], ignore_index=True),
        units=units,
        warnings=[warning for table in tables for warning in table.warnings],
    )


def _has_dates(table: Table, source: Source) -> bool:
    """Says whether a table's times are dates. Times of day and counts cannot be joined across files."""
    if table.times is None or table.times[:9].astype(TEXT).str.fullmatch(CLOCK).any():
        return False
    (times, *_), has_unit = read_stamps(table.times[:50], source)
    return has_unit and bool((times > 365 * DAY).any())
