"""The state of a run that is going on: what a checkpoint captures, and a restore replaces."""

import secrets
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from rllib_mbmpo.algorithm.agent import Agent
from rllib_mbmpo.data.progress import Progress
from rllib_mbmpo.env import interrupts
from rllib_mbmpo.env.collection import Collector
from rllib_mbmpo.env.own_loop import OwnLoop
from rllib_mbmpo.env.recorder import Journal, NoJournal, Recorder
from rllib_mbmpo.env.runners import Runners
from rllib_mbmpo.env.simulator import Simulator, without_env
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.storage.stored_settings import refuse_missing


@dataclass(frozen=True)
class Absent:
    """What a loaded run lacks, since a checkpoint holds no code. Its next checkpoint says so too.

    Attributes:
        code: The name of each class, function or object, by its setting.
        unknown: Settings of which a format-1 checkpoint says nothing.
        env_name: What the report calls the env.
        uses_env_methods: Whether the env's own `reward` or `done` was used, or may have been.
        horizon: The limit of an episode that the env stated.
        unvouched_env: The env's name, if only the checkpoint gives it and building it runs its code.
    """

    code: dict[str, str] = field(default_factory=dict)
    unknown: list[str] = field(default_factory=list)
    env_name: str = "logged data"
    uses_env_methods: bool = False
    horizon: int | None = None
    unvouched_env: str | None = None

    def check(self, settings: Collection[str]) -> None:
        """Refuses to go on if one of `settings` is absent."""
        refuse_missing(
            {key: name for key, name in self.code.items() if key in settings}, "Trainer.load"
        )


class Turns:
    """A re-entrant lock that its last holder cannot take back ahead of a thread that is waiting.

    With a plain one, a loop of `train()` calls could keep a saving thread out for good.
    """

    def __init__(self) -> None:
        self._queue, self._lock = threading.RLock(), threading.RLock()
        self._holder: int | None = None

    @property
    def is_ours(self) -> bool:
        """Whether this thread holds it."""
        return self._holder == threading.get_ident()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        """Holds it for a block."""
        is_nested = self.is_ours
        if not is_nested:
            with self._queue, self._lock:  # Whoever holds the queue is next.
                pass
        with self._lock:
            try:
                self._holder = threading.get_ident()
                yield
            finally:
                self._holder = self._holder if is_nested else None


class Run:
    """An agent, its runners, and the record of how far it has come.

    Attributes:
        runners: Collect and imagine.
        evaluation_runners: Evaluate; the same ones, unless evaluation has envs of its own.
        absent: What the run was trained with, and now lacks.
        lock: Keeps other threads from the run, for a block.
        recorder: Journals and books what happens in this process.
    """

    def __init__(
        self, agent: Agent, runners: Runners, evaluation_runners: Runners | None = None
    ) -> None:
        self.runners, self.evaluation_runners = runners, evaluation_runners or runners
        self.absent, self.lock = Absent(), Turns()
        self._before_round: Agent | None = None
        self.branch_from({})
        self._journal: Journal = NoJournal()
        self.continue_from(agent, Progress())

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Keeps other threads and the handlers of signals from the run, for a short block."""
        with interrupts.held(), self.lock():
            yield

    def keep_journal(self, journal: Journal) -> None:
        """Writes each real step to `journal` from now on."""
        self._journal = journal
        self.continue_from(self.agent, self.progress)

    def continue_from(self, agent: Agent, progress: Progress) -> None:
        """Replaces all state. The runners hold none."""
        self.agent, self.progress = agent, progress
        self.recorder = Recorder(self._journal.own_file, agent.ledger.book)
        self.collector = Collector(lambda: self.agent, self._journal, self.recorder)
        self.own = OwnLoop(agent.ledger, self.recorder)
        self._restored_at = (progress.iteration, progress.time_total_s)

    def branch_from(self, lineage: Mapping[str, int]) -> None:
        """Begins a new branch of the run's history, as each start and each restore does."""
        self._ancestors, self._branch = dict(lineage), secrets.token_hex(6)

    @property
    def lineage(self) -> dict[str, int]:
        """The `age` to which each branch had come on the way to the present state."""
        return self._ancestors | {self._branch: self.age}

    @property
    def age(self) -> int:
        """Grows with all that would be a loss: each step, added row, fit and iteration."""
        ledger, fits = self.agent.ledger, self.accepted.fit_state.fits
        return ledger.account.real_steps + len(ledger.dataset) + fits + self.progress.iteration

    @property
    def accepted(self) -> Agent:
        """The agent, without a round of learning that is still under way."""
        return self._before_round or self.agent

    @property
    def simulator(self) -> Simulator:
        """What learning needs to know of the env. It builds none that only a checkpoint names."""
        name, agent = self.absent.unvouched_env, self.agent
        if self.runners.built or name is None:
            return self.runners.simulator
        if self.absent.uses_env_methods:
            raise InputError(
                f"This run learns with the reward or done method of its env, and building {name} "
                f"runs its code. If you trust it, pass it: Trainer.load(folder, env={name!r})."
            )
        return Simulator(
            without_env(agent.settings.environment, agent.obs, agent.action, self.absent.horizon)
        )

    @property
    def stated_horizon(self) -> int | None:
        """The limit of an episode, if the env or the user has stated one. Builds no env."""
        return (self.runners.built and self.runners.built.stated_horizon) or self.absent.horizon

    @property
    def uses_env_methods(self) -> bool:
        """Whether learning needs the env's own `reward` or `done`. Builds no env to find out."""
        simulator, given = self.runners.built, self.agent.settings.environment
        if simulator is None or "env" in self.absent.code:
            return self.absent.uses_env_methods
        pairs = [(simulator.reward, given.reward_fn), (simulator.termination, given.termination_fn)]
        return any(used and function is None for used, function in pairs)
