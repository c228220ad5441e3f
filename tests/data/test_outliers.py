"""Which readings are taken for dead."""

import numpy as np
import pytest

from rllib_mbmpo.data.columns import Column
from rllib_mbmpo.data.outliers import dead_readings


def test_a_push_on_a_body_at_rest_is_real():
    jitter = np.random.default_rng(0).normal(0, 1e-9, 100)
    speed, place = jitter.copy(), jitter + 0.122
    speed[40], place[10:] = 3.6, 0.118
    assert not dead_readings(speed, Column()).any() and not dead_readings(place, Column()).any()


@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e6])
def test_a_spike_is_dead_in_any_unit(unit):
    values = np.sin(np.arange(100.0))
    values[40] = 50
    assert np.flatnonzero(dead_readings(unit * values, Column())).tolist() == [40]
