"""Fits the ensemble to the real steps, and changes its shapes where those steps call for it."""

from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from rllib_mbmpo.config.choosing import Architecture, Shapes
from rllib_mbmpo.config.settings import Settings
from rllib_mbmpo.data.buffer import ReplayBuffer
from rllib_mbmpo.data.ledger import Ledger
from rllib_mbmpo.data.window import Window
from rllib_mbmpo.model import scoring
from rllib_mbmpo.model.angles import find_angles, find_wraps
from rllib_mbmpo.model.descent import Learners
from rllib_mbmpo.model.dynamics import Dynamics, fitted
from rllib_mbmpo.model.fitting import FitReport, calibrate
from rllib_mbmpo.model.forecasting import NEGLIGIBLE_ERROR, forecast_error, margin
from rllib_mbmpo.model.history import arx_order, shows_sensor_noise
from rllib_mbmpo.model.learned_model import LearnedModel
from rllib_mbmpo.model.regression import CLEARLY, MAX_ROWS, MIN_ROWS, MOST_INPUTS

REBUILT_EFFORT = 2.0  # Networks that start afresh have the earlier rounds to make up for.
FITS_TO_FIND_ANGLES = 6
SEARCH_GROWTH = 1.4  # The data grows by this factor between two searches for a history.
# A rival costs several fits, so after a worse one the data must grow this much more.
LOSER_WAIT = 3


@dataclass(frozen=True)
class Identified:
    """What one round has found out about the plant.

    Attributes:
        fit: The errors on held-out steps.
        card: The errors on the new steps, measured before the fit.
        drifting: The entries whose drift alarms the fit has acted on.
    """

    fit: FitReport
    card: scoring.Scorecard
    drifting: list[int]


def identify(
    old: Dynamics,
    ledger: Ledger,
    settings: Settings,
    horizon: int,
    effort: float,
    learners: Learners | None,
) -> tuple[Dynamics, Identified]:
    """Returns a newly fitted copy of `old`, and what the fit found. `effort` multiplies its steps."""
    dynamics, monitor = deepcopy(old), ledger.monitor
    found, held_out = dynamics.findings, settings.dynamics.valid_split_ratio
    drifting = sorted(
        {entry for alarm in monitor.alarms[found.alarms_seen :] for entry in alarm.entries}
    )
    found.alarms_seen, found.episode_limit = len(monitor.alarms), horizon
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
        dynamics, effort = _rebuilt(dynamics, settings, shapes), _catching_up(old, settings)
    dynamics, report = fitted(dynamics, ledger, settings, effort, learners)
    if len(buffer) >= SEARCH_GROWTH * max(found.searched_rows, MIN_ROWS):
        dynamics, report = _best_structure(dynamics, report, ledger, settings, learners)
    card = card or scoring.score_held_out(
        LearnedModel(dynamics.ensemble), dynamics.view(ledger), dynamics.calibration, held_out
    )
    return dynamics, Identified(report, card, drifting)


def _angles(dynamics: Dynamics, buffer: ReplayBuffer) -> dict[int, float]:
    """Returns the periods of angles. After the first few fits, only an entry that wraps is looked for."""
    window, steps = dynamics.window, buffer.recent(MAX_ROWS)
    if dynamics.findings.fits < FITS_TO_FIND_ANGLES:
        return find_angles(window.obs, window.action, steps)
    return find_wraps(window.obs, steps)


def _rebuilt(old: Dynamics, settings: Settings, shapes: Shapes) -> Dynamics:
    """Returns untrained members of other `shapes`, with the findings and the codes of `old`."""
    window = Window.of(old.window.obs, old.window.action, settings, shapes)
    new = Dynamics(window, settings, shapes).to(old.codes.device)
    # What the old members took for noise, other shapes may explain.
    new.findings, new.codes = replace(deepcopy(old.findings), noise=0.0), old.codes
    return new


def _catching_up(old: Dynamics, settings: Settings) -> float:
    """Returns the effort of new members' first fit. It grows with the fits that `old` has had."""
    return REBUILT_EFFORT * settings.effort * max(1, old.findings.fits / 2) ** 0.5


def linear_model(
    dynamics: Dynamics, buffer: ReplayBuffer, settings: Settings, length: int
) -> Dynamics:
    """Returns an ARX model of that `length`: members that have only their prior, fitted to `buffer`."""
    new = _rebuilt(
        dynamics, settings, replace(dynamics.shapes, history_length=length, linear_prior=True)
    )
    rows = buffer.sound(
        np.arange(max(new.findings.stale_rows, len(buffer) - MAX_ROWS), len(buffer))
    )
    calibrate(
        new.ensemble, buffer, rows[~buffer.held_out(rows, settings.dynamics.valid_split_ratio)]
    )
    assert new.ensemble.prior
    new.ensemble.prior.trust.zero_()
    return new


def _best_structure(
    dynamics: Dynamics,
    report: FitReport,
    ledger: Ledger,
    settings: Settings,
    learners: Learners | None,
) -> tuple[Dynamics, FitReport]:
    """Compares plain members with members that correct an ARX model, and keeps the better forecaster.

    The simpler of the two wins a tie. A history that pays only through the networks must win clearly,
    since a second fit may be better by luck alone. With noisy sensors it need only keep up: plain
    members would imagine that noise as kicks to the plant.
    """
    buffer, found, present = dynamics.view(ledger), dynamics.findings, dynamics.ensemble
    found.searched_rows = len(buffer)
    found.order = arx_order(dynamics.window, buffer, found.stale_rows)
    length = settings.history_length or max(found.order, dynamics.shapes.history_length)
    unseen = buffer.sound(scoring.held_out_rows(buffer, settings.dynamics.valid_split_ratio))
    unseen = buffer.with_history(unseen[unseen >= found.stale_rows], length)
    is_too_wide = not present.prior and present.encoder.width > MOST_INPUTS
    if is_too_wide or not (len(unseen) and dynamics.window.readings):
        return dynamics, report

    error = partial(forecast_error, buffer=buffer, rows=unseen)
    own, least_length = error(present), settings.history_length or 1
    plain = replace(dynamics.shapes, history_length=least_length, linear_prior=False)
    if not present.prior:
        found.is_noisy = shows_sensor_noise(present, buffer, np.arange(len(buffer))[-MAX_ROWS:])
    is_longer = length > dynamics.shapes.history_length
    if is_longer or not present.prior:
        rival, needed = linear_model(dynamics, buffer, settings, length), own / margin(len(unseen))
        linear = error(rival.ensemble)
        if own <= NEGLIGIBLE_ERROR or not linear < (2 * CLEARLY * own if is_longer else needed):
            return dynamics, report
        if found.is_noisy and is_longer and not present.prior:
            needed = own * margin(len(unseen))
        elif not linear < needed:
            needed = min(needed, own / CLEARLY)
    elif plain != dynamics.shapes and not found.is_noisy:
        rival, needed = _rebuilt(dynamics, settings, plain), own
    else:
        return dynamics, report
    rival.findings.fits -= 1  # The rival's fit replaces the one that has just ended.
    rival, its_report = fitted(rival, ledger, settings, _catching_up(rival, settings), learners)
    its_error = error(rival.ensemble, buffer=rival.view(ledger))  # With a fleet's new codes.
    if its_error < needed:
        return rival, its_report
    if its_error > own:
        found.searched_rows *= LOSER_WAIT
    return dynamics, report
