"""All learned state, and what acts on it."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from copy import deepcopy
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional as F

from rllib_mbmpo.algorithm.averaging import Averaging
from rllib_mbmpo.algorithm.critic import Critic
from rllib_mbmpo.algorithm.exploration import (
    REGRESSED_STEPS,
    BlendingController,
    Controller,
    PolicyController,
    RandomController,
    Shielded,
    TurningBack,
)
from rllib_mbmpo.algorithm.observer import Observed, Observer
from rllib_mbmpo.algorithm.policy import Policy
from rllib_mbmpo.algorithm.update import MetaOptimiser
from rllib_mbmpo.config.choosing import at_start, left_open
from rllib_mbmpo.config.settings import Settings
from rllib_mbmpo.data.columns import num_features
from rllib_mbmpo.data.ledger import Ledger
from rllib_mbmpo.data.seeds import Purpose, derive_seed, torch_generator
from rllib_mbmpo.data.spaces import FlatSpace
from rllib_mbmpo.data.window import Window
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.model.fitting import FitReport
from rllib_mbmpo.model.learned_model import KnownFunctions, LearnedModel
from rllib_mbmpo.model.learner import ModelLearner, facts_of
from rllib_mbmpo.model.units import Identifier
from rllib_mbmpo.nets.encoder import Encoder
from rllib_mbmpo.nets.modes import own_torch_modes
from rllib_mbmpo.nets.networks import MLP
from rllib_mbmpo.plant.baseline import Baseline
from rllib_mbmpo.plant.limits import with_costs
from rllib_mbmpo.plant.tracking import tracking_reward

MOST_RESCALING = 4.0
MAX_WORKING_BYTES = 8 * 2**30


@dataclass(slots=True)
class PolicyState:
    """What the meta-steps have counted and decided. The `draws` number their random streams.

    Attributes:
        updates: The meta-steps that have ended.
        updates_undone: Those that diverged.
        best_return: That of the real episodes under `Averaging.best`.
        share: The policy's share of the real actions, beside the baseline's.
    """

    updates: int = 0
    updates_undone: int = 0
    failed_updates_in_a_row: int = 0
    imagined_steps: int = 0
    imagine_draws: int = 0
    update_draws: int = 0
    weights_draws: int = 0
    best_return: float | None = None
    share: float = 0.0


class Agent(ModelLearner):
    """Adds the policy, the critic and their optimisers.

    Attributes:
        adapted: The adapted policies' weights after the last meta-step, [T, P].
    """

    adapted: Tensor

    def __init__(
        self, obs: FlatSpace, action: FlatSpace, settings: Settings, ledger: Ledger | None = None
    ) -> None:
        super().__init__(obs, action, settings, ledger)
        self.policy_state = PolicyState()
        if self.has_baseline:
            Baseline.imagined(self)  # One that cannot be copied is refused now.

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
        agent = cls(obs, action, at_start(settings, facts_of(obs, action, horizon), given))
        agent.left_open = left_open(given)
        return agent

    def _build_networks(self, generator: torch.Generator) -> None:
        settings = self.settings
        check_memory(self.window, settings)
        self.policy = Policy(self.window, settings.network, generator)
        self.critic = Critic(self.policy.encoder.width, settings.network, generator)
        super()._build_networks(generator)
        self.meta_optimiser = MetaOptimiser(self.policy, self.critic)
        self.averaging = Averaging(self.policy)
        self.register_buffer("adapted", self.policy.weights.detach().repeat(settings.task_count, 1))

    @own_torch_modes()
    def copy(self) -> Agent:
        """Returns what learning changes, as it is now. The real steps are shared."""
        shared = (self.ledger, self._view, self.settings, self.obs, self.action, self.window)
        return deepcopy(self, {id(part): part for part in shared})

    @own_torch_modes()
    def explorer(
        self,
        episode: int,
        previous: Controller | None = None,
        unit: str = "",
        baseline: Baseline | None = None,
    ) -> Controller:
        """Returns what acts in a training episode: chance at first, then each adapted policy in turn.

        With a baseline it is that, and as much of the policy as has been borne out.

        Args:
            episode: Its number.
            previous: What has run the plant so far, if it has not been reset since.
            unit: Its name, in a fleet.
            baseline: The copy that is in step with the plant; by default that of `previous`.
        """
        seed = derive_seed(self.seed, Purpose.EPISODE, episode)
        shield = (
            deepcopy(self.ensemble).cpu() if self.fit_state.fits and self.window.limited else None
        )
        policy, colour, is_new = (
            self.cpu_policy(),
            self.settings.meta.noise_colour,
            self.is_new(unit),
        )
        share = 1.0
        if self.has_baseline:
            share = 0.0 if is_new else self.policy_state.share
            baseline = baseline or getattr(previous, "baseline", None)
            chosen: Controller = BlendingController(
                baseline or Baseline.of(self), policy, share, shield, seed
            )
        elif not self.policy_state.updates:
            chosen = random = RandomController(self.window, seed, colour)
            if self.window.limited:
                chosen = TurningBack(random, self.buffer.recent(REGRESSED_STEPS))
            return chosen
        else:
            tasks = self.tasks_of(unit)
            weights = self.adapted[[tasks[episode % len(tasks)]]] if tasks else self.policy.weights
            chosen = PolicyController(policy, weights.detach().cpu(), seed, colour)
            if shield:
                chosen = Shielded(chosen, policy, shield)
        return self._observed(chosen, unit, previous, trims=share == 1)

    @own_torch_modes()
    def meta_policy(
        self, seed: int | None = None, unit: str = "", previous: Controller | None = None
    ) -> Controller:
        """Returns the policy that users get as a controller, with its noise if given a `seed`."""
        policy = self.cpu_policy()
        return self._observed(
            PolicyController(policy, policy.weights.detach(), seed), unit, previous
        )

    def _observed(
        self, controller: Controller, unit: str, previous: Controller | None, trims: bool = True
    ) -> Controller:
        if not (self.window.targets or self.window.code_size):
            return controller
        observer = self.observer(unit)
        return Observed(
            controller,
            observer if self.device.type == "cpu" else deepcopy(observer).cpu(),
            previous,
            trims,
        )

    def observer(self, unit: str = "") -> Observer:
        """Returns the policy's, for a fleet's `unit`. One that no fit has seen is identified."""
        code = self.code_of(unit)
        is_unknown = code is None and len(self.codes)
        return Observer(
            self.policy.tracker, Identifier(self.ensemble, self.codes) if is_unknown else code
        )

    def is_new(self, unit: str) -> bool:
        """Says whether `unit` is a fleet's that no fit has seen."""
        return self.settings.is_fleet and self.code_of(unit) is None

    def task_units(self) -> list[list[int]]:
        """Returns the places of the units that each task stands for.

        Those that no longer take steps share half of the tasks, so that they are not forgotten.
        """
        regimes, count = self.ledger.monitor.regimes[: len(self.codes)], len(self.adapted)
        places = {regime.unit: index for index, regime in enumerate(regimes)}
        given = self.settings.environment.units or places
        active = [index for name, index in places.items() if name in given]
        others = [index for name, index in places.items() if name not in given]
        if not (active and others and count > 1):
            return _dealt(active + others, count)
        return _dealt(active, count // 2) + _dealt(others, count - count // 2)

    def tasks_of(self, unit: str) -> list[int]:
        """Returns the tasks whose adapted policies may act on `unit`."""
        if not self.settings.is_fleet:
            return [*range(len(self.adapted))]
        index = -1 if self.is_new(unit) else self.ledger.monitor.latest_regimes[unit]
        return [task for task, units in enumerate(self.task_units()) if index in units]

    def cpu_policy(self) -> Policy:
        """Returns the policy where controllers need it."""
        return self.policy if self.device.type == "cpu" else deepcopy(self.policy).cpu()

    def model_to_learn_in(self, known: KnownFunctions, report: FitReport) -> LearnedModel:
        """Follows a fit: the policy and the critic take its scaling, and its meaning of the reward."""
        state = self.fit_state
        rescale_inputs(self.policy, self.averaging.buffers(), self.critic, self.ensemble.encoder)
        meaning = (state.is_shaped, state.reward_offset)
        self.note_goal(known)
        known = known._replace(reward=known.reward or tracking_reward(self))
        model = self.learned_model(known, report)
        if meaning != (state.is_shaped, state.reward_offset):
            self.policy_state.weights_draws += 1
            seed = derive_seed(self.seed, Purpose.WEIGHTS, self.policy_state.weights_draws)
            self.critic.forget(torch_generator(seed))
        return with_costs(model, self.settings)


def _dealt(units: list[int], count: int) -> list[list[int]]:
    return [units[task % min(count, len(units) or 1) :: count] for task in range(count)]


@torch.no_grad()
def rescale_inputs(policy: Policy, leads: Iterable[Tensor], critic: Critic, new: Encoder) -> None:
    """Takes the scaling of `new`, the ensemble's. What they have learned stays, if they are MLPs.

    So does what the policy would do with one of `leads` added to its weights.
    """
    own, window = policy.encoder, policy.window
    # The last action follows the state in both. After it the policy has one flag more.
    shared = num_features(window.plant_columns + window.action)
    mean = F.pad(new.mean[:shared], (0, 1))[: own.width]
    scale = F.pad(new.scale[:shared], (0, 1), value=1)[: own.width]
    if own.mean.any() and isinstance(policy.network, MLP) and not policy.lstm:
        # An entry that has only now begun to vary is better forgotten than magnified.
        ratio = (scale / own.scale).clamp(max=MOST_RESCALING)
        shift = (mean - own.mean) / scale * ratio
        firsts = [policy.unpack(weights).layers[0] for weights in (policy.weights, *leads)]
        for matrix, bias in [*firsts, critic.network.unpack(critic.weights)[0]]:
            bias += shift @ matrix
            matrix *= ratio[:, None]
    own.set_scaling(mean, scale)


def check_memory(window: Window, settings: Settings) -> None:
    """Estimates one meta-step's peak from the activations that its backward pass keeps."""
    action, meta, network = window.action, settings.meta, settings.network
    hiddens = settings.dynamics.fcnet_hiddens or ()
    width = (
        4 * num_features(window.columns + action)
        + max(hiddens, default=0)
        + 2 * sum(network.fcnet_hiddens)
    )
    width += 8 * network.lstm_cell_size * (window.length - 1) * network.use_lstm
    rollouts = (
        meta.rollouts_per_task + 3 * meta.inner_adaptation_steps * meta.inner_rollouts_per_task
    )
    needed = 4 * width * settings.task_count * rollouts * meta.rollout_length
    if needed > MAX_WORKING_BYTES:
        raise InputError(
            f"{settings.task_count:,} tasks of {meta.rollouts_per_task:,} rollouts of "
            f"{meta.rollout_length:,} steps need about {needed / 2**30:,.0f} GiB; the limit is "
            f"{MAX_WORKING_BYTES / 2**30:g} GiB. Lower num_tasks, rollouts_per_task or "
            "rollout_length."
        )
    in_models, in_policies = (
        sum(a * b for a, b in pairwise((num_features(window.columns), *sizes)))
        for sizes in (hiddens, network.fcnet_hiddens)
    )
    per_member = 14 if settings.dynamics.precondition else 8
    copies = per_member * settings.dynamics.ensemble_size + settings.task_count
    needed = 4 * (copies * in_models + 8 * settings.task_count * in_policies)
    # The preconditioner holds several square matrices in float64 for each network's first layer.
    inputs = num_features(window.columns + action) + 2 * num_features(window.obs)
    needed += 48 * inputs**2 * (settings.dynamics.ensemble_size + 2)
    if needed > MAX_WORKING_BYTES:
        raise InputError(
            f"The networks and their gradients need about {needed / 2**30:,.0f} GiB; the limit is "
            f"{MAX_WORKING_BYTES / 2**30:g} GiB. Lower history_length, fcnet_hiddens, ensemble_size or "
            "num_tasks."
        )
