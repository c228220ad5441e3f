import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from rllib_mbmpo.model.filtering import GAIN
from rllib_mbmpo.model.segments import SEGMENT_STEPS, Segments

from rllib_mbmpo import Trainer, model_loss, policy_loss
from rllib_mbmpo.algorithm.objective import PolicySteps
from rllib_mbmpo.config.choosing import Architecture
from rllib_mbmpo.config.settings import DynamicsSettings, Settings
from rllib_mbmpo.data.columns import Column
from rllib_mbmpo.data.window import Window
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.model.ensemble import Ensemble, Examples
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


def test_the_gradient_of_a_segment_flows_back_through_its_estimates():
    generator = torch.Generator().manual_seed(0)
    window = Window.of((Column(), Column()), (Column(),), Settings())
    settings = replace(DynamicsSettings(), ensemble_size=1, fcnet_hiddens=(4,))
    ensemble = Ensemble(window, settings, generator, None, Architecture()).double()
    noise = torch.randn(SEGMENT_STEPS + 1, 4, generator=generator).double()
    ended = torch.zeros(SEGMENT_STEPS, dtype=torch.bool)
    steps = Examples(noise[:-1, :2], noise[:-1, 2:3], noise[:-1, 3], noise[1:, :2], ended)
    ensemble.calibrate(steps, ~ended)
    ensemble.gain.fill_(GAIN)
    places = torch.arange(SEGMENT_STEPS)[None]
    segment = Segments(steps, places, torch.ones_like(places), ensemble.gain, 0 * places[0])

    def residuals(weights):
        members = ensemble.network.unpack(weights)
        batch = segment.evaluate(ensemble, members, torch.zeros(1, 1, dtype=torch.long), None)
        prediction, target = ensemble.for_loss(batch.outputs, batch.targets, False)
        return (prediction.mean - target.value)[0, -1]

    assert torch.autograd.gradcheck(residuals, ensemble.weights)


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
