"""The part of `MBMPO` that checks a config, reserves resources and sets everything up."""

from __future__ import annotations

from collections.abc import Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any

import gymnasium as gym
import ray
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.callbacks.utils import make_callback
from ray.tune import PlacementGroupFactory, register_env

from rllib_mbmpo.acting import Actor
from rllib_mbmpo.agent import Agent
from rllib_mbmpo.collection import Collector
from rllib_mbmpo.env.making import SHARED_PREFIX, Creator, SpacesOnly, find_creator
from rllib_mbmpo.env.simulator import Simulator
from rllib_mbmpo.errors import InputError, warn
from rllib_mbmpo.logs import read_log
from rllib_mbmpo.mbmpo import metrics, resources, stop_keys, validation
from rllib_mbmpo.mbmpo.config import MBMPOConfig
from rllib_mbmpo.mbmpo.env_runner import make_simulator
from rllib_mbmpo.mbmpo.runner_pool import RunnerPool

# Set while a checkpoint is being opened. It holds the logged data, whose file may be long gone.
IS_RESTORING = ContextVar("IS_RESTORING", default=False)
# RLlib would act on these, though we say that they have no effect.
OVERRULED = (
    "create_local_env_runner",
    "delay_between_env_runner_restarts_s",
    "enable_env_runner_and_connector_v2",
    "enable_rl_module_and_learner",
    "evaluation_parallel_to_training",
    "exploration_config",
    "ignore_env_runner_failures",
    "input_",
    "num_aggregator_actors_per_learner",
    "num_cpus_per_learner",
    "num_learners",
    "torch_compile_learner",
)


class Building(Algorithm):
    """Builds the runners, the learner and the collectors."""

    def __init__(self, config: Any = None, env: Any = None, **kwargs: Any) -> None:
        config = _as_config(config)
        if env is not None:
            config.environment(env)
        self._requested_config = config.copy(copy_frozen=False)
        if unused := validation.without_effect(config):
            reasons = "; ".join(f"{name} ({reason})" for name, reason in unused.items())
            warn(f"These settings have no effect: {reasons}.")
        config = _effective(config)
        # The env comes first, so that one which cannot work is refused before Ray's slow start.
        _, creator = self._get_env_id_and_creator(config.env, config)
        self._first_simulator = make_simulator(creator, config)
        _check_spaces(self._first_simulator.env, config, "The config")
        config.observation_space = self._first_simulator.obs.space
        config.action_space = self._first_simulator.action.space
        if config.shrink_to_cluster:
            if not ray.is_initialized():
                ray.init()
            changes = resources.shrunk_for_this_process(config)
            # A trial's reservation was shrunk, and that was announced, by the driver.
            if changes and not ray.util.get_current_placement_group():
                warn(resources.describe(config, changes))
            config.update_from_dict(changes)
        try:
            super().__init__(config=config, **kwargs)
        except BaseException:
            self.cleanup()  # Or the runners would hold their CPUs for good.
            raise

    def __repr__(self) -> str:
        # Ray prints an actor whose constructor failed, and must not fail at that too.
        config = vars(self).get("config")
        return f"{type(self).__name__}({getattr(config, 'env', '')})"

    @classmethod
    def get_default_config(cls) -> MBMPOConfig:
        """Returns a new `MBMPOConfig`."""
        return MBMPOConfig(algo_class=cls)

    @classmethod
    def default_resource_request(cls, config: Any) -> PlacementGroupFactory:
        """Tells Tune what a trial needs, or as much of that as the cluster has."""
        config = _effective(_as_config(config))
        if cls.__module__.startswith("rllib_mbmpo."):  # A user's subclass may report more.
            stop_keys.check_our_keys(stop_keys.criteria_of_calling_trial(), config)
        if isinstance(config.env, str) and config.env in gym.registry:
            # The trial's process knows nothing of what the user's script has registered.
            register_env(SHARED_PREFIX + config.env, find_creator(config.env))
        if config.shrink_to_cluster and ray.is_initialized():
            if changes := resources.shrunk(config, resources.whole_cluster(), in_trial=True):
                warn(resources.describe(config, changes))
                config.update_from_dict(changes)
        return super().default_resource_request(config)

    @staticmethod
    def _get_env_id_and_creator(env_specifier: Any, config: AlgorithmConfig) -> tuple[Any, Creator]:
        if env_specifier is not None:
            return env_specifier, find_creator(env_specifier)
        spaces = (config.observation_space, config.action_space)
        if config.max_real_steps == 0 and all(space is not None for space in spaces):
            return None, partial(_spaces_only, *spaces)
        raise InputError(
            "No env is set: call config.environment(env). To learn from a log with no env at all, "
            "give observation_space and action_space, and max_real_steps=0."
        )

    @classmethod
    def _should_create_evaluation_env_runners(cls, eval_config: AlgorithmConfig) -> bool:
        """Evaluation shares the training envs, which may be scarce, unless it asks for its own."""
        return bool(eval_config.evaluation_num_env_runners or eval_config.get("__own_env__"))

    def _set_up_metrics(self) -> None:
        """RLlib's last step before `on_algorithm_init`, which may use all that is set up here."""
        super()._set_up_metrics()
        config, timeout = self.config, self.config.env_runner_health_probe_timeout_s
        self._learner = next(iter(self.learner_group.foreach_learner(lambda local: local))).get()
        self._agent: Agent = self._learner.agent
        self.env_runner.adopt(self._first_simulator)
        self._pool = self._evaluation_pool = RunnerPool(self.env_runner_group, timeout)
        if self.eval_env_runner_group is not None:
            self._evaluation_pool = RunnerPool(self.eval_env_runner_group, timeout)
        self._collector = self._make_collector(self._pool)
        self._evaluator = self._make_collector(self._evaluation_pool)
        self._actor = Actor(self._agent.policy, self._simulator.obs, self._simulator.action)
        self._log = metrics.Iteration()
        self._history: list[dict[str, Any]] = []
        self._recent_episodes: list[Any] = []
        self._evaluation: dict[str, Any] | None = None

        _check_spaces(self._simulator.env, self._evaluation_pool.local.env, "The evaluation env")
        for note in self._simulator.notes:
            warn(note)
        if config.initial_data is not None and not IS_RESTORING.get():
            simulator = self._simulator
            self._agent.add_logged(read_log(config.initial_data, simulator.obs, simulator.action))

    @property
    def _simulator(self) -> Simulator:
        return self._pool.local.simulator

    def _make_collector(self, pool: RunnerPool) -> Collector:
        return Collector(
            self._agent,
            pool,
            pool.local.simulator.horizon,
            survive_env_errors=self.config.restart_failed_sub_environments,
            tolerance=self.config.num_consecutive_env_runner_failures_tolerance,
        )

    def _call_back(self, event: str, **arguments: Any) -> None:
        make_callback(
            f"on_{event}",
            self.callbacks,
            getattr(self.config, f"callbacks_on_{event}"),
            kwargs={"algorithm": self, "metrics_logger": self.metrics, **arguments},
        )


