"""Every private part of Ray that we use, and every hook into Ray. Each has its reason and a test.

Importing this file imports no Ray. The package pins Ray's minor version because of these hooks.
"""

import functools
import os
import pkgutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from rllib_mbmpo.legacy import TUNE_NAMES

ALGORITHM = "rllib_mbmpo.mbmpo.mbmpo:MBMPO"
REGISTRY = "ray.rllib.algorithms.registry"
NAMESPACE, STORE_TIMEOUT_S, NO_ANSWER = b"rllib_mbmpo", 1.0, "no answer"


def register_algorithm() -> None:
    """Makes Tune know our names, without making every import of this package pay for RLlib's.

    Ray has no plugin hook, and `register_trainable` is lost at `ray.shutdown()`. But Tune looks up
    unknown names in RLlib's `ALGORITHMS` table. So our entries go there as soon as anyone imports it.
    """

    def load() -> tuple[type, Any]:
        algorithm = pkgutil.resolve_name(ALGORITHM)
        return algorithm, algorithm.get_default_config()

    entries = dict.fromkeys(TUNE_NAMES, load)
    if REGISTRY in sys.modules:
        sys.modules[REGISTRY].ALGORITHMS.update(entries)
    else:
        sys.meta_path.insert(0, _AfterImport(entries))


class _AfterImport(MetaPathFinder):
    """Finds RLlib's registry as usual, and adds `entries` once it has been executed."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        self._entries = entries

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == REGISTRY else None
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                module.ALGORITHMS.update(self._entries)

            loader.exec_module = execute_and_register
        return spec


def registered_env(name: str) -> Any:
    """Returns what `register_env` was given under `name`, or None. Ray has no public look-up."""
    registry = sys.modules.get("ray.tune.registry")  # Never imported, it can hold nothing.
    if registry is None or not registry._global_registry.contains(registry.ENV_CREATOR, name):
        return None
    return registry._global_registry.get(registry.ENV_CREATOR, name)


@functools.cache
def show_trials_to_algorithms() -> None:
    """Calls the class methods of an `AlgorithmHooks` class, on Tune's driver.

    Tune hands an algorithm only its config. With a stop key that no result holds, it warns once and
    then runs forever. After Ctrl-C, it lets each trial finish its iteration, however many real steps
    that takes. Population-based training gives a trial a config that nobody has checked. Trials of
    other trainables pass through unchanged.
    """
    from ray.tune.execution.tune_controller import TuneController
    from ray.tune.experiment import Trial

    reserve, clean_up = Trial.create_placement_group_factory, TuneController.cleanup

    def ours(trial: Any) -> Any:
        kind = trial.get_trainable_cls()
        return kind if isinstance(kind, type) and issubclass(kind, AlgorithmHooks) else None

    @functools.wraps(reserve)
    def create_placement_group_factory(trial: Any) -> None:
        if kind := ours(trial):
            kind.before_trial(trial, trial.storage.experiment_fs_path)
        reserve(trial)

    @functools.wraps(clean_up)
    def cleanup(controller: Any) -> None:
        for trial in controller.get_trials():
            if kind := ours(trial):
                kind.after_trials(trial.storage.experiment_fs_path)
        clean_up(controller)

    change = Trial.set_config

    @functools.wraps(change)
    def set_config(trial: Any, config: dict[str, Any]) -> None:
        if kind := ours(trial):
            kind.before_mutation(config)
        change(trial, config)

    Trial.set_config = set_config
    Trial.create_placement_group_factory = create_placement_group_factory
    TuneController.cleanup = cleanup


@contextmanager
def daemons_in_their_own_groups() -> Iterator[None]:
    """Keeps a signal to our process group from the daemons that `ray.init` starts in this block.

    The daemons would exit at once, and end the trials before the trials have closed their envs. On
    Linux they still end with this process. Elsewhere Ray needs the shared group to end them.
    """
    from ray._private import services

    popen = usual = services.ConsolePopen
    if sys.platform == "linux":
        grouped = functools.partialmethod(usual.__init__, process_group=0)
        popen = type(usual.__name__, (usual,), {"__init__": grouped})
    with _replaced(services, "ConsolePopen", popen):
        yield


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    usual = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, usual)


@contextmanager
def without_idle_daemons() -> Iterator[None]:
    """Keeps `ray.init` from starting the autoscaler's monitor and the dashboard's server.

    `ray.init` has no such option. Without a dashboard, both are idle in a local run, and add two
    seconds to its start and end.
    """
    from ray._private.node import Node

    def skip(*_: Any, **__: Any) -> None: ...

    with _replaced(Node, "start_monitor", skip), _replaced(Node, "start_api_server", skip):
        yield


@contextmanager
def on_this_machine() -> Iterator[None]:
    """Makes a Ray that starts in this block use the loopback address, and report no usage.

    The user's own variables overrule that. Ray has read the first one on import already.
    """
    from ray._private import ray_constants

    name = ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR
    unset = [key for key in (name, "RAY_USAGE_STATS_ENABLED") if key not in os.environ]
    os.environ.update(dict.fromkeys(unset, "0"))
    is_open = ray_constants.ENABLE_RAY_CLUSTER and name not in unset
    try:
        with _replaced(ray_constants, "ENABLE_RAY_CLUSTER", is_open):
            yield
    finally:
        for key in unset:
            del os.environ[key]


@contextmanager
def seeding_plainly() -> Iterator[None]:
    """Keeps RLlib's seeding from turning on `torch.use_deterministic_algorithms` for the process.

    RLlib does so where torch has no CUDA. The mode imports torch's compiler, for two seconds, and slows
    every operation. A seeded run of ours repeats without that mode.
    """
    import torch
    from ray.rllib.utils.debug import deterministic

    seed = deterministic.set_torch_seed if torch.version.cuda else torch.manual_seed
    with _replaced(deterministic, "set_torch_seed", seed):
        yield


def would_join(address: str | None) -> bool:
    """Says whether `ray.init(address)` would join a cluster, and not start one."""
    from ray._private import services

    address = address or os.environ.get("RAY_ADDRESS")
    return address != "local" and bool(address or services.canonicalize_bootstrap_address(None))


def joined_cluster() -> str | None:
    """Returns the cluster's address, unless this process started it. `ray.init` does not say."""
    from ray._private import worker

    node = worker._global_node
    return None if node is None or node.is_head() else str(node.gcs_address)


