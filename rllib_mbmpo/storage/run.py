"""The state of a run that is going on: what a checkpoint captures, and a restore replaces."""

import secrets
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from rllib_mbmpo.algorithm.agent import Agent
from rllib_mbmpo.data.counters import Progress
from rllib_mbmpo.env.collection import Collector
from rllib_mbmpo.env.ledger import Journal, Ledger, NoJournal
from rllib_mbmpo.env.own_loop import OwnLoop, PendingAction
from rllib_mbmpo.env.runners import Runners
from rllib_mbmpo.storage.stored_settings import refuse_missing


@dataclass(frozen=True)
class Absent:
    """A checkpoint holds no code. This goes into the next one too, so that it is not forgotten.

    Attributes:
        code: The name of each class, function or object, by its setting.
        unknown: Settings of which a format-1 checkpoint says nothing.
        env_name: What the report calls the env.
        uses_env_methods: Whether the env's own `reward` or `done` was used, or may have been.
    """

    code: dict[str, str] = field(default_factory=dict)
    unknown: list[str] = field(default_factory=list)
    env_name: str = "logged data"
    uses_env_methods: bool = False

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

    @contextmanager
    def __call__(self) -> Iterator[None]:
        """Holds it for a block."""
        if self._holder == threading.get_ident():
            yield
            return
        with self._queue:
            self._lock.acquire()
        try:
            self._holder = threading.get_ident()
            yield
        finally:
            self._holder = None
            self._lock.release()


class Run:
    """An agent, its runners, and the record of how far it has come.

    Attributes:
        runners: Collect and imagine.
        evaluation_runners: Evaluate; the same ones, unless evaluation has envs of its own.
        absent: What the run was trained with, and now lacks.
        exclusive: Keeps other threads from the run, for a block.
    """

    def __init__(
        self, agent: Agent, runners: Runners, evaluation_runners: Runners | None = None
    ) -> None:
        self.runners, self.evaluation_runners = runners, evaluation_runners or runners
        self.absent, self.exclusive = Absent(), Turns()
        self._before_round: Agent | None = None
        self.branch_from({})
        self._journal: Journal = NoJournal()
        self.continue_from(agent, Progress())

    def keep_journal(self, journal: Journal) -> None:
        """Writes each real step to `journal` from now on."""
        self._journal = journal
        self.own.settle()
        self.continue_from(self.agent, self.progress, self.own.pending)

    def continue_from(
        self, agent: Agent, progress: Progress, pending: Mapping[str, PendingAction] | None = None
    ) -> None:
        """Replaces all state. The runners hold none."""
        self.agent, self.progress = agent, progress
        ledger = Ledger(agent.buffer, agent.counters, progress)
        self.collector = Collector(agent, ledger, self._journal)
        self.own = OwnLoop(agent, ledger, self._journal, pending or {})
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
        agent, counters = self.accepted, self.accepted.counters
        return counters.real_steps + len(agent.buffer) + counters.fits + self.progress.iteration

    @property
    def accepted(self) -> Agent:
        """The agent, without a round of learning that is still under way."""
        return self._before_round or self.agent

    @property
    def uses_env_methods(self) -> bool:
        """Whether learning needs the env's own `reward` or `done`. Builds no env to find out."""
        simulator, given = self.runners.built, self.agent.settings.environment
        if simulator is None or "env" in self.absent.code:
            return self.absent.uses_env_methods
        pairs = [(simulator.reward, given.reward_fn), (simulator.termination, given.termination_fn)]
        return any(used and function is None for used, function in pairs)
