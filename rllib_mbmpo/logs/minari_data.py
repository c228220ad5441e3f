"""Local Minari datasets."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from rllib_mbmpo.errors import InputError, require
from rllib_mbmpo.logs.arrays import from_arrays
from rllib_mbmpo.logs.layout import Request
from rllib_mbmpo.logs.table import Table


def _describes_dataset(file: Path) -> bool:
    return file.is_file() and b'"total_episodes"' in file.read_bytes()


def _data_folder(path: Path) -> Path | None:
    return next((p for p in (path / "data", path) if _describes_dataset(p / "metadata.json")), None)


def is_dataset(path: Path) -> bool:
    """Says whether `path` is a dataset's folder."""
    return _data_folder(path) is not None


def _episodes(folder: Path | None, request: Request) -> list[dict[str, Any]]:
    """Goes round `MinariDataset`, which builds the env that the metadata names if that lacks a space."""
    from minari.dataset._storages import get_minari_storage
    from minari.serialization import deserialize_space

    if folder is None:
        raise FileNotFoundError("there is no such local dataset")
    about = json.loads((folder / "metadata.json").read_bytes())
    spaces = [
        deserialize_space(about[key]) if key in about else flat.space
        for key, flat in (("observation_space", request.obs), ("action_space", request.action))
    ]
    storage = get_minari_storage(about["data_format"])(folder, *spaces)
    return list(storage.get_episodes(range(about["total_episodes"])))


def read(path: Path, request: Request) -> Table:
    """Reads the dataset in the folder `path`, or the local one with that id. Downloads nothing."""
    folder, obs, action = _data_folder(path), request.obs, request.action
    minari = require("minari", "minari", "Reading a Minari dataset")
    try:
        folder = folder or _data_folder(minari.storage.get_dataset_path(str(path)))
        episodes = _episodes(folder, request)
    except (AssertionError, OSError, KeyError, ValueError) as error:
        raise InputError(f"Cannot read the Minari dataset {path}: {error}") from None
    parts = []
    for number, episode in enumerate(episodes):
        length = np.size(episode["rewards"])
        try:
            seen = obs.flatten(episode["observations"], length + 1)
            actions = action.flatten(episode["actions"], length)
        except InputError as error:
            raise InputError(f"{path}, episode {number}, is of another env: {error}") from None
        parts.append(
            {
                "episode": np.full(length, number),
                "obs": seen[:-1],
                "action": actions,
                "reward": np.ravel(episode["rewards"]),
                "next_obs": seen[1:],
                "terminated": np.ravel(episode["terminations"]),
                "truncated": np.ravel(episode["truncations"]),
            }
        )
    if not parts:
        raise InputError(f"The Minari dataset {path} has no episodes.")
    arrays = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return from_arrays(str(path), arrays, request)
