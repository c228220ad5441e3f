import shutil

import numpy as np
import pytest
from ray.rllib.algorithms.algorithm import Algorithm

from rllib_mbmpo import MBMPO, load_policy
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.storage.checkpoint import Checkpoint
from tests.helpers import DATA, assert_same_arrays, python, small_config
from tests.toy_envs import Point

LSTM = {"use_lstm": True, "lstm_use_prev_action": True, "lstm_use_prev_reward": True}


def arrays(algo):
    return algo.get_state()["mbmpo"].arrays


def by_hand(algo):
    env, actions = Point(), []
    obs, state, action, reward = env.reset(seed=3)[0], algo.get_initial_state(), None, None
    for _ in range(10):
        action, state, _ = algo.compute_single_action(
            obs, state, prev_action=action, prev_reward=reward
        )
        obs, reward, *_ = env.step(action)
        actions.append(action.item())
    return actions


def test_the_same_seed_gives_the_same_run_and_another_does_not(build):
    algos = [build(small_config(seed=seed)) for seed in (0, 0, 1, None, None)]
    returns = [[algo.train()["episode_reward_mean"] for _ in range(2)] for algo in algos]
    assert returns[0] == returns[1] and len(set(map(tuple, returns))) == 4
    assert_same_arrays(arrays(algos[0]), arrays(algos[1]))


@pytest.mark.slow
def test_a_new_process_acts_and_continues_as_if_nothing_had_stopped(build, tmp_path):
    algo = build(small_config(model=LSTM, seed=None, evaluation_interval=2))
    algo.train()
    algo.save_to_path(tmp_path / "first")
    actions = by_hand(algo)
    result = algo.train()
    code = """
import ray
from rllib_mbmpo import MBMPO
from tests.mbmpo.test_persistence import by_hand
ray.init(address="local", num_cpus=1, include_dashboard=False)
algo = MBMPO.from_checkpoint("first")
print(by_hand(algo))
result = algo.train()
print(result["training_iteration"], result["episode_reward_mean"], result["evaluation"])
algo.save_to_path("second")
"""
    printed = python(code, cwd=tmp_path)
    assert str(actions) in printed and len(set(actions)) > 1
    assert f"2 {result['episode_reward_mean']} {result['evaluation']}" in printed
    assert_same_arrays(Checkpoint.read(tmp_path / "second").arrays, arrays(algo))


def test_an_older_checkpoint_rolls_the_runners_back_under_any_runner_count(build, tmp_path):
    algo = build(small_config(num_env_runners=2))
    algo.train()
    old = algo.save_to_path(tmp_path / "old")
    copy = shutil.copytree(old, tmp_path / "copy")  # Its journal gets no later steps.
    algo.train()
    expected = arrays(algo)
    algo.train()
    algo.restore_from_path(old)
    assert algo.train()["training_iteration"] == 2
    assert_same_arrays(arrays(algo), expected)
    alone = MBMPO.from_checkpoint(copy, config={"num_env_runners": 0})
    assert alone.train()["fault_tolerance"]["num_healthy_workers"] == 0
    np.testing.assert_allclose(arrays(alone)["data/action"], expected["data/action"], atol=1e-6)
    alone.stop()


def test_every_way_of_saving_restores_the_same_policy(build, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    algo = build(small_config(observation_filter="MeanStdFilter"))
    algo.train()
    expected = algo.compute_single_action([0.7])
    for saved in (algo.save(), algo.save("a/b"), algo.save_to_path(f"file://{tmp_path}/uri"), "a"):
        other = build(small_config(seed=5))
        other.restore(saved)
        assert (other.compute_action([0.7]), other.iteration) == (expected, 1)
    other.train()
    other.set_state(algo.get_state())
    assert_same_arrays(arrays(other), arrays(algo))
    generic = Algorithm.from_checkpoint(str(tmp_path / "uri"))
    assert generic.compute_single_action([0.7]) == load_policy("a/b")([0.7]) == expected
    generic.stop()


def test_a_missing_input_of_a_recurrent_policy_is_named(build):
    algo = build(small_config(model=LSTM))
    assert len(algo.get_policy().get_initial_state()) == 1
    _, state, _ = algo.get_policy().compute_single_action([0.0], [np.zeros(32), np.zeros(32)])
    for given, named in [
        ({}, "needs state"),
        ({"state": state, "prev_reward": 0.0}, "needs prev_action"),
        ({"state": state, "prev_action": [0.0]}, "needs prev_reward"),
    ]:
        with pytest.raises(InputError, match=named):
            algo.compute_single_action([0.0], **given)


def test_the_checkpoint_of_format_1_opens_whole_and_trains_on(ray_cluster, tmp_path):
    folder = shutil.copytree(DATA / "checkpoint-v1", tmp_path / "copy")
    algo = MBMPO.from_checkpoint(folder)
    stored = Checkpoint.read(folder).arrays
    del stored["state/agent.meta_optimiser.kl_coeffs"]  # There is no such penalty now.
    assert_same_arrays({name: arrays(algo)[name] for name in stored}, stored)
    expected = np.loadtxt(DATA / "checkpoint-v1-action.txt", ndmin=1)
    assert algo.compute_single_action([0.6, 0.8, 1.0]) == pytest.approx(expected, abs=1e-6)
    assert load_policy(folder)([0.6, 0.8, 1.0]) == pytest.approx(expected, abs=1e-6)
    result = algo.train()
    assert (result["training_iteration"], result["timesteps_total"]) == (3, 90)
    algo.stop()


def test_damage_to_rllibs_part_is_reported(tmp_path):
    shutil.copytree(DATA / "checkpoint-v1", tmp_path, dirs_exist_ok=True)
    (tmp_path / "class_and_ctor_args.pkl").write_bytes(b"\x80\x05")
    with pytest.raises(InputError, match="damaged"):
        MBMPO.from_checkpoint(tmp_path)


def test_a_load_without_a_journal_leaves_another_runs_steps_alone(build, tmp_path):
    first = build(small_config())
    first.train()
    saved = first.save_to_path(tmp_path / "saved")
    first.train()
    first.stop()
    loaded = MBMPO.from_checkpoint(saved, config={"journal": False})
    assert loaded.train()["num_real_steps_lifetime"] == 60
    loaded.stop()
