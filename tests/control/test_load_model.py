import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from rllib_mbmpo import load_model
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.model.bands import _widths
from tests.helpers import DATA, Run, small
from tests.toy_envs import SPACES, AnySpaces, Gusty, Point


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    settings = small(train_batch_size=300, dynamics={"train_steps": 200})
    runs = [Run(Gusty, settings, seed=seed).trained(3) for seed in range(3)]
    return [load_model(run.save(tmp_path_factory.mktemp("gusty"))) for run in runs]


@pytest.fixture
def model(models):
    return models[0]


@pytest.mark.parametrize("level", [0.6, 0.9])
def test_the_band_holds_its_share_of_new_episodes(models, level):
    env, actions = Gusty(), np.random.default_rng(0).uniform(-1, 1, (400, 5, 1)).astype("f")
    starts, real = [], []
    for seed, plan in enumerate(actions):
        starts.append(env.reset(seed=seed)[0])
        real.append([env.step(action)[0] for action in plan])
    bands = [model.predict(np.array(starts), actions, level) for model in models]
    assert bands[0].mean.shape == (400, 5, 1)
    # One run's share is off by up to 0.25: it is calibrated on few episodes, of other actions.
    inside = np.mean([(band.low <= real) & (real <= band.high) for band in bands], axis=(0, 1, 3))
    assert inside == pytest.approx([level] * 5, abs=0.15)


@pytest.mark.parametrize(("count", "is_narrowed"), [(20, False), (600, True)])
def test_only_many_residuals_narrow_the_band_of_a_long_forecast(count, is_narrowed):
    residuals = np.tile([[3.0], [3.0], [0.1], [0.1]], (count, 1, 1))  # At 1, 3, 10 and 30 steps.
    widths = _widths(residuals, 0.9, 30)
    assert (widths[-1] < widths[0]) == is_narrowed


def test_no_band_is_narrower_than_the_members_own():
    np.testing.assert_allclose(_widths(np.full((600, 4, 1), 0.1), 0.9, 50), 1.645, atol=1e-3)


def test_the_band_is_wide_where_there_is_noise_or_no_data(model):
    calm, gusty, far = (model.predict([x], [[0.4]]) for x in (-1.0, 1.0, -30.0))
    assert calm.mean[0] == pytest.approx([-0.8], abs=0.03)
    assert gusty.high - gusty.low > 2 * 1.3 * 0.3
    assert min(gusty.high - gusty.low, far.high - far.low) > 4 * (calm.high - calm.low)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0.0], [[0.0]], 90), "between 0 and 1"),
        (([np.nan], [[0.0]]), "obs cannot be predicted from"),
        (([0.0], np.zeros((0, 1))), "1 to 10,000 actions"),
        (([0.0], np.zeros((10_001, 1))), "1 to 10,000 actions"),
        (([[0.0], [1.0]], np.zeros((3, 4, 1))), r"\(2, steps, ...\)"),
        (([0.0], [[0.0]], 0.9, ([[0.0], [0.0]], [[0.0]])), "2 observation.* 1 action"),
    ],
)
def test_bad_input_is_named(model, arguments, message):
    with pytest.raises(InputError, match=message):
        model.predict(*arguments)


def test_the_learned_env_is_a_gymnasium_env_like_the_plant(model):
    env = model.as_env()
    check_env(env, skip_render_check=True)
    env.reset(seed=0, options={"obs": [-2.0]})
    steps = [env.step(np.float32([0.2])) for _ in range(10)]
    assert steps[-1][0] == pytest.approx([-1.0], abs=0.15)
    assert steps[-1][1] == pytest.approx(-1.0, abs=0.2)
    assert [step[3] for step in steps] == [False] * 9 + [True]
    with pytest.raises(gym.error.ResetNeeded):
        model.as_env().step(np.float32([0.0]))


def test_predictions_have_the_envs_structure(tmp_path):
    run = Run(lambda: AnySpaces(SPACES["dict"], SPACES["discrete"])).trained()
    band = load_model(run.save(tmp_path)).predict({"z": 1, "a": [0, 0]}, [-5, -4, -3])
    assert (band.mean["a"].shape, band.mean["z"].shape) == ((3, 2), (3,))
    assert set(band.low["z"]) <= {0, 1} and (band.low["z"] <= band.high["z"]).all()


class Late(Point):
    def reset(self, **options):
        self.waiting = np.float32([0])
        return super().reset(**options)

    def step(self, action):
        applied, self.waiting = self.waiting, action
        return super().step(applied)


def test_a_model_with_a_history_uses_the_past(tmp_path):
    run = Run(Late, small(history_length=2, train_batch_size=300, dynamics={"train_steps": 200}))
    model = load_model(run.fit().save(tmp_path))
    for earlier in (-0.8, 0.8):
        band = model.predict([0.0], [[0.0]], past=([[0.0]], [[earlier]]))
        assert band.mean[0] == pytest.approx([0.5 * earlier], abs=0.05)


def test_it_opens_format_1_and_refuses_an_unfitted_run(tmp_path):
    band = load_model(DATA / "format-1" / "plain").predict([1.0, 0.0, 0.0], [[0.0]] * 3)
    assert (band.low < band.high).all()
    with pytest.raises(InputError, match="not fitted"):
        load_model(Run().save(tmp_path))
