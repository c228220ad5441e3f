"""The MB-MPO algorithm: RLlib's interface, over the learning code of `Trainer`."""

import tempfile
import uuid
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.core import COMPONENT_LEARNER_GROUP, COMPONENT_METRICS_LOGGER, DEFAULT_MODULE_ID

from rllib_mbmpo import ray_hooks
from rllib_mbmpo.config.choosing import for_new_run
from rllib_mbmpo.config.locations import location_of
from rllib_mbmpo.config.options import warn_without_effect, with_seed
from rllib_mbmpo.diagnostics.results import flattened, nested
from rllib_mbmpo.env.making import Creator
from rllib_mbmpo.env.runners import EpisodeRunner
from rllib_mbmpo.env.simulator import creator_of
from rllib_mbmpo.errors import InputError, warn
from rllib_mbmpo.holdings import Holdings
from rllib_mbmpo.mbmpo import effective, leases, live_objects, rllib_files, tuning, validation
from rllib_mbmpo.mbmpo.config import MBMPOConfig
from rllib_mbmpo.mbmpo.env_runner import make_simulator
from rllib_mbmpo.mbmpo.persistence import (
    COMPONENT,
    AlgorithmPersistence,
    Trial,
    journal_folder,
    run_in_journal,
)
from rllib_mbmpo.mbmpo.policy_view import PolicyView
from rllib_mbmpo.mbmpo.remote_learners import RemoteLearners
from rllib_mbmpo.mbmpo.runner_pool import RunnerPool
from rllib_mbmpo.run import Run
from rllib_mbmpo.storage.checkpoint import Checkpoint
from rllib_mbmpo.storage.journal_folders import announce_left_behind
from rllib_mbmpo.storage.resuming import STORED, Resumption, journal_to_go_on_in, warn_of_resumption
from rllib_mbmpo.trainer import Trainer

__all__ = ["MBMPO", "MBMPOConfig"]

PEEKED = (
    "num_env_steps_sampled_lifetime",
    *(f"env_runners/{key}" for key in ("num_env_steps_sampled_lifetime", "num_episodes_lifetime")),
    *(
        f"env_runners/episode_{key}"
        for key in ("return_mean", "return_min", "return_max", "len_mean")
    ),
)

# The checkpoint that is being opened. It holds the seed, and a log whose file may be long gone.
_OPENING: ContextVar[Checkpoint | None] = ContextVar("opening", default=None)

ray_hooks.show_trials_to_algorithms()