class SavedPath:
    """What `save()` returns: Tune's record of a checkpoint, and also its path, as it was in 2023."""

    checkpoint: Any

    @staticmethod
    def of(checkpoint: Any, metrics: Any) -> Any:
        """Builds one. Tune insists on its private class, which is imported only here."""
        from ray.train._internal.session import _TrainingResult

        return type("SavedPath", (SavedPath, _TrainingResult), {})(checkpoint, metrics)

    def __reduce__(self) -> Any:
        return SavedPath.of, (self.checkpoint, vars(self)["metrics"])

    def __fspath__(self) -> str:
        return str(self.checkpoint.path)

    __str__ = __fspath__


def restore_from(trial: Any, uri: str) -> None:
    """Points a starting trial at a checkpoint in remote storage. Tune's `restore` takes only a path."""
    from ray.tune import Checkpoint

    trial._restore_checkpoint_result.checkpoint = Checkpoint(uri)


def share(key: str, value: str | None) -> bool:
    """Sets or deletes a value that every process of the cluster can read. False if Ray is gone.

    Ray's internal store is the one channel to an actor that is busy in a call, and needs no actor
    of its own.
    """
    from ray.experimental.internal_kv import internal_kv_get_gcs_client

    if (client := internal_kv_get_gcs_client()) is None:
        return False
    try:
        if value is None:
            client.internal_kv_del(key.encode(), False, NAMESPACE, timeout=STORE_TIMEOUT_S)
        else:
            client.internal_kv_put(key.encode(), value.encode(), True, NAMESPACE, STORE_TIMEOUT_S)
    except Exception:  # The cluster's head is slow or gone. A lease that is not renewed lapses.
        pass
    return True


def shared(key: str) -> str | None:
    """Returns what `share` has set, or None. If the cluster's head does not answer, `NO_ANSWER`."""
    from ray.experimental.internal_kv import internal_kv_get_gcs_client

    try:
        value = internal_kv_get_gcs_client().internal_kv_get(
            key.encode(), NAMESPACE, STORE_TIMEOUT_S
        )
    except Exception:
        return NO_ANSWER
    return value and value.decode()


def free_resources() -> list[dict[str, float]]:
    """Returns what is free on each node. The public call sums over nodes, but a runner needs one."""
    from ray._private.state import available_resources_per_node

    return list(available_resources_per_node().values())


def mark_unhealthy(group: Any, runner_id: int) -> None:
    """Takes a silent runner out of service. RLlib only removes a runner that has raised."""
    group._worker_manager.set_actor_state(runner_id, healthy=False)


def count_variants(spec: Mapping[str, Any], num_samples: int) -> int:
    """Counts a search's trials without making them, so that a huge grid is refused at once."""
    from ray.tune.search.variant_generator import _count_spec_samples

    return int(_count_spec_samples(spec, num_samples))


