import numpy as np
import pytest

from benchmarks.identification import PLANTS, free_run
from rllib_mbmpo import load_model
from tests.helpers import Run
from tests.toy_envs import Lag

QUICK = {"num_maml_steps": 1, "train_batch_size": 400}


def test_a_dead_time_is_found_and_then_predicted(tmp_path):
    run = Run(Lag, QUICK, {"delay": 4})
    found = run.train()["dynamics"]
    assert 4 < found["history_length"] <= 8 and found["delay"] == 4
    past = np.zeros((8, 2)), np.zeros((8, 1))
    level = load_model(run.saved(tmp_path)).predict([0, 0], np.ones((30, 1)) / 2, past=past).mean
    wanted = np.maximum(0, 1 - 0.8 ** (np.arange(30) - 3.0))
    np.testing.assert_allclose(level[:, 0], wanted, atol=0.05)


@pytest.mark.parametrize("env", [Lag, "Pendulum-v1", "CartPole-v1"])
def test_a_fully_observed_env_gets_none(env):
    assert Run(env, QUICK).train()["dynamics"]["history_length"] == 1


def test_a_history_that_the_members_gain_nothing_by_is_not_taken(monkeypatch):
    monkeypatch.setattr("rllib_mbmpo.model.identification.arx_order", lambda *_: 6)
    assert Run("Pendulum-v1", QUICK).train()["dynamics"]["history_length"] == 1


def test_a_needless_history_is_dropped_later(monkeypatch):
    run = Run("Pendulum-v1", QUICK)
    with monkeypatch.context() as patch:
        patch.setattr("rllib_mbmpo.model.identification.arx_order", lambda *_: 12)
        errors = lambda ensemble, **_: 1 / ensemble.window.length  # noqa: E731
        patch.setattr("rllib_mbmpo.model.identification.forecast_error", errors)
        assert run.train()["dynamics"]["history_length"] == 12
    assert run.train()["dynamics"]["history_length"] == 1


def test_a_late_change_of_structure_keeps_what_the_policy_and_the_critic_have_learned(monkeypatch):
    run = Run("Pendulum-v1", {"num_maml_steps": 10}).trained(3)
    rows = np.arange(len(run.buffer))

    def answers():
        states, agent = run.buffer.states(rows, run.window), run.agent
        return agent.policy(states)[:, 0].detach(), agent.critic(agent.policy.encoder(states))

    before = answers()
    monkeypatch.setattr("rllib_mbmpo.model.identification._angles", lambda *_: {2: 100.0})
    assert run.fit().window.obs[2].period == 100
    for old, new in zip(before, answers(), strict=True):
        assert (new - old).abs().mean() < 0.15 * old.std()


def test_a_given_length_stays():
    run = Run(Lag, QUICK, {"delay": 4}, history_length=1)
    with pytest.warns(Warning, match="history_length"):
        assert run.train()["dynamics"]["history_length"] == 1


@pytest.mark.parametrize("seed", [12, 14])
def test_networks_get_no_credit_for_the_noise_that_they_recall(seed):
    """The plant is linear, and its log is of a closed loop with a load that no sensor shows."""
    figures = free_run(PLANTS["coupled-loops"], seed)
    assert figures["error"] < 1.2 * figures["arx"]
