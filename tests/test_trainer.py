import base64
import pickle
import re
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.wrappers import TimeLimit
from typer.testing import CliRunner

from rllib_mbmpo import MBMPO, Trainer, check_env, model_loss
from rllib_mbmpo.cli import app
from rllib_mbmpo.cli.experiments import read_experiments
from rllib_mbmpo.env.mbmpo_env import PendulumWrapper
from rllib_mbmpo.errors import InputError, MBMPOWarning
from tests.helpers import DATA, Run, arrays_of, assert_same_arrays, python, small, small_config
from tests.toy_envs import Faulty, Point, WrappedCartPole


def distance(obs, action, next_obs):
    return -abs(next_obs[:, 0])


def test_it_takes_the_keys_of_a_2023_file_and_names_those_without_effect():
    (experiment,) = read_experiments(DATA / "cartpole-2023.yaml")
    with pytest.warns(MBMPOWarning, match="num_envs_per_env_runner.*num_env_runners"):
        settings = Run(experiment.env, experiment.config).settings
    assert (settings.meta.lambda_, settings.network.fcnet_hiddens) == (1.0, (32, 32))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"inner_lrr": 1}, "Did you mean 'inner_lr'"),
        ({"lr": "fast"}, "lr must be a number above 0, but is 'fast'"),
        ({"model": {"use_lsmt": True}}, "Did you mean 'use_lstm'"),
        ({"dynamics_model": 3}, "must be a dict"),
        ({"framework": "tf2"}, "must be 'torch'"),
        ({"max_real_steps": 0}, "Give initial_data"),
        ({"env": None}, "No env is set"),
        ({"action_space": gym.spaces.Discrete(2)}, "but the env has Box"),
        ({"obs_names": "x"}, "obs_names must be a list of names"),
        ({"obs_names": ["x", "y"]}, r"2 name\(s\), but .* has 1 entries"),
        ({"env": "Pendulum-v1", "obs_names": ["a", "b", "a"]}, "'a' more than once"),
        ({"evaluation_config": {"horizon": 0}}, r"evaluation_config\['horizon'\] must be"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(InputError, match=message):
        Trainer(**{"env": Point} | settings)


def test_a_run_with_plain_settings_goes_on_from_its_folder_alone_without_ray_or_pickle(tmp_path):
    first = Run("Pendulum-v1", env_config={"g": np.float64(3)}, horizon=15).trained()
    first.save(tmp_path)
    code = """
import sys
from rllib_mbmpo import Trainer
sys.addaudithook(lambda event, _: event == "pickle.find_class" and sys.exit("read a pickle"))
trainer = Trainer.load(sys.argv[1])
trainer.train()
trainer.save(sys.argv[1])
print("ray" in sys.modules)
"""
    assert python(code, tmp_path).strip() == "False"
    assert_same_arrays(arrays_of(Trainer.load(tmp_path)), arrays_of(first.trained()))


def test_code_must_be_passed_again_and_a_second_save_does_not_forget_that(tmp_path):
    Run(reward_fn=distance).trained().save(tmp_path)
    Trainer.load(tmp_path).save(tmp_path)
    with pytest.raises(
        InputError, match=r"env \(tests.toy_envs.Point\) and reward_fn \(.*distance"
    ):
        Trainer.load(tmp_path).train()
    with pytest.raises(InputError, match=r"Trainer.load\(folder, reward_fn=\.\.\.\)"):
        Trainer.load(tmp_path).learn()
    assert Trainer.load(tmp_path, reward_fn=distance).learn()["training_iteration"] == 2
    assert Trainer.load(tmp_path, Point, reward_fn=None).train()["timesteps_total"] == 60


def test_learning_needs_an_env_whose_methods_were_used(tmp_path):
    Run(PendulumWrapper, horizon=10).trained().save(tmp_path)
    with pytest.raises(InputError, match="PendulumWrapper"):
        Trainer.load(tmp_path).learn()


def test_an_env_config_that_is_no_plain_data_is_named(tmp_path):
    Run(Faulty, env_config={"log": tmp_path / "log", "at": range(2)}).save(tmp_path)
    with pytest.raises(InputError, match=r"env_config \(<builtins.range object>\)"):
        Trainer.load(tmp_path, Faulty).train()
    Run(Faulty, env_config={"log": str(tmp_path / "log"), "at": (1, 2)}).save(tmp_path)
    assert Run.load(tmp_path, Faulty).simulator.env.at == (1, 2)


def test_trainer_and_mbmpo_continue_each_others_runs(build, tmp_path):
    unbroken = arrays_of(Run().trained(3))
    algo = MBMPO.from_checkpoint(Run().trained().save(tmp_path / "a"), config={"env": Point})
    algo.train()
    assert_same_arrays(arrays_of(Run.load(algo.save_to_path(tmp_path), Point).trained()), unbroken)
    algo.restore_from_path(tmp_path / "a")
    assert algo.train()["training_iteration"] == 2
    algo.stop()


def test_every_command_reads_what_it_saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = Run(obs_names=["position"], evaluation_duration=1, evaluation_config={"seed": 1000})
    score = run.trained().evaluate()["env_runners"]["episode_return_mean"]
    run.save("run")

    def output(line):
        return CliRunner().invoke(app, line.split(), catch_exceptions=False).output

    assert f"Mean return {score:.6g}" in output("evaluate run --episodes 1")
    assert "30 real steps" in output("export run -o steps.csv")
    assert "from obs to action" in output("export run -o policy.onnx")
    output("report run")
    assert "MB-MPO on Point" in Path("report.html").read_text()


def test_entries_go_by_their_names(tmp_path):
    env_config = {"log": str(tmp_path / "log"), "fault": "nan", "at": [4]}
    names = {"obs_names": ["level"], "action_names": ["valve"]}
    assert "level = nan" in check_env(Faulty, env_config, **names).errors[0]
    with pytest.warns(MBMPOWarning, match="level = nan"):
        run = Run(Faulty, env_config=env_config | {"at": [8]}, **names).trained()
    loaded = Run.load(run.save(tmp_path))
    assert (loaded.held.obs.names, loaded.held.action.names) == (["level"], ["valve"])
    loaded.act([0.0])
    with pytest.raises(InputError, match="level = inf"):
        loaded.observe([np.inf], 0.0)


@pytest.mark.filterwarnings("ignore:The env's reward")
def test_an_instance_of_the_user_is_left_as_it_was():
    wrapper, limited = WrappedCartPole(None), TimeLimit(Point(), 4)
    limited.close = lambda: pytest.fail("closed")
    with Run(wrapper) as run:
        assert run.trained().simulator.reward is not None
    assert type(wrapper) is WrappedCartPole and pickle.loads(pickle.dumps(wrapper))
    with Run(limited, horizon=15) as run:
        assert run.train()["episode_len_mean"] == 15 and limited._max_episode_steps == 4
    assert check_env(limited, horizon=9).ok and limited._max_episode_steps == 4


def test_what_the_user_passed_in_is_not_changed(build):
    settings = small(env_config={"g": 3}, model={"lstm_use_prev_action_reward": False}, horizon=5)
    before, config = pickle.dumps(settings), small_config()
    Trainer("Pendulum-v1", **settings).train()
    assert pickle.dumps(settings) == before
    config.build_algo(env="Pendulum-v1", use_copy=False).stop()
    assert config.env is Point


@pytest.mark.parametrize(("given", "expected"), [({}, 1), ({"num_cpus_for_main_process": 2}, 2)])
def test_learning_takes_the_cores_that_it_is_given_and_leaves_the_users_threads(given, expected):
    before, used = torch.get_num_threads(), set()

    def loss(*arguments):
        used.add(torch.get_num_threads())
        return model_loss(*arguments)

    torch.set_num_threads(3)
    try:
        Run(model_loss=loss, **given).train()
        assert (used, torch.get_num_threads()) == ({expected}, 3)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("key", ["x", "renamed", 0])
def test_a_loaded_run_takes_named_entries_again(tmp_path, key):
    space = gym.spaces.Box(-9, 9, (3,))
    spaces = {"observation_space": space, "action_space": space, "obs_names": ["x", "y", "turn"]}
    ranges = {"x": (None, 5.0), "y": (-5.0, None)}
    named = {"track": {"x": 1.0}, "angles": {"turn": 6.0}, "limits": ranges, "valid": ranges}
    with Trainer(**spaces, **named) as trainer:
        trainer.save(tmp_path)
    with Trainer.load(tmp_path, **spaces, **named) as again:
        assert again._run.held.settings.environment == trainer._run.held.settings.environment
    names = {"obs_names": [key, "y", "turn"]} if key == "renamed" else {}
    with Trainer.load(tmp_path, limits={key: (None, 4.0)}, **names) as changed:
        limits = changed._run.held.settings.environment.limits
        assert limits == {0: (None, 4.0), 1: (-5.0, None)}


def test_torchs_global_modes_change_nothing():
    expected = arrays_of(Run().trained())
    with torch.autocast("cpu"), torch.device("meta"):
        run = Run().trained()
    assert_same_arrays(arrays_of(run), expected)


def test_none_leaves_a_setting_to_the_run_also_after_loading(tmp_path):
    chosen = Run(gamma=None).train()["chosen"]["gamma"]
    saved = Run(gamma=0.3).trained().save(tmp_path)
    assert Run.load(saved, Point).train()["chosen"]["gamma"] == 0.3
    assert Run.load(saved, Point, gamma=None).train()["chosen"]["gamma"] == pytest.approx(
        chosen, 0.05
    )


def test_a_control_character_in_a_name_stays_text(tmp_path):
    Run(obs_names=["\x1b[2J\x00温度"]).trained().save(tmp_path / "run")
    done = CliRunner().invoke(
        app, ["report", str(tmp_path / "run"), "-o", str(tmp_path / "a.html")]
    )
    page = (tmp_path / "a.html").read_text()
    figures = "".join(
        base64.b64decode(svg).decode() for svg in re.findall(r"base64,([^\"]+)", page)
    )
    assert done.exit_code == 0 and "温度" in figures and "\x1b" not in page + figures + done.output
