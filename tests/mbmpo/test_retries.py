"""The journal under Tune."""

import os
from pathlib import Path

import numpy as np
import pytest
from ray import tune

from rllib_mbmpo import MBMPO
from rllib_mbmpo.mbmpo.persistence import Trial
from rllib_mbmpo.storage.resuming import latest_state, resumption
from tests.helpers import Run, small_config
from tests.toy_envs import Faulty, Point, steps_taken


@pytest.mark.slow
def test_after_retries_paid_kept_and_reported_agree(ray_cluster, tmp_path):
    class Twice(Faulty):
        """Raises before the first checkpoint, and kills its process between two others.

        A step's reward is its number on the meter.
        """

        def step(self, action):
            self.fault = "raise" if steps_taken(self.log) < 20 else "die"
            obs, _, *rest = super().step(action)
            return obs, float(steps_taken(self.log)), *rest

    config = small_config(Twice, env_config={"log": tmp_path / "log", "at": [15, 100]}, seed=None)
    run = tune.RunConfig(
        storage_path=str(tmp_path),
        failure_config=tune.FailureConfig(max_failures=2),
        checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=2, checkpoint_at_end=True),
        verbose=0,
    )
    tuner = tune.Tuner("MBMPO", param_space=config.training(max_real_steps=150), run_config=run)
    (result,) = tuner.fit()
    steps = latest_state(result.path)[0].transitions()
    assert result.metrics["num_real_steps_lifetime"] == steps_taken(tmp_path / "log") == 150
    assert steps.reward.tolist() == [n for n in range(1, 151) if n not in (15, 100)]
    starts = steps.obs[np.roll(steps.terminated | steps.truncated, 1)]
    assert len(np.unique(starts)) == len(starts)
    assert result.metrics["num_env_steps_lost_lifetime"] == 1
    assert result.metrics["fault_tolerance"]["num_env_errors"] == 1


def test_only_a_trials_own_checkpoint_or_its_origin_means_a_retry(tmp_path):
    from pyarrow.fs import LocalFileSystem

    origin, other = (Run(seed=n).trained().save(tmp_path / f"{n}" / "checkpoint") for n in (1, 2))
    Run.load(origin, Point, journal=tmp_path / "trial" / "journal").train()
    resumed = resumption(tmp_path / "trial" / "journal")
    trial = Trial(str(tmp_path / "trial"), LocalFileSystem(), str(tmp_path), "")
    paths = [origin, os.fspath(tmp_path / "trial" / "checkpoint_000003"), other]
    assert [trial.is_retry(path, None, resumed) for path in paths] == [True, True, False]


def test_a_runs_folder_resumes_and_a_named_checkpoint_rolls_back(build, tmp_path):
    algo = build(small_config(journal=tmp_path))
    algo.train()
    named = algo.save_to_path(tmp_path / "checkpoint_0")
    algo.train()
    for source, steps in [(tmp_path, 60), (Path(named), 30)]:
        opened = MBMPO.from_checkpoint(source)
        algo.restore_from_path(source)
        for each in (opened, algo):
            assert len(each.get_state()["mbmpo"].transitions()) == steps
        opened.stop()
    algo.restore(tmp_path)
    assert (
        algo.train()["timesteps_total"] == 60
    )  # The journalled steps are learned from, not redone.


def test_a_lost_runners_steps_are_kept_from_the_journal(build, tmp_path):
    env_config = {"log": tmp_path / "log", "fault": "SIGTERM", "at": [4]}
    algo = build(small_config(Faulty, env_config=env_config, num_env_runners=1, journal=tmp_path))
    with pytest.warns(Warning, match="was lost"):
        result = algo.train()
    assert result["num_real_steps_lifetime"] == steps_taken(tmp_path / "log") == 34
    assert len(latest_state(tmp_path)[0].transitions()) == result["timesteps_total"] == 34
