"""The MB-MPO algorithm."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from ray._private.dict import flatten_dict, unflatten_dict
from ray.rllib.callbacks.utils import make_callback

from rllib_mbmpo.advice import advise, check_functions
from rllib_mbmpo.mbmpo import metrics
from rllib_mbmpo.mbmpo.config import MBMPOConfig
from rllib_mbmpo.mbmpo.inference import Inference
from rllib_mbmpo.mbmpo.persistence import Persistence
from rllib_mbmpo.mbmpo.runner_pool import RunnerPool

__all__ = ["MBMPO", "MBMPOConfig"]


class MBMPO(Inference, Persistence):
    """Model-based meta-policy optimisation (Clavera et al., 2018). Build it from `MBMPOConfig`."""

    def training_step(self) -> None:
        """Runs one iteration: collect, fit the ensemble, then meta-learn inside it."""
        agent, simulator, log = self._agent, self._simulator, self._log

        with log.timing("sampling"):
            self._collector.collect()
            check_functions(agent, simulator)
        with log.timing("model_fit"):
            log.world, log.fit = agent.fit_models(simulator.rules)
            advise(agent, log.fit, reward_is_learned=simulator.reward is None)

        for step in range(agent.settings.meta.num_maml_steps):
            with log.timing("imagination"):
                job = agent.imagination_job(simulator.horizon)
                meta_batch = self._pool.imagine_and_adapt(job, log.world)
            with log.timing("meta_update"):
                log.updates.append(agent.meta_update(meta_batch, step))

        with log.timing("imagination"):
            log.forecast = agent.forecast_return(simulator.rules, simulator.horizon)

    def step(self) -> dict[str, Any]:
        """Trains for one iteration, evaluates if that is due, and returns the result."""
        self._log = metrics.Iteration()
        interval = self.config.evaluation_interval
        with self._rescuing_real_data(), _torch_threads(self.config.num_cpus_for_main_process):
            self._revive(self._pool, self.config)
            self.training_step()
            self._take_logged(self._pool, ("env_runners",))
            if interval and (self.iteration + 1) % interval == 0:
                with self._log.timing("evaluation"):
                    self.evaluate()
        return self._result()

    def evaluate(self, parallel_train_future: Any = None) -> dict[str, Any]:
        """Runs the deterministic meta-policy in the real env. The steps count against the cap."""
        self._call_back("evaluate_start")
        if self._evaluation_pool is not self._pool:
            self._revive(self._evaluation_pool, self.evaluation_config)
        if function := self.config.custom_evaluation_function:
            result, steps, _ = function(self, self._evaluation_pool.group)
            self._agent.counters["evaluation_steps"] += steps
        else:
            options = self.config.evaluation_config or {}
            scores = self._evaluator.evaluate(
                int(self.config.evaluation_duration),
                options.get("seed"),
                options.get("explore", False),
            )
            result = metrics.evaluation_result(scores)
        self._take_logged(self._evaluation_pool, ("evaluation", "env_runners"))
        self._call_back("evaluate_end", evaluation_metrics=result)
        self._evaluation = result
        return dict(result)

    def _revive(self, pool: RunnerPool, config: MBMPOConfig) -> None:
        if restarted := pool.revive():
            make_callback(
                "on_env_runners_recreated",
                self.callbacks,
                config.callbacks_on_env_runners_recreated,
                kwargs={
                    "algorithm": self,
                    "env_runner_group": pool.group,
                    "env_runner_indices": restarted,
                    "is_evaluation": config.in_evaluation,
                },
            )

    def _take_logged(self, pool: RunnerPool, key: tuple[str, ...]) -> None:
        self._agent.counters.update(pool.events)
        if logged := [entry for entry in pool.logged if entry]:
            self.metrics.aggregate(logged, key=key)
        pool.events.clear()
        pool.logged.clear()

    def _result(self) -> dict[str, Any]:
        agent, collector, group = self._agent, self._collector, self._pool.group
        self._log.new_episodes, collector.finished = collector.finished, []
        recent = [*self._recent_episodes, *self._log.new_episodes]
        self._recent_episodes = recent[-int(self.config.metrics_num_episodes_for_smoothing) :]
        evaluation = self._evaluation
        if evaluation is None and self.config.evaluation_interval:
            evaluation = metrics.evaluation_result([])
        result = metrics.iteration_result(
            self._log, agent.counters, self._recent_episodes, evaluation, agent.ensemble.size
        )
        self._history.append({k: v for k, v in result.items() if isinstance(v, int | float)})
        result |= {
            "fault_tolerance/num_healthy_workers": group.num_healthy_remote_workers(),
            "fault_tolerance/num_remote_worker_restarts": group.num_remote_worker_restarts(),
            "done": bool(agent.settings.max_real_steps) and collector.budget == 0,
        }
        return dict(unflatten_dict(flatten_dict(self.metrics.compile()) | result))


@contextmanager
def _torch_threads(cpus: float) -> Iterator[None]:
    """Uses the cores reserved for this process. Tune would leave it one thread, whatever it has."""
    before = torch.get_num_threads()
    torch.set_num_threads(max(1, int(cpus)))
    try:
        yield
    finally:
        torch.set_num_threads(before)
