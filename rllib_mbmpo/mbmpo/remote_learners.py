"""Learners that are Ray actors. Ray places, watches and restarts them.

Their work goes over a socket of their own: a call through Ray takes as long as the work in it.
"""

from __future__ import annotations

import hmac
import secrets
import socket
import time
from contextlib import closing, suppress
from typing import Any

import ray
from ray.exceptions import RayActorError

from rllib_mbmpo.algorithm.learners import Learners, Link, serve
from rllib_mbmpo.errors import TrainingError

TOKEN_BYTES = 32
CONNECT_TIMEOUT_S, ACCEPT_TIMEOUT_S = 5.0, 60.0


class LearnerActor:
    """Listens on its node's address, until one caller has shown the token that only Ray carries."""

    def listen(self) -> tuple[tuple[str, int], bytes]:
        """Opens a port, and returns its address and a new token."""
        host = ray.util.get_node_ip_address()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._server = socket.create_server((host, 0), family=family)
        self._server.settimeout(ACCEPT_TIMEOUT_S)
        self._token = secrets.token_bytes(TOKEN_BYTES)
        return (host, self._server.getsockname()[1]), self._token

    def serve(self) -> None:
        """Works for that caller until it is gone."""
        with self._server:
            while not self._is_ours(connection := self._server.accept()[0]):
                connection.close()
        with closing(_link_over(connection)) as link:
            serve(link)

    def _is_ours(self, connection: socket.socket) -> bool:
        connection.settimeout(CONNECT_TIMEOUT_S)
        with suppress(OSError):
            return hmac.compare_digest(connection.recv(TOKEN_BYTES), self._token)
        return False


class RemoteLearner:
    """A `Learner` on an actor of one CPU.

    Attributes:
        refusal: Why its port could not be reached, if it could not.
    """

    def __init__(self) -> None:
        self.actor: Any = ray.remote(num_cpus=1, max_restarts=-1)(LearnerActor).remote()
        self.refusal = ""
        self._link: Link | None = None
        self.restart()

    def restart(self) -> None:
        """See `Learner`."""
        self._drop_link()
        self._listening = self.actor.listen.remote()

    def connect(self) -> Link | None:
        """See `Learner`."""
        if not ray.wait([self._listening], timeout=0)[0]:
            return None
        try:
            address, token = ray.get(self._listening)
            self._serving = self.actor.serve.remote()
            connection = socket.create_connection(address, CONNECT_TIMEOUT_S)
            connection.sendall(token)
        except (RayActorError, OSError) as error:
            if not isinstance(error, RayActorError):
                self.refusal = f"{address[0]}, port {address[1]} ({error})"
            self.restart()
            return None
        self._link = link = _link_over(connection)
        # A node that vanishes closes no socket, but Ray notices.
        self._serving.future().add_done_callback(lambda _: link.cut())
        return link

    def close(self) -> None:
        """See `Learner`."""
        self._drop_link()
        ray.kill(self.actor)

    def _drop_link(self) -> None:
        if self._link:
            self._link.close()
        self._link = None


def _link_over(connection: socket.socket) -> Link:
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Link(connection)


def start_learners(count: int) -> Learners:
    """Returns once all are up."""
    others = [RemoteLearner() for _ in range(count)]
    learners = Learners(others, are_remote=True)
    try:
        while not learners.connect():
            if refusals := [other.refusal for other in others if other.refusal]:
                raise TrainingError(
                    f"Cannot reach the learner at {refusals[0]}. Learners need any TCP port to be "
                    "open between the nodes; num_learners=0 needs none."
                )
            time.sleep(0.05)
    except BaseException:
        learners.close()
        raise
    return learners
