"""RLlib's own small files in a checkpoint: the pickled config, and the metrics of callbacks.

A checkpoint that a `Trainer` saved has none of them.
"""

from __future__ import annotations

import pickle
import tempfile
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.utils.checkpoints import Checkpointable

from rllib_mbmpo.core.options import NESTED
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.mbmpo.config import MBMPOConfig
from rllib_mbmpo.storage.checkpoint import Checkpoint
from rllib_mbmpo.storage.locations import checkpoint_at

STATE_FILE = f"{Algorithm.STATE_FILE_NAME}.pkl"


def local_folder(source: Any, filesystem: Any) -> AbstractContextManager[Path]:
    """Like `checkpoint_at`, also for Tune's checkpoints and results."""
    source = getattr(source, "checkpoint", source)
    if isinstance(source, tune.Checkpoint):
        source, filesystem = source.path, source.filesystem
    return checkpoint_at(source, filesystem)


def write(algorithm: Algorithm, folder: Path, state: Mapping[str, Any]) -> None:
    """Lets RLlib write its files aside, and moves each into `folder` in one step."""
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as staging:
        Checkpointable.save_to_path(algorithm, staging, state=state)
        for file in Path(staging).iterdir():
            file.replace(folder / file.name)


def read_state(folder: Path) -> dict[str, Any]:
    """Returns what `write` was given."""
    return dict(_unpickle(folder / STATE_FILE)) if _are_in(folder) else {}


def read_algorithm(folder: Path, changes: Mapping[str, Any]) -> tuple[Any, MBMPOConfig]:
    """Returns the class that wrote the checkpoint in `folder`, if any, and its changed config."""
    checkpoint = Checkpoint.read(folder, prefixes=())
    if not _are_in(folder):
        return None, _config_of_trainer(checkpoint, changes)
    saved = _unpickle(folder / Checkpointable.CLASS_AND_CTOR_ARGS_FILE_NAME)
    (state,), _ = saved["ctor_args_and_kwargs"]
    known = {"class", *vars(state["class"]())}  # Another Ray version may have had other settings.
    state = {key: state[key] for key in state.keys() & known}
    # A setting that is newer than the pickle takes its value from the migration, not today's default.
    stored = checkpoint.options
    state = stored | state | {key: stored[key] | state[key] for key in NESTED}
    return saved["class"], state["class"].from_state(state).update_from_dict(changes)


def _config_of_trainer(checkpoint: Checkpoint, changes: Mapping[str, Any]) -> MBMPOConfig:
    if missing := [f"{k} ({name})" for k, name in checkpoint.code.items() if k not in changes]:
        raise InputError(
            f"This run was trained with {' and '.join(missing)}, which its checkpoint does not hold. "
            "Pass that again in config={...}."
        )
    config = MBMPOConfig().update_from_dict(checkpoint.options).update_from_dict(changes)
    if config.env is None:
        obs, action = checkpoint.spaces()
        config.environment(observation_space=obs.space, action_space=action.space)
    return config


def _are_in(folder: Path) -> bool:
    names = (STATE_FILE, Checkpointable.CLASS_AND_CTOR_ARGS_FILE_NAME)
    return any((folder / name).exists() for name in names)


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
