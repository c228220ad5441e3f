"""Learns in another process, while the user's own loop goes on.

A thread would not do: `act` would queue for Python's lock at each of its many small operations.
"""

from __future__ import annotations

import pickle
import warnings
from concurrent.futures import BrokenExecutor, Future, wait
from dataclasses import fields, replace
from functools import partial
from typing import Any, NamedTuple

import cloudpickle
import torch
from joblib.externals.loky import ProcessPoolExecutor

from rllib_mbmpo.algorithm.agent import Agent
from rllib_mbmpo.config.options import as_options, labelled, parse, with_labelled
from rllib_mbmpo.diagnostics.results import nested
from rllib_mbmpo.env.runners import EpisodeRunner, LocalRunners
from rllib_mbmpo.env.simulator import Simulator
from rllib_mbmpo.errors import InputError, MBMPOWarning, warn
from rllib_mbmpo.loop import Loop
from rllib_mbmpo.storage.checkpoint import Checkpoint

IDLE_S = 120  # The process ends by itself after this, even if its parent was killed.


class Learned(NamedTuple):
    """The run after the iteration and without its steps, its settings, its result and its warnings."""

    checkpoint: Checkpoint
    options: dict[str, Any]
    result: dict[str, Any]
    messages: list[str]


class Background:
    """Runs one iteration at a time on a copy of a run, and then hands the run what was learned."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._executor: Any = None
        self._running: Future[dict[str, Any]] | None = None

    def start(self) -> Future[dict[str, Any]]:
        """Returns the result to come. While an iteration is under way, that is its result."""
        loop = self._loop
        if self._running and not self._running.done():
            return self._running
        with loop.exclusive():
            loop.take_in_steps()
            sent, agent = Checkpoint.of(loop), loop.agent
            request = _request(sent, agent, loop.runners.simulator)
        self._executor = self._executor or ProcessPoolExecutor(1, timeout=IDLE_S)
        self._running = outcome = Future[dict[str, Any]]()
        outcome.set_running_or_notify_cancel()
        self._executor.submit(_learn, request).add_done_callback(
            partial(self._finish, agent, sent, outcome)
        )
        return outcome

    def _finish(
        self,
        agent: Agent,
        sent: Checkpoint,
        outcome: Future[dict[str, Any]],
        reply: Future[Learned],
    ) -> None:
        try:
            learned, loop = reply.result(), self._loop
            chosen = {label: learned.options[label] for label in agent.counters.left_open}
            settings = parse(with_labelled(as_options(agent.settings), chosen))
            taught = learned.checkpoint.agent(settings).to(agent.device)
            with loop.exclusive():
                if loop.agent is agent:  # And no other run has been restored meanwhile.
                    _merge(loop, taught, sent, learned.checkpoint)
            for message in learned.messages:
                warn(message)
            outcome.set_result(nested(learned.result))
        except BaseException as error:
            if isinstance(error, BrokenExecutor):
                self._executor = None
            outcome.set_exception(error)
            warn(f"Learning in the background failed, and the policy stays as it was: {error}")

    def wait(self) -> None:
        """Returns once no iteration is under way."""
        wait([self._running] if self._running else [])

    def close(self) -> None:
        """Lets the iteration end, and then the process."""
        self.wait()
        if self._executor:
            self._executor.shutdown()
        self._executor = None


def _request(checkpoint: Checkpoint, agent: Agent, simulator: Simulator) -> bytes:
    """Takes the functions along, and leaves the env here."""
    given, spaces = agent.settings.environment, (agent.obs.space, agent.action.space)
    reward, termination = (f and f.function for f in (simulator.reward, simulator.termination))
    environment = replace(
        given,
        env=None,
        env_config={},
        units=given.units and {name: {} for name in given.units},
        observation_space=spaces[0],
        action_space=spaces[1],
        horizon=simulator.stated_horizon,
        reward_fn=reward,
        termination_fn=termination,
    )
    settings = replace(
        agent.settings,
        environment=environment,
        initial_data=None,
        evaluation_interval=None,
        evaluation_config=None,
    )
    try:
        return bytes(cloudpickle.dumps((checkpoint, settings, agent.device)))
    except Exception as error:
        raise InputError(
            "learn(wait=False) sends the reward, the baseline and your other functions to another "
            f"process, and one of them cannot be copied: {error}."
        ) from error


def _learn(request: bytes) -> Learned:
    checkpoint, settings, device = pickle.loads(request)
    torch.set_num_threads(max(1, int(settings.num_cpus_for_main_process)))
    runners = LocalRunners(EpisodeRunner(lambda _: Simulator(settings.environment), settings))
    agent = checkpoint.agent(settings).to(device)
    loop = Loop(agent, runners)
    loop.continue_from(agent, checkpoint.progress)
    with warnings.catch_warnings(record=True, action="always", category=MBMPOWarning) as caught:
        result = loop.iterate(loop.learn, lambda: None)
    after, options = Checkpoint.of(loop), labelled(as_options(agent.settings))
    return Learned(
        replace(
            after, arrays={f"agent/{name}": array for name, array in after.part("agent/").items()}
        ),
        {label: options[label] for label in agent.counters.left_open},
        result,
        [str(each.message) for each in caught if each.category is MBMPOWarning],
    )


def _merge(loop: Loop, taught: Agent, sent: Checkpoint, learned: Checkpoint) -> None:
    """Keeps what the real steps have changed since `sent`, and takes the rest from `learned`."""
    agent, counters, before = loop.agent, loop.agent.counters, sent.counters
    counters.unfitted_steps -= before.unfitted_steps
    for name in (field.name for field in fields(counters) if field.name != "unfitted_steps"):
        if getattr(counters, name) == getattr(before, name):
            setattr(counters, name, getattr(taught.counters, name))
    taught.logged_keys = agent.logged_keys
    vars(agent).update(vars(taught), counters=counters, buffer=agent.buffer)
    agent.take_codes(agent.codes)
    progress, after = loop.progress, learned.progress
    after.new_episodes = progress.new_episodes[len(sent.description["progress"]["new_episodes"]) :]
    for field in fields(progress):
        setattr(progress, field.name, getattr(after, field.name))
    loop.own.take_over()
