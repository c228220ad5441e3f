"""Where gradients are worked out: the interface, and its form in this process."""

from collections.abc import Callable
from typing import Protocol

from rllib_mbmpo.dynamics.descent import FitJob, Fitted, here
from rllib_mbmpo.dynamics.model import LearnedModel
from rllib_mbmpo.maml.gradients import Gradients, UpdateJob
from rllib_mbmpo.maml.imagination import ImaginationJob, MetaBatch
from rllib_mbmpo.training.counters import Counters


class Learners(Protocol):
    """Somewhere to run jobs. The agent keeps all state, so losing a learner loses nothing."""

    def descend(self, job: FitJob) -> Callable[[], Fitted]:
        """Starts a fit. Returns what finishes it, and leaves the outcome in the job's tensors."""

    def imagine_and_adapt(self, job: ImaginationJob, model: LearnedModel) -> MetaBatch | None:
        """Does one meta-step's sampling, or returns None to leave that to the runners."""

    def differentiate(self, job: UpdateJob) -> Callable[[int], Gradients]:
        """Returns the equal of `job.gradients`, to be called with 0, 1, 2 and so on."""

    def count_faults(self, counters: Counters) -> None:
        """Adds the losses since the last call to `counters`."""

    def close(self) -> None:
        """Frees what they hold."""


class LocalLearner:
    """Does each job whole, here."""

    def descend(self, job: FitJob) -> Callable[[], Fitted]:
        """See `Learners`."""
        return here(job)

    def imagine_and_adapt(self, job: ImaginationJob, model: LearnedModel) -> None:
        """Leaves it to the runners, which may be remote."""

    def differentiate(self, job: UpdateJob) -> Callable[[int], Gradients]:
        """See `Learners`."""
        return job.gradients

    def count_faults(self, counters: Counters) -> None:
        """Adds nothing: this process cannot be lost and go on."""

    def close(self) -> None:
        """Has nothing to free."""
