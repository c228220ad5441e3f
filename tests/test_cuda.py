"""The CUDA path, without Ray. Where there is no GPU, a mock checks that no tensor is out of place."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from benchmarks.tasks import TASKS
from rllib_mbmpo import Trainer, load_model, load_policy, model_loss, policy_loss
from rllib_mbmpo.cli.tables import write_log
from rllib_mbmpo.model import descent
from rllib_mbmpo.nets.optimisers import PreconditionedAdam
from rllib_mbmpo.nets.replay import Replay
from tests.env.test_contracts import Masked
from tests.helpers import JUDGED, Run, arrays_of, small, small_config, steps_to
from tests.mock_gpu import MockGPU, MockGraph
from tests.toy_envs import SPACES, AnySpaces, Follower, Lag, NoisyPoint, Point, sluggish

HAS_GPU = torch.cuda.is_available()


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    if HAS_GPU:
        yield
        return
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "manual_seed_all", lambda _: None)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", MockGraph)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, **_: graph)
    monkeypatch.setattr(descent, "compiled", lambda function: function)
    with MockGPU():
        yield


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


def rare_reward():
    return gym.wrappers.TransformReward(Point(), lambda reward: float(reward > -0.1))


def crashing():
    env = gym.make("CartPole-v1")
    return gym.wrappers.TransformReward(
        env, lambda _: -100.0 * (env.unwrapped.steps_beyond_terminated is not None)
    )


def reward_on_a_gpu(obs, action, next_obs):
    assert torch.cuda.memory_allocated()
    return -np.abs(next_obs[:, 0])


def checked(loss):
    """A user's loss may read values back, which no CUDA graph can."""
    return lambda *steps: loss(*steps) * bool(loss(*steps).isfinite().all())


LSTM = {"use_lstm": True, "lstm_use_prev_action": True, "lstm_use_prev_reward": True}
OWN = {"custom_model": network}
PLANT = {"obs_names": ["level", "target"], "track": {"level": "target"}, "effort": 0.2}
LIMITS = {"limits": {0: (-1.5, 1.5)}, "max_action_change": 0.5, "action_change_cost": 0.01}
CASES = {
    "own losses": (Point, small(model_loss=checked(model_loss), policy_loss=checked(policy_loss))),
    "masks": (Masked, small()),
    "crashes": (crashing, small(train_batch_size=200)),
    "moves": (Follower, small(exogenous=[1], **LIMITS)),
    "plain": (Point, small()),
    "lstm": (Point, small(network=LSTM)),
    "functions": ("rllib_mbmpo.env.mbmpo_env.CartPoleWrapper", small(history_length=2)),
    "terminations": ("CartPole-v1", small()),
    "categories": (lambda: AnySpaces(SPACES["tuple"], SPACES["dict"]), small()),
    "angles": (TASKS["wrapped-angle-pendulum"].make, small()),
    "rare rewards": (rare_reward, small()),
    "no rewards": ("MountainCar-v0", small()),
    "noise": (NoisyPoint, small(train_batch_size=400)),
    "own parts": (Point, small(OWN, OWN, dynamics_fn=lambda obs, action: obs + 0.2 * action)),
    "limits": (Follower, small(exogenous=[1], reward_fn=Follower.cost, **LIMITS)),
    "plant": (
        lambda: Lag(delay=2),
        small(baseline=sluggish, train_batch_size=200, **PLANT, **LIMITS),
    ),
    "fleet": (Lag, small(units={"a": {"gain": 1.0}, "b": {"gain": -1.0}}, **PLANT)),
}


def trained(case, num_gpus):
    """The third meta-step is recorded as a graph, and the fourth replays it."""
    replays = {"torch_compile_learner": bool(num_gpus), "num_maml_steps": 4}
    return Run(*CASES[case], num_gpus=num_gpus, **replays).trained()


