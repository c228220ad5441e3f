"""The models' honest errors: on each new batch of real steps, before they are fitted to it."""

from __future__ import annotations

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
    """Create it before a fit, and ask for the assessment afterwards."""

    def __init__(self, agent: Agent, has_drifted: bool) -> None:
        """Scores the steps that have come since the last fit, and recalibrates the bands on them."""
        buffer, counters, ensemble = agent.buffer, agent.counters, agent.ensemble
        self._agent = agent
        self._new: tuple[scoring.Scorecard, Tensor] | None = None
        rows = np.arange(
            max(counters.fitted_rows, len(buffer) - counters.unfitted_steps), len(buffer)
        )
        if counters.fits and len(rows):
            model, settings = LearnedModel(ensemble), agent.settings.dynamics
            usual = agent.calibration.misses.clone()
            card = scoring.score_new_steps(model, buffer, rows, agent.calibration, settings)
            if has_drifted:  # Those misses are of a plant that the next fit no longer describes.
                agent.calibration.misses.copy_(usual)
            examples = gather(buffer, scoring.evenly(rows, scoring.MAX_ROWS), ensemble)
            self._new = card, member_errors(ensemble, examples) * self._variances()

    def _variances(self) -> Tensor:
        """Returns what standardises each target's square error, as the ensemble is scaled now."""
        ensemble = self._agent.ensemble
        spread = torch.where(ensemble.target_spread > 0, ensemble.target_spread, 1.0)
        rest = spread.new_ones(int(ensemble.obs_encoder.is_class.sum()) + 1)
        return torch.cat([spread, rest]).double().square()

    def assessment(self, report: FitReport) -> Assessment:
        """Where there were no new steps, or no model yet, the fit's held-out steps stand in."""
        agent, model = self._agent, LearnedModel(self._agent.ensemble)
        if self._new:
            card, errors = self._new
            standardised = agent.ensemble.observation_part(errors / self._variances())
            return Assessment(card, standardised.mean(1).tolist())
        rows = scoring.held_out_rows(agent.buffer, agent.settings.dynamics)
        misses = scoring.known_misses(model, agent.buffer, agent.calibration, rows)
        rows = rows if len(rows) else np.arange(len(agent.buffer))
        card = scoring.scorecard(model, agent.buffer, rows, misses, are_new=False)
        return Assessment(card, report.member_errors)
