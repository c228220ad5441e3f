"""A plant in service: the live baseline, hand-overs, dead readings and the verdict."""

from collections import deque

import gymnasium as gym
import numpy as np
import onnxruntime
import pandas as pd
import pytest

from rllib_mbmpo import load_model, load_policy
from rllib_mbmpo.cli.export import export
from rllib_mbmpo.control import verdict
from rllib_mbmpo.control.evidence import replay_errors
from rllib_mbmpo.errors import InputError, MBMPOWarning
from rllib_mbmpo.model.learned_model import LearnedModel
from tests.helpers import Run, small

pytestmark = pytest.mark.filterwarnings("ignore::rllib_mbmpo.errors.MBMPOWarning")


class Basin(gym.Env):
    """A level that needs a steady inflow of ten times itself. The inflow arrives `delay` steps late."""

    observation_space = gym.spaces.Box(0.0, 20.0, (2,), np.float64)
    action_space = gym.spaces.Box(0.0, 100.0, (1,), np.float64)
    _max_episode_steps = 100

    def __init__(self, delay=0):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.target = self.np_random.uniform(4, 7, 2)
        self.pipe = deque([10 * self.level] * self.delay)
        return np.array([self.level, self.target]), {}

    def step(self, action):
        self.pipe.append(action[0])
        self.level += 0.1 * (self.pipe.popleft() / 10 - self.level)
        return np.array([self.level, self.target]), -abs(self.level - self.target), False, False, {}


class Integrating:
    def __init__(self):
        self.reset()

    def reset(self):
        self.integral = 0.0

    def __call__(self, obs):
        self.integral = np.clip(self.integral + 0.8 * (obs[1] - obs[0]), 0, 100)
        return np.clip([self.integral + 8 * (obs[1] - obs[0])], 0, 100)


class Following(Integrating):
    def follow(self, obs, applied_action):
        self.integral = applied_action[0] - 8 * (obs[1] - obs[0])


PLANT = {"obs_names": ["level", "target"], "exogenous": ["target"], "max_action_change": 6.0}
SPACES = {"observation_space": Basin.observation_space, "action_space": Basin.action_space}


@pytest.mark.parametrize("event", ["horizon", "reading", "data", "reload", "readback"])
def test_the_baseline_and_the_move_limit_outlast_a_stored_episode(tmp_path, event):
    env, horizon = Basin(), 120 if event == "horizon" else None
    run = Run(None, small(), baseline=Integrating, horizon=horizon, **SPACES, **PLANT)
    obs, flows = env.reset(seed=0)[0], []
    for step in range(140):
        if step == 120 and event == "data":
            run.add_data(
                pd.DataFrame({"level": [5, 6], "target": 5, "u": 50, "reward": 0}), action="u"
            )
        if step == 120 and event == "reload":
            run = Run.load(run.save(tmp_path), baseline=Integrating)
        flows.append(run.act(obs + 1e-3 * (step == 120 and event == "reading")))
        obs, earned, *_ = env.step(flows[-1])
        dead = {119: [np.nan], 120: [-9999]}.get(step) if event == "readback" else None
        run.observe(obs, earned, applied_action=dead)
    assert np.abs(np.diff(flows, axis=0)).max() <= 6 and min(flows[120:]) > 10 * env.target - 8
    assert run.buffer.data.action[-10:].tolist() == np.array(flows[-10:]).tolist()
    assert (run.ledger.account.sampled_steps, run.ledger.account.lost_steps) == (140, 0)
    run.act(obs), run.observe(obs, 0.0, truncated=True)
    assert run.act(obs) < 10  # The user has ended the run, so the baseline starts afresh.


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    class Glitching(Basin):
        def step(self, action):
            obs, *rest = super().step(action)
            self.count = getattr(self, "count", 0) + 1
            return obs - [9000 * (self.count == 150), 0], *rest

    settings = small(train_batch_size=400, dynamics={"train_steps": 150}, valid={"target": (1, 9)})
    run = Run(Glitching, settings, baseline=Integrating, **PLANT)
    with pytest.warns(MBMPOWarning, match=r"2 stored step.*not learned from"):
        return run.trained().saved(tmp_path_factory.mktemp("basin"))


def test_a_wild_reading_spoils_neither_the_models_nor_the_guard(saved):
    assert load_model(saved).predict([5.0, 5.0], [[70.0]]).mean[0, 0] == pytest.approx(
        5.2, abs=0.03
    )
    policy = load_policy(saved, fallback=[0.0])
    policy([-20.0, 5.0])
    assert policy.status == "out_of_range: level"


@pytest.mark.parametrize("fallback", [Integrating, Following])
@pytest.mark.parametrize("dead", [np.nan, -9999.0])
def test_a_fallback_goes_on_from_the_action_in_use(saved, fallback, dead):
    policy, flow = load_policy(saved, fallback=fallback()), 55.0
    for _ in range(2):
        policy([5.5, 5.5], applied_action=[flow])
        flows = [
            policy([dead, 5.5], applied_action=[flow if i == 0 else np.nan])[0] for i in range(15)
        ]
        assert policy.status.endswith(": level") and flows == pytest.approx([flow] * 15, abs=0.5)
        flow -= 20


