import gymnasium as gym
import minari
import numpy as np
import pandas as pd
import pytest

from rllib_mbmpo.cli.tables import write_log
from rllib_mbmpo.data.spaces import FlatSpace
from rllib_mbmpo.errors import InputError, MBMPOWarning
from tests.helpers import Run, assert_same_arrays, read_log, simulator_of, small
from tests.toy_envs import SPACES, AnySpaces

FLAT_SPACES = (
    FlatSpace(gym.spaces.Box(-9, 9, (1,)), "obs"),
    FlatSpace(gym.spaces.Discrete(2), "action"),
)
CLEAN = """episode,obs_0,action_0,reward,terminated,next_obs_0
a,0.5,1,-1.25,false,1.5
a,1.5,0,2,true,2.5
b,3.5,1,1e-3,false,4.5
"""
ROWS = [line.split(",") for line in CLEAN.splitlines()]


def read(tmp_path, content, name="log.csv"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_log(tmp_path / name, *FLAT_SPACES)


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".parquet", ".npz"])
@pytest.mark.parametrize(
    "env", ["CartPole-v1", lambda: AnySpaces(SPACES["tuple"], SPACES["column"])]
)
def test_exported_data_reads_back_the_same(tmp_path, suffix, env):
    run = Run(env, small(train_batch_size=100), horizon=20).fit()
    write_log(tmp_path / f"data{suffix}", run.buffer.data)
    again = read_log(tmp_path / f"data{suffix}", run.simulator.obs, run.simulator.action)
    assert_same_arrays(vars(again), vars(run.buffer.data))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r"),
        CLEAN.upper().replace(",", " , ").replace("_0", " 0"),
        "Prüfstand 7, Lauf 2\n\n".encode("cp1252") + CLEAN.replace("\n", "\n,,,,,\n\n").encode(),
        "\n".join(",".join(f'"{cell}"' for cell in reversed(row)) for row in ROWS),
        "\n".join(",".join([str(i) if i else "", *row, ""]) for i, row in enumerate(ROWS)),
        CLEAN.replace("-1.25", "\N{MINUS SIGN}1.25").replace("true", "1.0").replace("false", "No"),
    ],
)
def test_reads_tables_as_people_save_them(tmp_path, content):
    steps = read(tmp_path, content)
    assert steps.obs[:, 0].tolist() == [0.5, 1.5, 3.5]
    assert steps.next_obs[:, 0].tolist() == [1.5, 2.5, 4.5]
    assert steps.action[:, 0].tolist() == [1, 0, 1]
    assert steps.reward.tolist() == [-1.25, 2, 0.001]
    assert (steps.terminated.tolist(), steps.truncated.tolist()) == ([0, 1, 0], [0, 0, 1])


@pytest.mark.parametrize("cell", ["1,250.125", "1.250,125", "1\xa0250,125"])
def test_thousands_separators_are_read_where_they_leave_no_doubt(tmp_path, cell):
    assert read(tmp_path, f"episode;obs;action;reward;next_obs\n1;1;1;{cell};1").reward == 1250.125


def test_extra_columns_are_named(tmp_path):
    with pytest.warns(MBMPOWarning, match="not used: terminatd"):
        assert not read(tmp_path, CLEAN.replace("terminated", "terminatd")).terminated.any()


def test_without_next_obs_the_next_row_stands_in_and_no_row_goes_silently(tmp_path):
    text = (
        "episode,obs,action,reward,terminated\n1,1,0,5,0\n1,2,1,6,1\n1,3,,,\n2,7,0,8,0\n2,8,1,9,0\n"
    )
    with pytest.warns(MBMPOWarning, match="last rows of 1 episode"):
        steps = read(tmp_path, text)
    assert np.hstack([steps.obs, steps.next_obs]).tolist() == [[1, 2], [2, 3], [7, 8]]
    assert (steps.terminated.tolist(), steps.truncated.tolist()) == ([0, 1, 0], [0, 0, 1])


def test_a_gap_in_an_episode_starts_a_new_one(tmp_path):
    assert read(tmp_path, CLEAN.replace("a,1.5", "a,1.9")).truncated.tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("reward", ""), "has no column reward"),
        (CLEAN.replace("terminated", "obs_1"), "log.csv, row 2: obs_1 is '[Ff]alse'"),
        ("episode,obs_0,obs_1,action_0,reward\n1,1,1,1,1", r"obs_1 too many.*needs 1 column"),
        (CLEAN.replace("terminated", "Reward"), "reward twice"),
        (CLEAN.replace("0,2,", "0,two,"), "log.csv, row 3: reward is 'two'"),
        (CLEAN.replace("3.5", ""), "row 4: obs_0 is empty"),
        (CLEAN.replace("3.5", "inf"), "row 4: obs_0 is inf"),
        (CLEAN.replace("3.5,1", "3.5,2"), "row 4: action_0 is 2, not a whole number from 0 to 1"),
        (CLEAN.replace("true", "2"), "row 3: terminated is 2"),
        (CLEAN.replace("3.5", "3,5"), "row 4: it has 7 cells"),
        (CLEAN.replace("0,2,", '0,"1,25",'), "row 3: reward is '1,25'.*one decimal mark"),
        ("episode;obs_0;action_0;reward\n1;1;1;1,200", "may separate thousands"),
        ("episode,obs_0,action_0,reward\n1,1,1,1\n2,1,1,1\n1,1,1,1", "row 4: an earlier episode"),
        (CLEAN.splitlines()[0], "no rows"),
        ("", "no header"),
    ],
)
def test_a_bad_table_is_named_with_its_row(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(
    "name", ["log.parquet", "log.npz", "log.xlsx", "log.h5", "log.json", "log.pdf"]
)
def test_a_file_of_another_kind_is_refused(tmp_path, name):
    with pytest.raises(InputError, match=name):
        read(tmp_path, CLEAN, name)


def test_a_checkpoint_is_not_taken_for_a_log(tmp_path):
    with pytest.raises(InputError, match="checkpoint"):
        Run(initial_data=Run().trained().saved(tmp_path))


def test_arrays_and_lists_count_as_numbered_columns(tmp_path):
    obs, rest = (
        np.arange(8.0).reshape(2, 4) / 100,
        {"episode": [0, 0], "action": [0, 1], "reward": [1, 1]},
    )
    np.savez(tmp_path / "log.npz", obs=obs, next_obs=obs, **rest)
    pd.DataFrame({"obs": list(obs), "next_obs": list(obs), **rest}).to_parquet(
        tmp_path / "log.parquet"
    )
    simulator = simulator_of("CartPole-v1")
    for name in ("log.npz", "log.parquet"):
        np.testing.assert_array_equal(
            read_log(tmp_path / name, simulator.obs, simulator.action).obs, obs
        )


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_reads_what_minaris_collector_wrote(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env, seen = minari.DataCollector(gym.make("CartPole-v1")), []
    for seed in range(3):
        env.reset(seed=seed)
        seen.append(env.step(1))
        while not seen[-1][2]:
            seen.append(env.step(1))
    env.create_dataset("toy/pole-v0")
    simulator = simulator_of("CartPole-v1")
    for source in (tmp_path / "toy" / "pole-v0", "toy/pole-v0"):
        steps = read_log(source, simulator.obs, simulator.action)
        np.testing.assert_array_equal(steps.next_obs, [step[0] for step in seen])
        assert steps.terminated.tolist() == [step[2] for step in seen]
    with pytest.raises(InputError, match="of another env"):
        read_log("toy/pole-v0", *FLAT_SPACES)
