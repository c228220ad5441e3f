"""A plant's export: its own names, timestamps, dead readings and gaps."""

from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box
from hypothesis import given, settings
from hypothesis import strategies as st

from rllib_mbmpo import check_env
from rllib_mbmpo.data.spaces import FlatSpace
from rllib_mbmpo.errors import InputError, MBMPOWarning
from tests.helpers import read_log

SPACES = FlatSpace(Box(0, 1e4, (1,)), "obs"), FlatSpace(Box(0, 1e4, (1,)), "action")
NAMES = {"obs": ["TI-1.PV"], "action": ["tic-2.op [%]"], "time": "Stamp"}
START = datetime(2026, 3, 14, 23, 59)
HEADER = "Stamp,TI-1.PV [°C],TIC-2.OP [%],Mode"


def reward(obs, action, next_obs):
    return -next_obs[:, 0]


def row(step, spelling="%Y-%m-%d %H:%M:%S", start=START):
    return f"{start + timedelta(seconds=15 * step):{spelling}},{step}.5,{step},AUTO"


def read(path, lines=None, **options):
    if lines is not None:
        path.write_text("\n".join(lines), encoding="utf-8")
    steps = read_log({"path": path, **NAMES, **options}, *SPACES, reward=reward)
    assert (steps.next_obs == steps.obs + 1).all() and (steps.action + 0.5 == steps.obs).all()
    assert (steps.reward == -steps.next_obs[:, 0]).all()
    return steps.action[:, 0].astype(int).tolist()


@pytest.mark.filterwarnings("ignore::rllib_mbmpo.errors.MBMPOWarning")
@settings(max_examples=40)
@given(
    missing=st.sets(st.integers(4, 39), max_size=12),
    dead=st.dictionaries(
        st.integers(4, 39),
        st.tuples(st.integers(1, 2), st.sampled_from(["Bad", "#N/A", "", "I/O Timeout", "inf"])),
    ),
    copied=st.sets(st.integers(0, 3)),
    chance=st.randoms(),
)
def test_no_order_gap_or_dead_cell_invents_or_loses_a_step(
    tmp_path_factory, missing, dead, copied, chance
):
    lines = []
    for step in [*sorted(set(range(40)) - missing), *copied]:
        cells = row(step).split(",")
        if step in dead:
            cells[dead[step][0]] = dead[step][1]
        lines.append(",".join(cells))
    chance.shuffle(lines)
    unseen = missing | {step for step, (column, _) in dead.items() if column == 1}
    supported = [s for s in range(39) if not {s, s + 1} & unseen and s not in dead]
    assert read(tmp_path_factory.mktemp("log") / "trend.csv", [HEADER, *lines]) == supported


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%dT%H:%M:%S+01:00",
        "%Y/%m/%d %H:%M:%S.000",
        "%d.%m.%Y %H:%M:%S",
        "%d.%m.%y %H:%M:%S",
        "%d/%m/%Y %H:%M:%S",
        "%m/%d/%Y %I:%M:%S %p",
        "%d-%b-%y %H:%M:%S",
        '"%b %d, %Y %H:%M:%S"',
        "%Y%m%d%H%M%S",
        "%H:%M:%S",
        "%s",
    ],
)
def test_dates_in_any_common_spelling_under_a_title_and_units(tmp_path, spelling):
    rows = [row(step, spelling) for step in reversed(range(10)) if step != 7]
    lines = ["Unit 4, trend", "", HEADER, "UTC,°C,%,", *rows]
    assert read(tmp_path / "trend.csv", lines) == [0, 1, 2, 3, 4, 5, 8]


def test_day_and_month_are_asked_for_only_where_they_change_the_steps(tmp_path):
    def lines(start):
        return [HEADER, *(row(step, "%d/%m/%Y %H:%M:%S", start) for step in range(8))]

    path, midnight = tmp_path / "trend.csv", lines(datetime(2026, 3, 2, 23, 59))
    assert read(path, lines(datetime(2026, 3, 2, 6))) == [*range(7)]
    with pytest.raises(InputError, match=r"row 2: .*day and month cannot be told apart"):
        read(path, midnight)
    assert read(path, dayfirst=True) == [*range(7)]
    assert read(path, dayfirst=False) == [0, 1, 2, 4, 5, 6]


