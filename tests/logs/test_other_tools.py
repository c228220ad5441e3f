"""Logs in the layouts of D4RL, RLlib and spreadsheets."""

import base64
import json
import os
import pickle

import h5py
import lz4.frame
import msgpack
import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box

from rllib_mbmpo.data.spaces import FlatSpace
from rllib_mbmpo.errors import InputError, MBMPOWarning
from tests.helpers import read_log

SPACES = FlatSpace(Box(-99, 99, (2,)), "obs"), FlatSpace(Box(-99, 99, (1,)), "action")
ROW = np.arange(12)
SEEN = np.arange(13.0).repeat(2).reshape(13, 2)


def table(**more):
    columns = {"obs_0": ROW, "obs_1": ROW, "action_0": 0.5, "reward": 1.0}
    return pd.DataFrame(columns | {"next_obs_0": ROW + 1, "next_obs_1": ROW + 1} | more)


def ends(source, horizon=None):
    steps = read_log(source, *SPACES, horizon)
    assert steps.obs.tolist() == SEEN[:-1].tolist() and (steps.next_obs == steps.obs + 1).all()
    return np.flatnonzero(steps.terminated).tolist(), np.flatnonzero(steps.truncated).tolist()


def test_done_is_termination_unless_something_says_otherwise():
    done = np.isin(ROW, [2, 7, 11])
    assert ends(table(done=done)) == ([2, 7, 11], [])
    assert ends(table(done=done), horizon=5) == ([2, 11], [7])
    assert ends(table(done=done, timeout=ROW == 2)) == ([7, 11], [2])
    with pytest.warns(MBMPOWarning, match="not used: done"):
        assert ends(table(done=done, terminated=ROW == 7)) == ([7], [11])


def test_d4rl_in_npz_and_hdf5(tmp_path):
    arrays = {"observations": SEEN[:-1], "next_observations": SEEN[1:], "actions": ROW[:, None]}
    arrays |= {"rewards": ROW, "terminals": ROW == 3, "timeouts": ROW == 8, "infos/qpos": SEEN}
    np.savez(tmp_path / "log.npz", **arrays)
    with h5py.File(tmp_path / "log.hdf5", "w") as file:
        file.update(arrays)
    assert ends(tmp_path / "log.npz") == ends(tmp_path / "log.hdf5") == ([3], [8, 11])


def test_parquet_in_parts_is_one_table(tmp_path):
    for first in ROW:
        table(episode=0)[first : first + 1].to_parquet(tmp_path / f"part-{first}.parquet")
    (tmp_path / "_SUCCESS").touch()
    assert ends(tmp_path) == ([], [11])


def packed(value, protocol=5):
    return base64.b64encode(lz4.frame.compress(pickle.dumps(value, protocol))).decode()


@pytest.mark.parametrize("protocol", [4, 5])
def test_rllibs_packed_columns_and_json_batches(tmp_path, protocol):
    rest = {"eps_id": [7] * 12, "actions": [[0.5]] * 12, "rewards": [1.0] * 12}
    rest |= {"terminateds": (ROW == 11).tolist(), "truncateds": [False] * 12}
    cells = [packed(obs, protocol) for obs in SEEN]
    pd.DataFrame({"obs": cells[:-1], "new_obs": cells[1:], **rest}).to_parquet(
        tmp_path / "a.parquet"
    )
    whole = {"obs": packed(SEEN[:-1], protocol), "new_obs": packed(SEEN[1:], protocol)}
    (tmp_path / "b.json").write_text(json.dumps({"type": "SampleBatch", **whole, **rest}))
    assert ends(tmp_path / "a.parquet") == ends(tmp_path / "b.json") == ([11], [])


def test_a_packed_cell_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for value in (Payload(), np.array([Payload()])):
        rows = table().drop(columns=["obs_0", "obs_1"]).assign(obs=packed(value))
        with pytest.raises(InputError, match="only arrays of numbers"):
            read_log(rows, *SPACES)
    assert not (tmp_path / "ran").exists()


def test_rllibs_episodes_are_joined_from_their_chunks(tmp_path):
    def encoded(array):
        return {
            b"nd": True,
            b"type": "<f8",
            b"kind": b"",
            b"shape": array.shape,
            b"data": array.data,
        }

    def chunk(first, stop, back):
        parts = {"observations": list(SEEN[first - back : stop + 1])}
        parts |= dict.fromkeys(["actions", "rewards"], [0.5] * (stop - first + back))
        state = {key: {"data": data, "lookback": back} for key, data in parts.items()}
        state |= {
            "id_": "a",
            "t_started": first,
            "is_terminated": stop == 12,
            "is_truncated": False,
        }
        return msgpack.packb(state, default=encoded)

    pd.DataFrame({"item": [chunk(5, 12, 1), chunk(0, 5, 0)]}).to_parquet(tmp_path / "log.parquet")
    assert ends(tmp_path / "log.parquet") == ([11], [])


def test_a_row_that_begins_with_a_hash_is_data_if_it_has_the_headers_width(tmp_path):
    text = (
        "episode,obs_0,obs_1,action_0,reward\n#1,0,0,1,1\n# by hand, 2 of 3, a, b, c, d, e, f, g\n"
    )
    text += "#1,1,1,1,1\n#1,#N/A,2,1,1\n#1,3,3,1,1\n#1,4,4,1,1\n"
    (tmp_path / "log.csv").write_text(text)
    with pytest.warns(MBMPOWarning) as said:
        steps = read_log(tmp_path / "log.csv", *SPACES)
    assert np.hstack([steps.obs, steps.next_obs])[:, 1:3].tolist() == [[0, 1], [3, 4]]
    assert "first row 5, since a reading is dead" in str(said[0].message)


@pytest.mark.parametrize("stuck", [[5], [5, 9]])
def test_an_unclosed_quote_is_named_with_its_line(tmp_path, stuck):
    lines = table(note="ok").to_csv(index=False).splitlines()
    for line in stuck:
        lines[line - 1] = lines[line - 1].replace("ok", '"valve stuck')
    (tmp_path / "log.csv").write_text("\n".join(lines))
    with pytest.raises(InputError, match="line 5: a quote"):
        read_log(tmp_path / "log.csv", *SPACES)


@pytest.mark.filterwarnings("ignore::rllib_mbmpo.errors.MBMPOWarning")
def test_a_note_of_two_lines_and_late_umlauts_are_read(tmp_path):
    rows = table(note=["x" * 100_000] * 11 + ["two\nlines"], episode=["a"] * 11 + ["ä"])
    rows = pd.concat([rows, rows[-1:].assign(episode="ö", obs_0=12, obs_1=12)])
    rows.to_csv(tmp_path / "log.csv", index=False, encoding="cp1252")
    assert np.flatnonzero(read_log(tmp_path / "log.csv", *SPACES).truncated).tolist() == [
        10,
        11,
        12,
    ]


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "log.csv").open("wb") as file:
        file.truncate(9 * 2**30)
    with pytest.raises(InputError, match="limit for a log is 8 GiB"):
        read_log(tmp_path / "log.csv", *SPACES)