@pytest.mark.parametrize("case", CASES)
def test_a_run_learns_as_on_the_cpu(case, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        # After a few steps, most principal axes are down to rounding, which differs by device.
        patch.setattr(PreconditionedAdam, "_turn", lambda _: None)
        on_cpu, on_gpu = (trained(case, num_gpus=gpus) for gpus in (0, 1))
    assert on_gpu.dynamics.codes.device.type == "cuda"
    for part in ("dynamics.ensemble", "agent.policy", "agent.critic"):
        name = f"state/{part}.weights"
        assert np.quantile(np.abs(arrays_of(on_cpu)[name] - arrays_of(on_gpu)[name]), 0.99) < 1e-3
    assert on_gpu.train()["training_iteration"] == 2
    on_gpu.evaluate()
    assert on_gpu.saved(tmp_path).is_dir()


@pytest.mark.parametrize(("setting", "count"), [(None, 0), (True, 5)])
def test_on_request_both_fits_the_rollouts_and_both_updates_are_recorded(
    setting, count, monkeypatch
):
    graphs, graph = [], torch.cuda.graph
    monkeypatch.setattr(torch.cuda, "graph", lambda g, **how: graphs.append(g) or graph(g, **how))
    Run(num_gpus=1, num_maml_steps=6, torch_compile_learner=setting).train()
    assert len(graphs) == count


def test_a_replay_runs_no_python_and_takes_new_arguments():
    replay, total, calls = Replay(is_allowed=True), torch.zeros(2, device="cuda"), []

    def add(x):
        calls.append(x)
        return total.add_(x) * 2

    results = [replay(add, torch.full((2,), x, device="cuda"))[0].item() for x in range(1, 5)]
    assert (results, len(calls)) == ([2, 6, 12, 20], 2)


def test_a_run_moves_between_devices_and_acts_in_a_loop_of_the_users(tmp_path):
    run = Run(num_gpus=1).trained()
    action = run.act([1.0], explore=False)
    run.observe([0.5], -0.5)
    assert load_policy(run.save(tmp_path))([1.0]) == pytest.approx(action, abs=1e-5)
    assert np.isfinite(load_model(tmp_path).predict([1.0], [[0.5]]).mean).all()
    for gpus, device in [(0, "cpu"), (1, "cuda")]:
        loaded = Run.load(tmp_path, Point, num_gpus=gpus)
        assert (loaded.dynamics.codes.device.type, loaded.train()["training_iteration"]) == (
            device,
            2,
        )


def test_a_new_unit_joins_a_fleet(tmp_path):
    folder = Run(*CASES["fleet"], num_gpus=1).trained(2).saved(tmp_path)
    joined = Run.load(folder, Lag, units={"c": {"gain": 0.5}}, num_gpus=1).trained(2)
    assert joined.dynamics.code_of("c", joined.ledger).is_cuda


def test_it_learns_from_a_log_alone(tmp_path):
    spaces = {"observation_space": Point.observation_space, "action_space": Point.action_space}
    write_log(tmp_path / "log.npz", Run().trained(3).buffer.data)
    given = {"initial_data": tmp_path / "log.npz", "max_real_steps": 0, **spaces}
    assert Run(None, num_gpus=1, **given).trained(2).agent.record.updates


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
class TestOnARealGPU:
    def test_it_solves_pendulum(self):
        trainer = Trainer("Pendulum-v1", seed=7, num_gpus=1, **JUDGED)
        assert steps_to(trainer, -200, 1_500) <= 1_500

    @pytest.mark.parametrize("case", CASES)
    def test_replayed_graphs_learn_what_the_plain_code_learns(self, case, monkeypatch):
        replayed = arrays_of(trained(case, num_gpus=1))
        monkeypatch.setattr(
            Replay, "__call__", lambda _, function, *arguments: function(*arguments)
        )
        plain = arrays_of(trained(case, num_gpus=1))
        for name in ("dynamics.ensemble", "agent.policy", "agent.critic"):
            key = f"state/{name}.weights"
            np.testing.assert_allclose(replayed[key], plain[key], atol=1e-5)

    def test_resume_is_exact(self, tmp_path):
        run = Run(num_gpus=1).trained()
        resumed = Run.load(run.save(tmp_path), Point, num_gpus=1, journal=False)
        first, second = (
            arrays_of(each.trained())["state/agent.policy.weights"] for each in (run, resumed)
        )
        np.testing.assert_array_equal(first, second)

    def test_an_algorithm_with_runners_trains_on_it_and_is_restored(self, build, tmp_path):
        config = small_config(num_maml_steps=5).resources(num_gpus=1)
        algo, restored = (build(config.env_runners(num_env_runners=n)) for n in (2, 0))
        algo.train()
        restored.restore(algo.save(tmp_path))
        assert restored.train()["training_iteration"] == 2
        assert all(x.trainer._run.held.state.agent.policy.weights.is_cuda for x in (algo, restored))

    def test_a_tune_trial_gets_it(self, ray_cluster, tmp_path):
        from ray import tune

        config = small_config(num_maml_steps=5, reward_fn=reward_on_a_gpu).resources(num_gpus=1)
        run = tune.RunConfig(stop={"training_iteration": 2}, storage_path=str(tmp_path), verbose=0)
        (result,) = tune.Tuner("MBMPO", param_space=config, run_config=run).fit()
        assert (result.error, result.metrics["training_iteration"]) == (None, 2)

    def test_it_learns_in_the_background(self):
        run = Run(num_gpus=1).trained()
        pending, obs = run.learn(wait=False), [1.0]
        while not pending.done():
            obs = np.clip(obs + 0.5 * run.act(obs), -5, 5)
            run.observe(obs, -abs(obs[0]))
        assert pending.result()["training_iteration"] == 2
        assert run.dynamics.codes.device.type == "cuda"


@pytest.mark.parametrize(
    "misplaced",
    [lambda x: x + torch.ones(2), lambda x: (2 * x).numpy(), lambda x: torch.ones(2)[x.long()]],
)
def test_a_tensor_out_of_place_is_noticed(misplaced):
    with pytest.raises((RuntimeError, TypeError)):
        misplaced(torch.zeros(2, device="cuda"))
