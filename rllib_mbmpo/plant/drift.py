"""Looks at real steps as they come in: for broken limits, and for a plant that has changed."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.data.buffer import Regime, ReplayBuffer
from rllib_mbmpo.data.ledger import Alarm
from rllib_mbmpo.errors import warn
from rllib_mbmpo.model.ensemble import Ensemble, Examples
from rllib_mbmpo.model.fitting import gather
from rllib_mbmpo.model.learner import ModelLearner
from rllib_mbmpo.model.scoring import evenly
from rllib_mbmpo.nets.modes import own_torch_modes
from rllib_mbmpo.plant.limits import violated

WINDOW = 25
MAX_ROWS = 5_000
BANDS = 2.0
LEAST_SHIFT = 0.1  # In standard deviations of one step's change.
# A model may be this far off, in the same unit, for each std between a step and the nearest one
# that it has learned. Such an error shows epistemic uncertainty, and not drift.
EPISTEMIC_ERROR = 0.5
# A step with any input further than this from that nearest one, in stds, is no evidence at all.
UNKNOWN = 1.0
LEAST_FRESH_ROWS, ALIKE = 100, 2.0
LEAST_FITTED_ROWS = 150
SETTLING_ROWS = 300


@torch.no_grad()
def find_drift(
    ensemble: Ensemble, buffer: ReplayBuffer, rows: np.ndarray, fitted: int
) -> tuple[int, dict[int, float]]:
    """Looks among `rows` for `WINDOW` steps whose median is far outside the band.

    The ensemble has learned the first `fitted` rows.

    Returns:
        The row at which that begins; and the median error of each such entry, in its units.
    """
    if len(rows) < WINDOW:
        return 0, {}
    steps, learned = (
        gather(buffer, x, ensemble) for x in (rows, evenly(np.arange(fitted), MAX_ROWS))
    )
    new, old = (ensemble.inputs(x.state, x.action) for x in (steps, learned))
    gaps, nearest = torch.cdist(new, old).min(1)
    is_known = (new - old[nearest]).abs().amax(1, keepdim=True) <= UNKNOWN
    is_known &= ~ensemble.is_out_of_reach(steps.state)[:, None]
    errors, band = _errors(ensemble, steps)
    # What the models make of a new set point is a guess. So the plant has changed only if they also
    # miss with the nearest one that they know, and if they know of more than one.
    before, seen = ensemble.window.latest(learned.state), ensemble.window.latest(steps.state)
    is_held = (learned.next_obs == before).float().mean(0) > 0.5
    if is_held.any():
        shift = (before[nearest] - seen) * is_held
        is_known &= ((shift == 0) | (before != before[0]).any(0)).all(1, keepdim=True)
        state = steps.state + ensemble.window.offset(shift)
        others, _ = _errors(ensemble, steps._replace(state=state, next_obs=steps.next_obs + shift))
        errors = torch.where(others.abs() < errors.abs(), others, errors)
    excused = (LEAST_SHIFT + EPISTEMIC_ERROR * gaps[:, None]) * ensemble.change_stds()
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


@torch.no_grad()
def clear_alarm(learner: ModelLearner) -> None:
    """Lets the steps before an alarm count in full, once they are predicted as well as the later ones.

    Then the alarm was false, or the change has passed.
    """
    ensemble, buffer, row = learner.ensemble, learner.buffer, learner.fit_state.stale_rows
    if not row or len(buffer) - row < LEAST_FRESH_ROWS:
        return
    parts = (evenly(rows, MAX_ROWS) for rows in (np.arange(row), np.arange(row, len(buffer))))
    old, new = (
        _errors(ensemble, gather(buffer, rows, ensemble))[0].abs().median(0)[0] for rows in parts
    )
    if (old <= ALIKE * new + LEAST_SHIFT * ensemble.change_stds() + 1e-12).all():
        learner.fit_state.stale_rows = 0


def take_alarms(learner: ModelLearner) -> list[int]:
    """Lets the next fit favour the steps since any new alarm. Returns the entries that have drifted."""
    monitor, state = learner.ledger.monitor, learner.fit_state
    new, state.alarms_seen = monitor.alarms[state.alarms_seen :], len(monitor.alarms)
    if new:
        state.stale_rows = monitor.drift_row
    return sorted({entry for alarm in new for entry in alarm.entries})


@own_torch_modes()
def watch(learner: ModelLearner, is_logged: bool = False) -> None:
    """Takes in the rows since the last call, which a log brought if `is_logged`."""
    monitor, rows = learner.ledger.monitor, learner.ledger.dataset.rows
    if learner.settings.is_fleet:
        known = monitor.latest_regimes
        monitor.regimes += [Regime(name, 0) for name in rows.unit_names if name not in known]
    first, monitor.watched_rows = monitor.watched_rows, rows.size
    if first == rows.size:
        return
    if is_logged:
        monitor.note_share(first, None)
    elif learner.window.limited:
        monitor.violations += int(violated(learner.window.obs, rows.steps.next_obs[first:]).sum())
    fitted = learner.fit_state.fitted_rows
    if fitted < LEAST_FITTED_ROWS or not learner.ensemble.usual_errors.any():
        return
    if learner.settings.is_fleet:
        _watch_units(learner, first)
    elif not monitor.alarms or first >= monitor.drift_row + SETTLING_ROWS:
        start = max(fitted, first - WINDOW + 1, rows.size - MAX_ROWS)
        _alarm(learner, np.arange(start, rows.size), "the plant")


def _watch_units(learner: ModelLearner, first: int) -> None:
    """Begins a new regime for each unit that has changed. Its earlier steps keep their code."""
    buffer, fitted = learner.buffer, learner.fit_state.fitted_rows
    for index in np.unique(buffer.regimes_of(np.arange(first, len(buffer)))):
        name, since = buffer.regimes[index]
        rows = buffer.rows_of(name)
        start, unfitted, unwatched = np.searchsorted(rows, [since, fitted, first])
        if unfitted - start >= LEAST_FITTED_ROWS:
            rows = rows[max(unfitted, unwatched - WINDOW + 1) :][-MAX_ROWS:]
            if (row := _alarm(learner, rows, f"the unit {name!r}")) is not None:
                learner.ledger.monitor.regimes.append(Regime(name, row))


def _alarm(learner: ModelLearner, rows: np.ndarray, who: str) -> int | None:
    """Raises an alarm if `rows` show drift, and returns where that begins."""
    row, shifts = find_drift(learner.ensemble, learner.buffer, rows, learner.fit_state.fitted_rows)
    if not shifts:
        return None
    learner.ledger.monitor.alarms.append(Alarm(row, sorted(shifts)))
    listed = ", ".join(
        f"{learner.obs.names[i]} ({shift:+.3g} a step)" for i, shift in shifts.items()
    )
    warn(
        f"Drift: since stored step {row:,}, {who} has left the models' band in {listed}. "
        "The steps from there on now count for more."
    )
    return row
