"""The fitted ensemble with all that the fits have inferred, and its next fit."""

import math
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from rllib_mbmpo.config.choosing import LONGEST_EPISODE, Facts, Shapes, chosen
from rllib_mbmpo.config.settings import Settings
from rllib_mbmpo.data.buffer import ReplayBuffer, find_batch_length, find_clock_length
from rllib_mbmpo.data.ledger import Ledger
from rllib_mbmpo.data.outliers import dead_entries
from rllib_mbmpo.data.seeds import Purpose, derive_seed, torch_generator
from rllib_mbmpo.data.set_points import lacks_rewards, tracking_rewards
from rllib_mbmpo.data.window import CODE_SIZE, Window
from rllib_mbmpo.errors import TrainingError, warn
from rllib_mbmpo.model.bands import Calibration
from rllib_mbmpo.model.descent import Learners
from rllib_mbmpo.model.ensemble import Ensemble
from rllib_mbmpo.model.fitting import MAX_WORKING_ROWS, FitReport, fit, gather
from rllib_mbmpo.model.loss import model_loss
from rllib_mbmpo.model.regression import MIN_ROWS
from rllib_mbmpo.model.rewards import TerminalRewards
from rllib_mbmpo.model.units import Identifier
from rllib_mbmpo.nets.optimisers import PreconditionedAdam

MAX_FAILED_FITS = 3


@dataclass(slots=True)
class Findings:
    """What the fits have counted, and what they have inferred about the data.

    Attributes:
        fits: How many fits have ended. This numbers their random streams.
        fits_undone: The fits that diverged, and were undone.
        fitted_rows: The number of stored steps at the last fit.
        divergence: That fit's `FitReport.divergence`.
        noise: Its `FitReport.noise`.
        episode_limit: The episodes' length that it took as given.
        clock_length: The length of a time limit that the env reports as a termination, or 0.
        batch_length: The length of episodes that end by a clock in the observation, or 0.
        lacks_rewards: Whether a stored reward of 0 stands for the tracking reward.
        outliers: The rows with a dead reading.
        alarms_seen: The drift alarms that have been acted on.
        stale_rows: The number of leading rows that date from before the plant's last drift.
        searched_rows: The next search for a history waits until the data has outgrown these.
        order: The length that an ARX model called for in the last search.
        is_noisy: Whether members without a history have shown sensor noise.
        delay: The longest dead time of any action.
        uncertainty: How unsure each action's step response is; see `StepTests`.
        unlike_units: The fleet's units that no known code describes.
        has_new_goal: Whether the policy learns from another reward than the stored one.
    """

    fits: int = 0
    fits_undone: int = 0
    fitted_rows: int = 0
    divergence: float = 0.0
    noise: float = 0.0
    episode_limit: int = 0
    clock_length: int = 0
    batch_length: int = 0
    lacks_rewards: bool = False
    outliers: list[int] = field(default_factory=list)
    alarms_seen: int = 0
    stale_rows: int = 0
    searched_rows: int = 0
    order: int = 1
    is_noisy: bool = False
    delay: int | None = None
    uncertainty: list[float] = field(default_factory=list)
    unlike_units: list[str] = field(default_factory=list)
    has_new_goal: bool = False


