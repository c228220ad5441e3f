import os
import re
from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
import torch
from ray import tune
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.env.multi_agent_env import make_multi_agent
from ray.rllib.utils.test_utils import check_train_results_new_api_stack
from typer.testing import CliRunner

from rllib_mbmpo import MBMPO, Trainer, load_policy
from rllib_mbmpo.cli import app
from rllib_mbmpo.cli.tables import write_log
from rllib_mbmpo.config.options import parse
from rllib_mbmpo.diagnostics.results import flattened, result_keys
from rllib_mbmpo.errors import InputError, MBMPOWarning, TrainingError
from tests.helpers import ROOT, Run, arrays_of, small, small_config
from tests.toy_envs import BOX, AnySpaces, Endless, Faulty, Point, steps_taken

TUNES_OWN_KEYS = {"config", "date", "hostname", "node_ip", "pid", "timestamp", "trial_id"}


@pytest.mark.parametrize(("runners", "tolerance"), [(0, 0), (2, 1e-3)])
def test_it_gives_the_numbers_of_trainer_with_any_runner_count(build, runners, tolerance):
    settings = small(num_tasks=5, evaluation_interval=1)
    settings["critic_lr"] = 1e-7  # The critic's preconditioner would magnify the rounding.
    algo = build(small_config(**settings, num_env_runners=runners))
    trainer = Trainer(Point, **settings)
    for iteration in (1, 2):
        result = algo.train()
        ours, theirs = flattened(trainer.train()), flattened(result | {"config": None})
        assert set(theirs) - set(ours) == TUNES_OWN_KEYS
        assert theirs["fault_tolerance/num_healthy_workers"] == runners
        assert ours["num_imagined_steps_lifetime"] == iteration * 5 * (8 + 8) * 5
        for key in ours:
            if not key.startswith(("timers/", "time_", "chosen", "fault_tolerance/num_healthy")):
                close = pytest.approx(ours[key], rel=tolerance, abs=tolerance, nan_ok=True)
                assert theirs[key] == close, key
    check_train_results_new_api_stack(result)
    for name, array in arrays_of(trainer).items():
        if not (runners and "critic_moments" in name):  # Rounding turns their axes.
            np.testing.assert_allclose(
                arrays_of(algo.trainer)[name], array, 0, tolerance, err_msg=name
            )


def test_the_algorithm_and_its_trainer_are_one_run(build):
    algo = build(small_config())
    assert algo.trainer.train()["training_iteration"] == 1
    assert (algo.train()["training_iteration"], algo.iteration) == (2, 2)
    assert algo.trainer.act([1.0], explore=False) == algo.compute_single_action([1.0])


def test_every_result_has_every_documented_key(build):
    algo = build(small_config(evaluation_interval=2, evaluation_duration=3))
    first, second, third = (flattened(algo.train()) for _ in range(3))
    documented = re.findall(r"`([\w/]+)`", (ROOT / "docs" / "metrics.md").read_text())
    for key in result_keys(parse(small(evaluation_interval=2))):
        is_number = not key.startswith(("baseline/", "chosen_settings", "dynamics/delay"))
        is_number &= not key.endswith("success_rate")
        assert key in first and (not is_number or np.isfinite(second[key])), key
        assert re.sub(r"/\d+$|(?<=^chosen)/.*", "", key) in documented
    key = "evaluation/env_runners/episode_return_mean"
    assert np.isnan(first[key])
    assert third[key] == second[key]
    assert (third["num_env_steps_evaluated_lifetime"], third["timesteps_total"]) == (30, 90)
    returns = algo.get_state()["mbmpo"].transitions().reward.reshape(9, 10).sum(1)
    assert third["episode_reward_mean"] == pytest.approx(returns[-5:].mean())


def test_tune_records_none_for_what_the_run_chooses_and_the_results_have_the_numbers(build):
    params = small_config(gamma=0.5, optimism=0.2).training(optimism=None).to_dict()
    assert (params["gamma"], params["optimism"]) == (0.5, None)
    assert params["dynamics_model"]["lr"] is None and params["dynamics_model"]["train_steps"] == 30
    algo = build(small_config().update_from_dict(params))
    chosen, settings = algo.train()["chosen"], algo.trainer._run.held.values()
    assert chosen["gamma"] == 0.5 and chosen["dynamics_model"]["lr"] == settings.dynamics.lr
    assert chosen["optimism"] == settings.meta.optimism > 0.9


