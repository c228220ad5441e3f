"""When the members' disagreement attracts the policy, and when it repels it."""

import numpy as np
import pytest

from rllib_mbmpo import Trainer
from tests.helpers import Run, small
from tests.toy_envs import Point


def mean_bonus(run, starts):
    paths = run.model.roll_out(starts, lambda s, _: 0 * s[..., :1], 1)
    return paths.bonus.mean().item()


def test_optimism_pays_where_poor_members_disagree_and_about_nothing_on_the_data(monkeypatch):
    monkeypatch.setattr("rllib_mbmpo.model.identification.SEARCH_GROWTH", np.inf)
    run = Run("Pendulum-v1", small(dynamics={"train_steps": 5}, optimism=1.0)).fit()
    near, unit = (
        run.buffer.states(np.arange(200), run.window).expand(3, -1, -1),
        run.model.bonus.weight,
    )
    assert abs(mean_bonus(run, near)) < 0.3 * unit < mean_bonus(run, 5 * near)
    assert Run(Point, small(dynamics={"train_steps": 300}, optimism=1.0)).fit().model.bonus is None


class Costly(Point):
    """Each step costs 1, but for those near the origin, as in a goal env."""

    def __init__(self, radius):
        super().__init__()
        self.radius = radius

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, -float(abs(obs[0]) >= self.radius), *rest


@pytest.mark.parametrize(("radius", "is_sought"), [(0.0, True), (0.3, False)])
def test_disagreement_outweighs_the_reward_only_while_no_state_is_better(radius, is_sought):
    result = Trainer(lambda: Costly(radius), **small(train_batch_size=300)).train()
    assert (result["dynamics"]["disagreement_weight"] > 1) == is_sought


def test_disagreement_repels_when_the_env_is_never_stepped(tmp_path):
    logger = Run()
    logger.collect()
    run = Run.load(logger.save(tmp_path), Point, max_real_steps=0).fit()
    starts = run.steps.job().starts
    assert mean_bonus(run, starts + 20) < 10 * mean_bonus(run, starts) <= 0
