"""What scripts written for RLlib's other algorithms rely on."""

import os
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from ray import tune
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core.rl_module import RLModule
from ray.tune.schedulers import PopulationBasedTraining

from rllib_mbmpo import load_policy
from rllib_mbmpo.cli.yaml_files import parse_flag
from rllib_mbmpo.mbmpo.callbacks import RunnersEnv
from rllib_mbmpo.storage.checkpoint import Checkpoint
from tests.helpers import small_config
from tests.toy_envs import Point


class Geared(Point):
    """Writes each observation into the same array."""

    def __init__(self, gear=1.0):
        self.gear, self.shown = gear, np.zeros(1, np.float32)

    def step(self, action):
        self.shown[:], *rest = super().step(np.float32(self.gear) * action)
        return self.shown, *rest


def test_a_curriculum_and_a_custom_evaluation_on_a_remote_runner(build):
    def evaluate(algo, runners):
        def sample(runner):
            return runner.sample(num_episodes=2), runner.get_metrics()

        ((episodes, metrics),) = runners.foreach_env_runner(sample, local_env_runner=False)
        action = algo.compute_single_action(episodes[0].get_observations(0))
        assert episodes[0].get_actions(0) == pytest.approx(action, abs=1e-6)
        algo.metrics.aggregate([metrics], key=("evaluation", "env_runners"))
        return {"env_runners": algo.metrics.peek(("evaluation", "env_runners"))}, 20, 20

    def seize(runner):
        runner.config.environment(env_config={"gear": 0.0})
        runner.make_env()

    algo = build(small_config(Geared, num_env_runners=1, custom_evaluation_function=evaluate))
    result = algo.train()
    assert (
        algo.metrics.peek(("env_runners", "episode_return_mean")) == result["episode_reward_mean"]
    )
    assert algo.evaluate()["env_runners"]["episode_len_mean"] == 10
    algo.env_runner_group.foreach_env_runner(seize)
    assert algo.train()["num_env_steps_evaluated_lifetime"] == 20
    data = algo.trainer._run.held.buffer().data
    assert (data.obs == data.next_obs)[:, 0].tolist() == [False] * 30 + [True] * 30


def test_callbacks_of_today_and_of_2023(build):
    class Both(RLlibCallback):
        def on_episode_start(self, *, worker, base_env, policies, episode, env_index=None, **_):
            episode.user_data["gear"] = base_env.get_sub_environments()[0].gear

        def on_episode_end(self, *, episode, env, env_index, **_):
            assert env.envs[env_index] is env.unwrapped and env.gear == episode.user_data["gear"]
            distinct = len({obs.item() for obs in episode.get_observations()})
            episode.custom_metrics["distinct"] = distinct

    assert (
        build(small_config(Geared).callbacks(Both)).train()["custom_metrics"]["distinct_min"] == 11
    )


def test_the_ways_out_of_an_algorithm(build, tmp_path):
    algo = build(small_config("CartPole-v1", lr=[[0, 0.01], [100, 0.001]]))
    algo.train()
    obs, saved = np.float32([0, 0, 0.1, 0]), algo.save(str(tmp_path / "a"))
    action = algo.compute_single_action(obs)
    assert algo.trainer._run.held.settings.meta.at(100).lr == 0.001
    assert load_policy(saved)(obs) == algo.compute_actions({"cart": obs})["cart"] == action
    module = RLModule.from_checkpoint(
        os.path.join(saved, "learner_group/learner/rl_module/default_policy")
    )
    assert (
        module.forward_inference({"obs": torch.tensor(obs[None])})["action_dist_inputs"].argmax()
        == action
    )
    folders = algo.export_model(["model", "checkpoint"], str(tmp_path))
    assert load_policy(folders["checkpoint"])(obs) == action
    assert (
        torch.load(f"{folders['model']}/model.pt", weights_only=False)(torch.tensor(obs[None]))
        == action
    )


def test_weights_that_were_set_take_the_first_steps(build):
    source, algo = build(small_config()), build(small_config())
    with torch.no_grad():
        policy = source.get_module().policy
        policy.unpack(policy.weights).layers[-1][1].fill_(9.0)
    algo.set_weights(source.get_weights())
    algo.train()
    assert (algo.trainer._run.held.buffer().data.action == 1).all()


@pytest.mark.slow
@pytest.mark.thorough
def test_population_based_training_on_reused_actors(ray_cluster, tmp_path):
    scheduler = PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=1,
        hyperparam_mutations={"lambda_": tune.uniform(0.9, 1)},
        custom_explore_fn=lambda config: config | {"gamma": 1.2},
        synch=True,
    )
    space = small_config().to_dict() | {"seed": tune.grid_search([1, 2])}
    results = tune.Tuner(
        "MBMPO",
        param_space=space,
        tune_config=tune.TuneConfig(
            "max", "episode_reward_mean", scheduler=scheduler, reuse_actors=True
        ),
        run_config=tune.RunConfig(
            storage_path=str(tmp_path),
            stop={"training_iteration": 2},
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=True),
        ),
    ).fit()
    assert not results.errors
    settings = [Checkpoint.read(result.checkpoint.path).settings for result in results]
    assert {s.meta.gamma for s in settings} == {None, 1.0}
    assert settings[0].seed != settings[1].seed


def test_a_leading_zero_is_not_octal():
    assert parse_flag("--config", "{a: 0100, b: 089, c: 0x10}") == {"a": 100, "b": 89, "c": 16}


def test_unwrapped_is_the_env_and_also_a_vector_of_one():
    inner = Point()
    outer = gym.Wrapper(inner)
    shown = RunnersEnv(outer).unwrapped
    shown.goal = 3
    assert isinstance(shown, Point) and shown == inner and inner.goal == shown.goal == 3
    assert shown.envs == [outer] and not hasattr(inner, "envs")
    assert type(pickle.loads(pickle.dumps(shown))) is Point
