"""The ways in which historians export one table, and what must never be misread."""

import warnings

import numpy as np
import openpyxl
import pandas as pd
import pytest
from gymnasium.spaces import Box
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from rllib_mbmpo import check_env, load_model
from rllib_mbmpo.cli import app
from rllib_mbmpo.data.spaces import FlatSpace
from rllib_mbmpo.errors import InputError, MBMPOWarning
from tests.helpers import Run, read_log, small
from tests.logs.writers import labview

pytestmark = pytest.mark.filterwarnings("ignore::rllib_mbmpo.errors.MBMPOWarning")

BOXES = {"observation_space": Box(-np.inf, np.inf, (1,)), "action_space": Box(0, 100, (1,))}
SPACES = FlatSpace(BOXES["observation_space"], "obs"), FlatSpace(BOXES["action_space"], "action")
TAGS = {"obs": "Level", "action": "Pump"}


def reward(obs, action, next_obs):
    return -next_obs[:, 0]


def tank(rows=60, seed=0, hold=1, start="2026-12-13 23:30", every="1min", delay=0):
    pump = np.random.default_rng(seed).permutation(rows + 5).repeat(hold)[:rows] % 97 + 1.5
    level = [900.25]
    for speed in np.append([50] * delay, pump)[: rows - 1]:
        level.append(round(0.7 * level[-1] + 6.1 * speed + 10, 2))
    stamps = pd.date_range(start, periods=rows, freq=every)
    return pd.DataFrame({"Time": stamps, "Level": level, "Pump": pump})


def steps_of(table, without=()):
    rows = [i for i in range(len(table) - 1) if not {i, i + 1} & set(without)]
    return [[table.Level[i], table.Pump[i], table.Level[i + 1]] for i in rows]


def read(source, **options):
    steps = read_log({"path": source, **TAGS, **options}, *SPACES, reward=reward)
    return np.hstack([steps.obs, steps.action, steps.next_obs]).round(2).tolist()


def long(table):
    return table.melt("Time", var_name="Tag", value_name="Value").sort_values("Time", kind="stable")


def changes(table):
    rows = long(table)
    return rows[rows.groupby("Tag").Value.diff() != 0]


def run(**more):
    return Run(None, small(), reward_fn=reward, journal=False, **BOXES, **more)


STAMPS = {
    "iso": lambda t: t.dt.strftime("%Y-%m-%dT%H:%M:%SZ"),
    "german": lambda t: t.dt.strftime("%d.%m.%y %H:%M"),
    "american": lambda t: t.dt.strftime("%m/%d/%Y %I:%M:%S %p"),
    "zone": lambda t: t.dt.strftime("%d-%b-%Y %H:%M:%S PST"),
    "no year": lambda t: t.dt.strftime("%d %b %H:%M:%S"),
    "unix date": lambda t: t.dt.strftime("%a %b %d %H:%M:%S CET %Y"),
    "dots, no year": lambda t: t.dt.strftime("%d.%m. %H:%M"),
    "24:00": lambda t: t.dt.strftime("%Y-%m-%d %H:%M").str.replace("14 00:00", "13 24:00"),
    "serial": lambda t: ((t - pd.Timestamp("1899-12-30")) / pd.Timedelta("1D")).round(9),
    "unix": lambda t: (t - pd.Timestamp(0)) // pd.Timedelta("1ms"),
}
NUMBERS = {
    "plain": "{:.2f}".format,
    "grouped": "{:,.2f}".format,
    "comma": lambda x: f"{x:.2f}".replace(".", ","),
    "german": lambda x: f"{x:,.2f}".translate(str.maketrans(".,", ",.")),
    "french": lambda x: f"{x:,.2f}".replace(",", "\xa0").replace(".", ","),
    "exponent": "{:.6E}".format,
}
LAYOUTS = {
    "wide": lambda table: {"all": table},
    "days": lambda table: {"b": table[:25], "a": table[20:]},
    "long": lambda table: {"all": long(table).assign(Quality="Good")},
    "changes": lambda table: {"all": changes(table)},
    "sparse": lambda table: {
        "all": changes(table).pivot(index="Time", columns="Tag", values="Value").reset_index()
    },
    "files": lambda table: {tag: table[["Time", tag]] for tag in ("Level", "Pump")},
    "dated": lambda table: {
        f"{tag}_2026-12-14": rows[["Time", "Value"]] for tag, rows in long(table).groupby("Tag")
    },
    "values": lambda table: {
        tag: rows[["Time", "Value"]] for tag, rows in changes(table).groupby("Tag")
    },
}


