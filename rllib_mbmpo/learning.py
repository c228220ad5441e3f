"""One round of learning: a function from a state and the real steps to a new state."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.algorithm.imagination import (
    ImaginationJob,
    MetaBatch,
    imagine_share,
    imagined_episodes,
)
from rllib_mbmpo.algorithm.meta_steps import MetaSteps
from rllib_mbmpo.algorithm.policy import clone
from rllib_mbmpo.algorithm.starts import Starts
from rllib_mbmpo.config.choosing import LONGEST_EPISODE
from rllib_mbmpo.config.settings import MetaSettings, Settings
from rllib_mbmpo.control import verdict
from rllib_mbmpo.control.baseline import Baseline
from rllib_mbmpo.control.drift import has_passed
from rllib_mbmpo.control.limits import violated, with_costs
from rllib_mbmpo.control.refining import Refiner, can_refine
from rllib_mbmpo.control.step_tests import step_tests
from rllib_mbmpo.control.tracking import tracking_reward
from rllib_mbmpo.data.episodes import as_float
from rllib_mbmpo.data.ledger import Ledger
from rllib_mbmpo.data.plant import Plant
from rllib_mbmpo.data.progress import Comparison
from rllib_mbmpo.data.seeds import Purpose, derive_seed
from rllib_mbmpo.model.bonus import choose_bonus
from rllib_mbmpo.model.descent import Learners
from rllib_mbmpo.model.dynamics import Dynamics
from rllib_mbmpo.model.fitting import FitReport, gather
from rllib_mbmpo.model.identification import REBUILT_EFFORT, Identified, identify
from rllib_mbmpo.model.learned_model import LearnedModel
from rllib_mbmpo.nets.modes import own_torch_modes
from rllib_mbmpo.state import State

SAMPLED_ROWS = 4_000  # The bonus and a cloned policy are worked out from this many real steps.
NEW_GOAL = 0.3  # How far a reward differs from the stored one, in its own standard deviations.
PHYSICS_EFFORT = 6.0  # Multiplies the first round's meta-steps: physics holds beyond the data.

Imagine = Callable[[ImaginationJob, LearnedModel], MetaBatch]


def imagine_here(job: ImaginationJob, model: LearnedModel) -> MetaBatch:
    """Imagines one meta-step's rollouts in this process."""
    return MetaBatch.join([imagine_share(job, model)])


@dataclass
class Metrics:
    """What one round has measured.

    Attributes:
        settings: The values that the round ran with.
        identified: What the fit has shown.
        bonus_weight: The weight of the members' disagreement in the imagined rewards.
        updates: The figures of each meta-step.
        adapting_steps: How many meta-steps had an inner step.
        comparison: The policy's comparison with the baseline.
        forecast: The adapted policies' imagined return over whole episodes.
        imagined_violations: The share of those steps that break a limit.
        seconds: The time of each phase.
    """

    settings: Settings
    identified: Identified | None = None
    bonus_weight: float = 0.0
    updates: list[dict[str, float]] = field(default_factory=list)
    adapting_steps: float = math.nan
    comparison: Comparison | None = None
    forecast: float = math.nan
    imagined_violations: float = math.nan
    seconds: Counter[str] = field(default_factory=Counter)


@contextmanager
def timing(seconds: Counter[str], phase: str) -> Iterator[None]:
    """Adds the time of a block to `seconds[phase]`."""
    start = time.perf_counter()
    yield
    seconds.update({phase: time.perf_counter() - start})


def learn(
    state: State,
    ledger: Ledger,
    plant: Plant,
    settings: Settings,
    effort: float = 1.0,
) -> tuple[State, Metrics]:
    """Fits the ensemble to the real steps, and then updates the policy on model rollouts.

    Args:
        state: What has been learned so far. It is not changed.
        ledger: The real steps. It is only read.
        plant: What is known without learning.
        settings: The user's, in which None stands for automatic.
        effort: Multiplies the gradient steps and the meta-steps.
    """
    learning = Round(state, ledger, plant, settings, effort)
    learning.take_meta_steps()
    return learning.finish()


