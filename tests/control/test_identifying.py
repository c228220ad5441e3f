"""Logs that do not show what an action does, and the test moves that do."""

import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Discrete

from rllib_mbmpo import Trainer, check_env, load_policy
from tests.helpers import Run, small
from tests.toy_envs import Point

TAGS = {"obs": ["Temp"], "action": ["Valve"], "time": "Time"}
PLANT = {"observation_space": Box(0, 100, (1,)), "action_space": Box(0, 100, (1,))}


class PI:
    def __init__(self):
        self.integral = 50.0

    def __call__(self, obs):
        self.integral += 0.3 * (50 - obs[0])
        return np.array([self.integral + 2 * (50 - obs[0])])


def closed_loop(controller, test_move=0.0, steps=1_000):
    """Holds 50 degrees against a load that no sensor shows."""
    rng, rows, temp, load = np.random.default_rng(0), [], 50.0, 0.0
    for step in range(steps):
        reading = temp + 0.02 * rng.normal()
        valve = controller(np.array([reading]))[0] + test_move * rng.choice([-1, 1])
        rows.append((step, reading, valve))
        load = 0.98 * load + 0.3 * rng.normal()
        temp = 0.9 * temp + 0.1 * (valve + load)
    return pd.DataFrame(rows, columns=["Time", "Temp", "Valve"])


@pytest.mark.parametrize(("test_move", "is_enough"), [(0.0, False), (3.0, True)])
def test_the_check_tells_a_closed_loop_from_a_test(test_move, is_enough):
    report = check_env(None, data={"path": closed_loop(PI(), test_move), **TAGS}, verbose=False)
    assert str(report).endswith("Ready to train.") == is_enough
    assert ("step Valve up and down" in str(report)) != is_enough


def test_from_an_insufficient_log_the_policy_is_the_baseline(tmp_path):
    log = closed_loop(PI())
    known = {"track": {0: 50.0}, "baseline": PI(), "max_action_change": 5.0, "history_length": 3}
    settings = {"initial_data": {"path": log, **TAGS}, "max_real_steps": 0, "num_maml_steps": 1}
    with Trainer(seed=0, **PLANT, **known, **settings) as trainer:
        with pytest.warns(Warning, match="insufficient.*manual mode"):
            assert not trainer.train()["baseline"]["is_beaten"]
        policy = load_policy(trainer.save(tmp_path))
    policy([50.0], applied_action=[50.0])
    ours, theirs = ((each["Temp"] - 50).abs().mean() for each in (closed_loop(policy), log))
    assert ours == pytest.approx(theirs, rel=0.1)


def test_a_class_that_was_never_logged_is_named():
    log = closed_loop(lambda obs: [3 * (obs[0] < 50)], steps=200)
    spaces = PLANT | {"action_space": Discrete(4), "action_names": ["mode"], "track": {0: 50.0}}
    trainer = Trainer(**small(initial_data={"path": log, **TAGS}, max_real_steps=0, **spaces))
    with pytest.warns(Warning, match="try mode = 1 and 2"):
        trainer.train()


def test_a_coarse_sensor_gets_the_advice_of_a_longer_period():
    log = closed_loop(PI(), test_move=1.0).assign(Temp=np.arange(1_000) // 25)
    report = check_env(None, data={"path": log, **TAGS}, verbose=False)
    assert "period about 26 times as long" in str(report)


@pytest.mark.parametrize(("excitation", "size"), [(None, 0.04), (0.1, 0.2), (0.0, 0.0)])
def test_test_moves_have_their_size_and_are_held(excitation, size):
    run = Run(Point, small(baseline=lambda obs: [0.0], excitation=excitation, horizon=30))
    run.collect()
    moves = run.buffer.data.action.reshape(10, 3)
    np.testing.assert_allclose(np.abs(moves), size, atol=1e-6)
    assert not np.ptp(moves, axis=1).any() and (np.ptp(moves) > 0) == (size > 0)


def test_without_a_baseline_test_moves_take_the_place_of_the_policys_noise():
    run = Run(Point, small(excitation=0.01)).trained()
    policy, first = run.agent.policy, len(run.buffer)
    run.collect()
    rows = np.arange(first, len(run.buffer))
    moves = (
        run.buffer.data.action[rows] - policy(run.buffer.states(rows, run.window)).detach().numpy()
    )
    assert 0 < np.abs(moves).max() < 0.0201