def test_valid_holds_in_the_loop_the_guard_and_onnx_and_no_action_is_nan(saved, tmp_path):
    with pytest.raises(InputError, match=r"target = 0.5, outside its valid range of 1 to 9"):
        Run.load(saved, baseline=Integrating, journal=False).act([5.0, 0.5])
    policy = load_policy(saved, fallback=lambda obs: [np.nan])
    export(saved, tmp_path / "policy.onnx", fallback=True)
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    state = np.zeros((1, session.get_inputs()[1].shape[1]), np.float32)
    for obs, code in [([np.nan, 5], 1), ([5, 5], 0), ([5, 0.5], 1), ([np.inf, 5], 1), ([5, 5], 0)]:
        inputs = {"obs": np.float32([obs]), "fallback_action": np.float32([[np.nan]])}
        action, state, status = session.run(None, inputs | {"state": state})
        assert (action[0, 0], status[0]) == (pytest.approx(policy(obs)[0], abs=1e-3), code)
    state[:, -2] = np.nan
    assert all(np.isfinite(x).all() for x in session.run(None, inputs | {"state": state}))


def fitted(delay):
    settings = small(train_batch_size=800, dynamics={"train_steps": 200})
    return Run(
        Basin, settings, {"delay": delay}, history_length=1, baseline=Integrating, **PLANT
    ).trained()


def test_the_baseline_is_compared_with_its_integral_filled():
    run = fitted(delay=0)
    started_empty = run.buffer.data.reward.mean()
    assert run._run.progress.comparison.baseline["reward"][0] > started_empty / 3


def errors_of(run):
    return replay_errors(LearnedModel(run.ensemble), run.buffer, 0, run.agent.policy, 100, seed=0)


def doubt(run, ours, theirs, least_gain):
    evidence = verdict.Evidence(None, run.ledger, run.buffer, 0)
    return verdict._doubt(evidence, run.window, ours, theirs, least_gain, errors_of(run), 100)


def test_a_disturbance_that_the_members_imagine_too_is_no_miss():
    class Rainy(Basin):
        def step(self, action):
            self.level += 0.1 * self.np_random.normal()
            return super().step(action)

    settings = small(train_batch_size=800, dynamics={"train_steps": 200})
    run = Run(Rainy, settings, history_length=1, baseline=Integrating, **PLANT).trained()
    assert errors_of(run).reward < 0.05


def test_a_gain_counts_only_beyond_what_the_models_miss_over_the_span():
    good, bad = (fitted(delay) for delay in (0, 12))
    assert errors_of(good).reward < 0.05 < 0.2 < errors_of(bad).reward
    level = verdict.Figures(*np.zeros((6, 3, 16)), np.ones((3, 16)))
    assert doubt(good, level, level, 0.1) is None
    assert "miss the reward" in doubt(bad, level, level, 0.1)
    for ours, theirs, reason in [
        (level._replace(risk=level.alive), level, "nearer to a limit"),
        (level, level._replace(reward=-9 * level.alive), "baseline does not behave"),
    ]:
        assert reason in doubt(good, ours, theirs, 0.1)


def test_with_a_history_a_policy_must_have_acted_to_be_called_better():
    settings = small(train_batch_size=400, dynamics={"train_steps": 200})
    run = Run(Basin, settings, history_length=3, baseline=Integrating, **PLANT).trained()
    run.ledger.monitor.shares = [[0, 0.0]]
    level = verdict.Figures(*np.zeros((6, 3, 16)), np.ones((3, 16)))
    assert doubt(run, level, level, 1.0) == verdict.UNTRIED
    run.ledger.monitor.shares = [[0, 0.0], [100, 0.5]]
    assert doubt(run, level, level, 1.0) is None


def test_a_policy_that_leads_beyond_the_data_gets_a_share_of_control_to_gather_steps_there():
    run = fitted(delay=0)
    level = verdict.Figures(*np.zeros((6, 3, 16)), np.ones((3, 16)))
    reason = doubt(run, level._replace(novel=0.3 * level.alive), level, 1.0)
    unclear = run._run.progress.comparison._replace(verdict="unclear", reason=reason)
    assert [verdict.next_share(share, unclear) for share in (0.0, 0.5, 1.0)] == [0.5, 1.0, 1.0]


def test_the_filled_in_history_of_a_new_episode_counts_as_neither_model_error_nor_drift(recwarn):
    class Cold(Basin):
        """Starts far below where the middle of the action's range would hold it."""

        def reset(self, **options):
            super().reset(**options)
            self.level = 1.0
            self.pipe = deque([10.0] * self.delay)
            return np.array([self.level, self.target]), {}

    settings = small(train_batch_size=400, dynamics={"train_steps": 100}, history_length=20)
    run = Run(Cold, settings, {"delay": 16}, baseline=Integrating, **PLANT).trained(2)
    assert run.ensemble.usual_errors[0] < 0.01
    assert not run.ledger.monitor.alarms
    assert not [w for w in recwarn if "barely beat" in str(w.message)]
