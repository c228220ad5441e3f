"""Looks at real steps as they come in: for broken limits, and for a plant that has changed."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.control.limits import violated
from rllib_mbmpo.data.buffer import Regime, ReplayBuffer
from rllib_mbmpo.data.ledger import Alarm, Ledger
from rllib_mbmpo.errors import warn
from rllib_mbmpo.model.dynamics import Dynamics
from rllib_mbmpo.model.ensemble import Ensemble, Examples
from rllib_mbmpo.model.fitting import gather
from rllib_mbmpo.model.forecasting import evenly
from rllib_mbmpo.nets.modes import own_torch_modes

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
    has_history = buffer.positions(rows) >= ensemble.window.length - 1
    is_known &= torch.from_numpy(has_history).to(new.device)[:, None]
    errors, band = _errors(ensemble, steps)
    # The models only guess at a new set point. So an error counts as drift only if it remains with
    # the nearest set point in the data, and if the data has more than one set point.
    before, seen = ensemble.window.latest(learned.state), ensemble.window.latest(steps.state)
    is_held = (learned.next_obs == before).float().mean(0) > 0.5
    if is_held.any():
        shift = (before[nearest] - seen) * is_held
        is_known &= ((shift == 0) | (before != before[0]).any(0)).all(1, keepdim=True)
        state = steps.state + ensemble.window.offset(shift)
        others, _ = _errors(ensemble, steps._replace(state=state, next_obs=steps.next_obs + shift))
        errors = torch.where(others.abs() < errors.abs(), others, errors)
    excused = (LEAST_SHIFT + EPISTEMIC_ERROR * gaps[:, None]) * ensemble.change_stds()
    is_watched = ~(ensemble.is_category | ensemble.is_exogenous | ensemble.flag_values.any(0))
    residuals = (is_known * is_watched * errors / (BANDS * band + excused + 1e-12)).cpu()
    is_out = residuals.unfold(0, WINDOW, 1).median(-1).values.abs() > 1
    if not is_out.any():
        return 0, {}
    start, entries = int(is_out.any(1).int().argmax()), is_out.any(0).nonzero()[:, 0].tolist()
    start += int(residuals[start:, entries].abs().gt(1).any(1).int().argmax())
    return int(rows[start]), {i: errors[start:, i].median().item() for i in entries}


def _errors(ensemble: Ensemble, steps: Examples) -> tuple[Tensor, Tensor]:
    """Returns the errors of the members' mean prediction, [N, O], and their usual size."""
    reached = ensemble.next_obs(ensemble.outputs_of_all(steps.state, steps.action), steps.state)
    mean = ensemble.mean_obs(reached)
    doubt = ensemble.difference(reached, mean).square().mean(0).sqrt()
    return ensemble.difference(steps.next_obs, mean), ensemble.usual_errors + 2 * doubt


@torch.no_grad()
def has_passed(ensemble: Ensemble, buffer: ReplayBuffer, row: int) -> bool:
    """Says whether the steps before an alarm at `row` are predicted as well as the later ones.

    Then the alarm was false, or the change has passed.
    """
    if not row or len(buffer) - row < LEAST_FRESH_ROWS:
        return False
    parts = (evenly(rows, MAX_ROWS) for rows in (np.arange(row), np.arange(row, len(buffer))))
    old, new = (_errors(ensemble, gather(buffer, x, ensemble))[0].abs().median(0)[0] for x in parts)
    return bool((old <= ALIKE * new + LEAST_SHIFT * ensemble.change_stds() + 1e-12).all())


@own_torch_modes()
def watch(
    ledger: Ledger, dynamics: Dynamics, names: Sequence[str], is_logged: bool = False
) -> None:
    """Checks the rows since the last call for broken limits and drift. `is_logged` rows are a log's.

    The findings go into the ledger's monitor. `names` labels the observation's entries.
    """
    monitor, rows, window = ledger.monitor, ledger.dataset.rows, dynamics.window
    if window.code_size:
        known = monitor.latest_regimes
        monitor.regimes += [Regime(name, 0) for name in rows.unit_names if name not in known]
    first, monitor.watched_rows = monitor.watched_rows, rows.size
    if first == rows.size:
        return
    if is_logged:
        monitor.note_share(first, None)
    elif window.limited:
        monitor.violations += int(violated(window.obs, rows.steps.next_obs[first:]).sum())
    fitted, buffer = dynamics.findings.fitted_rows, dynamics.view(ledger)
    if fitted < LEAST_FITTED_ROWS or not dynamics.ensemble.usual_errors.any():
        return
    watched = _unit_rows(buffer, fitted, first) if window.code_size else {}
    if not window.code_size and (not monitor.alarms or first >= monitor.drift_row + SETTLING_ROWS):
        watched[""] = np.arange(max(fitted, first - WINDOW + 1), rows.size)
    for unit, own in watched.items():
        row, shifts = find_drift(dynamics.ensemble, buffer, own[-MAX_ROWS:], fitted)
        if shifts:
            monitor.alarms.append(Alarm(row, sorted(shifts)))
            monitor.regimes += [Regime(unit, row)] if unit else []  # Earlier steps keep their code.
            who = f"the unit {unit!r}" if unit else "the plant"
            listed = ", ".join(f"{names[i]} ({shift:+.3g} a step)" for i, shift in shifts.items())
            warn(
                f"Drift: since stored step {row:,}, {who} has left the models' band in {listed}. "
                "The steps from there on now count for more."
            )


def _unit_rows(buffer: ReplayBuffer, fitted: int, first: int) -> dict[str, np.ndarray]:
    """Returns the rows to look at, of each unit that has steps from `first` on and is known well."""
    found = {}
    for index in np.unique(buffer.regimes_of(np.arange(first, len(buffer)))):
        name, since = buffer.regimes[index]
        rows = buffer.rows_of(name)
        start, unfitted, unwatched = np.searchsorted(rows, [since, fitted, first])
        if unfitted - start >= LEAST_FITTED_ROWS:
            found[name] = rows[max(unfitted, unwatched - WINDOW + 1) :]
    return found
