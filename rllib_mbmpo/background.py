"""Learns in another process, while the user's own loop goes on.

A thread would not do: `act` would queue for Python's lock at each of its many small operations.
"""

import os
import pickle
import signal
import sys
import threading
import time
import warnings
from concurrent.futures import BrokenExecutor, Future, wait
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import cloudpickle
import psutil

from rllib_mbmpo.diagnostics.results import nested
from rllib_mbmpo.env import interrupts
from rllib_mbmpo.env.runners import EpisodeRunner
from rllib_mbmpo.env.simulator import Simulator, without_env
from rllib_mbmpo.errors import InputError, MBMPOWarning, warn
from rllib_mbmpo.holdings import Holdings
from rllib_mbmpo.run import Run
from rllib_mbmpo.storage.checkpoint import Checkpoint

IDLE_S = 120  # Without work, the process gives its memory back after this.
WATCH_S = 0.5  # How often that process checks that its parent is alive.


class Learned(NamedTuple):
    """What the background process sends back: the run without its steps, the result and warnings."""

    checkpoint: Checkpoint
    result: dict[str, Any]
    messages: list[str]


class Background:
    """Runs one iteration at a time on a copy of a run, and then swaps what was learned in."""

    def __init__(self, run: Run) -> None:
        self._run, self._starting = run, threading.RLock()
        self._executor: Any = None
        self._running: Future[dict[str, Any]] | None = None

    def start(self) -> Future[dict[str, Any]]:
        """Returns the result to come. While an iteration is under way, that is its result."""
        run = self._run
        with interrupts.held(), self._starting:
            if self._running and not self._running.done():
                return self._running
            with run.exclusive():
                run.take_in_steps()
                sent, held = Checkpoint.of(run), run.held
            reply = self._submit(_request(sent, held, run.simulator))
            outcome = Future[dict[str, Any]]()
            outcome.set_running_or_notify_cancel()
            reply.add_done_callback(partial(self._finish, held, len(sent.account.scores), outcome))
            self._running = outcome  # Only now is it sure to end.
        return outcome

    def _submit(self, request: bytes) -> Future[Learned]:
        from joblib.externals.loky import ProcessPoolExecutor  # joblib is slow to import.

        if self._executor:
            try:
                return self._executor.submit(_learn, request)
            except BrokenExecutor:  # The background process has died.
                self._executor.shutdown(wait=False, kill_workers=True)
        if not os.path.basename(sys.executable).lower().startswith(("python", "pypy")):
            raise InputError(
                f"learn(wait=False) starts another Python, but sys.executable is {sys.executable!r}. "
                "Set it to an interpreter that has this package, or call learn()."
            )
        self._executor = ProcessPoolExecutor(
            1, timeout=IDLE_S, initializer=_follow_parent, initargs=(os.getpid(),)
        )
        return self._executor.submit(_learn, request)

    def _finish(
        self,
        held: Holdings,
        num_scores: int,
        outcome: Future[dict[str, Any]],
        reply: Future[Learned],
    ) -> None:
        try:
            learned, run = reply.result(), self._run
            state = learned.checkpoint.holdings(held.settings).state.to(
                held.state.dynamics.codes.device
            )
            with run.exclusive():
                if run.held is held:  # No other run has been restored meanwhile.
                    held.state, run.progress = state, learned.checkpoint.progress
                    del held.ledger.account.scores[:num_scores]  # The result has reported these.
                    run.own.take_over()
            for message in learned.messages:
                warn(message)
            outcome.set_result(nested(learned.result))
        except BaseException as error:
            outcome.set_exception(error)
            warn(f"Learning in the background failed, and the policy stays as it was: {error}")

    def wait(self) -> None:
        """Waits for the background iteration, unless that needs a lock which this thread holds."""
        if self._running and not self._run.lock.is_ours:
            wait([self._running])

    def close(self) -> None:
        """Lets the iteration end if it can, and then ends the process."""
        self.wait()
        executor, self._executor = self._executor, None
        if executor:
            executor.shutdown(wait=not self._run.lock.is_ours, kill_workers=True)


def _request(checkpoint: Checkpoint, held: Holdings, simulator: Simulator) -> bytes:
    """Packs the run and the user's functions for the other process. The env stays in this one."""
    given = held.settings.environment
    reward, termination = (f and f.function for f in (simulator.reward, simulator.termination))
    environment = without_env(given, held.obs, held.action, simulator.stated_horizon)
    settings = replace(
        held.settings,
        environment=replace(environment, reward_fn=reward, termination_fn=termination),
        initial_data=None,
        evaluation_interval=None,
        evaluation_config=None,
    )
    try:
        return bytes(cloudpickle.dumps((checkpoint, settings, held.state.dynamics.codes.device)))
    except Exception as error:
        raise InputError(
            "learn(wait=False) sends the reward, the baseline and your other functions to another "
            f"process, and one of them cannot be copied: {error}."
        ) from error


def _follow_parent(parent: int) -> None:
    """Makes this process end with its parent, and ignore the terminal's Ctrl-C."""

    def watch() -> None:
        while psutil.pid_exists(parent) if os.name == "nt" else os.getppid() == parent:
            time.sleep(WATCH_S)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def _learn(request: bytes) -> Learned:
    checkpoint, settings, device = pickle.loads(request)
    runners = EpisodeRunner(lambda _: Simulator(settings.environment), settings)
    held = checkpoint.holdings(settings)
    held.state.to(device)
    run = Run(held, runners)
    run.continue_from(held, checkpoint.progress)
    with warnings.catch_warnings(record=True, action="always", category=MBMPOWarning) as caught:
        result = run.iterate(run.learn, lambda: None)
    messages = [str(each.message) for each in caught if each.category is MBMPOWarning]
    return Learned(Checkpoint.of(run).without("data/"), result, messages)
