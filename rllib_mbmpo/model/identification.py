"""Fits the ensemble to the real steps, and changes its shapes where those steps call for it."""

from __future__ import annotations

from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np

from rllib_mbmpo.config.choosing import Architecture, Facts, Shapes, chosen
from rllib_mbmpo.config.settings import Settings
from rllib_mbmpo.data.buffer import ReplayBuffer
from rllib_mbmpo.data.ledger import Ledger
from rllib_mbmpo.data.window import Window
from rllib_mbmpo.model import history, scoring
from rllib_mbmpo.model.angles import find_angles, find_wraps
from rllib_mbmpo.model.descent import Learners
from rllib_mbmpo.model.dynamics import Dynamics, fitted
from rllib_mbmpo.model.fitting import FitReport
from rllib_mbmpo.model.learned_model import LearnedModel
from rllib_mbmpo.model.regression import MAX_ROWS

REBUILT_EFFORT = 2.0  # Networks that start afresh have the earlier rounds to make up for.
FITS_TO_FIND_ANGLES = 6
SEARCH_GROWTH = 1.4  # Of the data, between two searches for a history.


@dataclass(frozen=True)
class Identified:
    """What one round has found out about the plant.

    Attributes:
        fit: The errors on held-out steps.
        card: Those on the new steps, before the members were fitted to them.
        drifting: The entries whose drift alarms the fit has acted on.
    """

    fit: FitReport
    card: scoring.Scorecard
    drifting: list[int]


def identify(
    old: Dynamics,
    ledger: Ledger,
    settings: Settings,
    facts: Facts,
    effort: float,
    learners: Learners | None,
) -> tuple[Dynamics, Identified]:
    """Returns the successor of `old`, which stays as it is. `effort` multiplies the gradient steps."""
    dynamics, values = deepcopy(old), chosen(settings, old.shapes, facts)
    found = dynamics.findings
    held_out = settings.dynamics.valid_split_ratio
    monitor = ledger.monitor
    drifting = sorted(
        {entry for alarm in monitor.alarms[found.alarms_seen :] for entry in alarm.entries}
    )
    found.alarms_seen, found.episode_limit = len(monitor.alarms), facts.horizon
    found.stale_rows = monitor.drift_row if drifting else found.stale_rows
    dynamics.inspect(ledger)
    buffer, card = dynamics.view(ledger), None
    if found.fits and len(rows := np.arange(found.fitted_rows, len(buffer))):
        # After drift, those residuals are of a plant that the next fit no longer describes.
        model = LearnedModel(dynamics.ensemble)
        card = scoring.score_new_steps(
            model, buffer, rows, dynamics.calibration, held_out, not drifting
        )

    shapes = replace(old.shapes, architecture=Architecture())
    if settings.environment.angles is None:
        shapes = replace(shapes, angles=_angles(dynamics, buffer) | shapes.angles)
    if shapes != old.shapes:
        dynamics, effort = _rebuilt(dynamics, settings, shapes), REBUILT_EFFORT * settings.effort
    dynamics, report = fitted(dynamics, ledger, values, effort, learners)
    if settings.history_length is None and len(buffer) >= SEARCH_GROWTH * found.searched_rows:
        dynamics, report = _with_best_history(dynamics, report, ledger, values, learners)

    card = card or scoring.score_held_out(
        LearnedModel(dynamics.ensemble), dynamics.view(ledger), dynamics.calibration, held_out
    )
    return dynamics, Identified(report, card, drifting)


def _angles(dynamics: Dynamics, buffer: ReplayBuffer) -> dict[int, float]:
    """Later than the first fits, only an entry that jumps by a period justifies a new start."""
    window, steps = dynamics.window, buffer.recent(MAX_ROWS)
    if dynamics.findings.fits < FITS_TO_FIND_ANGLES:
        return find_angles(window.obs, window.action, steps)
    return find_wraps(window.obs, steps)


def _rebuilt(old: Dynamics, settings: Settings, shapes: Shapes) -> Dynamics:
    """Returns untrained members of other `shapes`, with the findings and the codes of `old`."""
    window = Window.of(old.window.obs, old.window.action, shapes.applied_to(settings))
    new = Dynamics(window, settings, shapes).to(old.codes.device)
    new.findings, new.codes = deepcopy(old.findings), old.codes
    return new


def _with_best_history(
    dynamics: Dynamics,
    report: FitReport,
    ledger: Ledger,
    settings: Settings,
    learners: Learners | None,
) -> tuple[Dynamics, FitReport]:
    """Tries members with a longer history, or else with none, and returns those that forecast better."""
    buffer, first = dynamics.view(ledger), dynamics.findings.stale_rows
    dynamics.findings.searched_rows = len(buffer)
    length = history.length_to_try(dynamics.ensemble, buffer, first)
    if length and length != dynamics.shapes.history_length:
        rival = _rebuilt(dynamics, settings, replace(dynamics.shapes, history_length=length))
        rival.findings.fits -= 1  # It would take the place of the fit that has just ended.
        rival, its_report = fitted(
            rival, ledger, settings, REBUILT_EFFORT * settings.effort, learners
        )
        unseen = scoring.held_out_rows(buffer, settings.dynamics.valid_split_ratio)
        if history.is_preferred(rival.ensemble, dynamics.ensemble, buffer, unseen[unseen >= first]):
            dynamics, report = rival, its_report
    window, found = dynamics.window, dynamics.findings
    found.delay = history.dead_time(window, buffer, first) if window.length > 1 else None
    return dynamics, report
