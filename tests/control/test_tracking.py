import numpy as np
import onnxruntime
import pytest
import torch

from rllib_mbmpo import Trainer, load_model, load_policy
from rllib_mbmpo.control.onnx_export import export_onnx
from rllib_mbmpo.control.refining import Outcome, Refiner
from rllib_mbmpo.data.dataset import Logs
from rllib_mbmpo.errors import InputError
from tests.helpers import Run, small
from tests.toy_envs import Lag, errors_of

TRACK = {"obs_names": ["level", "target"], "track": {"level": "target"}}
SPACES = {"observation_space": Lag.observation_space, "action_space": Lag.action_space}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return Run(Lag, TRACK).trained(2).saved(tmp_path_factory.mktemp("lag") / "saved")


@pytest.mark.parametrize("change", [{"load": 0.1}, {"gain": 0.6}, {"load": -0.1, "gain": 1.15}])
@pytest.mark.parametrize("plan", [False, True])
def test_no_offset_remains_on_a_plant_that_has_changed(saved, change, plan):
    assert errors_of(load_policy(saved, plan=plan), Lag(**change), 150)[-20:].mean() < 0.01


def test_a_saturated_pump_winds_nothing_up(saved):
    def overshoot_after(policy):
        env = Lag(load=0.6)
        assert errors_of(policy, env, 300)[-1] > 0.3
        env.load, obs, levels = 0.0, [env.level, env.target], []
        for _ in range(30):
            levels.append((obs := env.step(policy(obs))[0])[0])
        return np.array(levels) - env.target

    unaware = load_policy(saved)
    unaware.controller.tracker.bounds *= 10  # Its trim never finds the pump at a bound.
    overshoot, wound_up = overshoot_after(load_policy(saved)), overshoot_after(unaware)
    assert overshoot.sum() < 0.6 * wound_up.sum() and abs(overshoot[-1]) < 0.03


def test_onnx_has_the_integral_action(saved, tmp_path):
    served = load_policy(saved)
    export_onnx(served.controller, served.obs, served.action, Logs(), tmp_path / "p.onnx")
    session, env = onnxruntime.InferenceSession(tmp_path / "p.onnx"), Lag(load=0.1)
    obs, state = env.reset(seed=0)[0], np.zeros((1, session.get_inputs()[1].shape[1]), np.float32)
    for _ in range(150):
        action, state = session.run(None, {"obs": obs[None], "state": state})
        obs = env.step(action[0])[0]
    assert abs(obs[0] - obs[1]) < 0.01


def test_refining_makes_the_policy_more_precise(saved, monkeypatch, tmp_path):
    monkeypatch.setattr("rllib_mbmpo.learning.can_refine", lambda *_: False)
    refined, plain = (
        np.mean([errors_of(load_policy(folder), Lag(), 12, seed)[4:] for seed in range(10)])
        for folder in (saved, Run(Lag, TRACK).trained(2).saved(tmp_path))
    )
    assert refined < 0.7 * plain


def test_a_limit_far_beyond_the_data_is_approached_with_more_care():
    def intrusion_of_one_policy(limit):
        run = Run(Lag, small(**TRACK), limits={"level": (None, limit)}).fit()
        refiner = Refiner(run.agent.policy, run.model, run.buffer, 0.0, np.random.default_rng(0))
        outcome = refiner._outcome(run.agent.policy.weights, refiner._scenarios(8))
        return (outcome.intrusion.mean() * run.ensemble.obs_stds()[0]).item()

    # The limit moves away by 2, and a tenth of that is added to the margin.
    assert intrusion_of_one_policy(6.0) - intrusion_of_one_policy(8.0) == pytest.approx(
        1.8, abs=1e-3
    )


def test_with_limits_the_practised_set_points_reach_further_beyond_the_data():
    def highest(**limits):
        run = Run(Lag, small(**TRACK, train_batch_size=400), **limits).fit()
        refiner = Refiner(run.agent.policy, run.model, run.buffer, 0.0, np.random.default_rng(0))
        return refiner._scenarios(1_000).starts[..., 1].max()

    assert highest() < 2 < highest(limits={"level": (None, 8.0)})  # Real set points are below 1.


@pytest.mark.parametrize("settings", [{}, {"max_action_change": 0.3}])
def test_a_changed_actuator_shows_in_the_whole_history(settings, monkeypatch):
    monkeypatch.setattr("rllib_mbmpo.control.refining.CHANGED_SHARE", 1.0)
    run = Run(Lag, small(**TRACK, history_length=3, **settings)).fit()
    policy, seen = run.agent.policy, []
    refiner = Refiner(policy, run.model, run.buffer, 0.0, np.random.default_rng(0))
    given, encode = refiner._scenarios(8), policy.encoder.forward
    monkeypatch.setattr(
        policy.encoder, "forward", lambda states: seen.append(states) or encode(states)
    )
    refiner._outcome(policy.weights, given)

    # A state is [level, target], two frames of [level, target, action], and perhaps the last action.
    actions = [4, 7, 8][: 2 + len(settings)]
    expected = given.starts.clone()
    expected[..., actions] = (expected[..., actions] - given.loads) / given.gains
    assert given.loads.ne(0).all() and torch.allclose(seen[0], expected, atol=1e-6)
    assert seen[-1][..., actions].abs().max() < 1 + 1e-6  # Its own actions, which are in bounds.


