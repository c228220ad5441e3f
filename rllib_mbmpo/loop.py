"""An iteration, written once. `Trainer` and `MBMPO` both run it."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from rllib_mbmpo.algorithm import blending
from rllib_mbmpo.algorithm.agent import Agent
from rllib_mbmpo.algorithm.imagination import MetaBatch
from rllib_mbmpo.algorithm.meta_steps import MetaSteps
from rllib_mbmpo.algorithm.observer import Observer, in_service
from rllib_mbmpo.algorithm.refining import refine
from rllib_mbmpo.algorithm.selection import forecast, go_back, trial
from rllib_mbmpo.data.spaces import check_resolution
from rllib_mbmpo.diagnostics import results
from rllib_mbmpo.diagnostics.advice import advise, check_functions
from rllib_mbmpo.env import interrupts
from rllib_mbmpo.env.runners import Runners
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.model.assessment import Assessor
from rllib_mbmpo.model.descent import Learners
from rllib_mbmpo.model.fitting import MAX_WORKING_ROWS
from rllib_mbmpo.nets.modes import keep_freed_memory, own_torch_modes, torch_threads
from rllib_mbmpo.plant import verdict
from rllib_mbmpo.plant.drift import clear_alarm, take_alarms, watch
from rllib_mbmpo.storage.run import Run

REBUILT_EFFORT = 2.0  # Networks that start afresh have the earlier rounds to make up for.
PHYSICS_EFFORT = 6.0  # Of the first round, when the models know much more than the first steps.
MOST_WAIT = 1_000  # Steps into an episode. A longer one may well be stopped before its end.


class Loop(Run):
    """Takes a run through its iterations.

    Attributes:
        learners: Share out the fit, if there are any.
        log: What the present iteration has measured.
    """

    def __init__(
        self, agent: Agent, runners: Runners, evaluation_runners: Runners | None = None
    ) -> None:
        super().__init__(agent, runners, evaluation_runners)
        self.log, self._is_iterating = results.Iteration(), False
        self.learners: Learners | None = None
        keep_freed_memory()

    def training_step(self) -> None:
        """Runs one iteration of the paper's Algorithm 1."""
        for share in self.collect():  # Real steps. A long episode pauses while the policy learns.
            self.learn(share)

    def learn(self, share: float = 1.0) -> None:
        """Does all of that which takes no real step."""
        num_steps = self.fit_ensemble(share)
        for step in range(num_steps):
            rollouts = self.imagine_adapted(step)
            self.update_meta_policy(rollouts, step)

    def collect(self) -> Iterator[float]:
        """Runs real episodes: at random first, later with the adapted policies in turn.

        Yields:
            The `share` for `fit_ensemble`: in each pause of a long episode, and at the end.
        """
        rounds = self.collector.collect(self.runners)
        while True:
            with self.log.timing("sampling"):
                share = next(rounds, None)
            if share is None:
                return
            self.log.paused_at = self.collector.paused_at
            yield share

    def take_in_steps(self) -> None:
        """Makes the new steps ready to be learned from."""
        if not len(self.agent.buffer):
            raise InputError(
                "There is no real step to learn from yet. Call act() and observe() first, or give "
                "initial_data."
            )
        check_resolution(self.agent.obs, self.agent.buffer.stored.steps.obs[-MAX_WORKING_ROWS:])
        watch(self.agent)

    @own_torch_modes()
    def fit_ensemble(self, share: float = 1.0) -> int:
        """Scores the members on the new steps, fits them to all, and says what that shows.

        Args:
            share: Of a whole round's gradient steps and meta-steps to take.

        Returns:
            The number of meta-steps that should follow.
        """
        agent, log, effort = self.agent, self.log, share * self.agent.settings.effort
        self.take_in_steps()
        interrupts.check()
        with log.timing("model_fit"):
            simulator = self.simulator
            check_functions(agent, simulator)
            self._before_round = agent.copy() if self._is_iterating else None
            drifting = take_alarms(agent)
            log.drifting += drifting
            if drifting:
                agent.policy_state.best_return = None
            policy, log.is_rebuilt = agent.policy, False
            agent.reconsider(self._episode_length())
            assessor = Assessor(agent, has_drifted=bool(drifting))
            log.fit = agent.fit_ensemble(effort, self.learners)
            if agent.choose_history(REBUILT_EFFORT * agent.settings.effort):
                assessor = Assessor(agent, has_drifted=False)
                log.fit = agent.fit_ensemble(effort, self.learners)
            clear_alarm(agent)
            log.model = agent.model_to_learn_in(simulator.known, log.fit)
            log.assessment = assessor.assessment(log.fit)
            if agent.has_baseline and (
                not agent.policy_state.updates or agent.policy is not policy
            ):
                blending.start_from_baseline(agent)
            if agent.policy is not policy:
                agent.policy_state.share, agent.policy_state.best_return = 0.0, None
                if agent.policy_state.updates and not agent.has_baseline:
                    blending.start_from(agent, policy)
                effort, log.is_rebuilt = REBUILT_EFFORT * agent.settings.effort, True
            if agent.ensemble.dynamics_fn and not agent.policy_state.updates:
                effort = PHYSICS_EFFORT * agent.settings.effort
            agent.averaging.resume(agent.policy)
            log.meta_steps = MetaSteps(agent, log.model, simulator.horizon, effort)
            agent.fit_state.episode_limit = self._episode_length()
            advise(agent, log.model, log.fit, simulator.reward is None, self.progress.advised)
        return log.meta_steps.count

    @own_torch_modes()
    def imagine_adapted(self, step: int) -> MetaBatch:
        """Imagines in each member with the policy that is adapted to it."""
        model, steps = self.log.model, self.log.meta_steps
        assert model and steps, "fit_ensemble() comes first."
        interrupts.check()
        with self.log.timing("imagination"):
            plain = sampled = self.runners.imagine(job := steps.job(), model)
            if step + 1 < steps.count:
                return sampled
            if steps.before:  # The last meta-step also shows what adapting is worth.
                plain = self.runners.imagine(replace(job, context=0 * job.context), model)
        before, after = (each.returns.mean().item() for each in (plain, sampled))
        gain = {"return_before_adaptation": before, "return_after_adaptation": after}
        self.log.updates.append(gain)
        return sampled

    @own_torch_modes()
    def update_meta_policy(self, rollouts: MetaBatch, step: int) -> None:
        """Takes the outer step on the `rollouts`, through the inner step; then adapts anew."""
        steps = self.log.meta_steps
        assert steps, "fit_ensemble() comes first."
        with self.log.timing("meta_update"):
            self.log.updates.append(steps.update(rollouts, step))
        if step + 1 == steps.count:
            with self.log.timing("imagination"):
                self._deploy(steps.count)
            self._before_round = None

    def _deploy(self, steps: int) -> None:
        """Settles the policy that users get after a round of `steps`, and its share of the control."""
        agent, model, horizon = self.agent, self.log.model, self._episode_length()
        assert model
        state, meta = agent.policy_state, agent.settings.meta
        agent.averaging.settle(agent.policy, steps, meta.average_over, state.updates)
        # In a pause, only a baseline shares its control with that policy. Others can wait for a trial.
        can_wait = 0 < self.log.paused_at < MOST_WAIT and not agent.has_baseline
        if meta.hold_back and state.updates > steps and not self.log.is_rebuilt:
            self.log.is_held_back = can_wait
            if not can_wait:
                self.log.is_held_back, self.log.has_gone_back = trial(agent, model, horizon)
            if self.log.is_held_back:
                agent.averaging.deploy(agent.policy, agent.averaging.former)
            if self.log.has_gone_back:
                go_back(agent)
        policy = agent.policy
        if agent.window.targets:
            refine(agent, model, steps / meta.num_maml_steps)
            policy.tracker.tune(model, policy, agent.buffer)
        if agent.has_baseline:
            acting = in_service(policy, Observer(policy.tracker))
            found = verdict.compare(agent, model, policy, partial(acting.act, step=0), horizon)
            self.progress.comparison = found
            state.share = blending.next_share(state.share, found)

    def evaluate(self) -> dict[str, Any]:
        """Runs the meta-policy in the real env, and returns the evaluation's nested result."""
        with self.evaluating():
            result = results.evaluation_result(self.collector.evaluate(self.evaluation_runners))
        self.progress.evaluation = results.flattened(result)
        return result

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Opens the evaluation's envs. With one runner at most, the two kinds of env take turns.

        A rig or a licence seat may allow one connection. Another `env` is taken for another plant.
        """
        settings, own = self.agent.settings, self.evaluation_runners
        cluster, is_same = settings.cluster, settings.evaluation_env.env == settings.environment.env
        is_scarce = is_same and cluster.num_env_runners + cluster.evaluation_num_env_runners <= 1
        if own is self.runners:
            yield
            return
        if is_scarce:
            self.runners.release()
        try:
            own.prepare()
            yield
        finally:
            if is_scarce:
                own.release()
        if is_scarce:
            self.runners.prepare()

    def iterate(
        self, training_step: Callable[[], object], evaluate: Callable[[], object]
    ) -> dict[str, Any]:
        """Runs `training_step`, then `evaluate` if that is due, and returns the flat result."""
        settings, started = self.agent.settings, time.perf_counter()
        self.log = log = results.Iteration()
        with torch_threads(max(1, int(settings.num_cpus_for_main_process))):
            with self._finishing_rounds():
                training_step()
            if log.model is not None:
                with log.timing("imagination"), own_torch_modes():
                    log.forecast, log.imagined_violations = forecast(
                        self.agent, log.model, self._episode_length()
                    )
            interval = settings.evaluation_interval
            if interval and (self.progress.iteration + 1) % interval == 0:
                with log.timing("evaluation"):
                    evaluate()
        return self._end_iteration(time.perf_counter() - started)

    @contextmanager
    def _finishing_rounds(self) -> Iterator[None]:
        """Undoes a round that is cut short, so that no half-made policy goes into service."""
        self._is_iterating = True
        try:
            yield
        except BaseException:
            if before := self._before_round:  # The faults that the round has met stay counted.
                before.fit_state.fits_undone = self.agent.fit_state.fits_undone
                before.policy_state.updates_undone = self.agent.policy_state.updates_undone
                self.agent = before
            raise
        finally:
            self._is_iterating, self._before_round = False, None

    def _episode_length(self) -> int:
        simulator = self.simulator
        return simulator.stated_horizon or self.agent.own_length(simulator.horizon)

    def _end_iteration(self, seconds: float) -> dict[str, Any]:
        agent, progress = self.agent, self.progress
        settings, ledger, faults = agent.settings, agent.ledger, Counter(progress.faults)
        for helpers in (self.runners, self.evaluation_runners, self.learners):
            if helpers is not None:
                faults.update(helpers.faults)
                helpers.faults.clear()
        progress.faults, recent = dict(faults), progress.recent_episodes + ledger.account.scores
        progress.recent_episodes = recent[-settings.metrics_num_episodes_for_smoothing :]
        states = (ledger, agent.fit_state, agent.policy_state, progress)
        result = results.iteration_result(
            self.log, *states, settings, agent.left_open, agent.obs.names
        )
        result |= results.unit_results(agent, progress, self.collector.down_units)
        ledger.account.scores, progress.reported_violations = [], ledger.monitor.violations
        progress.iteration += 1
        progress.time_total_s += seconds
        progress.remember(results.for_history(result))
        return result | {
            "done": bool(settings.max_real_steps) and self.agent.budget == 0,
            "training_iteration": progress.iteration,
            "iterations_since_restore": progress.iteration - self._restored_at[0],
            "time_this_iter_s": seconds,
            "time_total_s": progress.time_total_s,
            "time_since_restore": progress.time_total_s - self._restored_at[1],
        }
