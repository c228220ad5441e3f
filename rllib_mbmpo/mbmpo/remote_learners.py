"""Learners that are Ray actors. Ray places, watches and restarts them, and carries their work."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import ray
import torch
from ray.exceptions import RayError, RayTaskError

from rllib_mbmpo.errors import TrainingError, warn
from rllib_mbmpo.model.descent import FitJob, Fitted


class _Learner:
    def __init__(self) -> None:
        torch.set_num_threads(1)

    def ping(self) -> None:
        """Returns once this process is up."""

    def run(self, job: FitJob) -> Fitted:
        return job.run()


class RemoteLearners:
    """Actors of one CPU each. They keep no state, so this process can do a lost actor's job."""

    def __init__(self, count: int) -> None:
        """Returns once all are up, or says why one cannot start."""
        kind: Any = ray.remote(num_cpus=1, max_restarts=-1)(_Learner)
        self.actors = [kind.remote() for _ in range(count)]
        self._restarts: dict[int, ray.ObjectRef[None]] = {}  # A ping to each lost learner.
        self.faults = Counter[str]()
        try:
            ray.get([actor.ping.remote() for actor in self.actors])
        except BaseException as error:
            self.close()
            if isinstance(error, RayError):
                raise TrainingError(f"A learner cannot start on its node.\n{error}") from None
            raise

    def __len__(self) -> int:
        return len(self.actors)

    def run(self, jobs: Sequence[FitJob]) -> list[Fitted]:
        """Runs one job on each learner that is up, and the other jobs in this process."""
        if self._restarts:
            answered, _ = ray.wait(
                [*self._restarts.values()], num_returns=len(self._restarts), timeout=0
            )
            self._restarts = {i: ping for i, ping in self._restarts.items() if ping not in answered}
        replies = {
            index: self.actors[index].run.remote(job)
            for index, job in enumerate(jobs)
            if index not in self._restarts
        }
        return [
            self._fetch(index, replies.get(index)) or job.run() for index, job in enumerate(jobs)
        ]

    def _fetch(self, index: int, reply: ray.ObjectRef[Fitted] | None) -> Fitted | None:
        try:
            return None if reply is None else ray.get(reply)
        except RayTaskError:
            return None  # The job itself has failed. It will fail here too, with its traceback.
        except RayError:
            self.faults.update(["learners_lost", "jobs_redone"])
            # Without retries the ping would fail while the actor restarts, and pass for its return.
            self._restarts[index] = self.actors[index].ping.options(max_task_retries=-1).remote()
            warn(f"Learner {index + 1} was lost. Its work is done here until it is back.")
            return None

    def close(self) -> None:
        """Ends the actors. Once Ray has shut down they are gone, and `ray.kill` would start it anew."""
        actors, self.actors = self.actors, []
        for actor in actors if ray.is_initialized() else ():
            ray.kill(actor)
