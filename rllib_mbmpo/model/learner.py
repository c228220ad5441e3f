"""All that is known of the plant: its real steps, and the ensemble that is fitted to them."""

from __future__ import annotations

import math
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from rllib_mbmpo.config.choosing import Facts, anew
from rllib_mbmpo.config.options import resolved
from rllib_mbmpo.config.settings import Settings
from rllib_mbmpo.data.buffer import ReplayBuffer, find_clock_length
from rllib_mbmpo.data.columns import num_features
from rllib_mbmpo.data.dataset import Dataset
from rllib_mbmpo.data.entries import with_indices
from rllib_mbmpo.data.episodes import Transitions, as_float
from rllib_mbmpo.data.ledger import Ledger
from rllib_mbmpo.data.outliers import dead_entries
from rllib_mbmpo.data.seeds import Purpose, derive_seed, torch_generator
from rllib_mbmpo.data.set_points import lacks_rewards, tracking_rewards
from rllib_mbmpo.data.spaces import FlatSpace
from rllib_mbmpo.data.window import CODE_SIZE, Window
from rllib_mbmpo.errors import TrainingError, warn
from rllib_mbmpo.model.angles import find_angles, find_wraps
from rllib_mbmpo.model.bands import Calibration
from rllib_mbmpo.model.bonuses import choose_optimism, choose_shaping
from rllib_mbmpo.model.descent import Learners
from rllib_mbmpo.model.ensemble import Ensemble
from rllib_mbmpo.model.fitting import MAX_WORKING_ROWS, FitReport, fit, gather
from rllib_mbmpo.model.history import LEAST_DELAY, dead_time, history_needed, is_preferred
from rllib_mbmpo.model.learned_model import KnownFunctions, LearnedModel
from rllib_mbmpo.model.loss import model_loss
from rllib_mbmpo.model.rewards import failure_cost, reward_offset
from rllib_mbmpo.model.scoring import held_out_rows
from rllib_mbmpo.model.terminations import TerminalRewards
from rllib_mbmpo.model.units import Identifier
from rllib_mbmpo.nets.modes import own_torch_modes
from rllib_mbmpo.nets.optimisers import Snapshot, make_optimiser

MAX_FAILED_FITS = 3
CALIBRATION_ROWS = 4_000
FITS_TO_FIND_ANGLES = 6
NEW_GOAL = 0.3  # How far it differs, in its own standard deviations.
SEARCH_GROWTH = 1.4  # Of the data, between two searches for a history.
FIRST_CODE_STD, IDENTIFYING_ROWS, SETTLED_ROWS = 0.05, 200, 400


@dataclass(slots=True)
class FitState:
    """What the fits have counted, and what they have inferred about the data.

    Attributes:
        fits: How many have ended.
        attempts: How many have begun. This numbers their random streams.
        fits_undone: Those that diverged.
        fitted_rows: The stored steps at the last one.
        episode_limit: The episodes' length that it took as given.
        clock_length: The length of a time limit that the env reports as a termination, or 0.
        lacks_rewards: Whether a stored reward of 0 stands for the tracking reward.
        outliers: The rows with a dead reading.
        alarms_seen: The drift alarms that have been acted on.
        stale_rows: The first rows, if they are of a plant that has changed since.
        searched_rows: The stored steps when a history was last looked for.
        delay: The dead time that was found then.
        unlike_units: Those of a fleet that no known code describes.
        has_new_goal: Whether the policy learns from another reward than the stored one.
        is_shaped: Whether disagreement is the main part of that reward.
        reward_offset: What is subtracted from that reward.
    """

    fits: int = 0
    attempts: int = 0
    fits_undone: int = 0
    fitted_rows: int = 0
    episode_limit: int = 0
    clock_length: int = 0
    lacks_rewards: bool = False
    outliers: list[int] = field(default_factory=list)
    alarms_seen: int = 0
    stale_rows: int = 0
    searched_rows: int = 0
    delay: int | None = None
    unlike_units: list[str] = field(default_factory=list)
    has_new_goal: bool = False
    is_shaped: bool = False
    reward_offset: float = 0.0


