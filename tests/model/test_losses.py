import pytest
import torch
from torch.nn import functional as F

from rllib_mbmpo.config.settings import DynamicsSettings, Settings
from rllib_mbmpo.data.columns import Column
from rllib_mbmpo.data.window import Window
from rllib_mbmpo.model import descent
from rllib_mbmpo.model.ensemble import ERROR_OFFSET, Ensemble, Examples
from rllib_mbmpo.model.filtering import GAIN
from rllib_mbmpo.model.outcomes import BATCH_SIZE, Outcomes
from rllib_mbmpo.model.stretches import STRETCH_STEPS, Stretches


@pytest.mark.parametrize("with_ends", [False, True])
def test_the_gradient_is_that_of_the_loss_and_of_the_errors_likelihood(with_ends):
    obs = (Column(), Column(0, 2, classes=3), Column(), Column(0, 1, classes=2))
    generator, window = torch.Generator().manual_seed(0), Window.of(obs, (Column(),), Settings())
    ensemble = Ensemble(window, DynamicsSettings(fcnet_hiddens=(4,)), generator)
    state, next_obs = torch.randint(2, (2, 50, 4), generator=generator).float()
    targets = ensemble.targets(
        Examples(state, state[:, :1], state[:, 0], next_obs, next_obs[:, 2] > 0)
    )
    outputs = torch.randn(50, ensemble.network.sizes[-1], generator=generator)
    outputs[:10, :3] = targets[:10, :3] + 0.03  # Within the Huber loss's square part.
    outputs.requires_grad_()

    size = F.softplus(outputs[:, -3:-1] - ERROR_OFFSET) + descent.LEAST_ERROR
    miss = (outputs - F.pad(targets, (0, 2)))[:, :2].abs().minimum(descent.MOST_SURPRISE * size)
    likelihood = descent.ERROR_LOSS_WEIGHT * (miss.detach() / size + size.log()).sum()
    (descent.losses(ensemble, outputs, targets, with_ends).sum() + likelihood).backward()
    found = descent.loss_gradients(ensemble, outputs.detach(), targets, with_ends)
    torch.testing.assert_close(found, outputs.grad)


def test_the_gradient_of_a_stretch_flows_back_through_its_estimates():
    generator = torch.Generator().manual_seed(0)
    window = Window.of((Column(), Column()), (Column(),), Settings())
    settings = DynamicsSettings(ensemble_size=1, fcnet_hiddens=(4,), probabilistic=False)
    ensemble = Ensemble(window, settings, generator).double()
    noise = torch.randn(STRETCH_STEPS + 1, 4, generator=generator).double()
    ended = torch.zeros(STRETCH_STEPS, dtype=torch.bool)
    steps = Examples(noise[:-1, :2], noise[:-1, 2:3], noise[:-1, 3], noise[1:, :2], ended)
    ensemble.calibrate(steps)
    ensemble.gain.fill_(GAIN)
    places = torch.arange(STRETCH_STEPS)[None]
    counts, units = torch.ones_like(places).double(), 0 * places[0]
    stretch = Stretches(steps, places, counts, ensemble.gain, units, codes=None)

    def at(weights):
        return stretch.differentiator(ensemble, weights)(torch.zeros(1, 1, dtype=torch.long))

    gradient, _ = at(ensemble.weights)
    for nudge in 1e-6 * torch.randn(5, *gradient.shape, generator=generator).double():
        above, below = (at(ensemble.weights + sign * nudge)[1]().item() for sign in (1, -1))
        assert (above - below) / 2 == pytest.approx((gradient * nudge).sum().item(), rel=1e-4)


def test_the_reward_network_descends_a_huber_loss_and_a_cross_entropy(monkeypatch):
    generator, found = torch.Generator().manual_seed(0), []
    outcomes = Outcomes((Column(), Column()), 3, generator)
    monkeypatch.setattr(
        outcomes.optimiser, "stepper", lambda _: lambda gradient, *rest: found.append(gradient)
    )
    steps = torch.randn(50, 7, generator=generator).split([3, 2, 2], dim=1)
    rewards, ends = 2 * torch.randn(50, generator=generator), (torch.arange(50) % 3 == 0).float()
    outcomes.fit(steps, torch.stack([rewards, ends], 1), 1, torch.Generator().manual_seed(1))

    picks = torch.randint(50, (BATCH_SIZE,), generator=torch.Generator().manual_seed(1))
    reward, logit = Outcomes.forward.__wrapped__(outcomes, *steps)[picks].unbind(1)
    loss = F.huber_loss(reward, rewards[picks])
    loss += F.binary_cross_entropy_with_logits(logit, ends[picks])
    torch.testing.assert_close(found, list(torch.autograd.grad(loss, outcomes.weights)))