def test_a_chaotic_loop_does_not_blow_up_the_gradient(monkeypatch):
    run = Run(Lag, small(**TRACK, train_batch_size=400, dynamics={"train_steps": 150})).fit()
    outputs = run.agent.policy.outputs

    def wavy(weights, features):
        return outputs(weights, features) + (20 * features[..., :1]).sin()

    monkeypatch.setattr(run.agent.policy, "outputs", wavy)

    def gradient():
        refiner = Refiner(run.agent.policy, run.model, run.buffer, 0.0, np.random.default_rng(0))
        weights = run.agent.policy.weights.detach().requires_grad_()
        return torch.autograd.grad(refiner._step(weights), weights)[0].norm()

    clipped = gradient()
    monkeypatch.setattr("rllib_mbmpo.control.refining.MOST_GRADIENT", 1e30)
    assert clipped < 1e-3 * gradient()


def test_if_refining_fails_the_candidate_that_keeps_the_back_off_is_kept(monkeypatch):
    run = Run(Lag, small(**TRACK), limits={"level": (None, 8.0)}).fit()
    refiner = Refiner(run.agent.policy, run.model, run.buffer, 0.0, np.random.default_rng(0))
    # The cost and the intrusion of a bold candidate, a careful one, and a failed result.
    results = iter(torch.tensor([[1.0, -0.1], [2.0, -3.0], [9.0, 1.0]]))

    def step(weights):
        refiner.back_off = 2.0
        return weights.sum()

    monkeypatch.setattr(refiner, "_tested", lambda *_: Outcome(*next(results), None))
    monkeypatch.setattr(refiner, "_step", step)
    candidates = run.agent.policy.weights.detach() + torch.tensor([[0.0], [1.0]])
    assert refiner.refined(candidates, 0.01).equal(candidates[1:])


class SlowLag(Lag):
    """Its sensor's noise is as large as what the pump does in a step."""

    _max_episode_steps = 100

    def step(self, action):
        self.level += 0.05 * (action[0] - 0.3 * self.level)
        obs = np.float32([self.level + self.np_random.normal(0, 0.03), self.target])
        return obs, -abs(obs[0] - self.target), False, False, {}


@pytest.mark.thorough
def test_the_cost_on_moves_lessens_the_chatter_on_a_noisy_reading(monkeypatch, tmp_path):
    def move(name):
        run = Run(SlowLag, TRACK, history_length=1).trained(2)
        policy, env, actions = load_policy(run.saved(tmp_path / name)), SlowLag(), []
        obs = env.reset(seed=0)[0]
        for _ in range(300):
            actions.append(policy(obs))
            obs = env.step(actions[-1])[0]
        return np.abs(np.diff(actions[100:], axis=0)).mean()

    usual = move("usual")
    monkeypatch.setattr("rllib_mbmpo.control.refining.MOVES_SHARE", 0.0)
    assert usual < 0.9 * move("free")


def test_planning_is_no_worse_than_the_policy(saved):
    plain, planned = (
        np.mean([errors_of(load_policy(saved, plan=plan), Lag(), 20, seed) for seed in range(5)])
        for plan in (False, True)
    )
    assert planned < 1.05 * plain


@pytest.mark.parametrize(("target", "reward"), [("target", -0.75), (2.0, -1.75)])
def test_it_gives_the_reward_if_there_is_none(target, reward):
    run = Run(None, SPACES, obs_names=TRACK["obs_names"], track={"level": target})
    run.act([0.0, 1.0])
    run.observe([0.25, 3.0])
    assert run.buffer.data.reward.tolist() == [reward]


def test_predict_takes_a_forecast_of_the_set_point(saved):
    model, actions = load_model(saved), np.zeros((3, 1))
    for forecast in ([0.1, 0.2, 0.3], {"target": [0.1, 0.2, 0.3]}):
        band = model.predict([0, 0], actions, exogenous=forecast)
        np.testing.assert_allclose(band.mean[:, 1], [0.1, 0.2, 0.3], atol=1e-6)
    with pytest.raises(InputError, match="3 steps of target"):
        model.predict([0, 0], actions, exogenous=[0.1])


def test_an_unknown_entry_is_named():
    with pytest.raises(InputError, match="levle"):
        Trainer(Lag, **TRACK | {"track": {"levle": "target"}})


def test_a_new_goal_ends_the_refining_for_the_set_point(saved):
    run = Run.load(saved, env=Lag, reward_fn=lambda _, __, new: new[:, 0], journal=False)
    run.learn()
    assert run.agent.policy(torch.tensor([[0.0, -0.5]])).item() > 0
