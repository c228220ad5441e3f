"""Spreads the members' fits and the rollouts over other processes.

The main process keeps all weights and moments. A share whose learner does not answer is worked out
there, from the same bytes and with the same result.
"""

from __future__ import annotations

import gc
import io
import math
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import cloudpickle
import numpy as np
import torch
from torch import nn

from rllib_mbmpo.algorithm.imagination import ImaginationJob, MetaBatch, imagine_share
from rllib_mbmpo.data.counters import Counters
from rllib_mbmpo.errors import warn
from rllib_mbmpo.model.rollouts import LearnedModel
from rllib_mbmpo.nets.modes import keep_freed_memory
from rllib_mbmpo.nets.workers import Result
from rllib_mbmpo.plant.tracking import TrackingReward

PRODUCTS_IN_UPDATE = 6  # A layer takes three, in the policy and in the critic.


class Learner(Protocol):
    """Another process, in which a `Server` answers."""

    def is_up(self) -> bool:
        """Says at once whether it can take a request."""

    def send(self, request: bytes) -> None:
        """Returns at once. Raises `OSError` if it is gone."""

    def receive(self) -> bytes:
        """Waits for the reply. Raises `OSError` or `EOFError` if it is gone."""

    def restart(self) -> None:
        """Gives up its request, and prepares for another."""

    def close(self) -> None:
        """Ends it."""


@dataclass
class Link:
    """The model that a learner has kept from an earlier request, and whether one is unanswered."""

    model: LearnedModel | None = None
    is_busy: bool = False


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

    def can_imagine(self, model: LearnedModel) -> bool:
        """Says whether the others can. The user's functions are where the env is."""
        has_users = any(f and not isinstance(f, TrackingReward) for f in model.known)
        return bool(self.others) and not has_users

    def imagine(self, job: ImaginationJob, model: LearnedModel) -> Callable[[], MetaBatch]:
        """Gives one meta-step's sampling to the others alone. Returns what waits for it.

        Each share costs time here, so only as many take one as keep pace with an update.
        """
        update_work = PRODUCTS_IN_UPDATE * job.policy.network.num_weights
        count = min(len(self.others), math.ceil(model.ensemble.network.num_weights / update_work))
        wait = self._start([partial(imagine_share, share) for share in job.split(count)], model)
        return lambda: MetaBatch.join(wait())

    def connect(self) -> bool:
        """Takes in those that have come up, and says whether all are."""
        for index, other in enumerate(self.others):
            if index in self.links and self.links[index].is_busy:  # An error left it at its work.
                self._give_up(index)
            if index not in self.links and other.is_up():
                self.links[index] = Link()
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
            own = [call() for call in calls[sum(map(len, away)) :]]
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
            link.model, link.is_busy = model or link.model, True
            self.traffic += len(request)
            try:
                self.others[index].send(request)
            except OSError:
                self._lose(index)
        return request

    def _receive(self, index: int) -> Any:
        try:
            reply = self.others[index].receive()
        except (OSError, EOFError):
            return self._lose(index)
        self.links[index].is_busy = False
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


class _Packer(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return super().reducer_override(value)
        rebuild = _parameter if isinstance(value, nn.Parameter) else _tensor
        return rebuild, (value.detach().numpy(),)


def _tensor(values: np.ndarray) -> torch.Tensor:
    """Copies them, since BLAS rounds differently at another alignment in memory."""
    return torch.from_numpy(values).clone()


def _parameter(values: np.ndarray) -> nn.Parameter:
    return nn.Parameter(_tensor(values))


def answer(request: bytes, kept: LearnedModel | None) -> tuple[list[Any], LearnedModel | None]:
    """Runs a request's calls. Returns their results, and the model to keep for the next."""
    calls, needs_model, model = pickle.loads(request)
    model = model or kept
    return [call(model) if needs_model else call() for call in calls], model


class Server:
    """Answers the requests to one learner."""

    def __init__(self, threads: int = 1) -> None:
        torch.set_num_threads(threads)
        keep_freed_memory()
        gc.freeze()  # Each request leaves garbage, and a search of all modules would follow.
        self._kept: LearnedModel | None = None

    def reply(self, request: bytes) -> bytes:
        """Runs a request's calls."""
        results, self._kept = answer(request, self._kept)
        return pack(results)