class Dynamics(nn.Module):
    """The ensemble with its optimiser, the calibration of its bands, and its findings.

    Attributes:
        codes: The code of each of a fleet's regimes that has been fitted, [R, K].
    """

    def __init__(self, window: Window, settings: Settings, shapes: Shapes) -> None:
        super().__init__()
        self.window, self.shapes, self.findings = window, shapes, Findings()
        generator = torch_generator(derive_seed(settings.seed, Purpose.WEIGHTS))
        members, physics = shapes.applied_to(settings).dynamics, settings.environment.dynamics_fn
        self.ensemble = Ensemble(window, members, generator, physics, shapes)
        self.optimiser = PreconditionedAdam(
            self.ensemble.weights, self.ensemble.network.block_shapes
        )
        self.calibration = Calibration(len(window.obs))
        self.codes: Tensor = nn.Buffer(torch.zeros(0, CODE_SIZE))

    def view(self, ledger: Ledger) -> ReplayBuffer:
        """Returns the real steps so far, with all that the fits have inferred about them."""
        found, regimes = self.findings, tuple(ledger.monitor.regimes)
        implied = partial(tracking_rewards, self.window) if found.lacks_rewards else None
        view = ReplayBuffer(
            ledger.dataset.rows,
            regimes,
            self.codes.cpu(),
            found.clock_length,
            implied,
            found.batch_length,
        )
        # A state is spoilt for as long as a dead reading is in its window.
        spoilt, _ = view.ahead(np.array(found.outliers, dtype=np.int64), self.window.length)
        return replace(view, spoilt_rows=np.unique(spoilt))

    def values(self, settings: Settings, steps: int | None = None) -> Settings:
        """Fills in the automatic `settings` for `steps` stored steps; by default, those last fitted."""
        found, widths = self.findings, (len(self.window.obs), len(self.window.action))
        horizon = found.episode_limit or LONGEST_EPISODE
        facts = Facts(*widths, horizon, steps or found.fitted_rows, found.divergence)
        return chosen(settings, self.shapes, facts)

    def inspect(self, ledger: Ledger) -> None:
        """Judges the newest rows: for dead readings, a time limit, and rewards that were left out."""
        found, buffer = self.findings, self.view(ledger)
        first = max(0, min(found.fitted_rows, len(buffer) - MAX_WORKING_ROWS))
        rows = np.arange(first, len(buffer))
        rows = rows[np.argsort(buffer.first_rows(rows), kind="stable")]
        is_dead = dead_entries(buffer[rows], self.window.obs).any(1)
        dead = sorted(rows[is_dead & ~is_dead.all()].tolist())
        found.outliers = [row for row in found.outliers if row < first] + dead
        found.batch_length = 0 if self.window.targets else find_batch_length(buffer, first)
        if not (found.clock_length or found.batch_length):
            found.clock_length = find_clock_length(buffer)
        found.lacks_rewards = lacks_rewards(self.window, buffer.stored.steps[-MAX_WORKING_ROWS:])

    def code_of(self, unit: str, ledger: Ledger) -> Tensor | None:
        """Returns a unit's code [K], or None if no fit has seen it."""
        index = ledger.monitor.latest_regimes.get(unit, len(self.codes))
        return self.codes[index] if index < len(self.codes) else None

    def terminal_rewards(self, buffer: ReplayBuffer) -> TerminalRewards | None:
        """Returns what the members leave out of the terminal steps' rewards."""
        if not self.shapes.architecture.terminal_rewards:
            return None
        return TerminalRewards.of(buffer.recent(MAX_WORKING_ROWS), self.codes.device)


def fitted(
    old: Dynamics,
    ledger: Ledger,
    settings: Settings,
    effort: float,
    learners: Learners | None = None,
) -> tuple[Dynamics, FitReport]:
    """Returns a copy of `old`, fitted to all real data. A diverged fit is retried at a lower rate."""
    rng = np.random.default_rng(derive_seed(settings.seed, Purpose.FIT, old.findings.fits))
    given = old.values(settings, len(ledger.dataset)).dynamics
    own = replace(given, train_steps=math.ceil(effort * given.train_steps))
    for failures in range(MAX_FAILED_FITS):
        new = deepcopy(old)
        if settings.is_fleet:
            _identify_new_units(new, new.view(ledger))
        found, buffer = new.findings, new.view(ledger)
        codes, loss = new.codes if settings.is_fleet else None, settings.model_loss or model_loss
        how = (found.noise, learners, codes, loss, settings.torch_compile_learner)
        report = fit(new.ensemble, new.optimiser, buffer, own, rng, found.stale_rows, *how)
        if not report.has_diverged and all(x.isfinite().all() for x in new.state_dict().values()):
            found.fits, found.fitted_rows = found.fits + 1, len(buffer)
            found.fits_undone, found.divergence = found.fits_undone + failures, report.divergence
            found.noise = report.noise
            return new, report
        warn(f"The dynamics fit diverged at lr={own.lr:g} and was undone.")
        own = replace(own, lr=own.lr / 10)
    raise TrainingError(
        f"The dynamics fit diverged {MAX_FAILED_FITS} times in a row (last loss: "
        f"{report.train_loss:g}). Lower dynamics_model['lr'], which is {given.lr:g}, "
        "and look for extreme values in the env's data."
    )


def _identify_new_units(dynamics: Dynamics, buffer: ReplayBuffer) -> None:
    """Gives each unit that has none a first code: the candidate that predicts its steps best."""
    ensemble, known, regimes = dynamics.ensemble, dynamics.codes, buffer.regimes
    codes = known.new_zeros(len(regimes) - len(known), CODE_SIZE)
    can_tell = len(known) > 1 and ensemble.usual_errors.any()
    for index, code in enumerate(codes if can_tell else (), start=len(known)):
        if len(rows := np.flatnonzero(buffer.row_regimes == index)[-2 * MIN_ROWS :]):
            best, is_unlike = Identifier(ensemble, known).best_for(gather(buffer, rows, ensemble))
            code.copy_(best)
            name = regimes[index].unit
            is_settled = dynamics.findings.fitted_rows >= 4 * MIN_ROWS
            if is_unlike and is_settled and name not in dict(regimes[:index]):
                dynamics.findings.unlike_units.append(name)
                warn(f"The unit {name!r} is unlike the fleet, so it may need more steps.")
    dynamics.codes = torch.cat([known, codes])
