import gymnasium as gym
import numpy as np
import pytest
import torch

from benchmarks.tasks import TASKS
from rllib_mbmpo.data.columns import Column
from rllib_mbmpo.errors import MBMPOWarning
from rllib_mbmpo.model.dynamics import fitted
from rllib_mbmpo.nets.encoder import Encoder
from tests.helpers import Run, small
from tests.toy_envs import Gusty, HiddenReward, Point

WELL_FITTED = small(dynamics={"train_steps": 400, "fcnet_hiddens": (32, 32)}, train_batch_size=300)


def test_predicts_in_the_envs_units_and_carries_its_scaling_in_its_state():
    run, fresh = Run(settings=WELL_FITTED).fit(), Run(settings=WELL_FITTED).ensemble
    fresh.load_state_dict(run.ensemble.state_dict())
    state, action = torch.tensor([[1.0], [-1.5]]), torch.tensor([[0.6], [1.0]])
    outputs = fresh.outputs_of_all(state, action)
    expected = torch.tensor([[1.3], [-1.0]]).expand(3, -1, -1)
    torch.testing.assert_close(fresh.next_obs(outputs, state), expected, atol=0.03, rtol=0)
    outcome = fresh.outcome_part(outputs)
    torch.testing.assert_close(fresh.reward(outcome), -expected[..., 0].abs(), atol=0.06, rtol=0)
    assert not fresh.terminated(outcome).any()
    assert len(set(run.report.member_errors)) == 3 and max(run.report.member_errors) < 0.01


def test_a_fit_is_bounded_and_continues_from_the_last():
    run = Run(settings=small(dynamics={"train_epochs": 20, "train_steps": 10**9})).fit()
    first = np.mean(run.report.member_errors)
    assert run.dynamics.optimiser.steps == 20
    for _ in range(4):
        run.held.state.dynamics, report = fitted(run.dynamics, run.ledger, run.settings, 1.0)
    assert np.mean(report.member_errors) < first / 3


def test_the_weight_decay_fades_as_the_data_grows():
    def shrinkage(steps):
        no_loss = {"model_loss": lambda prediction, _: 0 * prediction.mean.sum(-1)}
        run = Run(settings=small(dynamics={"lr": 0.01}, train_batch_size=steps, **no_loss))
        before = run.ensemble.weights.norm().item()
        return 1 - run.fit().ensemble.weights.norm().item() / before

    assert shrinkage(300) > 2 * shrinkage(3_000) > 0


def test_the_members_do_not_learn_a_few_noisy_steps_by_heart(monkeypatch):
    class Buffeted(Point):
        def step(self, action):
            self.x = self.x + np.float32(self.np_random.normal(0, 0.5))
            return super().step(action)

    def error():
        members = {"train_steps": 200, "fcnet_hiddens": (64, 64), "ensemble_size": 1}
        run = Run(Buffeted, small(dynamics=members, history_length=1, train_batch_size=150)).fit()
        dynamics, _ = fitted(run.dynamics, run.ledger, run.settings, 1.0)
        state, action = torch.cartesian_prod(torch.linspace(-2, 2, 20), torch.linspace(-1, 1, 20)).T
        reached = dynamics.ensemble.mean_next_obs(state[:, None], action[:, None])[:, 0]
        return (reached - state - 0.5 * action).square().mean()

    regularised = error()
    monkeypatch.setattr("rllib_mbmpo.model.fitting.NOISE_DECAY", 0)
    assert regularised < 0.8 * error()


def test_the_one_hot_width_comes_from_the_space():
    encoder = Encoder((Column(-1, 2, classes=4), Column()), {})
    assert encoder(torch.tensor([[-1.0, 3.0]])).tolist() == [[1, 0, 0, 0, 3]]


def test_a_constant_entry_is_not_blown_up():
    encoder = Encoder((Column(), Column()), {})
    encoder.calibrate(torch.tensor([[0.1, 0.0]] * 7))
    torch.testing.assert_close(encoder(torch.tensor([[0.1, 0.5]])), torch.tensor([[0.0, 0.5]]))


def test_learns_the_odds_of_a_discrete_state():
    settings = small(dynamics={"train_steps": 400, "fcnet_hiddens": (64,)}, train_batch_size=2000)
    ensemble = Run("FrozenLake-v1", settings).fit().ensemble
    state, action = torch.zeros(2000, 1), torch.zeros(2000, 1)  # Top left, going left.
    noise = -torch.rand(2000, 16, generator=torch.Generator().manual_seed(0)).log().neg().log()
    reached = ensemble.next_obs(ensemble.outputs_of_all(state, action), state, noise)
    assert (reached == 0).float().mean() == pytest.approx(2 / 3, abs=0.12)
    assert (reached == 4).float().mean() == pytest.approx(1 / 3, abs=0.12)


def test_members_imagine_noise_where_the_env_has_it():
    dynamics = {"train_steps": 1500, "fcnet_hiddens": (32, 32)}
    ensemble = Run(Gusty, small(dynamics=dynamics, train_batch_size=3000)).fit().ensemble
    noise = ensemble.noise((2000,), torch.Generator().manual_seed(0))
    for x, expected in [(-1.5, 0.0), (1.5, 0.3)]:
        state = torch.full((2000, 1), x)
        outputs = ensemble.outputs_of_all(state, torch.zeros(2000, 1))
        reached = ensemble.next_obs(outputs, state, noise)
        assert reached.std(1).mean() == pytest.approx(expected, abs=0.05)
        assert ensemble.next_obs(outputs, state).mean() == pytest.approx(x, abs=0.06)


class Fragile(Point):
    """Breaks down at 1% of its steps, whatever happens."""

    def step(self, action):
        obs, reward, _, truncated, info = super().step(action)
        return obs, reward, self.np_random.random() < 0.01, truncated, info


def test_the_chance_of_a_termination_is_not_that_of_the_repeated_rows():
    run = Run(Fragile, small(dynamics={"train_steps": 60}, train_batch_size=3000)).fit()
    starts = run.buffer.states(np.arange(3000), run.window).expand(3, -1, -1)
    actions = torch.tensor(run.buffer.data.action[:3000]).float().expand(3, -1, -1)
    noise = run.ensemble.noise((3, 3000, 1), torch.Generator().manual_seed(0))
    paths = run.model.roll_out(starts, lambda *_: actions, 1, noise)
    assert paths.terminated.float().mean() == pytest.approx(
        run.buffer.data.terminated.mean(), rel=0.4
    )


def advice_for(env, recwarn, fits=2):
    run = Run(env, {"num_maml_steps": 1})
    for _ in range(fits):
        run.train()
    return [str(w.message) for w in recwarn if w.category is MBMPOWarning]


def test_warns_once_about_a_reward_that_cannot_be_predicted(recwarn):
    (message,) = advice_for(HiddenReward, recwarn)
    assert "reward cannot be predicted" in message


@pytest.mark.parametrize("task", ["blind-pendulum", "blind-cartpole", "delayed-pendulum"])
def test_takes_a_history_and_says_so_once_where_state_is_hidden(task, recwarn):
    messages = advice_for(TASKS[task].make, recwarn, fits=4)
    assert sum("The steps show hidden state" in message for message in messages) == 1


@pytest.mark.parametrize("env_id", ["Pendulum-v1", "CartPole-v1", "Acrobot-v1"])
def test_gives_no_advice_on_a_fully_observed_env(env_id, recwarn):
    assert advice_for(lambda: gym.make(env_id), recwarn) == []
