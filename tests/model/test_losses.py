import math

import numpy as np
import pytest
import torch

from rllib_mbmpo import Trainer, model_loss, policy_loss
from rllib_mbmpo.algorithm.objective import PolicySteps
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.model.loss import Prediction, Target
from tests.helpers import arrays_of, small
from tests.toy_envs import Point


def test_the_model_loss_of_one_step_and_that_its_scale_does_not_move_its_mean():
    mean = torch.tensor([1.0, 0.05], requires_grad=True)
    prediction = Prediction(
        mean, torch.tensor([0.49]), torch.tensor([0.25, 0.75]).log(), torch.zeros(1)
    )
    loss = model_loss(prediction, Target(torch.zeros(2), torch.tensor([1.0, 0.0]), torch.ones(1)))
    huber, laplace = 0.95 + 0.0125, 0.1 * (1 / 0.5 + math.log(0.5))
    assert loss.item() == pytest.approx(huber + laplace + math.log(4) + math.log(2))
    assert torch.autograd.grad(loss, mean)[0].tolist() == pytest.approx([1.0, 0.5])


def test_the_policy_loss_clips_only_what_would_gain():
    ratio, advantages = torch.tensor([[2.0, 2.0, 0.5, 0.5]]), torch.tensor([[1.0, -1.0, 1.0, -1.0]])
    assert policy_loss(PolicySteps(ratio, advantages, 0.25)).tolist() == [[-1.25, 2.0, -0.5, 0.75]]


def weights_after_training(**settings):
    with Trainer(Point, **small(journal=False, **settings)) as trainer:
        trainer.train()
        arrays = arrays_of(trainer)
    return {
        "ensemble": arrays["state/dynamics.ensemble.weights"],
        "policy": arrays["state/agent.policy.weights"],
    }


def test_each_loss_is_what_training_minimises():
    usual = weights_after_training()
    same = weights_after_training(policy_loss=policy_loss, model_loss=model_loss)
    contrary = weights_after_training(policy_loss=lambda steps: -policy_loss(steps))
    squared = weights_after_training(
        model_loss=lambda prediction, target: (prediction.mean - target.value).square().sum(-1)
    )
    np.testing.assert_equal(same, usual)
    np.testing.assert_equal(contrary["ensemble"], usual["ensemble"])
    assert np.abs(contrary["policy"] - usual["policy"]).max() > 1e-2
    assert np.abs(squared["ensemble"] - usual["ensemble"]).max() > 1e-2


@pytest.mark.parametrize(
    ("name", "ours"), [("policy_loss", policy_loss), ("model_loss", model_loss)]
)
def test_a_loss_that_is_no_value_per_step_is_refused_and_a_missing_one_is_named(
    name, ours, tmp_path
):
    with pytest.raises(InputError, match=f"{name} must return .* one loss per step"):
        weights_after_training(**{name: lambda *batch: ours(*batch).mean()})
    Trainer(Point, **small(**{name: ours})).save(tmp_path)
    with pytest.raises(InputError, match=f"{name}=..."):
        Trainer.load(tmp_path, Point).train()
