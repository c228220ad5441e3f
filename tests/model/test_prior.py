import pytest
import torch

from rllib_mbmpo.model.prior import DRAWS, LinearPrior, inputs_that_matter

INPUTS = torch.randn(400, 2, generator=torch.Generator().manual_seed(0))


def fitted(changes):
    prior = LinearPrior(2, 1)
    prior.fit(INPUTS, changes, slice(None), has_past=True)
    return prior


def test_the_network_counts_within_the_data_and_the_line_alone_beyond_it():
    prior = fitted(2 * INPUTS[:, :1])
    inputs = torch.tensor([[0.5, 0.0], [9.0, 0.0]])
    added = prior(torch.ones(2, 1), inputs)[:, 0] - 2 * inputs[:, 0]
    assert added.tolist() == pytest.approx([prior.scale.item(), 0.0], abs=2e-3)


def test_the_draws_differ_where_two_inputs_have_only_moved_together():
    together, prior = INPUTS[:, :1] + 0.01 * INPUTS, LinearPrior(2, 1)
    noise = 0.1 * torch.randn(400, 1, generator=torch.Generator().manual_seed(1))
    prior.fit(together, INPUTS[:, :1] + noise, slice(None), has_past=True)
    along, across = (
        prior(torch.zeros(DRAWS, 1), torch.tensor([at] * DRAWS), torch.arange(DRAWS)).std()
        for at in ([1.0, 1.0], [1.0, -1.0])
    )
    assert along < 0.01 and across > 10 * along


@pytest.mark.parametrize(
    ("curve", "has_past", "is_damped"), [(1.0, True, True), (0.0, True, False), (1.0, False, False)]
)
def test_only_a_curved_plant_with_a_history_is_kept_from_extrapolating(curve, has_past, is_damped):
    now, speed = INPUTS.T
    inputs, prior = torch.stack([now, now - 0.1 * speed], dim=1), LinearPrior(2, 1)
    prior.fit(inputs, (0.1 * speed + 0.1 * curve * now**2)[:, None], slice(None), has_past)
    kept_speed = -prior.weights[1, 0]
    assert kept_speed < 0.5 if is_damped else kept_speed > 0.8


@pytest.mark.parametrize(("effect", "seen"), [(0.0, [1, 0]), (1.0, [1, 1])])
def test_a_set_point_is_an_input_only_if_it_moves_the_plant(effect, seen):
    changes = INPUTS @ torch.tensor([[1.0], [effect]])
    assert inputs_that_matter(INPUTS, changes, torch.tensor([1.0, 0.0])).tolist() == seen
