"""A training run and its iteration. `Trainer` and `MBMPO` each own one run."""

import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rllib_mbmpo.config.absent import Absent
from rllib_mbmpo.data.plant import Plant
from rllib_mbmpo.data.progress import Progress
from rllib_mbmpo.data.spaces import check_resolution
from rllib_mbmpo.diagnostics import results
from rllib_mbmpo.diagnostics.advice import advise, check_functions
from rllib_mbmpo.env import interrupts
from rllib_mbmpo.env.collection import Collector
from rllib_mbmpo.env.own_loop import OwnLoop
from rllib_mbmpo.env.recorder import Journal, Recorder
from rllib_mbmpo.env.runners import Runners
from rllib_mbmpo.env.simulator import Simulator, without_env
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.holdings import Holdings
from rllib_mbmpo.learning import Metrics, Round, timing
from rllib_mbmpo.model.descent import Learners
from rllib_mbmpo.model.fitting import MAX_WORKING_ROWS
from rllib_mbmpo.nets.modes import torch_threads
from rllib_mbmpo.state import State


class Run:
    """A training run: its real steps, its learned state, its runners and its progress.

    Attributes:
        held: The real steps, the learned state and the settings. A restore replaces all three.
        runners: Take the real steps, and imagine rollouts.
        evaluation_runners: Run evaluations. They are `runners`, unless evaluation has envs of its own.
        learners: Share out the fit, if there are any.
        absent: The user's code that a loaded run was trained with, and has not been given again.
        lock: Keeps other threads from the run, for a block.
        recorder: Journals and books what happens in this process.
    """

    def __init__(
        self, held: Holdings, runners: Runners, evaluation_runners: Runners | None = None
    ) -> None:
        self.runners, self.evaluation_runners = runners, evaluation_runners or runners
        self.learners: Learners | None = None
        self.absent, self.lock = Absent(), interrupts.Turns()
        self._rounds: list[Metrics] = []
        self._seconds = Counter[str]()
        self._journal = Journal()
        self.branch_from({})
        self.continue_from(held, Progress())

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Locks the run against other threads and signal handlers, for a short block."""
        with interrupts.held(), self.lock():
            yield

    def keep_journal(self, journal: Journal) -> None:
        """Writes each real step to `journal` from now on."""
        self._journal = journal
        self.continue_from(self.held, self.progress)

    def continue_from(self, held: Holdings, progress: Progress) -> None:
        """Replaces the run's steps, state and progress. The runners are stateless, and need no update."""
        self.held, self.progress = held, progress
        self.recorder = Recorder(self._journal.own_file, held.ledger.book)
        self.collector = Collector(held, self._journal, self.recorder)
        self.own = OwnLoop(held, self.recorder)
        self._restored_at = (progress.iteration, progress.time_total_s)

    def branch_from(self, lineage: Mapping[str, int]) -> None:
        """Begins a new branch of the run's history, as each start and each restore does."""
        self._ancestors, self._branch = dict(lineage), secrets.token_hex(6)

    @property
    def lineage(self) -> dict[str, int]:
        """The `age` that each branch of the run's history had reached on the way to the present state."""
        return self._ancestors | {self._branch: self.age}

    @property
    def age(self) -> int:
        """A count that grows with each step, added row, fit and iteration, and so orders states."""
        ledger, fits = self.held.ledger, self.held.state.dynamics.findings.fits
        return ledger.account.real_steps + len(ledger.dataset) + fits + self.progress.iteration

    @property
    def simulator(self) -> Simulator:
        """The env's spaces and known functions. An env that only a checkpoint names is not built."""
        name = self.absent.unvouched_env
        if self.runners.built or name is None:
            return self.runners.simulator
        if self.absent.uses_env_methods:
            raise InputError(
                f"This run learns with the reward or done method of its env, and building {name} "
                f"runs its code. If you trust it, pass it: Trainer.load(folder, env={name!r})."
            )
        return Simulator(
            without_env(
                self.held.settings.environment, self.held.obs, self.held.action, self.absent.horizon
            )
        )

    @property
    def stated_horizon(self) -> int | None:
        """The limit of an episode, if the env or the user has stated one. Builds no env."""
        return (self.runners.built and self.runners.built.stated_horizon) or self.absent.horizon

    @property
    def uses_env_methods(self) -> bool:
        """Whether learning needs the env's own `reward` or `done`. Builds no env to find out."""
        simulator, given = self.runners.built, self.held.settings.environment
        if simulator is None or "env" in self.absent.code:
            return self.absent.uses_env_methods
        pairs = [(simulator.reward, given.reward_fn), (simulator.termination, given.termination_fn)]
        return any(used and function is None for used, function in pairs)

    def collect(self) -> Iterator[float]:
        """Runs real episodes: at random first, later with the adapted policies in turn.

        Yields:
            The share of a whole round to learn with: in each pause of a long episode, and at the end.
        """
        pauses = self.collector.collect(self.runners)
        while True:
            with timing(self._seconds, "sampling"):
                share = next(pauses, None)
            if share is None:
                return
            yield share

    def take_in_steps(self) -> None:
        """Checks the new steps for lost precision, broken limits and drift, before a fit."""
        rows = self.held.ledger.dataset.rows
        if not rows.size:
            raise InputError(
                "There is no real step to learn from yet. Call act() and observe() first, or give "
                "initial_data."
            )
        check_resolution(self.held.obs, rows.steps.obs[-MAX_WORKING_ROWS:])
        self.held.watch()

    def _plant(self) -> Plant:
        """Returns the spaces and known functions, after checking the functions on the real steps."""
        held, simulator = self.held, self.simulator
        self.take_in_steps()
        interrupts.check()
        check_functions(simulator, held.buffer(), is_first=not held.state.dynamics.findings.fits)
        return Plant(
            held.obs,
            held.action,
            simulator.known,
            held.episode_length(simulator.stated_horizon, simulator.horizon),
        )

    def fit_ensemble(self, share: float = 1.0) -> Round:
        """Begins a round of learning by fitting the ensemble. The run is unchanged until `deploy`."""
        held = self.held
        return Round(
            held.state,
            held.ledger,
            self._plant(),
            held.settings,
            share * held.settings.effort,
            self.learners,
        )

    def deploy(self, learning: Round) -> None:
        """Ends the round of `learning`, and replaces the run's state by the new one."""
        self._swap_in(*learning.finish(is_reported=not self.collector.paused_at))

    def learn(self, share: float = 1.0) -> None:
        """Fits the ensemble and updates the policy, with that `share` of a full round's steps."""
        learning = self.fit_ensemble(share)
        learning.take_meta_steps(self.runners.imagine)
        self.deploy(learning)

    def _swap_in(self, state: State, metrics: Metrics) -> None:
        self.held.state = state
        self._rounds.append(metrics)
        self.progress.comparison = metrics.comparison or self.progress.comparison
        assert metrics.identified
        advise(self.held, metrics.identified.fit, self.simulator.known, self.progress.advised)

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
        settings, own = self.held.settings, self.evaluation_runners
        cluster, is_same = settings.cluster, settings.evaluation_env.env == settings.environment.env
        is_scarce = is_same and cluster.num_env_runners + cluster.evaluation_num_env_runners <= 1
        if own is self.runners:
            yield
            return
        if is_scarce:
            self.runners.release()
        try:
            own.open()
            yield
        finally:
            if is_scarce:
                own.release()
        if is_scarce:
            self.runners.open()

    def iterate(
        self, training_step: Callable[[], object], evaluate: Callable[[], object]
    ) -> dict[str, Any]:
        """Runs `training_step`, then `evaluate` if that is due, and returns the flat result."""
        settings, started = self.held.settings, time.perf_counter()
        self._rounds, self._seconds = [], Counter[str]()
        with torch_threads(max(1, int(settings.num_cpus_for_main_process))):
            training_step()
            interval = settings.evaluation_interval
            if interval and (self.progress.iteration + 1) % interval == 0:
                with timing(self._seconds, "evaluation"):
                    evaluate()
        return self._end_iteration(time.perf_counter() - started)

    def _end_iteration(self, seconds: float) -> dict[str, Any]:
        held, progress = self.held, self.progress
        settings, ledger, faults = held.settings, held.ledger, Counter(progress.faults)
        for helpers in (self.runners, self.evaluation_runners, self.learners):
            if helpers is not None:
                faults.update(helpers.faults)
                helpers.faults.clear()
        progress.faults, recent = dict(faults), progress.recent_episodes + ledger.account.scores
        progress.recent_episodes = recent[-settings.metrics_num_episodes_for_smoothing :]
        counts = (ledger, held.state.dynamics.findings, held.state.agent.record, progress)
        rounds = self._rounds or [Metrics(held.values())]
        result = results.iteration_result(rounds, self._seconds, *counts, settings, held.obs.names)
        result |= results.unit_results(held, progress, self.collector.down_units)
        ledger.account.scores, progress.reported_violations = [], ledger.monitor.violations
        progress.iteration += 1
        progress.time_total_s += seconds
        progress.remember(results.for_history(result))
        return result | {
            "done": bool(settings.max_real_steps) and held.budget == 0,
            "training_iteration": progress.iteration,
            "iterations_since_restore": progress.iteration - self._restored_at[0],
            "time_this_iter_s": seconds,
            "time_total_s": progress.time_total_s,
            "time_since_restore": progress.time_total_s - self._restored_at[1],
        }
