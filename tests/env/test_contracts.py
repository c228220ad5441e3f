"""Envs that keep Gymnasium's contract in their own way, or break it."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from rllib_mbmpo import check_env, load_policy
from rllib_mbmpo.errors import InputError, MBMPOWarning
from tests.helpers import Run, simulator_of, small
from tests.toy_envs import AnySpaces, Endless, Point


class Timed(Endless):
    def __init__(self, end):
        self.end = end

    def reset(self, **options):
        self.age = 0
        return super().reset(**options)

    def step(self, action):
        self.age += 1
        ends = [self.age == 12 and self.end == name for name in ("terminated", "truncated")]
        return *super().step(action)[:2], *ends, {}


@pytest.mark.parametrize("end", ["terminated", "truncated"])
@pytest.mark.filterwarnings("ignore::rllib_mbmpo.errors.MBMPOWarning")
def test_an_env_with_a_clock_of_its_own_is_believed(end):
    limits = {"max_real_steps": 100, "evaluation_interval": 1, "evaluation_duration": 3}
    run = Run(Timed, small(train_batch_size=60, **limits), {"end": end})
    assert run.train()["num_env_steps_evaluated_lifetime"] == 36
    assert (run.buffer.data.terminated.sum(), run.buffer.data.truncated.sum()) == (0, 5)


@pytest.mark.parametrize(
    "wrapper", [gym.wrappers.NormalizeObservation, gym.wrappers.NormalizeReward]
)
def test_a_running_normaliser_is_named(wrapper):
    with pytest.warns(MBMPOWarning, match=f"{wrapper.__name__} keeps changing.*Remove it"):
        Run(lambda: wrapper(Point()))


class Masked(gym.Env):
    """The best-paid action that is allowed changes with each step."""

    observation_space = spaces.Dict(action_mask=spaces.Box(0, 1, (4,)))
    action_space, _max_episode_steps = spaces.Discrete(4), 10

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.draw(), {}

    def draw(self):
        self.mask = self.np_random.permutation(np.float32([0, 0, 1, 1]))
        return {"action_mask": self.mask}

    def step(self, action):
        assert self.mask[action]
        return self.draw(), float(action), False, False, {}


def test_a_masked_action_is_never_taken_or_imagined(tmp_path):
    run = Run(Masked, small(num_maml_steps=10)).trained(2).fit()
    batch = run.imagined().batch
    is_allowed = batch.features[..., 1::2]
    assert is_allowed.gather(-1, batch.samples.long())[is_allowed.any(-1)].all()
    assert load_policy(run.save(tmp_path))({"action_mask": [1, 0, 0, 0]}) == 0
    assert check_env(Masked, verbose=False).ok


@pytest.mark.parametrize(("shape", "fits"), [((6,), True), ((1, 2, 3, 1), True), ((3, 2), False)])
def test_swapped_axes_are_an_error_and_spare_ones_are_not(shape, fits):
    flat = simulator_of(lambda: AnySpaces(spaces.Box(0, 9, (2, 3)), spaces.Discrete(2))).obs
    if fits:
        assert flat.flatten(np.arange(6).reshape(shape)).tolist() == [*range(6)]
    else:
        with pytest.raises(InputError, match=r"shape is \(3, 2\), not \(2, 3\)"):
            flat.flatten(np.zeros(shape))


def test_a_method_for_other_ends_is_passed_over_but_a_given_function_is_not():
    class Private(Point):
        done = np.zeros(2, dtype=bool)

        def reward(self, obs, action, next_obs):
            return float(next_obs[:, 0])

    with pytest.warns(MBMPOWarning, match="fails on a batch of steps, so the reward is learned"):
        assert Run(Private).fit().model.known.reward is None
    with pytest.raises(TypeError):
        Run(Point, small(reward_fn=Private().reward)).train()


def test_a_board_is_no_image():
    def make(high):
        return lambda: AnySpaces(spaces.Box(0, high, (8, 8), np.uint8), spaces.Discrete(2))

    assert [check_env(make(high), steps=0, verbose=False).ok for high in (1, 255)] == [True, False]


@pytest.mark.parametrize("base", [Point, object])
def test_an_old_gym_env_gets_the_signatures(base):
    old = type("Old", (base,), {"reset": lambda self: 0, "step": lambda self, action: 0})
    (error,) = check_env(old, verbose=False).errors
    assert error.startswith("Old follows the old Gym interface") and "seed=None" in error


@pytest.mark.parametrize("creator", [lambda c=None: Timed(c["end"]), lambda *a: Timed(a[0]["end"])])
def test_a_registered_creator_gets_the_whole_config(creator):
    from ray import tune

    tune.register_env("timed", creator)
    assert simulator_of("timed", {"end": "truncated"}).env.end == "truncated"
