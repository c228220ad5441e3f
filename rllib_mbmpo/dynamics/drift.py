"""Notices when the plant no longer does what the models have learned."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.core.window import Window
from rllib_mbmpo.data.buffer import RealBuffer
from rllib_mbmpo.dynamics.ensemble import Ensemble, Examples
from rllib_mbmpo.dynamics.fitting import gather
from rllib_mbmpo.dynamics.scoring import evenly

WINDOW = 25
MAX_ROWS = 5_000
BANDS = 2.0
LEAST_SHIFT = 0.1  # In spreads of one step's change.
# A model may be this far off, in the same unit, for each spread between a step and the nearest one
# that it has learned. Such an error shows ignorance, and not drift.
IGNORANCE = 0.5
# A step with any input further than this from that nearest one, in spreads, is no evidence at all.
UNKNOWN = 1.0
LEAST_FRESH_ROWS, ALIKE = 100, 2.0


@torch.no_grad()
def find_drift(
    ensemble: Ensemble, buffer: RealBuffer, first: int, fitted: int
) -> tuple[int, dict[int, float]]:
    """Looks among the rows from `first` on for `WINDOW` steps whose median is far outside the band.

    The ensemble has learned the first `fitted` rows.

    Returns:
        The row at which that begins; and the median error of each such entry, in its units.
    """
    rows = np.arange(max(first, len(buffer) - MAX_ROWS), len(buffer))
    if len(rows) < WINDOW:
        return 0, {}
    steps, learned = (
        gather(buffer, x, ensemble) for x in (rows, evenly(np.arange(fitted), MAX_ROWS))
    )
    new, old = (ensemble.inputs(x.state, x.action) for x in (steps, learned))
    gaps, nearest = torch.cdist(new, old).min(1)
    is_known = (new - old[nearest]).abs().amax(1, keepdim=True) <= UNKNOWN
    errors, band = _errors(ensemble, steps)
    # What the models make of a new set point is a guess. So the plant has changed only if they also
    # miss with the nearest one that they know, and if they know of more than one.
    before, seen = ensemble.window.latest(learned.state), ensemble.window.latest(steps.state)
    is_held = (learned.next_obs == before).float().mean(0) > 0.5
    if is_held.any():
        shift = (before[nearest] - seen) * is_held
        is_known &= ((shift == 0) | (before != before[0]).any(0)).all(1, keepdim=True)
        others, _ = _errors(ensemble, _shifted(steps, shift, ensemble.window))
        errors = torch.where(others.abs() < errors.abs(), others, errors)
    excused = (LEAST_SHIFT + IGNORANCE * gaps[:, None]) * ensemble.change_spreads()
    is_watched = torch.tensor([not (c.classes or c.exogenous) for c in ensemble.window.obs])
    is_watched &= ~ensemble.flag_values.any(0).cpu()
    misses = (is_known * errors / (BANDS * band + excused + 1e-12)).cpu() * is_watched
    is_out = misses.unfold(0, WINDOW, 1).median(-1).values.abs() > 1
    if not is_out.any():
        return 0, {}
    start, entries = int(is_out.any(1).int().argmax()), is_out.any(0).nonzero()[:, 0].tolist()
    start += int(misses[start:, entries].abs().gt(1).any(1).int().argmax())
    return int(rows[start]), {i: errors[start:, i].median().item() for i in entries}


def _errors(ensemble: Ensemble, steps: Examples) -> tuple[Tensor, Tensor]:
    """Returns those of the members' mean, [N, O], and how large they would usually be."""
    reached = ensemble.next_obs(ensemble.outputs_of_all(steps.state, steps.action), steps.state)
    mean = ensemble.mean_obs(reached)
    doubt = ensemble.difference(reached, mean).square().mean(0).sqrt()
    return ensemble.difference(steps.next_obs, mean), ensemble.usual_errors + 2 * doubt


def _shifted(steps: Examples, shift: Tensor, window: Window) -> Examples:
    """Adds `shift` [N, O] to every observation of `steps`."""
    state, width = steps.state.clone(), len(window.obs)
    for start in (0, *range(width, len(window.plant_columns), len(window.frame))):
        state[:, start : start + width] += shift
    return steps._replace(state=state, next_obs=steps.next_obs + shift)


@torch.no_grad()
def fits_alike(ensemble: Ensemble, buffer: RealBuffer, row: int) -> bool:
    """Says whether the steps before `row` are predicted about as well as those from there on.

    Then an alarm there was false, or the change has passed, and the earlier steps may count in full.
    """
    if len(buffer) - row < LEAST_FRESH_ROWS:
        return False
    parts = (evenly(rows, MAX_ROWS) for rows in (np.arange(row), np.arange(row, len(buffer))))
    old, new = (
        _errors(ensemble, gather(buffer, rows, ensemble))[0].abs().median(0)[0] for rows in parts
    )
    return bool((old <= ALIKE * new + LEAST_SHIFT * ensemble.change_spreads() + 1e-12).all())
