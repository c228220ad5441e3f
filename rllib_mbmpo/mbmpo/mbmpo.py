"""The MB-MPO algorithm: RLlib's interface, over the learning code of `Trainer`."""

from __future__ import annotations

import os
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Self

import numpy as np
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.core import COMPONENT_LEARNER_GROUP, COMPONENT_METRICS_LOGGER, DEFAULT_MODULE_ID

from rllib_mbmpo import ray_hooks
from rllib_mbmpo.core.options import warn_without_effect
from rllib_mbmpo.env.making import Creator
from rllib_mbmpo.env.simulator import creator_of
from rllib_mbmpo.errors import InputError, warn
from rllib_mbmpo.mbmpo import effective, rllib_files, stop_keys, validation
from rllib_mbmpo.mbmpo.config import MBMPOConfig
from rllib_mbmpo.mbmpo.env_runner import make_simulator
from rllib_mbmpo.mbmpo.policy_view import PolicyView
from rllib_mbmpo.mbmpo.runner_pool import RunnerPool
from rllib_mbmpo.storage.checkpoint import Checkpoint
from rllib_mbmpo.storage.locations import folder_for, is_remote
from rllib_mbmpo.storage.run_folders import find_checkpoint
from rllib_mbmpo.trainer import Trainer
from rllib_mbmpo.training.agent import Agent
from rllib_mbmpo.training.loop import Loop
from rllib_mbmpo.training.results import flattened, nested

__all__ = ["MBMPO", "MBMPOConfig"]

COMPONENT = "mbmpo"
RESCUE_FOLDER = "checkpoint_rescue"
# Set while a checkpoint is being opened. It holds the logged data, whose file may be long gone.
_IS_RESTORING = ContextVar("is_restoring", default=False)

ray_hooks.show_trials_to_algorithms()


