import pytest
import torch
from torch.nn import functional as F

from rllib_mbmpo.core.columns import Column
from rllib_mbmpo.core.settings import DynamicsSettings, Settings
from rllib_mbmpo.core.window import Window
from rllib_mbmpo.dynamics import losses
from rllib_mbmpo.dynamics.ensemble import ERROR_OFFSET, Ensemble, Examples


@pytest.mark.parametrize("with_ends", [False, True])
def test_the_slopes_are_the_gradient_of_the_loss_and_of_the_errors_likelihood(with_ends):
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

    size = F.softplus(outputs[:, -3:-1] - ERROR_OFFSET) + losses.LEAST_ERROR
    miss = (outputs - F.pad(targets, (0, 2)))[:, :2].abs().minimum(losses.MOST_SURPRISE * size)
    likelihood = losses.ERROR_LOSS_WEIGHT * (miss.detach() / size + size.log()).sum()
    (losses.losses(ensemble, outputs, targets, with_ends).sum() + likelihood).backward()
    found = losses.slopes(ensemble, outputs.detach(), targets, with_ends)
    torch.testing.assert_close(found, outputs.grad)