@settings(max_examples=60, phases=[Phase.generate])
@given(
    seed=st.integers(0, 999),
    layout=st.sampled_from(sorted(LAYOUTS)),
    stamps=st.sampled_from(sorted(STAMPS)),
    numbers=st.sampled_from(sorted(NUMBERS)),
    separator=st.sampled_from(",;\t"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    order=st.sampled_from([1, -1]),
    time=st.sampled_from(["Time", None]),
)
def test_any_layout_and_spelling_gives_the_same_steps(
    tmp_path_factory, seed, layout, stamps, numbers, separator, encoding, order, time
):
    table, folder = tank(seed=seed, hold=3), tmp_path_factory.mktemp("export")
    for name, rows in LAYOUTS[layout](table).items():
        values = rows.select_dtypes("number").map(NUMBERS[numbers], na_action="ignore")
        rows = rows.assign(Time=STAMPS[stamps](rows.Time), **values)[::order]
        text = "Pumpwerk Süd\n" + rows.to_csv(index=False, sep=separator)
        (folder / f"{name}.csv").write_text(text, encoding=encoding)
    assert read(folder, time=time) == steps_of(table)


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
@pytest.mark.parametrize(
    "cell", ["OFF", "on", "#N/A", "-1.#IND", ">999", -9999, 32767, 9.9e37, 250_000.5]
)
def test_a_dead_reading_is_a_gap(tmp_path, cell, suffix):
    table = tank().astype({"Level": object})
    table.loc[[17, 18], "Level"] = cell
    (table.to_csv if suffix == ".csv" else table.to_excel)(tmp_path / f"log{suffix}", index=False)
    assert read(tmp_path / f"log{suffix}") == steps_of(tank(), without=[17, 18])


def test_a_switch_is_read_as_one_and_a_real_stop_is_kept():
    table = tank()
    words = table.assign(Pump=np.where(table.Pump > 50, "ON", "Off"))
    assert read(words, late_actions=False) == steps_of(table.assign(Pump=1.0 * (table.Pump > 50)))
    table["Level"] = np.where(table.index.isin(range(20, 30)), 0, 5000 + table.Level / 100).round(2)
    assert read(table) == steps_of(table)


def test_valid_decides_in_place_of_the_search_for_outliers():
    table = tank()
    table.loc[9, "Level"], table.loc[30, "Level"] = 50.0, 99_999.0
    trainer = run(valid={0: (100, None)})
    assert trainer.add_data(table, **TAGS) == 57
    assert trainer.buffer.data.obs.max() == 99_999


def test_thousands_are_read_where_the_file_shows_its_mark_and_else_asked_about(tmp_path):
    lines = [f"{row};{f'{950 + 10 * row:,}'.replace(',', '.')};{row}" for row in range(9)]
    (path := tmp_path / "log.csv").write_text("\n".join(["Time;Level;Pump", *lines]))
    with pytest.raises(InputError, match=r"'1.000'.*thousands.*Give decimal"):
        read(path)
    assert read(path, decimal=",")[-1] == [1020, 7, 1030]
    path.write_text("\n".join(["Time;Level;Pump;Other", *(f"{line};0,5" for line in lines)]))
    assert read(path)[-1] == [1020, 7, 1030]


@pytest.mark.parametrize("layout", [lambda table: table, long])
def test_no_step_crosses_a_clock_change(layout):
    table = tank(start="2026-11-01 02:00Z", every="10min")
    local = table.Time.dt.tz_convert("America/New_York")
    jitter = pd.to_timedelta(np.arange(60) % 7, unit="s")
    naive = layout(table).assign(
        Time=lambda x: (local.dt.tz_localize(None) + jitter)[x.index % 60].values
    )
    found, right = read(naive), steps_of(table)
    assert all(step in right for step in found) and len(found) >= 44
    assert read(table.assign(Time=local.dt.strftime("%Y-%m-%d %H:%M %Z"))) == right


def test_readings_are_interpolated_and_actions_are_never_taken_from_the_future():
    level_at = np.cumsum(np.random.default_rng(0).uniform(20, 100, 80))
    level = pd.DataFrame({"Time": level_at, "Tag": "Level", "Value": level_at / 10 + 0.0})
    pump = pd.DataFrame({"Time": [0, 610, 1790, 3000], "Tag": "Pump", "Value": [1, 2, 3, 4]})
    found = np.array(read(pd.concat([level, pump]), period=60, hold=False, max_gap=2000))
    assert len(found) > 70 and np.allclose(found[:, 0], (found[:, 0] / 6).round() * 6, atol=0.31)
    at = (found[:, 0] / 6).round() * 60
    assert found[:, 1].tolist() == np.searchsorted(pump.Time, at, side="right").tolist()


def test_a_slower_reading_is_interpolated():
    table = tank(61).assign(Level=np.arange(61.0), Pump=lambda t: t.Pump // 50)
    rows = long(table)
    assert read(rows[(rows.Tag == "Pump") | (rows.index % 2 == 0)], period=60) == steps_of(table)


@pytest.mark.parametrize("layout", [long, changes])
def test_a_long_silence_and_a_bad_quality_are_gaps(layout):
    table = tank(120, hold=3)
    rows = layout(table.drop(range(42, 72)))
    rows["Quality"] = np.where((rows.Time == table.Time[90]) & (rows.Tag == "Level"), 0, 192)
    assert read(rows) == steps_of(table, without=[*range(42, 72), 90])


@pytest.mark.parametrize("headings", [["Time", "Time"], ["Level Time", "Pump timestamp"]])
def test_each_tag_may_have_a_time_column_of_its_own(tmp_path, headings):
    table = tank(hold=3)
    tags = [rows[["Time", "Value"]] for _, rows in changes(table).groupby("Tag")]
    beside = pd.concat([rows.reset_index(drop=True) for rows in tags], axis=1)
    beside.to_csv(
        tmp_path / "log.csv", index=False, header=[headings[0], "Level", headings[1], "Pump"]
    )
    assert read(tmp_path / "log.csv") == steps_of(table)


@pytest.mark.parametrize(
    ("heading", "usual", "odd", "without"),
    [
        ("Level Quality", "Good", "Bad_Stale", [20]),
        ("Level.Status", 192, 24, [20]),
        ("Quality", "Good", "Uncertain", [20]),
        ("Other Quality", "Good", "Bad", []),
        ("Pump Status", "Auto", "Manual", []),
    ],
)
def test_a_quality_beside_a_reading_counts_for_it(heading, usual, odd, without):
    table = tank()
    table[heading] = np.where(table.index == 20, odd, usual)
    assert read(table) == steps_of(table, without)


@pytest.mark.parametrize("heading", ["Elapsed (s)", "time_s", "epoch"])
def test_a_count_that_is_called_a_time_orders_the_rows(heading):
    table = tank().drop(columns="Time").assign(**{heading: np.arange(60) * 2})
    assert read(table.drop([9, 10])[::-1]) == steps_of(table, without=[9, 10])


def test_an_unknown_kind_of_stamp_asks_for_its_format():
    table, form = tank(), "%d%b%Y_%H-%M"
    odd = table.assign(Time=table.Time.dt.strftime(form))
    with pytest.raises(InputError, match=r"'13Dec2026_23-30'.*give its time_format"):
        read(odd, time="Time")
    assert read(odd, time="Time", time_format=form) == steps_of(table)


def test_a_run_keeps_its_period_and_its_units(tmp_path):
    trainer, table = run(), tank(601, hold=10)
    trainer.add_data(tank(every="10min").rename(columns={"Level": "Level [mm]"}), **TAGS)
    trainer = Run.load(trainer.save(tmp_path), reward_fn=reward)
    with pytest.raises(InputError, match=r"every 60 s.*period=600"):
        trainer.add_data(table, **TAGS)
    with pytest.raises(InputError, match=r"in inch, but .* in mm"):
        trainer.add_data(table.rename(columns={"Level": "Level (inch)"}), period=600, **TAGS)
    assert trainer.add_data(table, period=600, **TAGS) == 60
    assert trainer.buffer.data.obs[-60:, 0].tolist() == table.Level[:-1:10].tolist()


def test_one_log_is_known_again_under_other_stamps(tmp_path):
    trainer, table = run(), tank(start="2026-05-12 23:30")
    table[:20].to_csv(tmp_path / "log.csv", index=False, date_format="%d/%m/%Y %H:%M")
    assert trainer.add_data(tmp_path / "log.csv", **TAGS) == 19
    table.to_csv(tmp_path / "log.csv", index=False, date_format="%d/%m/%Y %H:%M")
    assert trainer.add_data(tmp_path / "log.csv", **TAGS) == 40
    table.set_index("Time").rename_axis(None).to_parquet(tmp_path / "log.parquet")
    for source in (table.assign(Time=STAMPS["serial"](table.Time)), tmp_path / "log.parquet"):
        assert trainer.add_data(source, **TAGS) == 0


@pytest.mark.parametrize(
    ("second", "message"),
    [("Time,Pump,Level\n", "second header"), ("Time,Level,Pump\n,ft,%\n", "in ft, but .* in m")],
)
def test_a_second_header_must_agree_with_the_first(tmp_path, second, message):
    top, rest = (part.to_csv(index=False, header=False) for part in (tank()[:30], tank()[30:]))
    first = "Time,Level,Pump\n,m,%\n"
    (tmp_path / "log.csv").write_text(first + top + first + rest)
    assert read(tmp_path / "log.csv") == steps_of(tank())
    (tmp_path / "log.csv").write_text(first + top + second + rest)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "log.csv")


def test_an_action_in_the_row_of_its_result_is_moved_but_feedback_is_not():
    table = tank(200, hold=2)
    with pytest.warns(MBMPOWarning, match="'Pump', so actions are shifted.*late_actions=False"):
        assert read(table.assign(Pump=table.Pump.shift(fill_value=9))) == steps_of(table)
    rng, rows, level, integral = np.random.default_rng(0), [], 0.0, 50.0
    for _ in range(400):
        integral -= 0.5 * level
        rows.append([round(level, 2), round(integral - 3 * level, 2)])
        level = 0.9 * level + 0.05 * (rows[-1][1] - 50) + rng.normal()
    closed = pd.DataFrame(rows, columns=["Level", "Pump"])
    assert read(closed) == steps_of(closed)


def test_rllibs_draws_are_scaled_to_the_envs_range():
    rows = {"eps_id": 1, "obs": [0, 1.0], "new_obs": [1, 2.0], "actions": [-0.5, 1.3], "rewards": 0}
    drawn = pd.DataFrame(rows | {"action_logp": -1.0})
    with pytest.warns(MBMPOWarning) as said:
        assert read_log(drawn, *SPACES).action[:, 0].tolist() == [25, 100]
    assert any("normalized_actions=False" in str(warning.message) for warning in said)
    assert read_log({"path": drawn, "normalized_actions": False}, *SPACES).action[1, 0] == 1.3


def test_a_last_step_with_no_outcome_teaches_its_reward_and_end_but_no_standstill(tmp_path):
    place = np.tile(np.arange(1.0, 5.0), 75)
    log = {"obs": place, "action": np.random.default_rng(0).uniform(0, 100, 300)}
    log |= {"reward": 7.0 * (place == 4), "terminals": place == 4}
    trainer = Run(None, small(dynamics={"train_steps": 200}), journal=False, **BOXES)
    assert trainer.add_data(pd.DataFrame(log)) == 300
    trainer.learn()
    env = load_model(trainer.save(tmp_path)).as_env()
    env.reset(seed=0, options={"obs": [4.0]})
    obs, earned, terminated, *_ = env.step([50.0])
    assert (terminated, earned) == (True, pytest.approx(7, abs=0.5)) and obs[0] > 4.7


def test_a_labview_file_beside_notes(tmp_path):
    (tmp_path / "run.lvm").write_text(labview(tank(), decimal=","))
    (tmp_path / "metadata.json").write_text('{"rig": 4}')
    (tmp_path / "notes.txt").write_text("The pump was new, and so was its seal.")
    assert read(tmp_path) == steps_of(tank())


def test_a_workbooks_empty_rows_and_stray_cell(tmp_path):
    table = tank()[["Level", "Pump"]]
    table.mask(table.index.isin([8, 9])[:, None] & [True, True]).to_excel(
        tmp_path / "a.xlsx", index=False
    )
    book = openpyxl.load_workbook(tmp_path / "a.xlsx")
    book.active["XFD20000"] = "checked"
    book.save(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx") == steps_of(table, without=[8, 9])


def test_the_check_gives_each_tags_unit_range_dead_share_and_delay(tmp_path):
    table = tank(400, delay=3).rename(columns={"Level": "Level [mm]"})
    table.loc[[5, 50], "Level [mm]"] = -9999
    report = check_env(None, data={"path": table, **TAGS}, verbose=False)
    assert report.facts["Level"].endswith(" mm, 0.5% dead")
    assert report.facts["Pump"].endswith("a delay of 3 step(s) (180 s)")
    table.assign(Pump=40).to_csv(tmp_path / "log.csv", index=False)
    flags = ["--data", tmp_path / "log.csv", "--obs", "Level", "--action", "Pump"]
    with warnings.catch_warnings(action="ignore"):
        done = CliRunner().invoke(app, ["check", *map(str, flags), "-o", str(tmp_path / "log.svg")])
    assert "does not vary enough" in done.output and "step Pump up and down" in done.output
    assert "0.5% dead" in (tmp_path / "log.svg").read_text()
