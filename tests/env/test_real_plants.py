"""Envs that are more than pure simulators: they exit, hold connections, or use global generators."""

import random
import sys
import threading

import numpy as np
import pytest
import torch

from rllib_mbmpo import MBMPO
from rllib_mbmpo.errors import InputError, MBMPOWarning, TrainingError
from tests.helpers import Run, arrays_of, assert_same_arrays, small_config
from tests.toy_envs import Faulty, OneSeat, Point


def test_sys_exit_in_an_env_is_an_error_like_any_other(tmp_path):
    config = {"log": tmp_path / "log", "fault": "exit", "at": [5, 15]}
    with pytest.raises(TrainingError, match="SystemExit"):
        Run(Faulty, env_config=config).train()
    with pytest.warns(MBMPOWarning, match="replaced: SystemExit"):
        result = Run(Faulty, env_config=config, restart_failed_sub_environments=True).train()
    assert result["fault_tolerance"]["num_env_errors"] == 1
    with pytest.raises(TrainingError, match=r"constructor called sys.exit\(3\)"):
        Run(lambda: sys.exit(3))
    with pytest.raises(TrainingError, match=r"termination_fn called sys.exit"):
        Run(termination_fn=lambda obs: sys.exit()).train()


class Global(Point):
    def __init__(self):
        self.offset = np.random.uniform() + random.random() + torch.rand(()).item()

    def reset(self, *, seed=None, options=None):
        self.x = np.float32([np.random.normal() + random.random() - self.offset])
        return self.x, {}


def test_an_env_on_the_global_generators_repeats_and_resumes_exactly(build, tmp_path):
    np.random.seed(1)
    expected = np.random.get_state()[1].copy()
    run = Run(Global).trained()
    assert (np.random.get_state()[1] == expected).all()
    np.random.seed(None), random.seed(), torch.seed()
    resumed = Run.load(run.save(tmp_path), Global).trained()
    assert_same_arrays(arrays_of(resumed), arrays_of(run.trained()))
    assert len(np.unique(run.buffer.data.obs[::10])) == 6
    algo = build(small_config(Global))
    algo.train(), algo.train()
    assert_same_arrays(arrays_of(algo.trainer), arrays_of(run))


@pytest.mark.parametrize("how", ["instance", "closure", "env_config"])
def test_an_env_with_a_lock_trains_and_saves(build, tmp_path, how):
    env = Point()
    env.link = threading.Lock()
    settings = {
        "instance": {"env": env},
        "closure": {"env": lambda: env},
        "env_config": {"env": lambda config: Point(), "env_config": {"link": env.link}},
    }[how]
    config = small_config().update_from_dict(settings)
    algo = build(config)
    algo.train()
    assert config.to_dict()["train_batch_size"] == 30
    with pytest.raises(InputError, match=r"cannot be sent .*lock.*pass it again"):
        MBMPO.from_checkpoint(algo.save_to_path(tmp_path))
    again = MBMPO.from_checkpoint(tmp_path, config=settings)
    assert again.train()["timesteps_total"] == 60
    again.stop()
    with pytest.raises(InputError, match="For runners and Tune, give a class"):
        build(config.env_runners(num_env_runners=1))


@pytest.mark.parametrize("evaluation", [{"horizon": 4}, {"env_config": {"gain": 2}}])
def test_evaluation_opens_no_second_connection(build, tmp_path, evaluation):
    settings = {"env_config": {"lock": tmp_path / "seat"}, "evaluation_config": evaluation}
    with Run(OneSeat, evaluation_interval=1, **settings) as run:
        lengths = {run.train()["evaluation"]["env_runners"]["episode_len_mean"] for _ in range(2)}
    algo = build(small_config(OneSeat, evaluation_interval=1, **settings))
    lengths |= {algo.train()["evaluation"]["env_runners"]["episode_len_mean"] for _ in range(2)}
    assert lengths == {evaluation.get("horizon", 10)}


@pytest.mark.parametrize("runner", ["num_env_runners", "evaluation_num_env_runners"])
def test_one_runner_opens_no_second_connection(build, tmp_path, runner):
    config = small_config(OneSeat, env_config={"lock": tmp_path / "seat"}, evaluation_interval=1)
    algo = build(config.update_from_dict({runner: 1}))
    assert [algo.train()["num_real_steps_lifetime"] for _ in range(2)] == [130, 260]