def silence_module_notice() -> None:
    """RLlib's own `RLModule` constructor uses a deprecated form, and would warn the user about it."""
    from ray.util import log_once

    log_once("RLModule(config=[RLModuleConfig object])")


class AlgorithmHooks:
    """A mixin that goes before `Algorithm`, and wraps the private parts of it that we use."""

    _iteration: int
    _time_total: float

    @classmethod
    def before_trial(cls, trial: Any, experiment: str) -> None:
        """Runs before a trial of the experiment in that folder is started."""

    @classmethod
    def before_mutation(cls, config: dict[str, Any]) -> None:
        """Runs before a trial is given `config` in place of its own, and may change it."""

    @classmethod
    def after_trials(cls, experiment: str) -> None:
        """Runs when that experiment ends or is interrupted, before Tune stops its trials."""

    @staticmethod
    def env_creator_of(config: Any) -> Any:
        """Returns what builds the env of `config`."""

    def finish_setup(self) -> None:
        """Runs once the runners and the learner exist, and before `on_algorithm_init`."""

    @classmethod
    def _get_env_id_and_creator(cls, env_specifier: Any, config: Any) -> tuple[Any, Any]:
        # RLlib's version calls every class with one config argument, and knows no dotted path.
        return env_specifier, cls.env_creator_of(config)

    @classmethod
    def _should_create_evaluation_env_runners(cls, eval_config: Any) -> bool:
        # RLlib's version builds a second env for any evaluation, and envs may be scarce.
        return bool(eval_config.evaluation_num_env_runners or eval_config.get("__own_env__"))

    def _set_up_metrics(self) -> None:
        # `setup` has no public seam before `on_algorithm_init`, whose callbacks may act and train.
        super()._set_up_metrics()  # type: ignore[misc]
        self.finish_setup()

    def reset_config(self: Any, new_config: dict[str, Any]) -> bool:
        """Builds the algorithm anew in its process, for Tune's `reuse_actors`.

        Tune has put the new trial's storage and name into private attributes by now.
        """
        from ray.tune.result import TRIAL_INFO

        config, storage = new_config | {TRIAL_INFO: self._trial_info}, self._storage
        self.cleanup()
        type(self).__init__(self, config=config, storage=storage)
        return True

    def set_clock(self, iteration: int, seconds: float) -> None:
        """Sets what `train()` counts on from. RLlib restores these only from Tune's own metadata."""
        self._iteration, self._time_total = iteration, seconds

    @staticmethod
    def trial_places(storage: Any) -> tuple[str, Any, str, str]:
        """Reads the `storage` that Tune passes to a constructor. `logdir` is only a stage.

        Returns:
            The trial's folder, its filesystem, the experiment's folder, and that stage.
        """
        return (
            storage.trial_fs_path,
            storage.storage_filesystem,
            storage.experiment_fs_path,
            storage.trial_working_directory,
        )

    def is_asked_for(self: Any, component: str, components: Any, not_components: Any) -> bool:
        """Reads the arguments of `get_state` as RLlib's own components do."""
        return bool(self._check_component(component, components, not_components))

    def parts_asked_for(self: Any, component: str, components: Any) -> Any:
        """Returns the paths in `components` that lie below `component`."""
        return self._get_subcomponents(component, components)


class ConfigHooks:
    """A mixin that goes before `AlgorithmConfig`, and wraps the private parts of it that we use."""

    # Attributes of RLlib's config that are no settings, or that have a public name too.
    INTERNAL = frozenset(
        """_is_atari _is_frozen _learner_class _per_module_overrides _train_batch_size_per_learner
        _validate_config""".split()
    )

    def module_settings(self) -> dict[str, Any]:
        """Returns what the RLModule is built from."""
        return {}

    @property
    def _model_config_auto_includes(self) -> dict[str, Any]:
        # Only this reaches the module; `model` does not on the new API stack.
        return self.module_settings()

    def _validate_new_api_stack_settings(self) -> None:
        """RLlib would warn here that `model` has no effect. With us it has."""

    def attribute_for(self: Any, key: str) -> str:
        """Returns where RLlib keeps a dict's `key`, such as `framework_str` for `framework`."""
        return str(self._translate_special_keys(key, warn_deprecated=False))

    def given_batch_size_per_learner(self: Any) -> Any:
        """Returns the user's value, or None. RLlib's public property makes one up instead."""
        return self._train_batch_size_per_learner

    def has_custom_module(self: Any) -> bool:
        """Says whether the user gave an RLModule. The public property would return our default."""
        return self._rl_module_spec is not None
