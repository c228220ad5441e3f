"""Spreads the members' fits and the tasks' rollouts and meta-gradients over Ray actors.

The driver keeps all weights and moments. A share whose learner does not answer is worked out there,
with the same result.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import Any

import ray
import torch
from ray.exceptions import RayActorError
from torch import Tensor

from rllib_mbmpo.dynamics.descent import FitJob, Fitted, descend
from rllib_mbmpo.dynamics.model import LearnedModel
from rllib_mbmpo.errors import warn
from rllib_mbmpo.maml.gradients import Gradients, UpdateJob
from rllib_mbmpo.maml.imagination import ImaginationJob, MetaBatch, imagine_and_adapt
from rllib_mbmpo.mbmpo.packing import pack
from rllib_mbmpo.training.counters import Counters


class RemoteLearner:
    """The actor. It answers None where a restart has cost it what an earlier call brought."""

    def __init__(self) -> None:
        torch.set_num_threads(1)
        self._model: LearnedModel | None = None
        self._update: UpdateJob | None = None

    def call(self, request: bytes) -> bytes:
        """Runs the method that the request names, with the arguments that follow."""
        method, *arguments = pickle.loads(request)
        return pack(getattr(self, method)(*arguments))

    def ping(self) -> None:
        """Shows that it is up."""

    def descend(self, jobs: list[FitJob]) -> list[Fitted]:
        """Fits some members."""
        return [descend(job) for job in jobs]

    def imagine(self, job: ImaginationJob, model: LearnedModel | None) -> MetaBatch | None:
        """Samples for some tasks, in `model` or else in the last one."""
        self._model = model or self._model
        return imagine_and_adapt(job, self._model) if self._model else None

    def begin_update(self, job: UpdateJob) -> Gradients:
        """Keeps the job, and returns the gradients of its first step."""
        self._update = job
        return job.gradients(0)

    def gradients(self, step: int, policy: Tensor, critic: Tensor) -> Gradients | None:
        """Returns those of a later step, at the given weights."""
        if self._update is None:
            return None
        self._update.policy.weights.data, self._update.critic.weights.data = policy, critic
        return self._update.gradients(step)


class LearnerPool:
    """`Learners` on actors of one CPU each, which Ray restarts when they die.

    Attributes:
        traffic: The bytes sent to them and received from them so far.
    """

    def __init__(self, count: int) -> None:
        remote = ray.remote(num_cpus=1, max_restarts=-1)(RemoteLearner)
        self.actors: list[Any] = [remote.remote() for _ in range(count)]
        self.traffic = self._learners_lost = self._jobs_redone = 0
        self._models: dict[int, LearnedModel] = {}
        self._absent = {index: actor.ping.remote() for index, actor in enumerate(self.actors)}

    def wait(self) -> None:
        """Returns once all have started."""
        ray.wait([*self._absent.values()], num_returns=len(self._absent))

    def close(self) -> None:
        """Ends the actors."""
        while self.actors:
            ray.kill(self.actors.pop())

    def count_faults(self, counters: Counters) -> None:
        """See `Learners`."""
        counters.learners_lost += self._learners_lost
        counters.jobs_redone += self._jobs_redone
        self._learners_lost = self._jobs_redone = 0

    def descend(self, job: FitJob) -> Callable[[], Fitted]:
        """See `Learners`. Each member is fitted alone, so even its rounding ignores their number."""
        singles = job.singles()
        count = min(len(self.actors), len(singles))
        shares = [singles[index::count] for index in range(count)]
        replies = self._send([("descend", share) for share in shares])

        def finish() -> Fitted:
            pairs = zip(shares, replies(), strict=True)
            done = [reply or [*map(descend, share)] for share, reply in pairs]
            return job.take([done[n % count][n // count] for n in range(len(singles))])

        return finish

    def imagine_and_adapt(self, job: ImaginationJob, model: LearnedModel) -> MetaBatch | None:
        """See `Learners`. The user's functions are where the env is."""
        if any(model.known):
            return None
        shares, held = job.split(len(self.actors)), self._models
        requests = [
            ("imagine", share, None if held.get(index) is model else model)
            for index, share in enumerate(shares)
        ]
        replies = self._send(requests)()
        self._models = {index: model for index, reply in enumerate(replies) if reply}
        pairs = zip(shares, replies, strict=True)
        return MetaBatch.join([reply or imagine_and_adapt(share, model) for share, reply in pairs])

    def differentiate(self, job: UpdateJob) -> Callable[[int], Gradients]:
        """See `Learners`. The rollouts travel once, and the weights with each step."""
        shares = job.split(len(self.actors))

        def gradients(step: int) -> Gradients:
            if step:
                weights = job.policy.weights.detach(), job.critic.weights.detach()
                replies = self._send([("gradients", step, *weights)] * len(shares), rejoin=False)
            else:
                replies = self._send([("begin_update", share) for share in shares])
            pairs = zip(shares, replies(), strict=True)
            return Gradients.join([reply or share.gradients(step) for share, reply in pairs])

        return gradients

    def _send(
        self, requests: Sequence[tuple[Any, ...]], rejoin: bool = True
    ) -> Callable[[], list[Any]]:
        """Gives one to each learner. Returns what waits for the replies: None for a missing one."""
        if rejoin:
            self._take_back()
        calls = {}
        for index, request in enumerate(requests):
            if index not in self._absent:
                packed = pack(request)
                self.traffic += len(packed)
                calls[index] = self.actors[index].call.remote(packed)
        return lambda: [self._reply(index, calls.get(index)) for index in range(len(requests))]

    def _reply(self, index: int, call: Any) -> Any:
        if call is None:
            return None
        try:
            packed = ray.get(call)
            self.traffic += len(packed)
            reply = pickle.loads(packed)
        except RayActorError:
            reply = None
        if reply is None:
            self._absent[index] = self.actors[index].ping.remote()
            self._learners_lost, self._jobs_redone = self._learners_lost + 1, self._jobs_redone + 1
            self._models.pop(index, None)
            warn(f"Learner {index + 1} was lost. Its work is done here until it is back.")
        return reply

    def _take_back(self) -> None:
        for index, ping in list(self._absent.items()):
            if ray.wait([ping], timeout=0)[0]:
                try:
                    ray.get(self._absent.pop(index))
                except RayActorError:
                    self._absent[index] = self.actors[index].ping.remote()
