"""The part of `MBMPO` that saves and restores.

A checkpoint is our one archive (see `rllib_mbmpo.checkpoint`) beside RLlib's own small files, which
hold the pickled config and the metrics of the user's callbacks.
"""

from __future__ import annotations

import math
import os
import pickle
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import pyarrow.fs
from ray._private.dict import flatten_dict, unflatten_dict
from ray.rllib.core import COMPONENT_LEARNER_GROUP, COMPONENT_METRICS_LOGGER
from ray.rllib.utils.checkpoints import Checkpointable
from ray.tune import Checkpoint

from rllib_mbmpo.checkpoint import State
from rllib_mbmpo.collection import real_steps
from rllib_mbmpo.errors import InputError, warn
from rllib_mbmpo.mbmpo.building import IS_RESTORING, Building
from rllib_mbmpo.run_folders import find_checkpoint

COMPONENT = "mbmpo"
RESCUE_FOLDER = "checkpoint_rescue"


class Persistence(Building):
    """Saves and restores the whole run. The runners hold nothing that needs either."""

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
        if self._check_component(COMPONENT, components, not_components):
            run = {
                "iteration": self.iteration,
                "time_total_s": self._time_total,
                "history": self._history,
                "recent_episodes": [*self._recent_episodes, *self._collector.finished],
                "evaluation": self._evaluation and _numbers(self._evaluation),
                "env": _env_name(self.config.env) if self.config.env else "logged data",
            }
            state[COMPONENT] = State.of(
                self._agent, self._simulator.obs, self._simulator.action, run
            )
        elif self._check_component(COMPONENT_LEARNER_GROUP, components, not_components):
            parts = self._get_subcomponents(COMPONENT_LEARNER_GROUP, components)
            state[COMPONENT_LEARNER_GROUP] = self.learner_group.get_state(
                components=parts, **kwargs
            )
        return state

    def set_state(self, state: dict[str, Any]) -> None:
        """Takes over what `get_state` returned. The next call to each runner carries it there."""
        if COMPONENT in state:
            state[COMPONENT].load_into(self._agent)
            if self.config.seed not in (None, seed := self._agent.settings.seed):
                warn(f"The run goes on with its own seed {seed}, not seed={self.config.seed}.")
            run = state[COMPONENT].run
            self._iteration, self._time_total = run["iteration"], run["time_total_s"]
            self._history, self._recent_episodes = (
                list(run["history"]),
                list(run["recent_episodes"]),
            )
            self._collector.finished.clear()
            known = {k: math.nan if v is None else v for k, v in (run["evaluation"] or {}).items()}
            self._evaluation = unflatten_dict(known) or None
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
        path = os.fspath(path or Path(tempfile.gettempdir(), f"mbmpo-{uuid.uuid4().hex}"))
        if _is_remote(path, filesystem):
            with tempfile.TemporaryDirectory() as local:
                self.save_to_path(local, state=state)
                target = path
                if filesystem is None:
                    filesystem, target = pyarrow.fs.FileSystem.from_uri(path)
                filesystem.create_dir(target)
                pyarrow.fs.copy_files(local, target, destination_filesystem=filesystem)
            return str(path)
        folder = Path(path).expanduser().absolute()
        folder.mkdir(parents=True, exist_ok=True)
        rest = dict(state or self.get_state())
        ours: State = rest.pop(COMPONENT)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as staging:
            Checkpointable.save_to_path(self, staging, state=rest)
            for file in Path(staging).iterdir():
                file.replace(folder / file.name)
        ours.write(folder)  # Last, since a folder counts as a checkpoint once it has this file.
        return str(folder)

    def restore_from_path(self, path: Any, *, filesystem: Any = None) -> None:
        """Continues from a checkpoint, or from the newest in a run's folder, with this config."""
        with _local_folder(path, filesystem) as folder:
            ours = State.read(folder)
            self.set_state({**_unpickle(folder / f"{self.STATE_FILE_NAME}.pkl"), COMPONENT: ours})

    def restore(self, checkpoint_path: Any) -> None:
        """Like `restore_from_path`. Also takes whatever `save()` returned."""
        if isinstance(checkpoint_path, str | os.PathLike):
            path = os.fspath(checkpoint_path)
            checkpoint_path = Checkpoint(
                path if "://" in path else find_checkpoint(path).absolute()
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
        with _local_folder(path, filesystem) as folder:
            State.read(folder, prefixes=())
            kind = cls
            if config is None or isinstance(config, dict):
                kind, saved = saved_algorithm(folder)
                config = saved.update_from_dict(config or {})
            token = IS_RESTORING.set(True)
            try:
                algo: Self = (kind if issubclass(kind, cls) else cls)(config)
            finally:
                IS_RESTORING.reset(token)
            try:
                algo.load_checkpoint(str(folder))
            except BaseException:
                algo.stop()
                raise
        return algo

    @contextmanager
    def _rescuing_real_data(self) -> Iterator[None]:
        """Saves a checkpoint if an error would otherwise take fresh real steps with it."""
        steps_before = real_steps(self._agent.counters)
        try:
            yield
        except Exception as error:
            if real_steps(self._agent.counters) > steps_before:
                storage = self._storage
                path = f"{storage.trial_fs_path if storage else self.logdir}/{RESCUE_FOLDER}"
                try:
                    self.save_to_path(path, filesystem=storage and storage.storage_filesystem)
                except Exception as second:
                    error.add_note(f"Saving the real steps taken so far failed too: {second}")
                else:
                    error.add_note(f"All real steps taken so far are saved in {path}")
            raise


def saved_algorithm(folder: Path) -> tuple[Any, Any]:
    """Returns the class and the config that wrote the checkpoint in `folder`."""
    saved = _unpickle(folder / Checkpointable.CLASS_AND_CTOR_ARGS_FILE_NAME)
    (state,), _ = saved["ctor_args_and_kwargs"]
    known = {"class", *vars(state["class"]())}  # Another Ray version may have had other settings.
    return saved["class"], state["class"].from_state({k: state[k] for k in state.keys() & known})


def _unpickle(path: Path) -> Any:
    try:
        return pickle.loads(path.read_bytes())
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"{path} refers to code that cannot be imported here: {error}. Make it importable, or "
            "build the algorithm from a config and call restore_from_path."
        ) from None
    except (OSError, EOFError, ValueError, pickle.UnpicklingError) as error:
        raise InputError(f"The checkpoint's file {path} is damaged or missing ({error}).") from None


def _is_remote(path: str, filesystem: Any) -> bool:
    return "://" in path or not isinstance(filesystem, pyarrow.fs.LocalFileSystem | None)


@contextmanager
def _local_folder(source: Any, filesystem: Any) -> Iterator[Path]:
    source = getattr(source, "checkpoint", source)
    if not isinstance(source, Checkpoint) and _is_remote(os.fspath(source), filesystem):
        source = Checkpoint(os.fspath(source), filesystem)
    if isinstance(source, Checkpoint):
        with source.as_directory() as folder:
            yield Path(folder)
    else:
        yield find_checkpoint(source).absolute()


def _numbers(result: dict[str, Any]) -> dict[str, Any]:
    return {key: v for key, v in flatten_dict(result).items() if isinstance(v, int | float)}


def _env_name(env: Any) -> str:
    return env if isinstance(env, str) else getattr(env, "__name__", type(env).__name__)
