"""Logs as instruments, simulators and home automation write them, and exports that grow."""

import json

import numpy as np
import openpyxl
import pandas as pd
import pytest
import scipy.io

from rllib_mbmpo.errors import InputError
from tests.helpers import Run, arrays_of, small
from tests.logs.test_layouts import BOXES, TAGS, read, reward, steps_of, tank
from tests.logs.writers import labview

pytestmark = pytest.mark.filterwarnings("ignore::rllib_mbmpo.errors.MBMPOWarning")


def new_run():
    return Run(None, small(**BOXES), reward_fn=reward, journal=False)


def long_format(table, jitter_s=0.0):
    late = np.random.default_rng(1).uniform(-jitter_s, jitter_s, len(table))
    table = table.assign(Time=table.Time + pd.to_timedelta((17 + late).round(3), unit="s"))
    return table.melt("Time", var_name="Tag", value_name="Value").sort_values("Time", kind="stable")


def test_labviews_segments_are_one_trend_whose_unit_is_kept(tmp_path):
    (tmp_path / "a.lvm").write_text(labview(tank(), segment_rows=25, unit="mm"))
    (tmp_path / "b.lvm").write_text(labview(tank(seed=1), unit="inch"))
    assert read(tmp_path / "a.lvm") == steps_of(tank())
    (run := new_run()).add_data(tmp_path / "a.lvm", **TAGS)
    with pytest.raises(InputError, match="inch"):
        run.add_data(tmp_path / "b.lvm", **TAGS)


def test_matlabs_row_vectors_are_columns(tmp_path):
    scipy.io.savemat(tmp_path / "a.mat", {name: tank()[name].to_numpy() for name in TAGS.values()})
    assert read(tmp_path / "a.mat") == steps_of(tank())


def test_of_a_simulators_two_rows_at_an_event_the_later_one_counts():
    table = tank(hold=3).assign(Time=np.arange(60.0))
    before_events = table.assign(Pump=table.Pump.shift())[3::3]
    both = pd.concat([before_events, table]).sort_values("Time", kind="stable")
    assert read(both) == steps_of(table)


def test_home_assistants_entities_are_tags(tmp_path):
    rows = long_format(tank())[["Tag", "Value", "Time"]]
    rows.to_csv(tmp_path / "a.csv", index=False, header=["entity_id", "state", "last_changed"])
    assert read(tmp_path / "a.csv") == steps_of(tank())


def test_a_lerobot_folder_is_read_without_its_descriptions(tmp_path):
    for name in ("meta", "data"):
        (tmp_path / name).mkdir()
    (tmp_path / "meta" / "info.json").write_text(json.dumps({"codebase_version": "v3.0"}))
    pd.DataFrame({"task_index": [0]}).to_parquet(tmp_path / "meta" / "tasks.parquet")
    tank().drop(columns="Time").to_parquet(tmp_path / "data" / "file-000.parquet")
    assert read(tmp_path) == steps_of(tank())


def test_a_clock_in_microseconds():
    table = tank(61).assign(Time=7_200_000 + 4_000 * np.arange(61))
    assert new_run().add_data(table, time_unit="us", period=0.012, **TAGS) == 20


@pytest.mark.parametrize("spelling", ["GMT{hours:+d}", "{hours:+03d}00 {letters}"])
def test_a_stated_offset_holds_across_a_clock_change(spelling):
    table = tank(start="2026-11-01 05:30Z")
    stamps = [
        f"{time:%Y-%m-%d %H:%M} "
        + spelling.format(hours=int(time.strftime("%z")) // 100, letters=time.tzname())
        for time in table.Time.dt.tz_convert("America/New_York")
    ]
    assert read(table.assign(Time=stamps)) == steps_of(table)


def test_a_workbooks_second_header_is_refused_as_in_a_csv_file(tmp_path):
    table, book = tank(), openpyxl.Workbook()
    later = table[30:].assign(Flow=3.0)[["Time", "Flow", "Level", "Pump"]]
    for part in (table[:30], later):
        for row in [part.columns, *part.itertuples(index=False)]:
            book.active.append(list(row))
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(InputError, match="second header"):
        read(tmp_path / "a.xlsx")


def test_an_export_that_grows_adds_only_its_new_steps():
    run, rows = new_run(), long_format(tank(90), jitter_s=0.8)
    counts = [run.add_data(rows[: 2 * scans], **TAGS) for scans in (50, 70, 90)]
    assert counts == [49, 20, 20]
    assert arrays_of(run)["data/action"][:, 0].tolist() == tank(90).Pump[:-1].tolist()


def test_no_action_is_made_up_after_its_last_row():
    rows = long_format(tank(90))
    is_cut_off = (rows.Tag == "Pump") & (rows.index >= 90 + 40)
    assert read(rows[~is_cut_off])[:40] == steps_of(tank(90))[:40]
    assert len(read(rows[~is_cut_off])) <= 42


def test_two_machines_in_one_export_are_refused_by_the_column_that_tells_them_apart():
    starts = {"north": "2026-12-13 23:30:00", "south": "2026-12-13 23:30:20"}
    parts = [
        long_format(tank(start=at, seed=ord(site[0]))).assign(Site=site)
        for site, at in starts.items()
    ]
    with pytest.raises(InputError, match="Site"):
        read(pd.concat(parts).sort_values("Time"))


def test_a_format_that_no_library_reads_is_met_with_advice(tmp_path):
    (tmp_path / "a.tdms").write_bytes(b"TDSm" + bytes(60))
    with pytest.raises(InputError, match="DataFrame"):
        read(tmp_path / "a.tdms")
