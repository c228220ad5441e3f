"""The fluent config. docs/config.md describes every setting."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import asdict, is_dataclass
from typing import TYPE_CHECKING, Any, Self

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.models import MODEL_DEFAULTS
from ray.rllib.utils.from_config import NotProvided

from rllib_mbmpo import legacy
from rllib_mbmpo.env.watchdog import DEFAULT_TIMEOUT_S
from rllib_mbmpo.errors import InputError, suggestion
from rllib_mbmpo.logs import is_minari_id
from rllib_mbmpo.mbmpo import validation
from rllib_mbmpo.mbmpo.env_runner import MBMPOEnvRunner
from rllib_mbmpo.mbmpo.learner import MBMPOLearner
from rllib_mbmpo.mbmpo.rl_module import MBMPOModule
from rllib_mbmpo.settings import DynamicsSettings, MetaSettings, NetworkSettings, Settings

if TYPE_CHECKING:
    from rllib_mbmpo.mbmpo.mbmpo import MBMPO

UNSET: Any = NotProvided


class MBMPOConfig(AlgorithmConfig):
    """Configures `MBMPO`. A setting is used, named in a warning, or refused; never ignored.

    Example:
        >>> algo = MBMPOConfig().environment("Pendulum-v1").debugging(seed=0).build_algo()
        >>> result = algo.train()
    """

    def __init__(self, algo_class: type | None = None) -> None:
        from rllib_mbmpo.mbmpo.mbmpo import MBMPO

        super().__init__(algo_class=algo_class or MBMPO)
        defaults = Settings()
        self.horizon: int | None = None
        self.reward_fn: Callable[..., Any] | None = None
        self.termination_fn: Callable[..., Any] | None = None
        self.num_tasks = defaults.num_tasks
        self.max_real_steps = defaults.max_real_steps
        self.history_length = defaults.history_length
        self.train_batch_size = defaults.train_batch_size
        self.initial_data: str | None = None
        self.use_gae = True
        self.__dict__.update(asdict(MetaSettings()))
        self.dynamics_model = _with_lists(DynamicsSettings()) | {
            "custom_model": None,
            "normalize_data": True,
        }
        self.model = deepcopy(MODEL_DEFAULTS) | _with_lists(NetworkSettings())
        self.model |= {"free_log_std": True, "vf_share_layers": False}
        self.shrink_to_cluster = True
        self._retired: dict[str, Any] = {}

        self.env_runner_cls = MBMPOEnvRunner
        self.metrics_num_episodes_for_smoothing = 5
        self.sample_timeout_s = DEFAULT_TIMEOUT_S
        self.num_consecutive_env_runner_failures_tolerance = 5
        self.env_runner_health_probe_timeout_s = 10.0
        self.ignore_env_runner_failures = True
        self.delay_between_env_runner_restarts_s = 0.0
        self.log_sys_usage = False

    def environment(
        self,
        env: Any = UNSET,
        *,
        env_config: Mapping[str, Any] = UNSET,
        horizon: int | None = UNSET,
        reward_fn: Callable[..., Any] | None = UNSET,
        termination_fn: Callable[..., Any] | None = UNSET,
        **other: Any,
    ) -> Self:
        """Sets the env.

        Args:
            env: A Gymnasium id, a name from `register_env`, a dotted path, a class or a function.
            env_config: Its arguments.
            horizon: The most steps of an episode. By default, the env's own limit.
            reward_fn: `(obs, action, next_obs) -> rewards` on NumPy batches. By default the env's
                `reward` method, or else learned.
            termination_fn: `(next_obs) -> booleans`. By default its `done` method, or else learned.
            **other: RLlib's other env settings.
        """
        own = {"horizon": horizon, "reward_fn": reward_fn, "termination_fn": termination_fn}
        return self._route("environment", {"env": env, "env_config": env_config, **own, **other})

    def training(
        self,
        *,
        num_tasks: int | None = UNSET,
        max_real_steps: int | None = UNSET,
        initial_data: str | os.PathLike[str] | None = UNSET,
        history_length: int = UNSET,
        dynamics_model: Mapping[str, Any] = UNSET,
        **other: Any,
    ) -> Self:
        """Sets how training goes.

        Args:
            num_tasks: The tasks of a meta-step. By default, one per ensemble member.
            max_real_steps: A hard cap on real steps, evaluation included.
            initial_data: A log of real steps, which replaces the random warm-up.
            history_length: How many observations the ensemble and the policy see.
            dynamics_model: Settings of the ensemble, merged into the present ones.
            **other: `train_batch_size`, `model`, and the settings of imagination and meta-learning
                such as `num_maml_steps` and `inner_lr`.
        """
        own = {
            "num_tasks": num_tasks,
            "max_real_steps": max_real_steps,
            "initial_data": initial_data,
            "history_length": history_length,
            "dynamics_model": dynamics_model,
        }
        return self._route("training", own | other)

    def env_runners(self, **options: Any) -> Self:
        """Sets `num_env_runners`, `sample_timeout_s` and the runners' resources."""
        return self._route("env_runners", options)

    def resources(self, **options: Any) -> Self:
        """Sets `num_gpus`, `num_cpus_for_main_process` and `shrink_to_cluster`."""
        return self._route("resources", options)

    def evaluation(self, **options: Any) -> Self:
        """Sets `evaluation_interval`, `evaluation_duration` and `evaluation_config`."""
        return self._route("evaluation", options)

    def fault_tolerance(self, **options: Any) -> Self:
        """Sets what happens when a runner or an env fails."""
        return self._route("fault_tolerance", options)

    def rl_module(self, **options: Any) -> Self:
        """Takes `model_config`, which means the same as `training(model=...)`."""
        given = options.pop("model_config", {})
        if is_dataclass(given) and not isinstance(given, type):
            unchanged = vars(type(given)())
            given = {key: value for key, value in vars(given).items() if value != unchanged[key]}
        self._set("model", given)
        return self._route("rl_module", options)

    def rollouts(self, **options: Any) -> Self:
        """The 2023 name of `env_runners`."""
        return self.env_runners(**options)

    def exploration(self, **options: Any) -> Self:
        """The 2023 home of `explore` and `exploration_config`."""
        return self.env_runners(**options)

    def update_from_dict(self, config_dict: Mapping[str, Any]) -> Self:
        """Applies a flat dict of settings, under today's names or those of 2023."""
        for key, value in config_dict.items():
            self._set(key, value)
        return self

    def _route(self, section: str, options: Mapping[str, Any]) -> Self:
        """Passes RLlib's own settings to its method `section`, and sets the others here."""
        method = getattr(super(), section)
        parameters = inspect.signature(method).parameters
        for given, value in options.items():
            key = legacy.RENAMED_KEYS.get(given, given)
            if value is NotProvided:
                continue
            if key in parameters and key != "model" and key not in legacy.RETIRED_KEYS:
                method(**{key: value})
            else:
                self._set(key, value)
        return self

    def _set(self, key: str, value: Any) -> None:
        key = legacy.RENAMED_KEYS.get(key, key)
        if key in ("model", "dynamics_model", "env_config") and not isinstance(value, Mapping):
            if value is not None:
                raise InputError(f"{key} must be a dict, but is {value!r}.")
        elif key in ("model", "dynamics_model"):
            value = legacy.current_model(value) if key == "model" else value
            setattr(self, key, {**getattr(self, key), **value})
        elif key == "initial_data" and isinstance(value, str | os.PathLike):
            # A Tune trial runs in a folder of its own.
            base = os.environ.get("TUNE_ORIG_WORKING_DIR", os.getcwd())
            path = os.path.join(base, os.path.expanduser(value))
            is_id = is_minari_id(os.fspath(value)) and not os.path.exists(path)
            self.initial_data = os.fspath(value) if is_id else path
        elif key == "_retired":
            self._retired |= value
        elif key in legacy.RETIRED_KEYS:
            if not validation.same(value, vars(self).get(key, NotProvided)):
                self._retired = self._retired | {key: value}
        elif key in ("callbacks", "callbacks_class", "multiagent", "evaluation_config"):
            if key == "evaluation_config":
                super().evaluation(evaluation_config=value)
            else:
                super().update_from_dict({key: value})
        else:
            name = self._translate_special_keys(str(key), warn_deprecated=False)
            is_property = isinstance(getattr(type(self), name, None), property)
            if not (name in vars(self) or is_property or name.startswith("__")):
                known = [*self.to_dict(), *legacy.RENAMED_KEYS, *legacy.RETIRED_KEYS]
                raise InputError(f"There is no setting {key!r}.{suggestion(key, known)}")
            if name == "model_config":
                self._set("model", value)
            else:
                setattr(self, name, value)

    def get_state(self) -> dict[str, Any]:
        """Returns all settings. RLlib's version drops any that equals -1, its mark for "unset"."""
        return {name: vars(self)[name] for name in validation.NUMBERS if name in vars(self)} | dict(
            super().get_state()
        )

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Any:
        """Undoes `get_state`. Settings that an older state lacks keep their defaults."""
        config = state["class"]()
        vars(config).update({key: value for key, value in state.items() if key != "class"})
        return config

    def validate(self) -> None:
        """Refuses what cannot work, naming the setting, its value and the fix."""
        validation.settings_of(self)
        super().validate()

    def _validate_new_api_stack_settings(self) -> None:
        """RLlib would warn here that `model` has no effect. With us it has."""

    def build_algo(self, env: Any = None, use_copy: bool = True) -> MBMPO:
        """Builds the algorithm, optionally for another `env`. Starts Ray if it is not running."""
        config = self.copy(copy_frozen=False) if use_copy else self
        algo: MBMPO = self.algo_class(config=config if env is None else config.environment(env))
        return algo

    build = build_algo

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        """Names our RLModule."""
        return RLModuleSpec(module_class=MBMPOModule)

    def get_default_learner_class(self) -> type[MBMPOLearner]:
        """Names our Learner."""
        return MBMPOLearner

    @property
    def _model_config_auto_includes(self) -> dict[str, Any]:
        return {"settings": asdict(validation.settings_of(self))}


def _with_lists(settings: Any) -> dict[str, Any]:
    return {key: list(v) if isinstance(v, tuple) else v for key, v in asdict(settings).items()}
