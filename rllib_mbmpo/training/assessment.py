"""The models' honest errors: on each new batch of real steps, before they are fitted to it."""

from __future__ import annotations

from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.dynamics import scoring
from rllib_mbmpo.dynamics.fitting import FitReport, gather, member_errors
from rllib_mbmpo.dynamics.model import LearnedModel
from rllib_mbmpo.training.agent import Agent


@dataclass(frozen=True)
class Assessment:
    """What an iteration reports of its models.

    Attributes:
        card: The errors of each entry.
        member_errors: Each member's mean square error on the standardised change.
    """

    card: scoring.Scorecard
    member_errors: list[float]


class Assessor:
    """Create it before a fit, let it `score` at any time, and ask for the assessment afterwards."""

    def __init__(self, agent: Agent, has_drifted: bool) -> None:
        buffer, counters = agent.buffer, agent.counters
        self._agent, self._has_drifted = agent, has_drifted
        self._new: tuple[scoring.Scorecard, Tensor] | None = None
        first = max(counters.fitted_rows, len(buffer) - counters.unfitted_steps)
        self._rows = np.arange(first, len(buffer))
        is_due = counters.fits and len(self._rows)
        self._former = LearnedModel(deepcopy(agent.ensemble)) if is_due else None

    def score(self) -> None:
        """Scores the steps that had come since the last fit, and recalibrates the bands on them."""
        agent, model, rows = self._agent, self._former, self._rows
        if model is None or self._new:
            return
        buffer, usual = agent.buffer, agent.calibration.misses.clone()
        card = scoring.score_new_steps(
            model, buffer, rows, agent.calibration, agent.settings.dynamics
        )
        if self._has_drifted:  # Those misses are of a plant that the next fit no longer describes.
            agent.calibration.misses.copy_(usual)
        examples = gather(buffer, scoring.evenly(rows, scoring.MAX_ROWS), model.ensemble)
        errors = member_errors(model.ensemble, examples)
        self._new = card, errors * _variances(model)

    def assessment(self, report: FitReport) -> Assessment:
        """Where there were no new steps, or no model yet, the fit's held-out steps stand in."""
        agent, model = self._agent, LearnedModel(self._agent.ensemble)
        if self._new:
            card, errors = self._new
            standardised = agent.ensemble.observation_part(errors / _variances(model))
            return Assessment(card, standardised.mean(1).tolist())
        rows = scoring.held_out_rows(agent.buffer, agent.settings.dynamics)
        misses = scoring.known_misses(model, agent.buffer, agent.calibration, rows)
        rows = rows if len(rows) else np.arange(len(agent.buffer))
        card = scoring.scorecard(model, agent.buffer, rows, misses, are_new=False)
        return Assessment(card, report.member_errors)


def _variances(model: LearnedModel) -> Tensor:
    """Returns what standardises each target's square error, as the `model` is scaled."""
    ensemble = model.ensemble
    spread = torch.where(ensemble.target_spread > 0, ensemble.target_spread, 1.0)
    rest = spread.new_ones(int(ensemble.obs_encoder.is_class.sum()) + 1)
    return torch.cat([spread, rest]).double().square()
