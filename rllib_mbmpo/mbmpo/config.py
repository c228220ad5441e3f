"""The fluent config. docs/config.md describes every setting."""

import inspect
import os
import pkgutil
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import is_dataclass
from typing import Any, Self

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.models import MODEL_DEFAULTS
from ray.rllib.utils.from_config import NotProvided

from rllib_mbmpo import legacy, ray_hooks
from rllib_mbmpo.config.declaring import declarations
from rllib_mbmpo.config.options import (
    AUTOMATIC,
    FLAT,
    NESTED,
    as_options,
    check_data_source,
    labels,
)
from rllib_mbmpo.config.privacy import revealed
from rllib_mbmpo.config.settings import EnvSettings, Settings
from rllib_mbmpo.config.sources import absolute, anchored
from rllib_mbmpo.errors import InputError, suggestion
from rllib_mbmpo.mbmpo import live_objects, validation
from rllib_mbmpo.mbmpo.env_runner import MBMPOEnvRunner
from rllib_mbmpo.mbmpo.rl_module import MBMPOLearner, MBMPOModule, model_config_of


class MBMPOConfig(ray_hooks.ConfigHooks, AlgorithmConfig):
    """Configures `MBMPO`. A setting is used, named in a warning, or refused; never ignored.

    Examples:
        >>> algo = MBMPOConfig().environment("Pendulum-v1").debugging(seed=0).build_algo()
        >>> result = algo.train()
    """

    def __init__(self, algo_class: type | None = None) -> None:
        # By name, since the algorithm's file imports this one.
        super().__init__(algo_class=algo_class or pkgutil.resolve_name(ray_hooks.ALGORITHM))
        defaults = as_options(Settings())
        self.__dict__.update(defaults)
        self.dynamics_model = defaults["dynamics_model"] | legacy.FORMER_DYNAMICS_MODEL
        self.model = deepcopy(MODEL_DEFAULTS) | defaults["model"] | legacy.FORMER_MODEL
        self._retired: dict[str, Any] = {}
        self._given: list[str] = []

        self.env_runner_cls = MBMPOEnvRunner
        self.ignore_env_runner_failures = True
        self.delay_between_env_runner_restarts_s = 0.0
        self.log_sys_usage = False

    def environment(self, env: Any = NotProvided, **options: Any) -> Self:
        """Sets the env, its `env_config` and `horizon`, and what is known about it."""
        return self._route("environment", {"env": env, **options})

    def training(self, **options: Any) -> Self:
        """Sets how training goes. `model` and `dynamics_model` are merged into the present ones."""
        return self._route("training", options)

    def env_runners(self, **options: Any) -> Self:
        """Sets `num_env_runners`, `sample_timeout_s` and the runners' resources."""
        return self._route("env_runners", options)

    def resources(self, **options: Any) -> Self:
        """Sets `num_gpus`, `num_cpus_for_main_process` and `shrink_to_cluster`."""
        return self._route("resources", options)

    def learners(self, **options: Any) -> Self:
        """Sets `num_learners`."""
        return self._route("learners", options)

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
        before = self._given
        for key, value in config_dict.items():
            self._set(key, value)
        if "_given" in config_dict:  # A whole config lists the settings that its user gave.
            self._given = sorted({*before, *config_dict["_given"]})
        return self

    def _route(self, section: str, options: Mapping[str, Any]) -> Self:
        """Passes RLlib's own settings to its method `section`, and sets the others here."""
        method = getattr(super(), section)
        parameters = inspect.signature(method).parameters
        for given, value in options.items():
            key = legacy.RENAMED_KEYS.get(given, given)
            if value is NotProvided:
                continue
            is_ours = key == "model" or key in legacy.RETIRED_KEYS or key in AUTOMATIC
            if key in parameters and not is_ours:
                method(**{key: value})
                if key not in NESTED:
                    self._given = sorted({*self._given, key})
            else:
                self._set(key, value)
        return self

    def _set(self, key: str, value: Any) -> None:
        key = legacy.RENAMED_KEYS.get(key, key)
        if value is not vars(self).get(key) or key not in NESTED:
            shown = value if key not in NESTED or isinstance(value, Mapping) else None
            self._given = sorted({*self._given, *labels({key: shown})})
        if key in ("model", "dynamics_model", "env_config") and not isinstance(value, Mapping):
            if value is not None:
                raise InputError(f"{key} must be a dict, but is {value!r}.")
        elif key in ("model", "dynamics_model"):
            value = legacy.current_model(value) if key == "model" else value
            setattr(self, key, {**getattr(self, key), **value})
        elif key == "initial_data":
            self.initial_data = anchored(value)
        elif key == "journal" and isinstance(value, str | os.PathLike):
            self.journal = absolute(value)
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
            name = self.attribute_for(str(key))
            is_property = isinstance(getattr(type(self), name, None), property)
            if not (name in vars(self) or is_property or name.startswith("__")):
                known = [*self.to_dict(), *legacy.RENAMED_KEYS, *legacy.RETIRED_KEYS]
                raise InputError(f"There is no setting {key!r}.{suggestion(key, known)}")
            if name == "model_config":
                self._set("model", value)
            else:
                setattr(self, name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        config = type(self).__new__(type(self))
        config.__dict__.update(live_objects.copied(dict(vars(self))))
        return config

    def __getstate__(self) -> dict[str, Any]:
        return live_objects.picklable(vars(self))

    def to_dict(self) -> dict[str, Any]:
        """Returns a copy of all settings. RLlib's version fails on one that cannot be copied."""
        own = {key: vars(self)[key] for key in (*declarations(EnvSettings), "evaluation_config")}
        rest = type(self).__new__(type(self))
        rest.__dict__.update(vars(self) | dict.fromkeys(own))
        return dict(AlgorithmConfig.to_dict(rest) | live_objects.copied(own))

    def get_state(self) -> dict[str, Any]:
        """Returns all settings. RLlib's version drops any that equals -1, its mark for "unset"."""
        return {name: vars(self)[name] for name in FLAT} | dict(super().get_state())

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Any:
        """Rebuilds a config from `get_state`. Settings that an older state lacks keep their defaults."""
        config = state["class"]()
        vars(config).update(
            {key: revealed(value) for key, value in state.items() if key != "class"}
        )
        return config

    def validate(self) -> None:
        """Refuses what cannot work, naming the setting, its value and the fix."""
        check_data_source(validation.settings_of(self))
        super().validate()

    def build_algo(self, env: Any = None, use_copy: bool = True) -> Any:
        """Builds the `MBMPO`, optionally for another `env`. Starts Ray if it is not running.

        This config stays as it is, whatever `use_copy` says.
        """
        config = self.copy(copy_frozen=False)
        return self.algo_class(config=config if env is None else config.environment(env))

    build = build_algo

    def build_learner_group(self, **options: Any) -> Any:
        """Keeps RLlib's learner in this process. Ours are `RemoteLearners`."""
        local = self.copy(copy_frozen=False)
        local.num_learners = 0
        return AlgorithmConfig.build_learner_group(local, **options)

    def get_default_rl_module_spec(self) -> RLModuleSpec:
        """Names our RLModule."""
        return RLModuleSpec(module_class=MBMPOModule)

    def get_default_learner_class(self) -> type[MBMPOLearner]:
        """Names our Learner."""
        return MBMPOLearner

    def module_settings(self) -> dict[str, Any]:
        """Returns the policy's shapes."""
        return model_config_of(validation.settings_of(self))
