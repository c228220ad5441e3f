"""The models' honest errors: on each new batch of real steps, before they are fitted to it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.model import scoring
from rllib_mbmpo.model.fitting import FitReport, gather, member_errors
from rllib_mbmpo.model.learned_model import LearnedModel
from rllib_mbmpo.model.learner import ModelLearner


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
    """Scores the new steps when it is created, before a fit. Ask for the assessment afterwards."""

    def __init__(self, learner: ModelLearner, has_drifted: bool) -> None:
        buffer, state = learner.buffer, learner.fit_state
        self._agent = learner
        self._new: tuple[scoring.Scorecard, Tensor] | None = None
        rows, model = np.arange(state.fitted_rows, len(buffer)), LearnedModel(learner.ensemble)
        if not (state.fits and len(rows)):
            return
        usual = learner.calibration.misses.clone()
        card = scoring.score_new_steps(
            model, buffer, rows, learner.calibration, learner.settings.dynamics
        )
        if has_drifted:  # Those misses are of a plant that the next fit no longer describes.
            learner.calibration.misses.copy_(usual)
        examples = gather(buffer, scoring.evenly(rows, scoring.MAX_ROWS), model.ensemble)
        errors = member_errors(model.ensemble, examples)
        self._new = card, errors * _variances(model)

    def assessment(self, report: FitReport) -> Assessment:
        """Where there were no new steps, or no model yet, the fit's held-out steps stand in."""
        learner, model = self._agent, LearnedModel(self._agent.ensemble)
        if self._new:
            card, errors = self._new
            standardised = learner.ensemble.observation_part(errors / _variances(model))
            return Assessment(card, standardised.mean(1).tolist())
        settings = learner.settings.dynamics
        misses = scoring.known_misses(model, learner.buffer, learner.calibration, settings)
        rows = scoring.held_out_rows(learner.buffer, settings)
        rows = rows if len(rows) else np.arange(len(learner.buffer))
        card = scoring.scorecard(model, learner.buffer, rows, misses, are_new=False)
        return Assessment(card, report.member_errors)


def _variances(model: LearnedModel) -> Tensor:
    """Returns what standardises each target's square error, as the `model` is scaled."""
    ensemble = model.ensemble
    std = torch.where(ensemble.target_std > 0, ensemble.target_std, 1.0)
    rest = std.new_ones(int(ensemble.obs_encoder.is_class.sum()) + 1)
    return torch.cat([std, rest]).double().square()