class ModelLearner(nn.Module):
    """Holds the ensemble, and fits it to the real steps.

    Attributes:
        ledger: The real steps. It is only read here, and copies of the learner share it.
        codes: That of each of a fleet's regimes that has been fitted.
        settings: The user's, with all that they left to us settled.
        left_open: Labels the settings that we choose.
    """

    codes: Tensor

    def __init__(
        self, obs: FlatSpace, action: FlatSpace, settings: Settings, ledger: Ledger | None = None
    ) -> None:
        super().__init__()
        self.obs, self.action, self.fit_state, self.left_open = obs, action, FitState(), list[str]()
        self.ledger = ledger or Ledger(Dataset(len(obs.columns), len(action.columns)))
        self._view: tuple[tuple[object, ...], ReplayBuffer] | None = None
        self._build(resolved(with_indices(settings, obs, action)))
        self.register_buffer("codes", self.ensemble.weights.new_zeros(0, CODE_SIZE))

    @property
    def buffer(self) -> ReplayBuffer:
        """The real steps so far, with all that the fits have inferred about them."""
        state, regimes, rows = self.fit_state, self.ledger.monitor.regimes, self.ledger.dataset.rows
        inferred = (state.clock_length, state.lacks_rewards, tuple(state.outliers), tuple(regimes))
        key = (rows.size, self.window, self.codes.tolist(), *inferred)
        if self._view is None or self._view[0] != key:
            implied = partial(tracking_rewards, self.window) if state.lacks_rewards else None
            codes = self.codes.cpu().clone()
            view = ReplayBuffer(rows, tuple(regimes), codes, state.clock_length, implied)
            # A state is spoilt for as long as a dead reading is in its window.
            spoilt, _ = view.ahead(np.array(state.outliers, dtype=np.int64), self.window.length)
            self._view = key, replace(view, spoilt_rows=np.unique(spoilt))
        return self._view[1]

    @own_torch_modes()
    def _build(self, settings: Settings) -> None:
        self.settings = settings
        self.window = Window.of(self.obs.columns, self.action.columns, settings)
        self._build_networks(torch_generator(derive_seed(self.seed, Purpose.WEIGHTS)))

    def _build_networks(self, generator: torch.Generator) -> None:
        dynamics = self.settings.dynamics
        self.ensemble = Ensemble(
            self.window, dynamics, generator, self.settings.environment.dynamics_fn
        )
        self.model_optimiser = make_optimiser(
            self.ensemble.weights, self.ensemble.network, dynamics.precondition
        )
        self.calibration = Calibration(len(self.obs.columns))

    @property
    def device(self) -> torch.device:
        """Where the networks are."""
        return self.ensemble.weights.device

    @property
    def seed(self) -> int:
        """The run's seed."""
        assert self.settings.seed is not None
        return self.settings.seed

    @property
    def budget(self) -> float:
        """The real steps that may still be taken."""
        return self.ledger.budget(self.settings.max_real_steps)

    def own_length(self, horizon: int) -> int:
        """Returns how long an env that states no limit has let its episodes run, or else `horizon`."""
        return max(self.ledger.account.longest_truncated, self.fit_state.clock_length) or horizon

    @property
    def has_baseline(self) -> bool:
        """Whether there is a controller in service."""
        return self.settings.environment.baseline is not None

    def reconsider(self, horizon: int) -> None:
        """Chooses again, with the data. If that shows raw angles, the networks start afresh."""
        state, env = self.fit_state, self.settings.environment
        self._find_outliers()
        state.clock_length = state.clock_length or find_clock_length(self.buffer)
        state.lacks_rewards = lacks_rewards(
            self.window, self.buffer.stored.steps[-MAX_WORKING_ROWS:]
        )
        facts = facts_of(self.obs, self.action, horizon, len(self.buffer))
        self.settings = anew(self.settings, facts, self.left_open)
        if "angles" in self.left_open:
            obs, steps = self.obs.columns, self.buffer.recent(CALIBRATION_ROWS)
            is_early = state.fits < FITS_TO_FIND_ANGLES  # Later, only a jump justifies a new start.
            found = (
                find_angles(obs, self.action.columns, steps) if is_early else find_wraps(obs, steps)
            )
            if found.keys() - (known := env.angles or {}).keys():
                self._rebuild(
                    replace(self.settings, environment=replace(env, angles=known | found))
                )

    def _rebuild(self, settings: Settings) -> None:
        device = self.device
        self._build(settings)
        self.to(device)
        self.fit_state.fitted_rows = len(self.buffer)  # No model has predicted the new steps.

    def choose_history(self, effort: float) -> bool:
        """Follows a fit. Tries members with a longer history, or else with none; True if they won."""
        state, size = self.fit_state, len(self.buffer)
        if "history_length" not in self.left_open or size < SEARCH_GROWTH * state.searched_rows:
            return False
        state.searched_rows = size
        length = history_needed(self.ensemble, self.buffer, state.stale_rows)
        state.delay = self._dead_time()
        if length <= self.window.length:
            # Near a steady state, held-out steps may not show what a dead time does.
            if (state.delay or 0) >= LEAST_DELAY:
                return False
            length = 1
        is_new = length != self.settings.history_length and self._tries_history(length, effort)
        if is_new:
            state.delay = self._dead_time()
        return is_new

    def _dead_time(self) -> int | None:
        has_history = self.window.length > 1
        return (
            dead_time(self.window, self.buffer, self.fit_state.stale_rows) if has_history else None
        )

    def _tries_history(self, length: int, effort: float) -> bool:
        settings = replace(self.settings, history_length=length)
        rival = ModelLearner(self.obs, self.action, settings, self.ledger)
        rival.fit_state, rival.codes = deepcopy(self.fit_state), self.codes
        rival.to(self.device).fit_ensemble(effort)
        unseen = held_out_rows(self.buffer, self.settings.dynamics)
        unseen = unseen[unseen >= self.fit_state.stale_rows]
        if not is_preferred(rival.ensemble, self.ensemble, self.buffer, unseen):
            return False
        self._rebuild(rival.settings)
        self.ensemble, self.model_optimiser = rival.ensemble, rival.model_optimiser
        self.codes = rival.codes
        return True

    def code_of(self, unit: str) -> Tensor | None:
        """Returns a unit's code [K], or None if no fit has seen it."""
        index = self.ledger.monitor.latest_regimes.get(unit, len(self.codes))
        return self.codes[index] if index < len(self.codes) else None

    def _identify_new_units(self, rng: np.random.Generator) -> None:
        """Gives each unit that has none a first code: the candidate that predicts it best."""
        state, known, regimes = self.fit_state, len(self.codes), self.ledger.monitor.regimes
        codes = as_float(rng.normal(0, FIRST_CODE_STD, (len(regimes) - known, CODE_SIZE))).to(
            self.device
        )
        is_telling = known > 1 and self.ensemble.usual_errors.any()
        for index, code in enumerate(codes if is_telling else (), start=known):
            if len(rows := np.flatnonzero(self.buffer.row_regimes == index)[-IDENTIFYING_ROWS:]):
                steps = gather(self.buffer, rows, self.ensemble)
                best, is_unlike = Identifier(self.ensemble, self.codes).best_for(steps)
                code.add_(best)
                name, is_settled = regimes[index].unit, state.fitted_rows >= SETTLED_ROWS
                if is_unlike and is_settled and name not in dict(regimes[:index]):
                    state.unlike_units.append(name)
                    warn(f"The unit {name!r} is unlike the fleet, so it may need more steps.")
        self.codes = torch.cat([self.codes, codes])

    def _find_outliers(self) -> None:
        """Judges the newest rows again, and keeps what was found of the older ones."""
        state, size = self.fit_state, len(self.buffer)
        first = max(0, min(state.fitted_rows, size - MAX_WORKING_ROWS))
        rows = np.arange(first, size)
        rows = rows[np.argsort(self.buffer.first_rows(rows), kind="stable")]
        is_dead = dead_entries(self.buffer[rows], self.window.obs).any(1)
        found = rows[is_dead & ~is_dead.all()]
        state.outliers = [row for row in state.outliers if row < first] + sorted(found.tolist())

    def fit_ensemble(self, effort: float = 1.0, learners: Learners | None = None) -> FitReport:
        """Fits the ensemble to all real data. A fit that diverges is undone and tried more gently."""
        self.fit_state.attempts += 1
        rng = np.random.default_rng(derive_seed(self.seed, Purpose.FIT, self.fit_state.attempts))
        settings = self.settings.dynamics
        settings = replace(settings, train_steps=math.ceil(effort * settings.train_steps))
        if self.settings.is_fleet:
            self._identify_new_units(rng)
        for _ in range(MAX_FAILED_FITS):
            codes = self.codes.clone() if self.settings.is_fleet else None
            snapshot = Snapshot(self.ensemble, self.model_optimiser)
            report = fit(
                self.ensemble,
                self.model_optimiser,
                self.buffer,
                settings,
                rng,
                self.fit_state.stale_rows,
                learners,
                codes,
                self.settings.model_loss or model_loss,
            )
            if snapshot.still_finite() and report.train_loss < 1e4 and _finite(report):
                self.codes = self.codes if codes is None else codes
                break
            snapshot.restore()
            self.fit_state.fits_undone += 1
            warn(f"The dynamics fit diverged at lr={settings.lr:g} and was undone.")
            settings = replace(settings, lr=settings.lr / 10)
        else:
            raise TrainingError(
                f"The dynamics fit diverged {MAX_FAILED_FITS} times in a row (last loss: "
                f"{report.train_loss:g}). Lower dynamics_model['lr'], which is "
                f"{self.settings.dynamics.lr:g}, and look for extreme values in the env's data."
            )
        self.fit_state.fits += 1
        self.fit_state.fitted_rows = len(self.buffer)
        return report

    def note_goal(self, known: KnownFunctions) -> None:
        """Notes whether the user's reward differs from the stored one, which the members learn."""
        steps, self.fit_state.has_new_goal = self.buffer.data[-CALIBRATION_ROWS:], False
        if known.reward:
            wanted = known.rewards_of(steps)
            self.fit_state.has_new_goal = bool(
                (wanted - steps.reward).std() > NEW_GOAL * wanted.std()
            )

    def learned_model(self, known: KnownFunctions, report: FitReport) -> LearnedModel:
        """Returns the fitted ensemble with the rewards that a policy is to learn from."""
        rng = np.random.default_rng(derive_seed(self.seed, Purpose.DIAGNOSE, self.fit_state.fits))
        rows = rng.permutation(len(self.buffer)) if len(self.buffer) <= CALIBRATION_ROWS else None
        rows = rng.integers(len(self.buffer), size=CALIBRATION_ROWS) if rows is None else rows
        examples = gather(self.buffer, self.buffer.sound(rows), self.ensemble)
        offline = self.settings.max_real_steps == 0
        shaping = choose_shaping(self.ensemble, known, examples, report, offline)
        recent = self._recent_steps(known)
        offset = reward_offset(recent, self.fit_state.reward_offset)
        self.fit_state.is_shaped, self.fit_state.reward_offset = shaping is not None, offset
        meta = self.settings.meta.at(len(self.buffer))
        optimism = None if shaping else choose_optimism(self.ensemble, report, recent, meta)
        failure, terminal = failure_cost(recent), self.terminal_rewards()
        return LearnedModel(self.ensemble, known, shaping, offset, failure, terminal, optimism)

    def plain_model(self, known: KnownFunctions) -> LearnedModel:
        """Returns the model of the last fit, without what is added to the reward for learning."""
        failure, offset = failure_cost(self._recent_steps(known)), self.fit_state.reward_offset
        return LearnedModel(self.ensemble, known, None, offset, failure, self.terminal_rewards())

    def _recent_steps(self, known: KnownFunctions) -> Transitions:
        """A known reward may not be the one that they were stored with."""
        recent = self.buffer.recent(MAX_WORKING_ROWS)
        return replace(recent, reward=known.rewards_of(recent)) if known.reward else recent

    def terminal_rewards(self) -> TerminalRewards | None:
        """Returns what the members leave out of the last steps' rewards."""
        is_apart = self.settings.dynamics.separate_endings
        return (
            TerminalRewards.of(self.buffer.recent(MAX_WORKING_ROWS), self.device)
            if is_apart
            else None
        )


def facts_of(obs: FlatSpace, action: FlatSpace, horizon: int, steps: int = 0) -> Facts:
    """Returns what the choice of settings rests on."""
    return Facts(len(obs.columns), num_features(obs.columns), len(action.columns), horizon, steps)


def _finite(report: FitReport) -> bool:
    return math.isfinite(sum(report.member_errors) + report.disagreement)