class MBMPO(ray_hooks.AlgorithmHooks, Algorithm):
    """Model-based meta-policy optimisation (Clavera et al., 2018). Build it from `MBMPOConfig`.

    Attributes:
        trainer: Holds all that is learned. Its episodes and imagination run on the env runners.
    """

    def training_step(self) -> None:
        """Runs one iteration of the paper's Algorithm 1, on the env runners."""
        run, runners = self._run, self._pool
        # The runners take real steps with the adapted policies. A long episode pauses in between.
        for share in run.collect():
            learning = run.fit_ensemble(share)  # On all real data; remote learners share this out.
            for _ in range(learning.num_steps):
                # Each member is a task. The runners imagine in it, with the policy adapted to it.
                rollouts = learning.imagine(runners.imagine)
                learning.update(rollouts)  # The outer step through the inner one; then adapt anew.
            run.deploy(learning)
            self._learner.adopt(run.held)

    def step(self) -> dict[str, Any]:
        """Trains for one iteration, evaluates if that is due, and returns the result."""
        self.set_clock(self._run.progress.iteration, self._run.progress.time_total_s)
        group = self._pool.group
        with self._persistence.rescuing():
            self._revive(self._pool, self.config)
            result = self._run.iterate(self.training_step, self.evaluate)
        self._take_logged(self._pool, "env_runners")
        result["fault_tolerance/num_healthy_workers"] = group.num_healthy_remote_workers()
        result["fault_tolerance/num_remote_worker_restarts"] = group.num_remote_worker_restarts()
        whole = nested(flattened(self.metrics.compile()) | result)
        for key in PEEKED:  # For `metrics.peek`. `metrics.compile` has just cleared these keys.
            self.metrics.log_value(tuple(key.split("/")), result[key], reduce="item")
        former = {key: whole["env_runners"].get(key) for key in ("custom_metrics", "hist_stats")}
        return whole | {key: logged for key, logged in former.items() if logged}

    def evaluate(self, parallel_train_future: Any = None) -> dict[str, Any]:
        """Runs the deterministic meta-policy in the real env. The steps count against the cap."""
        self._take_logged(self._pool, "env_runners")
        self._call_back("evaluate_start")
        if self._evaluation_pool is not self._pool:
            self._revive(self._evaluation_pool, self.evaluation_config)
        if function := self.config.custom_evaluation_function:
            with self._run.evaluating():
                self._evaluation_pool.send_state(self._run.held.state.on_cpu())
                result, steps, _ = function(self, self._evaluation_pool.group)
            self._run.recorder.note(counts={"evaluation_steps": steps})
        else:
            result = self._run.evaluate()
        self._take_logged(self._evaluation_pool, "evaluation", "env_runners")
        self._call_back("evaluate_end", evaluation_metrics=result)
        self._run.progress.evaluation = flattened(result)
        return dict(result)

    def add_data(
        self, source: Any, obs: Any = None, action: Any = None, time: Any = None, **more: Any
    ) -> int:
        """Adds the steps of a log that the run lacks, as `Trainer.add_data` does."""
        return self.trainer.add_data(source, obs, action, time, **more)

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
        storage = kwargs.get("storage")
        self._trial = Trial(*self.trial_places(storage)) if storage else None
        wanted, opening = validation.settings_of(self._requested_config), _OPENING.get()
        self._found = (
            None if opening else run_in_journal(journal_folder(wanted, self._trial), self._trial)
        )
        earlier = self._found.checkpoint if self._found else opening
        # The run's seed is needed before its env is built.
        config.__dict__["__run_seed__"] = (earlier.settings if earlier else with_seed(wanted)).seed
        # The env comes first, so that one which cannot work is refused before Ray's slow start.
        make = partial(make_simulator, self.env_creator_of(config), config, 0)
        self._first_simulator = simulator = EpisodeRunner(
            make, validation.settings_of(config)
        ).open()
        config.observation_space, config.action_space = simulator.obs.space, simulator.action.space
        try:
            effective.shrink_for_this_process(config)
            with ray_hooks.seeding_plainly():
                super().__init__(config=config, **kwargs)
        except BaseException:
            self.cleanup()  # Without this, the runners would hold their CPUs for good.
            raise

    def __repr__(self) -> str:
        # Ray prints an actor whose constructor failed, and must not fail at that too.
        return f"{type(self).__name__}({getattr(vars(self).get('config'), 'env', '')})"

    @classmethod
    def get_default_config(cls) -> MBMPOConfig:
        """Returns a new `MBMPOConfig`."""
        return MBMPOConfig(algo_class=cls)

    @classmethod
    def before_trial(cls, trial: Any, experiment: str) -> None:
        """Refuses a stop key that no result will hold, and lets the trials step while we live."""
        if cls.__module__ == __name__:  # A user's subclass may report more.
            tuning.check_our_keys(trial.stopping_criterion, effective.as_config(trial.config))
        leases.hold_for(experiment)

    before_mutation = staticmethod(tuning.adopt_mutation)

    @classmethod
    def after_trials(cls, experiment: str) -> None:
        """Interrupts the trials that are still running."""
        leases.revoke_for(experiment)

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
        simulator, config = self._first_simulator, self.config
        self._learner = next(iter(self.learner_group.foreach_learner(lambda local: local))).get()
        requested = self._requested_config
        wanted = replace(
            validation.settings_of(requested),
            num_cpus_for_main_process=config.num_cpus_for_main_process,
            cluster=validation.settings_of(config).cluster,
        )
        seeded = replace(wanted, seed=config.get("__run_seed__"))
        seeded = for_new_run(seeded, validation.given_by_user(requested))
        held = Holdings.new(simulator.obs, simulator.action, seeded)
        held.state.to(self._learner.device)
        self.env_runner.adopt(simulator)
        self._pool = self._evaluation_pool = self._pool_of(self.env_runner_group)
        self._pool.open()
        if self.eval_env_runner_group is not None:
            self._evaluation_pool = self._pool_of(self.eval_env_runner_group)
        self._run = Run(held, self._pool, self._evaluation_pool)
        if config.num_learners:
            self._run.learners = self._remote_learners = RemoteLearners(config.num_learners)
        self._persistence = AlgorithmPersistence(self, self._run, requested, wanted, self._trial)
        self.trainer = Trainer.around(self._persistence)
        self.follow_run()
        with self._run.evaluating():  # An evaluation env that cannot work is refused now.
            self._evaluation_pool.inspect()
        for note in simulator.notes:
            warn(note)
        found, self._found = self._found, None
        if _OPENING.get() is None:
            self._persistence.start(found)
        if self._trial is None:
            if found:
                warn_of_resumption(found)
            announce_left_behind(journal_folder(wanted, None) or None)

    def cleanup(self) -> None:
        """Ends the learners too, and lets go of the journal."""
        if hasattr(self, "_remote_learners"):
            self._remote_learners.close()
        if hasattr(self, "_persistence"):
            self._persistence.close(may_rescue=False)
        super().cleanup()

    def _pool_of(self, group: Any) -> RunnerPool:
        own = [leases.experiment_key(self._trial.experiment)] if self._trial else []
        group.local_env_runner.controller_for = lambda seed: self._run.held.state.controller(
            seed=seed
        )
        return RunnerPool(group, self.config.env_runner_health_probe_timeout_s, own)

    def follow_run(self) -> None:
        """Points RLlib's module and iteration count at the run's present state."""
        self.set_clock(self._run.progress.iteration, self._run.progress.time_total_s)
        self._learner.adopt(self._run.held)
        self._policy = PolicyView(self._run)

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

    def compute_actions(
        self,
        observations: Mapping[Any, Any],
        state: Mapping[Any, Any] | None = None,
        **options: Any,
    ) -> Any:
        """Does `compute_single_action` for each value of `observations`, and keeps their keys."""
        return self._policy.for_each(observations, state, **options)

    def export_policy_model(
        self, export_dir: Any, policy_id: str = DEFAULT_MODULE_ID, onnx: int | None = None
    ) -> None:
        """Writes `model.pt`, or with `onnx` `model.onnx`, into the folder `export_dir`."""
        self.get_policy(policy_id).export_model(export_dir, onnx)

    def export_policy_checkpoint(self, export_dir: Any, policy_id: str = DEFAULT_MODULE_ID) -> None:
        """Writes a checkpoint for `load_policy`. The journal stays as it is."""
        PolicyView.check_id(policy_id)
        checkpoint = Checkpoint.of(self._run)
        with self._persistence.staging(checkpoint, location_of(export_dir)) as folder:
            checkpoint.write(folder)

    def get_policy(self, policy_id: str = DEFAULT_MODULE_ID) -> PolicyView:
        """Returns what 2023 scripts use of a `Policy`."""
        PolicyView.check_id(policy_id)
        return self._policy

    def get_module(self, module_id: str = DEFAULT_MODULE_ID) -> Any:
        """Returns the RLModule, which always holds the present meta-policy."""
        return self._learner.module.get(module_id)

    def set_weights(self, weights: dict[str, Any]) -> None:
        """Replaces the meta-policy with what `get_weights` returned. The next real steps use it."""
        self.learner_group.set_weights(weights)
        agent = self._run.held.state.agent
        agent.start_from_policy()
        agent.record.updates = max(1, agent.record.updates)

    # Saving and restoring

    def get_checkpointable_components(self) -> list[Any]:
        """Names none: the learner's state is in our archive."""
        return []

    def get_ctor_args_and_kwargs(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Saves the config as it was asked for, so that a larger cluster can honour it later."""
        state = self._requested_config.get_state()
        state["journal"] = False if state["journal"] is False else None
        return (live_objects.shareable(state),), {}

    def get_state(
        self, components: Any = None, *, not_components: Any = None, **kwargs: Any
    ) -> Any:
        """Returns a copy of the whole state, or of the named components."""
        state: dict[str, Any] = {COMPONENT_METRICS_LOGGER: self.metrics.get_state()}
        if self.is_asked_for(COMPONENT, components, not_components):
            state[COMPONENT] = Checkpoint.of(self._run)
        elif self.is_asked_for(COMPONENT_LEARNER_GROUP, components, not_components):
            parts = self.parts_asked_for(COMPONENT_LEARNER_GROUP, components)
            state[COMPONENT_LEARNER_GROUP] = self.learner_group.get_state(
                components=parts, **kwargs
            )
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        """Takes over what `get_state` returned. The next call to each runner carries it there."""
        if COMPONENT in state:
            self._persistence.restore(state[COMPONENT], None)
        if COMPONENT_LEARNER_GROUP in state:
            self.learner_group.set_state(state[COMPONENT_LEARNER_GROUP])
        if COMPONENT_METRICS_LOGGER in state:
            self.metrics.set_state(state[COMPONENT_METRICS_LOGGER])

    def save(self, checkpoint_dir: Any = None) -> Any:
        """Saves as Tune does, and returns its record of the checkpoint, which is a path too."""
        saved = self._persistence.save_by_tune(partial(super().save, checkpoint_dir))
        return ray_hooks.SavedPath.of(saved.checkpoint, saved.metrics)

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
        return self._persistence.write(path, filesystem, state)

    def restore_from_path(self, path: Any, *, filesystem: Any = None) -> None:
        """Continues from a checkpoint; or from a run's folder, with its journal."""
        with rllib_files.opened(path, filesystem) as (folder, resumed):
            ours = resumed.checkpoint if resumed else Checkpoint.read(folder)
            self.set_state(rllib_files.read_state(folder))
            self._persistence.restore(ours, resumed, folder)

    def restore(self, checkpoint_path: Any) -> None:
        """Continues from a checkpoint, from a run's folder, or from whatever `save()` returned."""
        with self._persistence.to_restore(checkpoint_path) as (folder, resumed):
            self._load(folder, resumed)

    @classmethod
    def from_checkpoint(cls, path: Any, filesystem: Any = None, *, config: Any = None) -> Self:
        """Rebuilds the algorithm that wrote a checkpoint. This reads pickle: trust the source.

        Args:
            path: A checkpoint, a run's folder, or whatever `save()` returned.
            filesystem: The pyarrow filesystem that `path` is on, if not the local one.
            config: Replaces the saved config; or, as a dict, changes some of its settings.

        Raises:
            InputError: The checkpoint is damaged or too new, or does not fit `config`.
        """
        is_off = isinstance(config, dict) and config.get("journal") is False
        with rllib_files.opened(path, filesystem, not is_off and STORED) as (folder, resumed):
            opening = Checkpoint.read(folder, prefixes=())
            kind, has_log = cls, isinstance(config, dict) and config.get("initial_data") is not None
            if config is None or isinstance(config, dict):
                is_named = resumed and opening.options.get("journal")
                journal = journal_to_go_on_in(opening, resumed if is_named else None)
                changes = {"journal": journal} | (config or {})
                kind, config = rllib_files.read_algorithm(folder, changes)
            token = _OPENING.set(opening)
            try:
                algo: Self = (kind if kind and issubclass(kind, cls) else cls)(config)
            finally:
                _OPENING.reset(token)
            try:
                algo._load(folder, resumed)
                if has_log:  # The log may have grown, under the same name.
                    algo.add_data(algo.config.initial_data)
            except BaseException:
                algo.stop()
                raise
        return algo

    def _load(self, folder: Path, resumed: Resumption | None) -> None:
        """Loads as Tune does, with RLlib's callback and any subclass's files; then adds the journal."""
        super().restore(tune.Checkpoint(folder))
        if resumed:
            self._persistence.restore(resumed.checkpoint, resumed)