def _check_spaces(env: Any, other: Any, label: str) -> None:
    for name in ("observation_space", "action_space"):
        own, given = getattr(env, name), getattr(other, name)
        if given is not None and given != own:
            raise InputError(f"{label} has the {name} {given}, but the env has {own}.")


def _spaces_only(obs: gym.Space[Any], action: gym.Space[Any], _: Mapping[str, Any]) -> SpacesOnly:
    return SpacesOnly(obs, action)


def _as_config(given: Any) -> MBMPOConfig:
    """Returns a checked, unfrozen copy of a config object, its saved state or a dict."""
    if isinstance(given, Mapping) and "class" in given:
        given = MBMPOConfig.from_state(given)
    if isinstance(given, MBMPOConfig):
        config: MBMPOConfig = given.copy(copy_frozen=False)
    else:
        options = given.to_dict() if isinstance(given, AlgorithmConfig) else given
        config = MBMPOConfig().update_from_dict(options or {})
    validation.settings_of(config)
    return config


def _effective(config: MBMPOConfig) -> MBMPOConfig:
    """Rewrites `config` so that RLlib's own set-up does what we promise."""
    defaults = vars(MBMPOConfig())
    config.__dict__.update({name: defaults[name] for name in OVERRULED})
    for name in validation.NUMBERS.keys() & vars(config).keys():
        setattr(config, name, validation.NUMBERS[name].check(name, getattr(config, name)))
    gpus = config.num_gpus_per_learner or config.num_gpus
    if gpus > 1:
        warn(f"MB-MPO uses one GPU, so it reserves 1 instead of {gpus:g}.")
    config.num_gpus = config.num_gpus_per_learner = min(gpus, 1)
    options = {
        k: v for k, v in (config.evaluation_config or {}).items() if k in validation.EVALUATION_KEYS
    }
    if options.keys() & {"env", "env_config", "horizon"}:
        options |= {
            "__own_env__": True,
            "env_config": config.env_config | options.get("env_config", {}),
        }
    config.evaluation_config = options or None
    return config