def test_repeated_times_and_uneven_sampling_are_named(tmp_path):
    path, rows = tmp_path / "trend.csv", [row(step) for step in range(9)]
    with pytest.warns(MBMPOWarning, match="2 row.*first row 6, since their time is repeated"):
        assert read(path, [HEADER, *rows, rows[4].replace("4.5", "9.9")]) == [0, 1, 2, 5, 6, 7]
    with pytest.raises(InputError, match="with their seconds"):
        read(path, [HEADER, *(row(step, "%Y-%m-%d %H:%M") for step in range(9))])
    with pytest.raises(InputError, match="unevenly sampled"):
        read(path, [HEADER, *(f"{2**step},{step}.5,{step}" for step in range(12))])


@pytest.mark.filterwarnings("ignore::rllib_mbmpo.errors.MBMPOWarning")
def test_without_a_time_a_dead_row_still_ends_its_segment(tmp_path):
    lines = [
        "TI-1.PV,TIC-2.OP [%]",
        "0.5,0",
        "1.5,1",
        "#N/A,2",
        "3.5,3",
        "# note",
        "4.5,4",
        ",",
        "6.5,6",
    ]
    assert read(tmp_path / "trend.csv", lines, time=None) == [0, 3]


def test_workbooks_frames_folders_and_uris_read_alike(tmp_path):
    (tmp_path / "days").mkdir()
    for name, steps in [("b.csv", range(4)), ("a.csv", range(3, 9))]:
        (tmp_path / "days" / name).write_text("\n".join([HEADER, *map(row, steps)]))
    frame = pd.concat(map(pd.read_csv, (tmp_path / "days").iterdir())).drop_duplicates()
    frame["Stamp"] = pd.to_datetime(frame["Stamp"])
    with pd.ExcelWriter(tmp_path / "trend.xlsx") as book:
        pd.DataFrame(["Unit 4"]).to_excel(book, sheet_name="About")
        frame.to_excel(book, sheet_name="Data", startrow=2, index=False)
    for source in [tmp_path / "days", (tmp_path / "days").as_uri(), tmp_path / "trend.xlsx", frame]:
        assert read(source) == [*range(8)]
    assert read(frame.set_index("Stamp"), time=None) == [*range(8)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"obs": ["TI-1.VP"]}, r"no column 'TI-1.VP'.*Its columns are 'Stamp', 'TI-1.PV \[°C\]'"),
        ({"obs": ["TI-1.PV", "Stamp"]}, "names 2 column"),
        ({"obs": ["Mode"]}, "'Mode' holds no number"),
        ({"time": "Mode"}, "row 2: the time 'AUTO' is not"),
        ({"obs": None, "action": None, "time": None}, "it has 'Stamp'.*Say which"),
        ({"tiem": "Stamp"}, "Did you mean 'time'"),
    ],
)
def test_an_error_about_columns_says_what_there_is(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path / "trend.csv", [HEADER, *map(row, range(9))], **options)


def test_the_check_shows_how_a_log_was_understood(tmp_path):
    rows = [row(step) for step in range(20) if step != 12]
    (tmp_path / "trend.csv").write_text("\n".join([HEADER, *rows]).replace("5.5,5", "Bad,5"))
    report = check_env(None, data={"path": tmp_path / "trend.csv", **NAMES}, verbose=False)
    assert report.ok and report.facts["Period"] == "15 s, with 1 gap(s)"
    assert report.facts["Steps"] == "15, in 3 segment(s)"
    assert "'TI-1.PV [°C]' as obs[0]" in report.facts["Columns"]
    assert np.isin(["dead", "reward_fn."], " ".join(report.warnings).split()).all()
