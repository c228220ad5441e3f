"""The limits that observed entries must keep, and the cost of moving an actuator."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.data.columns import Columns
from rllib_mbmpo.data.window import Window
from rllib_mbmpo.model.ensemble import Ensemble
from rllib_mbmpo.model.learned_model import LearnedModel
from rllib_mbmpo.model.rollout import Walk

ERRORS_OF_MARGIN, STDS_OF_MARGIN = 2.0, 0.05
RISK = 0.0005  # The share of imagined steps that may be near a limit.
MOST_PENALTY = 4.0  # At the limit itself it is 2.


def violated(obs: Columns, rows: np.ndarray) -> np.ndarray:
    """Says which of `rows` [..., O] break a limit."""
    low, high = np.array([column.limits for column in obs]).T
    return np.asarray(((rows < low) | (rows > high)).any(-1))


def excess(ensemble: Ensemble, obs: Tensor) -> Tensor:
    """Returns how far each limited entry of `obs` [..., O] lies beyond its nearer limit."""
    values = obs.index_select(-1, ensemble.limited)
    return torch.maximum(values - ensemble.limits[1], ensemble.limits[0] - values)


def margins(ensemble: Ensemble) -> Tensor:
    """Returns how far to keep from each limit, given the models' usual error, [L]."""
    margin = ERRORS_OF_MARGIN * ensemble.usual_errors + STDS_OF_MARGIN * ensemble.obs_stds()
    return margin.index_select(-1, ensemble.limited)


def intrusion(ensemble: Ensemble, obs: Tensor) -> Tensor:
    """Returns how far each limited entry of `obs` [..., O] lies within its margin, in its stds.

    An entry is near its limit where this is above 0.
    """
    return (excess(ensemble, obs) + margins(ensemble)) / ensemble.obs_stds()[ensemble.limited]


def comes_near(ensemble: Ensemble, first: Tensor, later: Tensor) -> Tensor:
    """Says which of the observations `later` [..., H, O] are near a limit that `first` was not near."""
    began_near = intrusion(ensemble, first).unsqueeze(-2) > 0
    return ((intrusion(ensemble, later) > 0) & ~began_near).any(-1)


def limit_penalty(ensemble: Ensemble, reached: Tensor, doubt: Tensor) -> Tensor:
    """Returns what a step costs for coming near a limit, from 0 to `MOST_PENALTY`, [...].

    The cost begins two margins before the limit. A margin covers the models' usual error, and `doubt`
    [..., O], which is by how much two members differ about `reached` [..., O].
    """
    past = excess(ensemble, reached) + 2 * doubt.index_select(-1, ensemble.limited)
    depth = (past / (2 * margins(ensemble)) + 1).relu()
    # Past the limit it still grows, so that the way back shows.
    beyond = (depth - 1).relu()
    return (2 * depth.clamp(max=1).square() + (MOST_PENALTY - 2) * beyond / (beyond + 4)).amax(-1)


def with_costs(model: LearnedModel, move_cost: float) -> LearnedModel:
    """Returns `model` with a cost on nearing a limit, and on moves."""
    if not (model.window.limited or move_cost):
        return model
    # A limit's unit is three stds of the rewards, or their size if they are all one; and any bonus.
    std, mean = (
        each[-1].item() for each in (model.ensemble.target_std, model.ensemble.target_mean)
    )
    unit = (3 * std or abs(mean) or 1.0) + (abs(model.bonus.weight) if model.bonus else 0.0)
    return replace(model, costs=partial(_costs, model.ensemble, unit, move_cost))


def _costs(
    ensemble: Ensemble, unit: float, move_cost: float, walk: Walk, others: Tensor | None
) -> Tensor:
    costs = torch.zeros_like(walk.actions[..., 0])
    if ensemble.window.limited and others is not None:
        reached = (ensemble.next_obs(x, walk.states) for x in (walk.outputs, others))
        costs = unit * limit_penalty(ensemble, walk.next_obs, ensemble.difference(*reached).abs())
    if move_cost:
        costs = costs + move_cost * move_sizes(ensemble.window, walk.states, walk.actions)
    return costs


def move_sizes(window: Window, states: Tensor, actions: Tensor) -> Tensor:
    """Sums how far `actions` [..., A] lie from the last ones in `states`; a new class counts 1."""
    remembered = window.last_action(states)
    assert remembered is not None
    last, has_acted = remembered.tensor_split([-1], dim=-1)
    moves = zip(window.action, ((actions - last).abs() * has_acted).unbind(-1), strict=True)
    return torch.stack([move.sign() if column.classes else move for column, move in moves]).sum(0)
