"""The limits that observed entries must keep, and the cost of moving an actuator."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.core.columns import Columns
from rllib_mbmpo.core.window import Window
from rllib_mbmpo.dynamics.ensemble import Ensemble

ERRORS_OF_MARGIN, SPREADS_OF_MARGIN = 2.0, 0.05
MOST_PENALTY = 4.0  # At the limit itself it is 2.


def violated(obs: Columns, rows: np.ndarray) -> np.ndarray:
    """Says which of `rows` [..., O] break a limit."""
    low, high = np.array([column.limits for column in obs]).T
    return np.asarray(((rows < low) | (rows > high)).any(-1))


def excess(ensemble: Ensemble, obs: Tensor) -> Tensor:
    """Returns how far each limited entry of `obs` [..., O] lies beyond its nearer limit."""
    values = obs.index_select(-1, ensemble.limited)
    return torch.maximum(values - ensemble.limits[1], ensemble.limits[0] - values)


def limit_penalty(ensemble: Ensemble, reached: Tensor, doubt: Tensor) -> Tensor:
    """Returns what a step costs for coming near a limit, from 0 to `MOST_PENALTY`, [...].

    It grows from two margins before the limit. A margin covers the models' usual error, and `doubt`
    [..., O], which is by how much two members differ about `reached` [..., O].
    """
    margin = ERRORS_OF_MARGIN * ensemble.usual_errors + SPREADS_OF_MARGIN * ensemble.obs_spreads()
    margin = margin.index_select(-1, ensemble.limited)
    past = excess(ensemble, reached) + 2 * doubt.index_select(-1, ensemble.limited)
    depth = (past / (2 * margin) + 1).relu()
    # Past the limit it still grows, so that the way back shows.
    beyond = (depth - 1).relu()
    return (2 * depth.clamp(max=1).square() + (MOST_PENALTY - 2) * beyond / (beyond + 4)).amax(-1)


def about_to_cross(ensemble: Ensemble, state: Tensor, action: Tensor) -> Tensor:
    """Says for each entry, [N, O], whether any member nears its limit to within its usual error."""
    reached = ensemble.next_obs(ensemble.outputs_of_all(state, action), state)
    is_near = excess(ensemble, reached).amax(0) > -ensemble.usual_errors[ensemble.limited]
    places = torch.eye(reached.shape[-1], device=reached.device, dtype=reached.dtype)[
        ensemble.limited
    ]
    return is_near.float() @ places > 0


def move_sizes(window: Window, states: Tensor, actions: Tensor) -> Tensor:
    """Sums how far `actions` [..., A] lie from the last ones in `states`; a new class counts 1."""
    remembered = window.last_action(states)
    assert remembered is not None
    last, has_acted = remembered.tensor_split([-1], dim=-1)
    is_category = torch.tensor([bool(c.classes) for c in window.action], device=actions.device)
    moves = (actions - last).abs()
    return (torch.where(is_category, moves.sign(), moves) * has_acted).sum(-1)
