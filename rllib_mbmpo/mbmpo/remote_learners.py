"""Learners that are Ray actors. Ray places, watches and restarts them, and carries their work."""

from __future__ import annotations

import time
from typing import Any

import ray
from ray.exceptions import RayError

from rllib_mbmpo.algorithm.learners import Learners, Server, pack


class RemoteLearner:
    """A `Learner` on an actor of one CPU."""

    def __init__(self) -> None:
        self.actor: Any = ray.remote(num_cpus=1, max_restarts=-1)(Server).remote()
        self.restart()

    def restart(self) -> None:
        """See `Learner`."""
        self.send(pack(([], False, None)))

    def is_up(self) -> bool:
        """See `Learner`."""
        if not ray.wait([self._reply], timeout=0)[0]:
            return False
        try:
            return bool(self.receive())
        except OSError:
            self.restart()
            return False

    def send(self, request: bytes) -> None:
        """See `Learner`."""
        self._reply = self.actor.reply.remote(request)

    def receive(self) -> bytes:
        """See `Learner`."""
        try:
            return bytes(ray.get(self._reply))
        except RayError as error:  # The main process does the work, and meets any error in it.
            raise ConnectionError from error

    def close(self) -> None:
        """See `Learner`."""
        ray.kill(self.actor)


def start_learners(count: int) -> Learners:
    """Returns once all are up."""
    learners = Learners([RemoteLearner() for _ in range(count)], are_remote=True)
    try:
        while not learners.connect():
            time.sleep(0.05)
    except BaseException:
        learners.close()
        raise
    return learners
