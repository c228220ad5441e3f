import numpy as np
import pandas as pd
import pytest

from rllib_mbmpo.cli.tables import write_log
from rllib_mbmpo.errors import InputError
from tests.helpers import Run, small_config
from tests.toy_envs import Point

NAMES = {"obs": "x", "action": "u", "time": "at"}


def cost(obs, action, next_obs):
    return -np.abs(next_obs[:, 0])


def trend(first, stop, period="1s"):
    """A plant at rest, so that only the time tells its steps apart."""
    return pd.DataFrame(
        {"at": pd.date_range("2026", periods=stop, freq=period), "x": 0.5, "u": 0.0}
    )[first:]


def test_an_export_that_repeats_grows_or_overlaps_adds_only_its_new_steps(tmp_path):
    run = Run(reward_fn=cost, initial_data={"path": trend(0, 11), **NAMES}, journal=tmp_path / "j")
    assert run.train()["num_env_steps_sampled_lifetime"] == 0
    run.train()
    added = [run.add_data(trend(*rows), **NAMES) for rows in [(0, 11), (0, 21), (15, 31)]]
    assert added == [0, 10, 10]
    run = Run.load(tmp_path / "j", Point, reward_fn=cost)
    assert run.add_data([trend(5, 31), trend(25, 36)], **NAMES) == 5
    assert run.train()["num_logged_steps"] == 35


def test_a_bad_source_adds_nothing():
    run = Run(reward_fn=cost)
    for bad, message in [(trend(0, 9, "5s"), "a step every 5 s"), ("absent.csv", "not exist")]:
        with pytest.raises(InputError, match=message):
            run.add_data([trend(0, 9), bad], **NAMES)
    assert len(run.buffer) == 0


@pytest.mark.parametrize("env", [Point, "FrozenLake-v1"])
def test_a_runs_own_export_is_known_and_another_runs_is_new(tmp_path, env):
    ours, theirs = Run(env).fit(), Run(env, seed=1).fit()
    for name, run in [("ours.csv", ours), ("theirs.csv", theirs)]:
        write_log(tmp_path / name, run.buffer.data)
    assert ours.add_data(tmp_path / "ours.csv") == 0
    assert ours.add_data(tmp_path / "theirs.csv") >= 0.75 * len(theirs.buffer)
    assert ours.add_data(tmp_path / "theirs.csv") == 0


def test_initial_data_is_added_to_a_restored_run_once(build, tmp_path):
    saved, log = Run().trained().save(tmp_path / "a"), {"path": trend(0, 11), **NAMES}
    loaded = Run.load(saved, Point, reward_fn=cost, initial_data=log)
    algo = build(small_config(reward_fn=cost, initial_data=log))
    for path in (saved, loaded.save(tmp_path / "b")):
        algo.restore_from_path(path)
        result = algo.train()
        assert (result["num_logged_steps"], result["num_env_steps_sampled_lifetime"]) == (10, 30)
    assert algo.add_data(trend(0, 13), **NAMES) == 2
