"""Spreads work over the env runners, and notices every loss.

`foreach_env_runner` drops the replies of dead runners without a word, and an exception in a call
kills the actor. So each reply carries its job's index, and exceptions come back as values.
"""

from __future__ import annotations

import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import ray
from ray.rllib.env.env_runner_group import EnvRunnerGroup

from rllib_mbmpo import ray_hooks
from rllib_mbmpo.algorithm.imagination import ImaginationJob, MetaBatch, imagine_share
from rllib_mbmpo.data.plant import KnownFunctions
from rllib_mbmpo.env.functions import UserFunction
from rllib_mbmpo.env.jobs import Episode, EpisodeJob
from rllib_mbmpo.env.simulator import Simulator
from rllib_mbmpo.errors import TrainingError, warn
from rllib_mbmpo.learning import imagine_here
from rllib_mbmpo.mbmpo.env_runner import MBMPOEnvRunner
from rllib_mbmpo.mbmpo.leases import Permit, granted
from rllib_mbmpo.model.learned_model import LearnedModel
from rllib_mbmpo.state import State


class RunnerPool:
    """Runs jobs on the remote runners that answer, or in this process if none does."""

    def __init__(self, group: EnvRunnerGroup, probe_timeout_s: float, leases: list[str]) -> None:
        """This process may step an env only while all of `leases` hold."""
        self._permit = Permit(leases)
        self.group, self._probe_timeout_s = group, probe_timeout_s
        self.faults = Counter[str]()
        self._logged: list[Any] = []
        self._incarnations: dict[int, str] = {}
        self._shared_model: tuple[LearnedModel, ray.ObjectRef[LearnedModel]] | None = None
        self._ping(timeout_s=None)

    @property
    def local(self) -> MBMPOEnvRunner:
        """The runner in this process."""
        runner: MBMPOEnvRunner = self.group.local_env_runner
        return runner

    @property
    def simulator(self) -> Simulator:
        """What is known about the env."""
        return self.local.simulator

    @property
    def built(self) -> Simulator | None:
        """The local simulator, if it has been built."""
        return self.local.episodes.built

    def take_logged(self) -> list[Any]:
        """Returns what the user's callbacks have logged on the runners since the last call."""
        logged, self._logged = [entry for entry in self._logged if entry], []
        return logged

    def open(self) -> None:
        """Builds the env of each remote runner, or else the one in this process."""
        if self._incarnations:
            _raise_failures(
                self._call("prepare", [None] * len(self._incarnations)), "Making the env"
            )
        else:
            self.local.prepare()

    def inspect(self) -> None:
        """Builds the env once in this process, to know its limit; and never beside a runner's."""
        if self.built is None:
            self.release()
            self.local.prepare()

    def release(self) -> None:
        """Closes every env that can be built again."""
        self.local.release()
        if self._incarnations:
            self._call("release", [None] * len(self._incarnations))

    def close(self) -> None:
        """Closes the envs. `MBMPO.stop` ends the runners too."""
        self.release()
        self.local.stop()

    def send_state(self, state: State) -> None:
        """Lets the user call `sample()` on the remote runners."""
        self.available()
        if self._incarnations:
            self._call("take_state", [state] * len(self._incarnations))

    def revive(self) -> list[int]:
        """Takes restarted runners back into service, without waiting for any. Returns their ids."""
        return list(self.group.probe_unhealthy_env_runners(timeout_seconds=0.2))

    def available(self) -> int:
        """Counts the runners that answer, so that no real step is charged to one that was dead before."""
        self._ping(self._probe_timeout_s)
        return len(self._incarnations) or 1

    def _ping(self, timeout_s: float | None) -> None:
        ids = self.group.healthy_worker_ids()
        answers = {}
        if ids:
            answers = dict(
                self.group.foreach_env_runner(
                    _identify,
                    remote_worker_ids=ids,
                    local_env_runner=False,
                    timeout_seconds=timeout_s,
                )
            )
        for runner_id in set(ids) - set(answers):
            ray_hooks.mark_unhealthy(self.group, runner_id)
        for runner_id, incarnation in list(self._incarnations.items()):
            if answers.get(runner_id) != incarnation:
                self._note_loss(runner_id)
        self._incarnations = dict(sorted(answers.items()))

    def _note_loss(self, runner_id: int) -> None:
        del self._incarnations[runner_id]
        self.faults["runners_lost"] += 1
        warn(f"Env runner {runner_id} was lost. Its work is done elsewhere until it is back.")

    def _call(self, method: str, jobs: Sequence[Any], *shared: Any) -> list[Any]:
        """Gives one job to each runner. The reply of a lost one is None."""
        self.local.release()  # The local env may hold the plant's only connection.
        ids = list(self._incarnations)[: len(jobs)]
        calls: list[Callable[..., Any]] = [
            partial(_guarded, method, index, job, *shared) for index, job in enumerate(jobs)
        ]
        replies = dict(
            self.group.foreach_env_runner(
                calls, kwargs=[{}] * len(ids), remote_worker_ids=ids, local_env_runner=False
            )
        )
        for index in set(range(len(ids))) - set(replies):
            self.faults["jobs_redone"] += 1
            self._note_loss(ids[index])
        return [replies.get(index) for index in range(len(jobs))]

    def run_episodes(self, jobs: list[EpisodeJob]) -> list[Episode | None]:
        """Runs up to `available()` episodes side by side."""
        if self._incarnations:
            with granted() as lease:
                replies = self._call("run", jobs, [*self._permit.keys, lease])
        else:
            replies = [_guarded("run", 0, job, self._permit.keys, self.local)[1] for job in jobs]
        episodes: list[Episode | None] = []
        for reply in replies:
            if isinstance(reply, _Failure):  # The env could not be rebuilt, so it took no step.
                episodes.append(Episode(self.local.simulator.no_steps(), error=str(reply)))
            else:
                episodes.append(reply and reply[0])
                self._logged += reply[1:] if reply else []
        return episodes

    def imagine(self, job: ImaginationJob, model: LearnedModel) -> MetaBatch:
        """Shares the rollouts out. A lost share is redone here, with the same result."""
        self._permit()
        self.available()
        if not self._incarnations or model.device.type != "cpu":
            return imagine_here(job, model)
        are_users = [isinstance(function, UserFunction) for function in model.known]
        if self._shared_model is None or self._shared_model[0] is not model:
            ours = (
                None if is_users else f for f, is_users in zip(model.known, are_users, strict=True)
            )
            self._shared_model = (model, ray.put(replace(model, known=KnownFunctions._make(ours))))
        shares = job.split(len(self._incarnations))
        replies = self._call("imagine", shares, self._shared_model[1], are_users)
        _raise_failures(replies, "Imagination")
        pairs = zip(shares, replies, strict=True)
        return MetaBatch.join([reply or imagine_share(share, model) for share, reply in pairs])


class _Failure(str):
    """A traceback. Text crosses processes even where the exception would not."""


def _raise_failures(replies: list[Any], work: str) -> None:
    for reply in replies:
        if isinstance(reply, _Failure):
            raise TrainingError(f"{work} failed on an env runner.\n{reply}")


def _identify(runner: MBMPOEnvRunner) -> tuple[int, str]:
    return runner.worker_index, runner.incarnation


def _guarded(method: str, index: int, *arguments: Any) -> tuple[int, Any]:
    *inputs, runner = arguments
    try:
        return index, getattr(runner, method)(*inputs)
    except Exception:
        return index, _Failure(traceback.format_exc())
