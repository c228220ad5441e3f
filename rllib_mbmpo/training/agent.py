"""All learned state, what acts on it, and the fit of the models."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from copy import deepcopy
from dataclasses import fields, replace

import numpy as np
import torch
from torch import Tensor, nn

from rllib_mbmpo.control.baseline import Baseline, TakeoverController
from rllib_mbmpo.control.controllers import (
    Controller,
    PolicyController,
    RandomController,
    Shielded,
)
from rllib_mbmpo.core.choosing import Facts, anew, at_start, left_open
from rllib_mbmpo.core.columns import num_features
from rllib_mbmpo.core.entries import with_indices
from rllib_mbmpo.core.limits import check_memory
from rllib_mbmpo.core.options import resolved
from rllib_mbmpo.core.outliers import dead_entries
from rllib_mbmpo.core.seeding import Purpose, derive_seed, torch_generator
from rllib_mbmpo.core.settings import Settings
from rllib_mbmpo.core.spaces import FlatSpace
from rllib_mbmpo.core.torch_modes import own_torch_modes
from rllib_mbmpo.core.trajectories import as_float
from rllib_mbmpo.core.window import Window
from rllib_mbmpo.core.workers import ALONE, Workers
from rllib_mbmpo.data.buffer import RealBuffer
from rllib_mbmpo.data.clock import mend_clock_ends
from rllib_mbmpo.dynamics.angles import find_angles
from rllib_mbmpo.dynamics.bands import Calibration
from rllib_mbmpo.dynamics.drift import fits_alike
from rllib_mbmpo.dynamics.endings import Endings
from rllib_mbmpo.dynamics.ensemble import Ensemble
from rllib_mbmpo.dynamics.fitting import MAX_WORKING_ROWS, FitReport, fit, gather
from rllib_mbmpo.dynamics.model import KnownFunctions, LearnedModel
from rllib_mbmpo.dynamics.rewards import reward_after_end, reward_offset, sparsity
from rllib_mbmpo.dynamics.shaping import choose_optimism, choose_shaping
from rllib_mbmpo.errors import TrainingError, warn
from rllib_mbmpo.maml.averaging import Averaging
from rllib_mbmpo.maml.critic import Critic
from rllib_mbmpo.maml.policy import Policy
from rllib_mbmpo.maml.rescaling import rescale_inputs
from rllib_mbmpo.maml.update import MetaOptimiser
from rllib_mbmpo.nets.preconditioning import make_optimiser
from rllib_mbmpo.nets.snapshot import Snapshot
from rllib_mbmpo.training.counters import Counters

MAX_FAILED_FITS = 3
CALIBRATION_ROWS = 4_000
FITS_TO_FIND_ANGLES = 6


class Agent(nn.Module):
    """The ensemble, the real data, the policy and their optimisers.

    Attributes:
        adapted: The adapted policies' weights after the last meta-step, [T, P].
        logged_keys: Identify the logged steps that had a time.
        settings: The user's, with all that they left to us settled.
    """

    adapted: Tensor
    logged_keys: Tensor

    def __init__(self, obs: FlatSpace, action: FlatSpace, settings: Settings) -> None:
        super().__init__()
        self.obs, self.action = obs, action
        self.buffer = RealBuffer(len(obs.columns), len(action.columns))
        self.counters = Counters()
        self.register_buffer("logged_keys", torch.zeros(0, dtype=torch.int64))
        self._build(resolved(with_indices(settings, obs, action)))
        if self.has_baseline:
            self.new_baseline()  # One that cannot be copied is refused now.

    @classmethod
    def choosing(
        cls,
        obs: FlatSpace,
        action: FlatSpace,
        settings: Settings,
        given: Collection[str],
        horizon: int,
    ) -> Agent:
        """Builds a new run's agent, and chooses the settings that are not `given`."""
        agent = cls(obs, action, at_start(settings, _facts(obs, action, horizon), given))
        agent.counters.left_open = left_open(settings, given)
        return agent

    @own_torch_modes()
    def _build(self, settings: Settings) -> None:
        obs, action, self.settings = self.obs, self.action, settings
        check_memory(obs.columns, action.columns, settings)
        network, dynamics = settings.network, settings.dynamics
        self.window = Window.of(obs.columns, action.columns, settings)
        generator = torch_generator(derive_seed(self.seed, Purpose.WEIGHTS))
        self.policy = Policy(self.window, network, generator)
        self.critic = Critic(self.policy.encoder.width, network, generator)
        self.ensemble = Ensemble(self.window, dynamics, generator)
        self.model_optimiser = make_optimiser(
            self.ensemble.weights, self.ensemble.network, dynamics.precondition
        )
        self.calibration = Calibration(len(obs.columns))
        self.meta_optimiser = MetaOptimiser(self.policy, self.critic)
        self.averaging = Averaging(self.policy)
        self.register_buffer("adapted", self.policy.weights.detach().repeat(settings.task_count, 1))

    @own_torch_modes()
    def copy(self) -> Agent:
        """Returns what learning changes, as it is now. The real steps are shared."""
        shared = (self.buffer, self.settings, self.obs, self.action, self.window)
        return deepcopy(self, {id(part): part for part in shared})

    def revert_to(self, earlier: Agent) -> None:
        """Undoes the learning since `earlier` was copied. The faults that it met stay counted."""
        counters = self.counters
        for field in fields(counters):
            if field.name not in ("fits_undone", "updates_undone", "clock_length"):
                setattr(counters, field.name, getattr(earlier.counters, field.name))
        vars(self).update(vars(earlier), counters=counters)

    def reconsider(self, horizon: int) -> None:
        """Chooses again, with the data. If that shows raw angles, the networks start afresh."""
        counters, steps, env = self.counters, self.buffer.data, self.settings.environment
        self._find_outliers()
        counters.clock_length = mend_clock_ends(self.buffer, counters.clock_length)
        facts = _facts(self.obs, self.action, horizon, len(steps))
        self.settings = anew(self.settings, facts, counters.left_open)
        if "angles" in counters.left_open and counters.fits < FITS_TO_FIND_ANGLES:
            found = find_angles(self.obs.columns, self.action.columns, steps[-CALIBRATION_ROWS:])
            if found.keys() - (known := env.angles or {}).keys():
                device, env = self.device, replace(env, angles=known | found)
                self._build(replace(self.settings, environment=env))
                self.to(device)
                counters.best_return = None
                counters.fitted_rows = len(self.buffer)  # No model has predicted the new steps.

    def _find_outliers(self) -> None:
        """Judges the newest rows again, and keeps what was found of the older ones."""
        counters, size = self.counters, len(self.buffer)
        first = max(0, min(counters.fitted_rows, size - MAX_WORKING_ROWS))
        is_dead = dead_entries(self.buffer.data[first:], self.window.obs).any(1)
        found = first + np.flatnonzero(is_dead & ~is_dead.all())
        counters.outliers = [row for row in counters.outliers if row < first] + found.tolist()
        # A state is spoilt for as long as such a reading is in its window.
        spoilt = np.add.outer(counters.outliers, np.arange(self.window.length)).astype(np.int64)
        self.buffer.spoilt_rows = np.unique(spoilt)

    @property
    def device(self) -> torch.device:
        """Where the networks are."""
        return self.adapted.device

    @property
    def seed(self) -> int:
        """The run's seed."""
        assert self.settings.seed is not None
        return self.settings.seed

    @property
    def budget(self) -> float:
        """The real steps that may still be taken."""
        cap = self.settings.max_real_steps
        return math.inf if cap is None else max(0, cap - self.counters.real_steps)

    @property
    def has_baseline(self) -> bool:
        """Whether there is a controller in service."""
        return self.settings.environment.baseline is not None

    def new_baseline(self) -> Baseline:
        """Returns it, as it is at an episode's start."""
        return Baseline(self.settings.environment.baseline, self.obs, self.action)

    def explorer(self, episode: int, baseline: Baseline | None = None) -> Controller:
        """Returns what acts in a training episode: chance at first, then each adapted policy in turn.

        With a baseline it is that, and as much of the policy as has been borne out. `baseline` is the
        one that has run the plant so far, if any.
        """
        seed = derive_seed(self.seed, Purpose.EPISODE, episode)
        is_limited = self.counters.fits and self.window.limited
        shield = LearnedModel(deepcopy(self.ensemble).cpu()) if is_limited else None
        if self.has_baseline:
            baseline = baseline or self.new_baseline()
            return TakeoverController(
                baseline, self.cpu_policy(), self.counters.policy_share, shield, seed
            )
        colour = self.settings.meta.noise_colour
        if not self.counters.updates:
            return RandomController(self.window, seed, colour)
        weights = self.adapted[[episode % len(self.adapted)]].cpu()
        exploring = PolicyController(self.cpu_policy(), weights, seed, colour)
        return Shielded(exploring, self.meta_policy(), shield) if shield else exploring

    def meta_policy(self, seed: int | None = None) -> Controller:
        """Returns the meta-policy as a controller, with its noise if given a `seed`."""
        return PolicyController(self.cpu_policy(), self.policy.weights.detach().cpu(), seed)

    def cpu_policy(self) -> Policy:
        """Returns the policy where controllers need it."""
        return self.policy if self.device.type == "cpu" else deepcopy(self.policy).cpu()

    def fit_models(
        self,
        known: KnownFunctions,
        effort: float = 1.0,
        workers: Workers = ALONE,
        meanwhile: Callable[[], object] = lambda: None,
    ) -> tuple[LearnedModel, FitReport]:
        """Fits the ensemble to all real data. A fit that diverges is undone and tried more gently."""
        self.counters.fit_draws += 1
        rng = np.random.default_rng(derive_seed(self.seed, Purpose.FIT, self.counters.fit_draws))
        settings = self.settings.dynamics
        settings = replace(settings, train_steps=math.ceil(effort * settings.train_steps))
        for _ in range(MAX_FAILED_FITS):
            snapshot = Snapshot(self.ensemble, self.model_optimiser)
            report = fit(
                self.ensemble,
                self.model_optimiser,
                self.buffer,
                settings,
                rng,
                self.counters.stale_rows,
                workers,
                meanwhile,
            )
            if snapshot.still_finite() and report.train_loss < 1e4 and _finite(report):
                break
            snapshot.restore()
            self.counters.fits_undone += 1
            warn(f"The dynamics fit diverged at lr={settings.lr:g} and was undone.")
            settings = replace(settings, lr=settings.lr / 10)
        else:
            raise TrainingError(
                f"The dynamics fit diverged {MAX_FAILED_FITS} times in a row (last loss: "
                f"{report.train_loss:g}). Lower dynamics_model['lr'], which is "
                f"{self.settings.dynamics.lr:g}, and look for extreme values in the env's data."
            )
        self.counters.fits, self.counters.is_collected = self.counters.fits + 1, False
        self.counters.unfitted_steps, self.counters.fitted_rows = 0, len(self.buffer)
        if (stale := self.counters.stale_rows) and fits_alike(self.ensemble, self.buffer, stale):
            self.counters.stale_rows = 0
        rows = rng.permutation(len(self.buffer)) if len(self.buffer) <= CALIBRATION_ROWS else None
        rows = rng.integers(len(self.buffer), size=CALIBRATION_ROWS) if rows is None else rows
        examples = gather(self.buffer, self.buffer.sound(rows), self.ensemble)
        leads, are_trained = self.averaging.buffers(), self.counters.updates > 0
        rescale_inputs(self.policy, leads, self.critic, self.ensemble.encoder, are_trained)
        offline = self.settings.max_real_steps == 0
        shaping = choose_shaping(self.ensemble, known, examples, report, offline)
        recent = self.buffer.data[-MAX_WORKING_ROWS:]
        if known.reward:  # It may not be the one that the steps were stored with.
            rewards = known.reward(*map(as_float, (recent.obs, recent.action, recent.next_obs)))
            recent = replace(recent, reward=rewards.nan_to_num(0, 0, 0).double().numpy())
        offset = reward_offset(recent, self.counters.reward_offset)
        if (self.counters.is_shaped, self.counters.reward_offset) != (shaping is not None, offset):
            self.counters.is_shaped, self.counters.reward_offset = shaping is not None, offset
            self.counters.weights_draws += 1
            seed = derive_seed(self.seed, Purpose.WEIGHTS, self.counters.weights_draws)
            self.critic.forget(torch_generator(seed))
        after_end, cost = reward_after_end(recent), self.settings.action_change_cost
        strength = 0.0 if shaping else self.settings.meta.optimism
        hope = choose_optimism(self.ensemble, report, strength, sparsity(recent.reward))
        return LearnedModel(
            self.ensemble, known, shaping, offset, after_end, cost, self.endings(), hope
        ), report

    def endings(self) -> Endings | None:
        """Returns what the members leave out of the last steps' rewards."""
        is_apart = self.settings.dynamics.separate_endings
        return Endings.of(self.buffer.data[-MAX_WORKING_ROWS:], self.device) if is_apart else None


def _facts(obs: FlatSpace, action: FlatSpace, horizon: int, steps: int = 0) -> Facts:
    return Facts(len(obs.columns), num_features(obs.columns), len(action.columns), horizon, steps)


def _finite(report: FitReport) -> bool:
    return math.isfinite(sum(report.member_errors) + report.disagreement)
