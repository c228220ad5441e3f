"""Notices when the plant no longer does what the models have learned."""

from __future__ import annotations

import numpy as np
import torch

from rllib_mbmpo.data.buffer import RealBuffer
from rllib_mbmpo.dynamics.ensemble import Ensemble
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
    steps = gather(buffer, rows, ensemble)
    reached = ensemble.next_obs(ensemble.outputs_of_all(steps.state, steps.action), steps.state)
    errors = ensemble.difference(steps.next_obs, reached.mean(0))
    band = ensemble.usual_errors + 2 * reached.std(0, correction=0)
    learned = gather(buffer, evenly(np.arange(fitted), MAX_ROWS), ensemble)
    new, old = (ensemble.inputs(x.state, x.action) for x in (steps, learned))
    gaps, nearest = torch.cdist(new, old).min(1)
    is_known = (new - old[nearest]).abs().amax(1, keepdim=True) <= UNKNOWN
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
