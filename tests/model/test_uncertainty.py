"""The reported errors, sensor noise, and what the members' disagreement decides."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rllib_mbmpo.model import bands
from rllib_mbmpo.model.learned_model import LearnedModel
from tests.helpers import Run, small
from tests.toy_envs import NoisyPoint, Point

FITTED = small(train_batch_size=200, dynamics={"train_steps": 150})


def test_a_forecast_of_many_starts_is_made_in_parts_with_the_same_result(monkeypatch):
    model, generator = Run(NoisyPoint).fit().model, torch.Generator().manual_seed(0)
    starts, actions = (torch.rand(*shape, 1, generator=generator) for shape in [(40,), (40, 10)])
    whole, walk, sizes = bands.forecast(model, starts, actions), LearnedModel.walk, []

    def measured(*arguments):
        sizes.append((result := walk(*arguments)).states.numel())
        return result

    monkeypatch.setattr(LearnedModel, "walk", measured)
    monkeypatch.setattr(bands, "MAX_PATH_VALUES", 1_000)
    torch.testing.assert_close(bands.forecast(model, starts, actions), whole)
    assert len(sizes) > 1 and max(sizes) <= 1_000


def test_new_steps_are_scored_before_the_models_are_fitted_to_them():
    run = Run(Point, FITTED, obs_names=["level [m/s]"])
    assert run.train()["dynamics"]["num_new_steps"] == 0
    rng = np.random.default_rng(0)
    for _ in range(400):  # The actuator has been wired the other way round.
        obs, action = rng.uniform(-2, 2, 1), rng.choice([-1.0, 1.0], 1)
        run.act(obs)
        run.observe(obs - 0.5 * action, 0.0, applied_action=action)
    dynamics = run.learn()["dynamics"]
    (entry,) = dynamics["entries"].values()
    assert list(dynamics["entries"]) == ["level_m_s"]
    assert entry["error"] == pytest.approx(1.0, abs=0.05)
    assert entry["no_change_error"] == pytest.approx(0.5)
    assert (dynamics["num_new_steps"], entry["inside_band"]) == (400, 0.0)
    assert dynamics["validation_error"] > 3


class WithWeather(Point):
    observation_space = spaces.Box(-5, 5, (2,))

    def reset(self, **options):
        return np.append(super().reset(**options)[0], 0), {}

    def step(self, action):
        obs, *rest = super().step(action)
        return np.append(obs, self.np_random.normal()), *rest


def test_an_entry_that_cannot_be_predicted_is_named_once(recwarn):
    Run(WithWeather, FITTED, obs_names=["level", "wind"]).trained(3)
    (message,) = [str(w.message) for w in recwarn if "barely beat" in str(w.message)]
    assert "for wind." in message


def test_sensor_noise_is_not_imagined_as_kicks():
    def spread_at_rest(**settings):
        given = small(train_batch_size=800, dynamics={"train_steps": 100}, horizon=100, **settings)
        model = Run(NoisyPoint, given).fit().model
        still, noise = (
            torch.zeros(1, 500, 1),
            model.ensemble.noise((1, 500, 12), torch.manual_seed(0)),
        )
        paths = model.roll_out(
            model.window.start(still), lambda *_: still, 12, noise, members=torch.tensor([0])
        )
        return paths.states[0, :, -1, 0].std().item()

    assert 0.25 < spread_at_rest() < 0.7 * spread_at_rest(history_length=1)


def test_each_member_skips_another_part_of_the_data():
    buffer, rows = Run(Point, small(train_batch_size=2_000)).fit().buffer, np.arange(2_000)
    skipped = np.stack([buffer.left_out(rows, 0.1, member) for member in range(5)])
    assert skipped.mean(1) == pytest.approx([0.1] * 5, abs=0.02)
    assert skipped.sum(0).max() == 1