class Round:
    """The steps of `learn`, one by one. Creating it fits the ensemble.

    Attributes:
        num_steps: The meta-steps that should follow.
    """

    @own_torch_modes()
    def __init__(
        self,
        state: State,
        ledger: Ledger,
        plant: Plant,
        settings: Settings,
        effort: float = 1.0,
        learners: Learners | None = None,
    ) -> None:
        self._ledger, self._plant, seconds = ledger, plant, Counter[str]()
        with timing(seconds, "model_fit"):
            dynamics, found = identify(
                state.dynamics, ledger, settings, plant.horizon, effort, learners
            )
            self._settings = dynamics.values(settings)
            self._metrics = Metrics(self._settings, found, seconds=seconds)
            self._buffer = dynamics.view(ledger)
            if has_passed(dynamics.ensemble, self._buffer, dynamics.findings.stale_rows):
                dynamics.findings.stale_rows = 0
            self._test_steps(dynamics)
            self._state = state.with_dynamics(dynamics, plant, settings)
            agent, is_rebuilt = self._state.agent, dynamics.window != state.window
            if is_rebuilt or not agent.record.updates:
                self._start_policy(state)
            self._model = self._learned_model(found.fit)
        if dynamics.ensemble.dynamics_fn and not agent.record.updates:
            effort = PHYSICS_EFFORT * settings.effort
        elif is_rebuilt:
            effort = REBUILT_EFFORT * settings.effort
        self._former = agent.policy.weights.detach().clone()
        agent.policy.weights.detach().copy_(agent.learning)
        meta, tasks = self._settings.meta, self._state.task_units(ledger, settings)
        self.num_steps = math.ceil(effort * meta.num_maml_steps)
        starts = Starts(
            self._buffer, self._state.window, meta, tasks, found.fit.doubt, bool(plant.known.reward)
        )
        self._steps = MetaSteps(agent, starts, self._settings, self.num_steps)

    def _seed(self, purpose: Purpose) -> int:
        return derive_seed(self._settings.seed, purpose, self._state.dynamics.findings.fits)

    def _test_steps(self, dynamics: Dynamics) -> None:
        """Runs step tests in the models for each action's dead time and uncertainty, if needed."""
        settings, found = self._settings, dynamics.findings
        is_plant = settings.is_guarded or settings.excitation or settings.max_real_steps == 0
        if is_plant or dynamics.ensemble.prior:
            tests = step_tests(dynamics.ensemble, self._buffer, found.stale_rows)
            found.uncertainty = tests.uncertainty.tolist()
            found.delay = max(filter(None, tests.first_delays), default=None)

    def _baseline(self) -> Baseline | None:
        given, plant = self._settings.environment.baseline, self._plant
        return None if given is None else Baseline(given, plant.obs, plant.action, is_imagined=True)

    def _start_policy(self, old: State) -> None:
        """Clones the baseline, or else the `old` policy, into the new policy's network.

        A new critic is cloned from the `old` one, or its first advantages would undo that policy.
        """
        agent, buffer, device = self._state.agent, self._buffer, old.dynamics.codes.device
        rows = np.arange(max(0, len(buffer) - SAMPLED_ROWS), len(buffer))
        baseline = self._baseline()
        if not (baseline or old.agent.record.updates):
            return
        former, states = (buffer.states(rows, x.window).to(device) for x in (old, self._state))
        if baseline:
            actions = as_float(baseline.answers(buffer, rows, self._state.window)).to(device)
        else:
            actions = old.agent.policy(former).detach()
        clone(agent.policy, states, actions)
        if old.agent.critic.scale and not agent.critic.scale:
            values = old.agent.critic(old.agent.policy.encoder(former))
            agent.critic.clone(agent.policy.encoder(states), values)
        agent.start_from_policy()

    def _learned_model(self, report: FitReport) -> LearnedModel:
        """Returns the fitted ensemble with the rewards, bonus and costs that the policy learns from."""
        dynamics, buffer, known = self._state.dynamics, self._buffer, self._plant.known
        ensemble, record = dynamics.ensemble, self._state.agent.record
        rng = np.random.default_rng(self._seed(Purpose.DIAGNOSE))
        rows = buffer.sound(rng.choice(len(buffer), min(len(buffer), SAMPLED_ROWS), replace=False))
        steps, examples = buffer[rows], gather(buffer, rows, ensemble)
        rewards = known.rewards_of(steps) if known.reward else ensemble.learned_rewards(steps)
        is_new = bool(known.reward and (rewards - steps.reward).std() > NEW_GOAL * rewards.std())
        dynamics.findings.has_new_goal = is_new
        ordinary = rewards[~steps.terminated]
        record.reward_centre = float(ordinary.mean()) if len(ordinary) else 0.0
        record.gamma = self._settings.meta.gamma
        known = known._replace(reward=known.reward or tracking_reward(self._state.window, buffer))
        bonus = choose_bonus(ensemble, known, examples, report, self._settings)
        self._metrics.bonus_weight = bonus.weight if bonus else 0.0
        model = LearnedModel(ensemble, known, dynamics.terminal_rewards(buffer), bonus)
        return with_costs(model, self._settings.action_change_cost)

    @own_torch_modes()
    def imagine(self, runners: Imagine) -> MetaBatch:
        """Lets `runners` imagine in each member, with the policy that is adapted to it."""
        steps = self._steps
        with timing(self._metrics.seconds, "imagination"):
            plain = sampled = runners(job := steps.job(), self._model)
            if steps.done + 1 < steps.count:
                return sampled
            if steps.before:  # The last meta-step also shows what adapting is worth.
                plain = runners(replace(job, context=0 * job.context), self._model)
        before, after = (each.returns.mean().item() for each in (plain, sampled))
        self._metrics.updates.append(
            {"return_before_adaptation": before, "return_after_adaptation": after}
        )
        return sampled

    @own_torch_modes()
    def update(self, rollouts: MetaBatch) -> None:
        """Takes the outer step on the `rollouts`, through the inner step; then adapts anew."""
        with timing(self._metrics.seconds, "meta_update"):
            self._metrics.updates.append(self._steps.update(rollouts))

    def take_meta_steps(self, runners: Imagine = imagine_here) -> None:
        """Imagines and updates, `num_steps` times."""
        for _ in range(self.num_steps):
            self.update(self.imagine(runners))

    @own_torch_modes()
    def finish(self, is_reported: bool = True) -> tuple[State, Metrics]:
        """Works out the policy to deploy, and its share of the real actions beside a baseline.

        Args:
            is_reported: Whether to imagine whole episodes too, which only a result needs.
        """
        state, metrics, agent = self._state, self._metrics, self._state.agent
        metrics.adapting_steps = (self.num_steps - 1) * bool(self._steps.before)
        agent.end_round(self.num_steps, self._settings.meta.average_over)
        baseline, weights = self._baseline(), agent.policy.weights.detach()
        evidence = verdict.Evidence(
            self._plant, self._ledger, self._buffer, state.dynamics.findings
        )
        with timing(metrics.seconds, "imagination"):
            if baseline and evidence.untested:
                weights.copy_(self._former)
                self._start_policy(state)
                state.tracker.switch_off()
                agent.record.is_refined = False
            else:
                weights.copy_(self._refined(agent.average))
                if state.window.targets:
                    state.tracker.tune(self._model, agent.policy, self._buffer)
            if baseline:
                metrics.comparison = self._compare_with(baseline, evidence)
                agent.record.share = verdict.next_share(agent.record.share, metrics.comparison)
            if is_reported:
                metrics.forecast, metrics.imagined_violations = self._forecast()
        return state, metrics

    def _forecast(self) -> tuple[float, float]:
        """Returns the adapted policies' imagined return, and the share of steps that break a limit."""
        agent, window, seed = self._state.agent, self._state.window, self._seed(Purpose.DIAGNOSE)
        length = min(self._plant.horizon, LONGEST_EPISODE)
        paths = imagined_episodes(self._model, agent, self._buffer, length, seed)
        reached = window.latest(paths.states[:, :, 1:])[paths.valid].cpu().numpy()
        broken = violated(window.obs, reached).sum() / max(1, len(reached))
        return paths.rewards.sum(-1).mean().item(), float(broken)

    def _refined(self, weights: Tensor) -> Tensor:
        """Refines a plant's policy from `weights` [1, P]. For other tasks it returns `weights`."""
        agent, model, settings = self._state.agent, self._model, self._settings
        has_new_goal = self._state.dynamics.findings.has_new_goal
        tracked = None if has_new_goal else tracking_reward(model.window, self._buffer)
        is_plant = tracked or (settings.environment.baseline is not None and not has_new_goal)
        agent.record.is_refined = bool(is_plant and can_refine(agent.policy, model))
        if not agent.record.is_refined:
            return weights
        model = replace(model, known=model.known._replace(reward=tracked or model.known.reward))
        rng = np.random.default_rng(self._seed(Purpose.REFINE))
        refiner = Refiner(agent.policy, model, self._buffer, settings.action_change_cost, rng)
        effort = self.num_steps / MetaSettings.num_maml_steps
        return refiner.refined(torch.cat([weights, self._former]), effort)

    def _compare_with(self, baseline: Baseline, evidence: verdict.Evidence) -> Comparison:
        state, move_cost = self._state, self._settings.action_change_cost
        trimmed = state.tracker.around(state.agent.policy)
        seed = self._seed(Purpose.COMPARE)
        return verdict.compare(
            self._model, baseline, state.agent.policy, trimmed, evidence, move_cost, seed
        )