def test_evaluation_is_the_deterministic_meta_policy_on_an_env_of_its_own(build, tmp_path):
    options = {"seed": 5, "env_config": {"g": 2.0}, "horizon": 20}
    config = small_config("Pendulum-v1", evaluation_duration=1, evaluation_config=options)
    algo = build(config.evaluation(evaluation_num_env_runners=1))
    algo.train()
    env, expected = gym.make("Pendulum-v1", g=2.0), 0
    obs, _ = env.reset(seed=5)
    for _ in range(20):
        obs, reward, *_ = env.step(algo.compute_single_action(obs))
        expected += reward
    assert algo.evaluate()["env_runners"]["episode_return_mean"] == pytest.approx(expected)
    command = ["evaluate", str(algo.save_to_path(tmp_path)), "--episodes", "1", "--seed", "5"]
    assert f"return {expected:.6g} in 20 steps" in CliRunner().invoke(app, command).output


def test_the_command_evaluates_on_the_env_that_evaluation_config_names(build, tmp_path):
    def doubled(config):
        return gym.wrappers.TransformReward(gym.make("Pendulum-v1", **config), lambda r: 2 * r)

    options = {"env": doubled, "env_config": {"g": 2.0}, "horizon": 20, "seed": 5}
    algo = build(small_config("Pendulum-v1", evaluation_duration=1, evaluation_config=options))
    algo.train()
    expected = algo.evaluate()["env_runners"]["episode_return_mean"]
    command = ["evaluate", str(algo.save_to_path(tmp_path)), "--episodes", "1", "--seed", "5"]
    assert f"return {expected:.6g} in 20 steps" in CliRunner().invoke(app, command).output


def test_the_cap_covers_evaluation_and_reports_done(build, tmp_path):
    config = small_config(Faulty, max_real_steps=95, evaluation_interval=1, evaluation_duration=2)
    algo = build(config.environment(env_config={"log": tmp_path / "log"}))
    assert not algo.train()["done"]
    with pytest.warns(MBMPOWarning, match="only 1 of 2"):
        assert not algo.train()["done"]
        result = algo.train()
    assert result["done"] and algo.train()["done"]
    assert result["num_real_steps_lifetime"] == steps_taken(tmp_path / "log") == 95
    assert result["num_env_steps_sampled_lifetime"] == 65


def test_callbacks_are_called_and_their_metrics_reported(build):
    calls = Counter()

    class Callbacks(RLlibCallback):
        def on_algorithm_init(self, *, algorithm, **_):
            calls["init"] += algorithm.compute_single_action([0.0]).size

        def on_episode_end(self, *, episode, metrics_logger, **_):
            metrics_logger.log_value("length", len(episode), reduce="mean")

        def on_train_result(self, *, result, **_):
            result["mine"] = 7

    config = small_config(evaluation_interval=1, evaluation_duration=1)
    config.callbacks(
        Callbacks,
        on_episode_step=lambda **_: calls.update(["step"]),
        on_evaluate_end=lambda **_: calls.update(["evaluated"]),
    )
    result = build(config).train()
    assert calls == {"init": 1, "step": 40, "evaluated": 1}
    assert (result["env_runners"]["length"], result["mine"]) == (10, 7)


def test_the_module_and_the_weights_are_the_meta_policy(build):
    trained, fresh = build(small_config()), build(small_config(seed=1))
    trained.train()
    action = trained.compute_single_action([1.0])
    assert trained.get_module().forward_inference({"obs": torch.ones(1, 1)})["actions"] == action[0]
    fresh.set_weights(trained.get_weights())
    assert fresh.compute_single_action([1.0]) == action
    noisy = {trained.compute_single_action([1.0], explore=True)[0] for _ in range(20)}
    assert len(noisy) > 5 and all(-1 <= value <= 1 for value in noisy)


