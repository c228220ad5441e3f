"""What an engineer can check: the linearised plant, and the loop's margins."""

import numpy as np
import pytest
import torch
from scipy import signal

from rllib_mbmpo import load_model
from rllib_mbmpo.control.linear import FREQUENCIES, loop_margins, margins_of
from rllib_mbmpo.errors import InputError
from tests.helpers import Run, small
from tests.toy_envs import Lag


@pytest.fixture(scope="module")
def run():
    settings = small(train_batch_size=400, history_length=4, exogenous=[1])
    return Run(Lag, settings, {"delay": 2}).trained()


def test_the_linear_system_has_the_gain_the_lag_and_the_dead_time(run, tmp_path):
    linear = load_model(run.save(tmp_path)).linearize([0.0, 0.0], [0.0])
    _, (by_pump, by_target) = signal.dstep(linear, n=30)
    assert linear.dt == 1 and np.abs(by_target).max() < 0.05
    wanted = 2 * np.maximum(0, 1 - 0.8 ** (np.arange(30) - 2.0))
    np.testing.assert_allclose(by_pump[:, 0], wanted, atol=0.05)


def test_a_plant_without_a_continuous_action_is_refused(tmp_path):
    model = load_model(Run("CartPole-v1").trained().save(tmp_path))
    with pytest.raises(InputError, match="not categories"):
        model.linearize(np.zeros(4), 0)


def test_the_margins_of_an_integrator():
    loop = 0.5 / (np.exp(1j * FREQUENCIES) - 1)
    assert margins_of(loop) == pytest.approx((4.0, 75.5, 4 / 3), rel=0.01)


def test_the_margins_of_a_proportional_controller_on_the_learned_plant(run):
    z, states = np.exp(1j * FREQUENCIES), run.window.start(torch.zeros(1, 2))
    (found,) = loop_margins(run.ensemble, lambda state: -0.8 * state[:, :1], states)
    assert found == pytest.approx(margins_of(0.8 * 0.4 / (z - 0.8) / z**2), rel=0.05)
