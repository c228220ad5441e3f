"""`load_policy(plan=True)`."""

import numpy as np
import pytest

from rllib_mbmpo import load_policy
from rllib_mbmpo.errors import InputError
from tests.helpers import Run, small
from tests.toy_envs import Lag, errors_of

pytestmark = pytest.mark.filterwarnings("ignore::rllib_mbmpo.errors.MBMPOWarning")
# The models are good, and the policy has hardly begun.
SETTINGS = small(train_batch_size=400, dynamics={"train_steps": 300}, num_maml_steps=1, lr=1e-5)
LIMIT = 0.5


def distance(obs, action, next_obs):
    return -np.abs(next_obs[:, 0] - next_obs[:, 1])


def height(obs, action, next_obs):
    return next_obs[:, 0]


def levels_of(policy, target):
    env = Lag()
    env.reset(seed=0)
    env.level, env.target, levels = 0.0, target, [0.0]
    for _ in range(20):
        levels.append(env.step(policy([levels[-1], target]))[0][0])
    return np.array(levels)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return Run(Lag, SETTINGS, reward_fn=distance).trained().saved(tmp_path_factory.mktemp("lag"))


@pytest.mark.parametrize("given", [{}, {"reward_fn": distance}, {"fallback": [0.0]}])
def test_a_plan_makes_up_for_a_poor_policy(saved, given):
    plain, planned = load_policy(saved), load_policy(saved, plan=True, **given)
    assert errors_of(planned, Lag(), 20).mean() < errors_of(plain, Lag(), 20).mean() / 3


def test_a_plan_keeps_a_limit_and_the_largest_move(tmp_path):
    run = Run(Lag, SETTINGS, limits={0: (None, LIMIT)}, max_action_change=0.5)
    policy = load_policy(run.trained().saved(tmp_path), plan=True)
    assert LIMIT / 2 < levels_of(policy, target=0.9).max() < LIMIT
    actions = [policy([0.0, target])[0] for target in (-0.9, -0.9, 0.4, 0.4, -0.9)]
    assert 0.1 < np.abs(np.diff(actions)).max() <= 0.5


def test_after_a_new_goal_no_plan_serves_the_old_one(saved, tmp_path):
    run = Run.load(saved, env=Lag, reward_fn=height, journal=False)
    run.learn()
    with pytest.raises(InputError, match=r"differs from the stored rewards.*reward_fn=\.\.\."):
        load_policy(run.saved(tmp_path), plan=True)
    assert levels_of(load_policy(tmp_path, plan=True, reward_fn=height), target=-0.5)[-1] > 1


def test_a_reward_without_a_plan_is_refused(saved):
    with pytest.raises(InputError, match="only to plan"):
        load_policy(saved, reward_fn=distance)
