"""The socket between the main process and a learner, and the learner's side of the exchange."""

from __future__ import annotations

import gc
import pickle
import socket
from contextlib import suppress
from typing import Any

import torch

from rllib_mbmpo.dynamics.model import LearnedModel
from rllib_mbmpo.nets.kernels import keep_freed_memory
from rllib_mbmpo.training.packing import pack

HEADER_BYTES = 8


class Link:
    """Carries whole messages.

    Attributes:
        model: The one that the learner has kept from an earlier request.
        is_busy: Whether a request is still unanswered.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._socket, self._reader = connection, connection.makefile("rb")
        self.model: LearnedModel | None = None
        self.is_busy = False

    def send(self, message: bytes) -> None:
        """Raises `OSError` if the other side is gone."""
        self.is_busy = True
        self._socket.sendall(len(message).to_bytes(HEADER_BYTES))
        self._socket.sendall(message)

    def receive(self) -> bytes:
        """Waits for a message. Raises `OSError` if the other side is gone."""
        message = self._read(int.from_bytes(self._read(HEADER_BYTES)))
        self.is_busy = False
        return message

    def _read(self, count: int) -> bytes:
        if len(found := self._reader.read(count)) < count:
            raise ConnectionError("The other side has closed the link.")
        return found

    def cut(self) -> None:
        """Makes every call fail, on both sides, even one that is waiting in another thread."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Frees the socket."""
        self.cut()
        self._reader.close()
        self._socket.close()


def answer(request: bytes, kept: LearnedModel | None) -> tuple[list[Any], LearnedModel | None]:
    """Runs a request's calls. Returns their results, and the model to keep for the next."""
    calls, needs_model, model = pickle.loads(request)
    model = model or kept
    return [call(model) if needs_model else call() for call in calls], model


def serve(link: Link, threads: int = 1) -> None:
    """Answers requests until the main process is gone."""
    torch.set_num_threads(threads)
    keep_freed_memory()
    gc.freeze()  # Each request leaves garbage, and a search of all modules would follow.
    kept = None
    with suppress(ConnectionError):
        while True:
            results, kept = answer(link.receive(), kept)
            link.send(pack(results))
