"""When disagreement takes the place of a reward."""

import torch

from rllib_mbmpo.model.learned_model import KnownFunctions
from tests.helpers import Run, small
from tests.toy_envs import Lag


def test_a_reward_that_the_members_predict_far_too_small_can_be_climbed():
    run = Run(Lag, small(train_batch_size=200)).fit()
    ensemble = run.agent.ensemble
    with torch.no_grad():
        ensemble.members()[-1][0][..., ensemble.num_quantities] *= 1e-3
    assert run.agent.learned_model(KnownFunctions(), run.report).shaping is None
