"""Spreads the members' fits, the rollouts and the outer step over other processes.

The main process keeps all weights and moments. A share whose learner does not answer is worked out
there, from the same bytes and with the same result.
"""

from __future__ import annotations

import gc
import io
import pickle
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import nn

from rllib_mbmpo.algorithm.imagination import ImaginationJob, MetaBatch, imagine_share
from rllib_mbmpo.data.counters import Counters
from rllib_mbmpo.errors import warn
from rllib_mbmpo.model.rollouts import LearnedModel
from rllib_mbmpo.nets.kernels import keep_freed_memory
from rllib_mbmpo.nets.workers import Result

HEADER_BYTES = 8


class Learner(Protocol):
    """A process that `link.serve` runs in."""

    def connect(self) -> Link | None:
        """Returns a new link to it, or at once None if it is not up yet."""

    def restart(self) -> None:
        """Gives up the link, and prepares another."""

    def close(self) -> None:
        """Ends it."""


class Learners:
    """`Workers` of the `others`, and last of the main process, unless they `are_remote`.

    Attributes:
        links: To those that are up, by their index.
        traffic: The bytes sent to them and received from them so far.
    """

    def __init__(self, others: Sequence[Learner] = (), are_remote: bool = False) -> None:
        self.others, self.are_remote = others, are_remote
        self.links: dict[int, Link] = {}
        self.traffic = self._lost = 0

    @property
    def count(self) -> int:
        """See `Workers`."""
        return len(self.others) + (not self.are_remote)

    def start(self, calls: Sequence[Callable[[], Result]]) -> Callable[[], list[Result]]:
        """See `Workers`."""
        return self._start(calls, None)

    def imagine(self, job: ImaginationJob, model: LearnedModel) -> MetaBatch | None:
        """Does one meta-step's sampling, or returns None to leave that to the runners.

        The user's functions are where the env is.
        """
        if not self.others or any(model.known):
            return None
        calls = [partial(imagine_share, share) for share in job.split(self.count)]
        return MetaBatch.join(self._start(calls, model)())

    def connect(self) -> bool:
        """Takes in those that have come up, and says whether all are."""
        for index, other in enumerate(self.others):
            if index in self.links and self.links[index].is_busy:  # An error left it at its work.
                self._give_up(index)
            if index not in self.links and (link := other.connect()):
                self.links[index] = link
        return len(self.links) == len(self.others)

    def count_faults(self, counters: Counters) -> None:
        """Adds the losses since the last call to `counters`."""
        counters.learners_lost += self._lost
        counters.jobs_redone += self._lost
        self._lost = 0

    def close(self) -> None:
        """Ends the others. Their work is done here from then on."""
        for other in self.others:
            other.close()
        self.others, self.links, self.are_remote = (), {}, False

    def _start(
        self, calls: Sequence[Callable[..., Any]], model: LearnedModel | None
    ) -> Callable[[], list[Any]]:
        self.connect()
        last = self.count - 1
        shares = [[call] for call in calls[:last]] + [[*calls[last:]]]
        away = [share for share in shares[: len(self.others)] if share]
        requests = [self._send(index, share, model) for index, share in enumerate(away)]

        def finish() -> list[Any]:
            own = [call(model) if model else call() for call in calls[sum(map(len, away)) :]]
            missed = {
                index: answer(request, model)[0]
                for index, request in enumerate(requests)
                if index not in self.links
            }
            replies = (
                missed.get(index) or self._receive(index) or answer(request, model)[0]
                for index, request in enumerate(requests)
            )
            return [result for reply in replies for result in reply] + own

        return finish

    def _send(self, index: int, calls: list[Any], model: LearnedModel | None) -> bytes:
        link = self.links.get(index)
        is_new = link is not None and link.model is not model
        request = pack((calls, model is not None, model if is_new else None))
        if link is not None:
            link.model = model or link.model
            self.traffic += len(request)
            try:
                link.send(request)
            except OSError:
                self._lose(index)
        return request

    def _receive(self, index: int) -> Any:
        try:
            reply = self.links[index].receive()
        except OSError:
            return self._lose(index)
        self.traffic += len(reply)
        return pickle.loads(reply)

    def _lose(self, index: int) -> None:
        self._lost += 1
        self._give_up(index)
        warn(f"Learner {index + 1} was lost. Its work is done here until it is back.")

    def _give_up(self, index: int) -> None:
        del self.links[index]
        self.others[index].restart()


def pack(value: Any) -> bytes:
    """Returns what `pickle.loads` turns into a copy of `value`."""
    file = io.BytesIO()
    _Packer(file, protocol=5).dump(value)
    return file.getvalue()


class _Packer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        rebuild = _parameter if isinstance(value, nn.Parameter) else _tensor
        return rebuild, (value.detach().numpy(),)


def _tensor(values: np.ndarray) -> torch.Tensor:
    """Copies them, since BLAS rounds differently at another alignment in memory."""
    return torch.from_numpy(values).clone()


def _parameter(values: np.ndarray) -> nn.Parameter:
    return nn.Parameter(_tensor(values))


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
