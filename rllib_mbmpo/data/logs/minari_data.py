"""Local Minari datasets."""

from pathlib import Path

import numpy as np

from rllib_mbmpo.data.logs.arrays import from_arrays
from rllib_mbmpo.data.logs.headings import Request
from rllib_mbmpo.data.logs.table import Table
from rllib_mbmpo.errors import InputError, require


def _data_folder(path: Path) -> Path | None:
    return next((p for p in (path / "data", path) if (p / "metadata.json").exists()), None)


def is_dataset(path: Path) -> bool:
    """Says whether `path` is a dataset's folder."""
    return _data_folder(path) is not None


def read(path: Path, request: Request) -> Table:
    """Reads the dataset in the folder `path`, or the local one with that id. Downloads nothing."""
    folder, obs, action = _data_folder(path), request.obs, request.action
    minari = require("minari", "minari", "Reading a Minari dataset")
    try:
        dataset = minari.MinariDataset(folder) if folder else minari.load_dataset(path.as_posix())
        episodes = list(dataset.iterate_episodes())
    except (OSError, KeyError, ValueError) as error:
        raise InputError(f"Cannot read the Minari dataset {path}: {error}") from None
    parts = []
    for number, episode in enumerate(episodes):
        length = np.size(episode.rewards)
        try:
            seen = obs.flatten(episode.observations, length + 1)
            actions = action.flatten(episode.actions, length)
        except InputError as error:
            raise InputError(f"{path}, episode {number}, is of another env: {error}") from None
        parts.append(
            {
                "episode": np.full(length, number),
                "obs": seen[:-1],
                "action": actions,
                "reward": np.ravel(episode.rewards),
                "next_obs": seen[1:],
                "terminated": np.ravel(episode.terminations),
                "truncated": np.ravel(episode.truncations),
            }
        )
    if not parts:
        raise InputError(f"The Minari dataset {path} has no episodes.")
    arrays = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return from_arrays(str(path), arrays, request)
