"""Step tests in the models: what each action does to each reading, and how well that is known."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.data.buffer import ReplayBuffer
from rllib_mbmpo.data.columns import Columns
from rllib_mbmpo.data.episodes import as_float
from rllib_mbmpo.model.ensemble import Ensemble
from rllib_mbmpo.model.forecasting import STEPS_AHEAD, evenly
from rllib_mbmpo.model.prior import DRAWS
from rllib_mbmpo.model.regression import MAX_ROWS
from rllib_mbmpo.model.rollout import open_loop, rollout

STEP_SHARE = 0.05  # A test step's size, as a share of the action's range.
IDENTIFIED = 0.2  # The most uncertainty of an action whose effect counts as known.


class StepTests(NamedTuple):
    """The models' step responses: the effect of moving one of A actions and holding it there.

    Attributes:
        moves: The size of each step, [A]. A category goes to its next class.
        mean: The response of each of R readings, [A, H, R].
        std: How far the members, and the draws of their linear prior, differ on that; [A, H, R].
        uncertainty: `std` over the strongest action's response, in stds of the readings, [A].
            It is at least 1 for a category with a class that was never tried.
    """

    moves: Tensor
    mean: Tensor
    std: Tensor
    uncertainty: Tensor

    @property
    def delays(self) -> Tensor:
        """The steps that pass before each reading clearly responds, [A, R]; -1 if it never does."""
        size = self.mean.abs()
        is_clear = (size > 3 * self.std) & (size > 0.01 * size.amax(1, keepdim=True))
        return torch.where(is_clear.any(1), is_clear.int().argmax(1), -1)

    @property
    def first_delays(self) -> list[int | None]:
        """Each action's shortest dead time to any reading; None if none responds."""
        return [int(each[each >= 0].min()) if each.ge(0).any() else None for each in self.delays]


def typical_row(buffer: ReplayBuffer, first_row: int = 0) -> np.ndarray:
    """Returns the row, [1], whose observation and action lie nearest to the mean."""
    rows = evenly(buffer.sound(np.arange(first_row, len(buffer))), MAX_ROWS)
    steps = np.hstack([buffer.data.obs[rows], buffer.data.action[rows]])
    distances = np.square((steps - steps.mean(0)) / (steps.std(0) + 1e-12)).sum(1)
    return rows[[distances.argmin()]]


@torch.no_grad()
def step_tests(
    ensemble: Ensemble, buffer: ReplayBuffer, first_row: int = 0, length: int | None = None
) -> StepTests:
    """Steps each action from the `typical_row`, by no more than its std in the data.

    By default the test lasts five times the models' history. On an unstable plant a longer one would
    show only that the members part ways.
    """
    length = length or min(5 * ensemble.window.length, 2 * STEPS_AHEAD[-1])
    window, device, row = ensemble.window, ensemble.weights.device, typical_row(buffer, first_row)
    level, sizes = buffer.data.action[row], []
    for column, now, std in zip(window.action, level[0], buffer.data.action.std(0), strict=True):
        size = min(STEP_SHARE * (column.high - column.low), std or 1.0)
        size = max(1, round(size)) if column.classes or column.integer else size
        sizes.append(size if now + size <= column.high else -size)
    moves, start = as_float(np.array(sizes)).to(device), buffer.states(row, window).to(device)
    held = as_float(level).to(device)
    plans = torch.cat([held, held + moves.diag()]).repeat_interleave(DRAWS, 0)
    start = window.with_code(window.start(window.latest(start), held), window.code(start))
    # There is no noise but that which picks each of the prior's draws in turn.
    noise = 0 * ensemble.noise((ensemble.size, len(plans), length), torch.Generator())
    picks = (torch.arange(len(plans)) % DRAWS + 0.5) / DRAWS
    noise[..., -1:] = picks.logit()[:, None, None]
    act = open_loop(plans[:, None].expand(-1, length, -1))
    walk = rollout(ensemble, start.expand(len(plans), -1), act, length, noise)
    reached = walk.next_obs.unflatten(1, (-1, DRAWS)).transpose(0, 1).flatten(1, 2)
    responses = ensemble.difference(reached[1:], reached[:1])[..., window.readings].nan_to_num()
    low, mean, high = responses.quantile(moves.new_tensor([0.16, 0.5, 0.84]), dim=1)
    std, units = (high - low) / 2, ensemble.obs_stds()[window.readings]
    spread, size = ((x / units).flatten(1).norm(dim=1) for x in (std, mean))
    is_untried = [bool(each) for each in untried_classes(window.action, buffer.data.action)]
    uncertainty = (spread / (size.max() + 1e-12)).maximum(moves.new_tensor(is_untried))
    return StepTests(moves, mean, std, uncertainty)


def untried_classes(columns: Columns, actions: np.ndarray) -> list[list[int]]:
    """Lists, for each entry of the action, the classes that `actions` [N, A] never hold."""
    return [
        np.setdiff1d(np.arange(column.classes) + int(column.low), taken).tolist()
        for column, taken in zip(columns, actions.T, strict=True)
    ]


def unidentified(uncertainty: Iterable[float]) -> list[int]:
    """Returns the entries of the action whose effect the data does not show."""
    return [index for index, value in enumerate(uncertainty) if value > IDENTIFIED]
