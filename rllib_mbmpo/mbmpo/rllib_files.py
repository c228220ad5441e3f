"""RLlib's own small files in a checkpoint: the pickled config, and the metrics of callbacks.

A checkpoint that a `Trainer` saved has none of them.
"""

import os
import pickle
import pickletools
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.utils.checkpoints import Checkpointable

from rllib_mbmpo.config.declaring import declarations
from rllib_mbmpo.config.locations import is_remote
from rllib_mbmpo.config.options import AUTOMATIC, NESTED, labels
from rllib_mbmpo.config.privacy import masked, revealed, withheld_entries
from rllib_mbmpo.config.settings import MetaSettings
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.mbmpo.config import MBMPOConfig
from rllib_mbmpo.storage.checkpoint import Checkpoint
from rllib_mbmpo.storage.locations import checkpoint_at
from rllib_mbmpo.storage.resuming import STORED, Resumption, state_to_load

MODULE_FOLDER = "learner_group/learner/rl_module/default_policy"  # For `RLModule.from_checkpoint`.
STATE_FILE = f"{Algorithm.STATE_FILE_NAME}.pkl"


def place_of(source: Any, filesystem: Any = None) -> tuple[str, Any]:
    """Returns the path and filesystem of a path, of Tune's checkpoint, or of a result with one."""
    source = getattr(source, "checkpoint", source)
    if isinstance(source, tune.Checkpoint):
        return source.path, source.filesystem
    return os.fspath(source), filesystem


@contextmanager
def opened(
    source: Any, filesystem: Any, journal: Any = STORED
) -> Iterator[tuple[Path, Resumption | None]]:
    """Yields a checkpoint's local folder; and for a run's folder, how its journal continues it."""
    path, filesystem = place_of(source, filesystem)
    resumed = None if is_remote(path, filesystem) else state_to_load(path, journal)[1]
    with checkpoint_at(resumed.location if resumed else path, filesystem) as folder:
        yield folder, resumed


def write(algorithm: Algorithm, folder: Path, state: Mapping[str, Any]) -> None:
    """Lets RLlib write its files into the empty `folder`."""
    Checkpointable.save_to_path(algorithm, str(folder), state=state)
    for file in folder.glob("*.pkl"):  # Pickle has no checksum, and ignores what follows its end.
        content = _with_texts(_shareable, file.read_bytes())
        file.write_bytes(content + _checksum(content))
    algorithm.get_module().save_to_path(str(folder / MODULE_FOLDER))


def _shareable(text: str) -> str:
    """Of the source file of a function that was pickled by value, the name is enough."""
    return os.path.basename(text) if os.path.isabs(text) and text[-3:] == ".py" else masked(text)


def _own_text(text: str) -> str:
    """Restores a masked path that was a string. `MBMPOConfig.from_state` restores `Path` objects."""
    return found if isinstance(found := revealed(text), str) else text


def _with_texts(change: Callable[[str], str], content: bytes) -> bytes:
    """Returns a pickle with each of its strings changed."""
    operations, parts = list(pickletools.genops(content)), []
    stops = [start for _, _, start in operations[1:]] + [len(content)]
    for (operation, value, start), stop in zip(operations, stops, strict=True):
        if "UNICODE" in operation.name:
            text = change(str(value)).encode("utf-8", "surrogatepass")
            parts.append(pickle.BINUNICODE + len(text).to_bytes(4, "little") + text)
        elif operation.name != "FRAME":  # Frames are optional, and their lengths would be wrong.
            parts.append(content[start:stop])
    return b"".join(parts)


def read_state(folder: Path) -> dict[str, Any]:
    """Returns what `write` was given."""
    checkpoint = Checkpoint.read(folder, prefixes=())
    return dict(_unpickle(folder / STATE_FILE, checkpoint)) if are_in(checkpoint) else {}


def read_algorithm(folder: Path, changes: Mapping[str, Any]) -> tuple[Any, MBMPOConfig]:
    """Returns the class that wrote the checkpoint in `folder`, if any, and its changed config."""
    checkpoint = Checkpoint.read(folder, prefixes=())
    if withheld_entries(kept := checkpoint.options.get("env_config")) and changes.get("env_config"):
        changes = {**changes, "env_config": kept | changes["env_config"]}  # The given entries win.
    if not are_in(checkpoint):
        return None, _config_of_trainer(checkpoint, changes)
    saved = _unpickle(folder / Checkpointable.CLASS_AND_CTOR_ARGS_FILE_NAME, checkpoint)
    (state,), _ = saved["ctor_args_and_kwargs"]
    known = {"class", *vars(state["class"]())}  # Another Ray version may have had other settings.
    state = {key: state[key] for key in state.keys() & known}
    # The pickle holds the defaults of its time, so the learner's settings come from the checkpoint.
    stored, defaults = checkpoint.options, vars(state["class"]())
    state = stored | {
        k: v for k, v in state.items() if k not in (*declarations(MetaSettings), *AUTOMATIC)
    }
    for group, declared in NESTED.items():
        others = {
            k: v for k, v in state[group].items() if k in defaults[group] and k not in declared
        }
        code = {"custom_model": state[group].get("custom_model")}
        state[group] = defaults[group] | others | stored[group] | code
    return saved["class"], state["class"].from_state(state).update_from_dict(changes)


def _config_of_trainer(checkpoint: Checkpoint, changes: Mapping[str, Any]) -> MBMPOConfig:
    if missing := [
        f"{k} ({name})"
        for k, name in checkpoint.code.items()
        if k not in (*changes, *labels(changes))
    ]:
        raise InputError(
            f"This run was trained with {' and '.join(missing)}, which its checkpoint does not hold. "
            "Pass that again in config={...}."
        )
    config = MBMPOConfig().update_from_dict(checkpoint.options).update_from_dict(changes)
    if config.env is None:
        obs, action = checkpoint.spaces()
        config.environment(observation_space=obs.space, action_space=action.space)
    return config


def are_in(checkpoint: Checkpoint) -> bool:
    """Says whether a checkpoint that has been read came with these files."""
    return bool(checkpoint.description["rllib_files"])


def _checksum(content: bytes) -> bytes:
    return b"crc32:%08x" % zlib.crc32(content)


def _unpickle(path: Path, checkpoint: Checkpoint) -> Any:
    try:
        content, size = path.read_bytes(), len(_checksum(b""))
        has_checksum = checkpoint.description["rllib_files"] is True
        if has_checksum and content[-size:] != _checksum(content[:-size]):
            raise ValueError("it fails its checksum")
        return pickle.loads(_with_texts(_own_text, content))
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"{path} refers to code that cannot be imported here: {error}. Make it importable, or "
            "build the algorithm from a config and call restore_from_path."
        ) from None
    except Exception as error:  # A damaged pickle may raise anything.
        raise InputError(f"The checkpoint's file {path} is damaged or missing ({error}).") from None
