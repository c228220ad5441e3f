"""What people wrote for RLlib's own MBMPO, with only the imports changed."""

import numpy as np
import pytest
from ray import tune

from rllib_mbmpo import load_policy
from rllib_mbmpo.cli.experiments import read_experiments
from rllib_mbmpo.env.mbmpo_env import CartPoleWrapper, PendulumWrapper
from rllib_mbmpo.errors import MBMPOWarning
from rllib_mbmpo.legacy import DynamicsEnsembleCustomModel
from rllib_mbmpo.mbmpo.config import MBMPOConfig
from rllib_mbmpo.mbmpo.mbmpo import MBMPO
from tests.helpers import DATA, SMALL_CONFIG
from tests.toy_envs import WrappedCartPole

(EXPERIMENT,) = read_experiments(DATA / "cartpole-2023.yaml")
SETTINGS = EXPERIMENT.config | {"seed": 7}


@pytest.fixture
def one_cpu(no_ray):
    no_ray.init(address="local", num_cpus=1, include_dashboard=False)


def passes(algo, target, iterations):
    try:
        return any(algo.train()["episode_reward_mean"] > target for _ in range(iterations))
    finally:
        algo.stop()


@pytest.mark.slow
def test_the_default_config_learns_on_an_env_class(ray_cluster):
    assert passes(MBMPOConfig().debugging(seed=7).build(env=CartPoleWrapper), 100, 8)


@pytest.mark.slow
@pytest.mark.thorough
def test_the_fluent_pendulum_script_runs_on_what_is_there_and_learns(one_cpu):
    config = MBMPOConfig().update_from_dict(SETTINGS).framework("torch")
    model = config.model
    model["fcnet_activation"] = "relu"
    config = (
        config.environment(PendulumWrapper, disable_env_checking=True)
        .rollouts(num_rollout_workers=10, num_envs_per_worker=20)
        .resources(num_gpus=1, num_cpus_per_worker=1)
        .rl_module(_enable_rl_module_api=False)
        .training(
            model=model,
            vf_clip_param=0.5,
            use_gae=True,
            dynamics_model={"custom_model": DynamicsEnsembleCustomModel, "normalize_data": True},
        )
    )
    with pytest.warns(MBMPOWarning) as warnings:
        algo = config.build()
    unused, shrunk = (str(w.message) for w in warnings if w.category is MBMPOWarning)
    for name in (
        "vf_clip_param",
        "disable_env_checking",
        "num_envs_per_env_runner",
        "_enable_rl_module_api",
    ):
        assert f"{name} (" in unused
    assert "num_gpus=0 instead of 1, num_env_runners=1 instead of 10" in shrunk
    assert passes(algo, -500, 25)


@pytest.mark.slow
@pytest.mark.thorough
def test_a_users_own_cartpole_wrapper_learns(ray_cluster):
    settings = SETTINGS | {"env": WrappedCartPole, "num_workers": 1, "train_batch_size": 512}
    with pytest.warns(MBMPOWarning):
        assert passes(MBMPO(config=settings), 190, 20)


@pytest.mark.parametrize(
    "way",
    [
        "Tuner with a name",
        *(pytest.param(way, marks=pytest.mark.thorough) for way in ("Tuner with the class", "run")),
    ],
)
def test_tune_takes_the_old_dict_with_checkpoints(one_cpu, tmp_path, way):
    settings = (
        SETTINGS | SMALL_CONFIG | {"env": EXPERIMENT.env, "dynamics_model": {"ensemble_size": 1}}
    )
    options = {
        "stop": {"info/num_steps_sampled": 31},
        "storage_path": str(tmp_path),
        "checkpoint_config": tune.CheckpointConfig(checkpoint_frequency=1),
        "verbose": 0,
    }
    with pytest.warns(MBMPOWarning, match="num_env_runners=0 instead of 10"):
        if way == "run":
            (trial,) = tune.run("rllib-contrib-mbmpo", config=settings, **options).trials
            result, checkpoint = trial.last_result, trial.checkpoint
        else:
            trainable = "MBMPO" if way == "Tuner with a name" else MBMPO
            (best,) = tune.Tuner(
                trainable, param_space=settings, run_config=tune.RunConfig(**options)
            ).fit()
            result, checkpoint = best.metrics, best.checkpoint
    assert result["timesteps_total"] == result["info"]["num_steps_sampled"] >= 31
    algo = MBMPO.from_checkpoint(checkpoint, config={"num_workers": 0})
    starts, stops = algo.get_state()["mbmpo"].transitions().episode_bounds()
    returns = (stops - starts)[-5:]  # CartPole pays 1 a step.
    assert stops[-1] == result["timesteps_total"]
    assert (result["episode_reward_min"], result["episode_reward_max"]) == (
        min(returns),
        max(returns),
    )
    assert result["sampler_results"]["episode_reward_mean"] == pytest.approx(returns.mean())
    observations = np.random.default_rng(0).normal(size=(50, 4))
    actions = [algo.compute_single_action(obs) for obs in observations]
    assert actions == load_policy(checkpoint.path)(observations).tolist()
    algo.stop()