class MBMPO(ray_hooks.AlgorithmHooks, Algorithm):
    """Model-based meta-policy optimisation (Clavera et al., 2018). Build it from `MBMPOConfig`.

    Attributes:
        trainer: Holds all that is learned. Its episodes and imagination run on the env runners.
    """

    def training_step(self) -> None:
        """Runs one iteration of the paper's Algorithm 1."""
        loop = self._loop
        loop.collect()
        loop.fit_ensemble()
        for step in range(loop.agent.settings.meta.num_maml_steps):
            rollouts = loop.imagine_and_adapt()
            loop.update_meta_policy(rollouts, step)

    def step(self) -> dict[str, Any]:
        """Trains for one iteration, evaluates if that is due, and returns the result."""
        progress, group = self._loop.progress, self._pool.group
        self.set_clock(progress.iteration, progress.time_total_s)
        with self._rescuing_real_data():
            self._revive(self._pool, self.config)
            result = self._loop.iterate(self.training_step, self.evaluate)
        self._take_logged(self._pool, "env_runners")
        result["fault_tolerance/num_healthy_workers"] = group.num_healthy_remote_workers()
        result["fault_tolerance/num_remote_worker_restarts"] = group.num_remote_worker_restarts()
        return nested(flattened(self.metrics.compile()) | result)

    def evaluate(self, parallel_train_future: Any = None) -> dict[str, Any]:
        """Runs the deterministic meta-policy in the real env. The steps count against the cap."""
        self._take_logged(self._pool, "env_runners")
        self._call_back("evaluate_start")
        if self._evaluation_pool is not self._pool:
            self._revive(self._evaluation_pool, self.evaluation_config)
        if function := self.config.custom_evaluation_function:
            result, steps, _ = function(self, self._evaluation_pool.group)
            self._loop.agent.counters.evaluation_steps += steps
        else:
            result = self._loop.evaluate()
        self._take_logged(self._evaluation_pool, "evaluation", "env_runners")
        self._call_back("evaluate_end", evaluation_metrics=result)
        self._loop.progress.evaluation = flattened(result)
        return dict(result)

    def _revive(self, pool: RunnerPool, config: MBMPOConfig) -> None:
        if restarted := pool.revive():
            arguments = {"env_runner_group": pool.group, "env_runner_indices": restarted}
            make_callback(
                "on_env_runners_recreated",
                self.callbacks,
                config.callbacks_on_env_runners_recreated,
                kwargs={"algorithm": self, "is_evaluation": config.in_evaluation, **arguments},
            )

    def _take_logged(self, pool: RunnerPool, *key: str) -> None:
        if logged := pool.take_logged():
            self.metrics.aggregate(logged, key=key)

    def _call_back(self, event: str, **arguments: Any) -> None:
        make_callback(
            f"on_{event}",
            self.callbacks,
            getattr(self.config, f"callbacks_on_{event}"),
            kwargs={"algorithm": self, "metrics_logger": self.metrics, **arguments},
        )

    # Building

    def __init__(self, config: Any = None, env: Any = None, **kwargs: Any) -> None:
        self._requested_config = effective.as_config(config, env)
        warn_without_effect(validation.without_effect(self._requested_config))
        config = effective.for_rllib(self._requested_config)
        # The env comes first, so that one which cannot work is refused before Ray's slow start.
        self._first_simulator = simulator = make_simulator(self.env_creator_of(config), config)
        config.observation_space, config.action_space = simulator.obs.space, simulator.action.space
        try:
            effective.shrink_for_this_process(config)
            super().__init__(config=config, **kwargs)
        except BaseException:
            self.cleanup()  # Or the runners would hold their CPUs for good.
            raise

    def __repr__(self) -> str:
        # Ray prints an actor whose constructor failed, and must not fail at that too.
        return f"{type(self).__name__}({getattr(vars(self).get('config'), 'env', '')})"

    @classmethod
    def get_default_config(cls) -> MBMPOConfig:
        """Returns a new `MBMPOConfig`."""
        return MBMPOConfig(algo_class=cls)

    @classmethod
    def before_trial(cls, trial: Any) -> None:
        """Refuses a stop key that no result will hold. A user's subclass may report more."""
        if cls.__module__ == __name__:
            stop_keys.check_our_keys(trial.stopping_criterion, effective.as_config(trial.config))

    @classmethod
    def default_resource_request(cls, config: Any) -> tune.PlacementGroupFactory:
        """Tells Tune what a trial needs, or as much of that as the cluster has."""
        return super().default_resource_request(effective.for_trial(config))

    @staticmethod
    def env_creator_of(config: Any) -> Creator:
        """Returns what builds the env of `config`, in any process."""
        return creator_of(validation.settings_of(config).environment)

    def finish_setup(self) -> None:
        """Builds the trainer over the runners, on the learner's device."""
        simulator, timeout = self._first_simulator, self.config.env_runner_health_probe_timeout_s
        self._learner = next(iter(self.learner_group.foreach_learner(lambda local: local))).get()
        self._settings = validation.settings_of(self._requested_config, cpus_of=self.config)
        agent = Agent(simulator.obs, simulator.action, self._settings).to(self._learner.device)
        self.env_runner.adopt(simulator)
        self._pool = self._evaluation_pool = RunnerPool(self.env_runner_group, timeout)
        if self.eval_env_runner_group is not None:
            self._evaluation_pool = RunnerPool(self.eval_env_runner_group, timeout)
            self._evaluation_pool.simulator  # noqa: B018  # Building it checks its spaces.
        self._loop = Loop(agent, self._pool, self._evaluation_pool)
        self.trainer = Trainer._around(self._loop)
        self._share_policy()
        for note in simulator.notes:
            warn(note)
        if not _IS_RESTORING.get():
            self.trainer._add_log(self._settings.initial_data)

    def _share_policy(self) -> None:
        self._learner.adopt(self._loop.agent)
        self._policy = PolicyView(self._loop)

    # Acting

    def get_initial_state(self) -> list[np.ndarray]:
        """Returns the `state` for an episode's first step; empty for a policy without history."""
        return self._policy.get_initial_state()

    def compute_single_action(
        self,
        observation: Any = None,
        state: Sequence[np.ndarray] | None = None,
        *,
        prev_action: Any = None,
        prev_reward: float | None = None,
        explore: bool | None = False,
        full_fetch: bool = False,
        policy_id: str = DEFAULT_MODULE_ID,
        obs: Any = None,
    ) -> Any:
        """Returns an action within the action space, in the env's units and dtype.

        Args:
            observation: As the env gives it.
            state: From `get_initial_state()` or the last call. A policy with history needs it.
            prev_action: The action last applied. `lstm_use_prev_action` needs it after the first
                step. Otherwise it defaults to the action last returned.
            prev_reward: The last reward. `lstm_use_prev_reward` needs it after the first step.
            explore: Whether to add the policy's noise.
            full_fetch: Whether to return the triple even without a `state`.
            policy_id: There is only the default one.
            obs: Another name for `observation`.

        Returns:
            The action; or, given a `state`, `(action, next_state, info)`.
        """
        triple = self.get_policy(policy_id).compute_single_action(
            obs if observation is None else observation,
            state,
            prev_action=prev_action,
            prev_reward=prev_reward,
            explore=explore,
        )
        return triple[0] if state is None and not full_fetch else triple

    compute_action = compute_single_action

    def get_policy(self, policy_id: str = DEFAULT_MODULE_ID) -> PolicyView:
        """Returns what 2023 scripts use of a `Policy`."""
        PolicyView.check_id(policy_id)
        return self._policy

    def get_module(self, module_id: str = DEFAULT_MODULE_ID) -> Any:
        """Returns the RLModule, which always holds the present meta-policy."""
        return self._learner.module.get(module_id)

    def set_weights(self, weights: dict[str, Any]) -> None:
        """Replaces the meta-policy with what `get_weights` returned."""
        self.learner_group.set_weights(weights)
        self._loop.agent.adapted.copy_(self._loop.agent.policy.weights.detach())

    # Saving and restoring

    def get_checkpointable_components(self) -> list[Any]:
        """Names none: the learner's state is in our archive."""
        return []

    def get_ctor_args_and_kwargs(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Saves the config as it was asked for, so that a larger cluster can honour it later."""
        return (self._requested_config.get_state(),), {}

    def get_state(
        self, components: Any = None, *, not_components: Any = None, **kwargs: Any
    ) -> Any:
        """Returns a copy of the whole state, or of the named components."""
        state: dict[str, Any] = {COMPONENT_METRICS_LOGGER: self.metrics.get_state()}
        if self.is_asked_for(COMPONENT, components, not_components):
            state[COMPONENT] = Checkpoint.of(self._loop)
        elif self.is_asked_for(COMPONENT_LEARNER_GROUP, components, not_components):
            parts = self.parts_asked_for(COMPONENT_LEARNER_GROUP, components)
            state[COMPONENT_LEARNER_GROUP] = self.learner_group.get_state(
                components=parts, **kwargs
            )
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        """Takes over what `get_state` returned. The next call to each runner carries it there."""
        if COMPONENT in state:
            given = validation.given_by_user(self._requested_config)
            state[COMPONENT].restore(self._loop, self._settings, given)
            self._share_policy()
            self.set_clock(self._loop.progress.iteration, self._loop.progress.time_total_s)
        if COMPONENT_LEARNER_GROUP in state:
            self.learner_group.set_state(state[COMPONENT_LEARNER_GROUP])
        if COMPONENT_METRICS_LOGGER in state:
            self.metrics.set_state(state[COMPONENT_METRICS_LOGGER])

    def save_to_path(
        self,
        path: Any = None,
        *,
        state: Any = None,
        filesystem: Any = None,
        use_msgpack: bool = False,
    ) -> str:
        """Writes a checkpoint to the folder `path`, by default a new one, and returns its path."""
        if use_msgpack:
            raise InputError("use_msgpack is not supported. Our own state holds no pickle anyway.")
        path = path or Path(tempfile.gettempdir(), f"mbmpo-{uuid.uuid4().hex}")
        rest = dict(state or self.get_state())
        ours: Checkpoint = rest.pop(COMPONENT)
        with folder_for(path, filesystem) as folder:
            rllib_files.write(self, folder, rest)
            ours.write(folder)  # Last, since a folder counts as a checkpoint once it has this file.
        return os.fspath(path if is_remote(path, filesystem) else folder)

    def restore_from_path(self, path: Any, *, filesystem: Any = None) -> None:
        """Continues from a checkpoint, or from the newest in a run's folder, with this config."""
        with rllib_files.local_folder(path, filesystem) as folder:
            ours = Checkpoint.read(folder)
            self.set_state({**rllib_files.read_state(folder), COMPONENT: ours})

    def restore(self, checkpoint_path: Any) -> None:
        """Like `restore_from_path`. Also takes whatever `save()` returned."""
        if isinstance(checkpoint_path, str | os.PathLike):
            path = os.fspath(checkpoint_path)
            checkpoint_path = tune.Checkpoint(
                path if is_remote(path) else find_checkpoint(path).absolute()
            )
        super().restore(checkpoint_path)

    @classmethod
    def from_checkpoint(cls, path: Any, filesystem: Any = None, *, config: Any = None) -> Self:
        """Rebuilds the algorithm that wrote a checkpoint. This reads pickle: trust the source.

        Args:
            path: A checkpoint, a run's folder, or whatever `save()` returned.
            filesystem: The pyarrow filesystem that `path` is on, if not the local one.
            config: Replaces the saved config; or, as a dict, changes some of its settings.
        """
        with rllib_files.local_folder(path, filesystem) as folder:
            Checkpoint.read(folder, prefixes=())
            kind = cls
            if config is None or isinstance(config, dict):
                kind, config = rllib_files.read_algorithm(folder, config or {})
            token = _IS_RESTORING.set(True)
            try:
                algo: Self = (kind if kind and issubclass(kind, cls) else cls)(config)
            finally:
                _IS_RESTORING.reset(token)
            try:
                algo.load_checkpoint(str(folder))
            except BaseException:
                algo.stop()
                raise
        return algo

    @contextmanager
    def _rescuing_real_data(self) -> Iterator[None]:
        """Saves a checkpoint if an error would otherwise take fresh real steps with it."""
        steps_before = self._loop.agent.counters.real_steps
        try:
            yield
        except Exception as error:
            if self._loop.agent.counters.real_steps > steps_before:
                folder, filesystem = self.trial_folder() or (self.logdir, None)
                try:
                    path = self.save_to_path(f"{folder}/{RESCUE_FOLDER}", filesystem=filesystem)
                except Exception as second:
                    error.add_note(f"Saving the real steps taken so far failed too: {second}")
                else:
                    error.add_note(f"All real steps taken so far are saved in {path}")
            raise
