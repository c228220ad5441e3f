import json

import numpy as np
import pytest
from gymnasium import spaces

from rllib_mbmpo.data.spaces import FlatSpace, space_from_json, space_to_json
from rllib_mbmpo.errors import InputError
from tests.helpers import Run, small
from tests.toy_envs import BOX, SPACES, AnySpaces, total

UNBOUNDED = spaces.Box(np.float32([-np.inf, 3]), np.float32([np.inf, np.inf]))


@pytest.mark.parametrize("space", [*SPACES.values(), UNBOUNDED], ids=[*SPACES, "unbounded"])
def test_values_and_spaces_survive_the_round_trip(space):
    flat = FlatSpace(space, "obs")
    row = flat.flatten(value := space.sample())
    assert space.contains(flat.unflatten(row))
    np.testing.assert_equal(flat.unflatten(row), value)
    batch = flat.unflatten(np.stack([row] * 3))
    assert (flat.batch_size(batch), flat.batch_size(value)) == (3, None)
    np.testing.assert_array_equal(flat.flatten(batch, 3), [row] * 3)
    again = space_from_json(json.loads(json.dumps(space_to_json(space), allow_nan=False)))
    assert again == space and FlatSpace(again, "obs").names == flat.names


@pytest.mark.parametrize("name", SPACES)
def test_every_kind_of_space_learns_and_functions_see_their_own_structure(name):
    space, flat = SPACES[name], FlatSpace(SPACES[name], "action")

    def reward(obs, action, next_obs):
        count = flat.batch_size(action)
        rows = flat.flatten(action, count)
        assert space.contains(flat.unflatten(rows[0], clip=True))
        assert type(obs) is type(action) and flat.batch_size(next_obs) == count
        return rows.sum(1)

    settings = small(**{"num_maml_steps": 25, "gamma": 0.0, "rollouts_per_task": 16, "lr": 0.02})
    settings["dynamics_model"] |= {"ensemble_size": 1}  # Or disagreement would be sought instead.
    settings["num_tasks"] = 3
    run = Run(
        lambda: AnySpaces(space, space), settings, reward_fn=reward, evaluation_duration=2
    ).trained(2)
    low, high = (sum(getattr(c, side) for c in flat.columns) for side in ("low", "high"))
    assert run.evaluate()["env_runners"]["episode_return_mean"] / 10 > high - 0.1 * (high - low)


def test_unbounded_actions_stay_finite_and_inside():
    data = Run(lambda: AnySpaces(BOX, UNBOUNDED)).trained(2).buffer.data
    assert data.action[:, 1].min() == 3 and np.abs(data.action).max() < 10
    assert data.reward[0] == pytest.approx(total(data.action[0]))


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (spaces.Box(0, 255, (84, 84, 3), np.uint8), "looks like an image"),
        (spaces.Dict(camera=spaces.Box(0, 1, (3, 32, 32))), r"obs\[camera\] looks like an image"),
        (spaces.Text(5), "cannot model"),
        (spaces.Discrete(10**6), "1,000,000 network inputs"),
    ],
)
def test_refuses_what_it_cannot_model(space, message):
    with pytest.raises(InputError, match=message):
        FlatSpace(space, "obs")