def test_a_users_function_is_checked_at_no_cost(build, tmp_path):
    config = small_config(Faulty, env_config={"log": tmp_path / "log"})
    with pytest.warns(MBMPOWarning, match="reward_fn disagrees with step.. on 30 of 30"):
        build(config.environment(reward_fn=lambda obs, action, after: abs(after[:, 0]))).train()
    assert steps_taken(tmp_path / "log") == 30
    with pytest.raises(InputError, match=r"termination_fn returned shape \(\)"):
        build(small_config(termination_fn=lambda obs: False)).train()


def test_images_and_multi_agent_envs_are_refused_at_build_time(build):
    with pytest.raises(InputError, match="looks like an image"):
        build(small_config(lambda: AnySpaces(gym.spaces.Box(0, 255, (64, 64, 3), np.uint8), BOX)))
    with pytest.raises(InputError, match="multi-agent"):
        build(small_config(make_multi_agent("CartPole-v1"), num_env_runners=1))


def test_a_default_episode_limit_is_announced(build):
    with pytest.warns(MBMPOWarning, match="cut after 1,000 steps"):
        assert build(small_config(Endless)).train()["episode_len_mean"] == 1000


@pytest.mark.parametrize("cap", [0, None])
def test_a_log_replaces_the_warm_up(build, tmp_path, monkeypatch, cap):
    monkeypatch.chdir(tmp_path)
    write_log(tmp_path / "log.csv", Run().fit().buffer.data[:20])
    algo = build(
        small_config(
            Faulty, env_config={"log": "steps"}, initial_data="log.csv", max_real_steps=cap
        )
    )
    result = algo.train()
    assert (result["num_logged_steps"], steps_taken("steps"), result["done"]) == (20, 0, False)
    algo.train()
    assert steps_taken("steps") == (0 if cap == 0 else 30)
    os.remove("log.csv")
    restored = MBMPO.from_checkpoint(algo.save_to_path("saved"))
    assert restored.train()["num_logged_steps"] == 20
    restored.stop()


def test_a_log_needs_no_env_at_all(build, tmp_path):
    write_log(tmp_path / "log.npz", Run(train_batch_size=200).fit().buffer.data)
    config = small_config(None, initial_data=tmp_path / "log.npz", max_real_steps=0)
    config.environment(observation_space=Point.observation_space, action_space=Point.action_space)
    algo = build(
        config.training(
            num_maml_steps=30, rollouts_per_task=32, dynamics_model={"train_steps": 300}
        )
    )
    result = algo.train()
    assert (result["num_logged_steps"], result["num_real_steps_lifetime"]) == (200, 0)
    left, right = (algo.compute_single_action([x])[0] for x in (-1.5, 1.5))
    assert left > 0.5 and right < -0.5  # It has learned to head for 0.


@pytest.mark.slow
@pytest.mark.thorough
def test_tune_runs_it_by_name_also_after_a_shutdown(no_ray, tmp_path):
    gym.register("OnlyInThisScript-v0", lambda: Point())
    for cpus, runners in [(3, 2), (1, 0)]:
        no_ray.init(address="local", num_cpus=cpus, include_dashboard=False)
        config = small_config("OnlyInThisScript-v0", num_env_runners=2)
        run = tune.RunConfig(storage_path=str(tmp_path), stop={"training_iteration": 2}, verbose=0)
        (result,) = tune.Tuner("MBMPO", param_space=config, run_config=run).fit()
        no_ray.shutdown()
        assert result.error is None
        assert result.metrics["fault_tolerance"]["num_healthy_workers"] == runners
        assert load_policy(result.path)([0.0]).shape == (1,)
        (events,) = [name for name in os.listdir(result.path) if name.startswith("events.out")]
        with open(os.path.join(result.path, events), "rb") as file:
            assert b"ray/tune/dynamics/validation_error" in file.read()
        assert len(result.metrics_dataframe["imagination/return_after_adaptation"]) == 2


def test_an_error_in_a_users_function_on_a_runner_reaches_the_driver(build):
    driver = os.getpid()

    def reward(obs, action, after):
        if os.getpid() != driver:
            raise KeyError("only on the runner")
        return -abs(after[:, 0])

    tune.register_env("registered", lambda config: Point())
    with pytest.raises(TrainingError, match=r"(?s)in reward.*only on the runner"):
        build(small_config("registered", reward_fn=reward, num_env_runners=1)).train()
