"""Local Minari datasets."""

from pathlib import Path

import numpy as np

from rllib_mbmpo.core.spaces import FlatSpace
from rllib_mbmpo.data.logs.binary import table_of
from rllib_mbmpo.data.logs.table import Table
from rllib_mbmpo.errors import InputError, require


def read(path: Path, obs: FlatSpace, action: FlatSpace) -> Table:
    """Reads the dataset in the folder `path`, or the local one with that id. Downloads nothing."""
    folder = next((p for p in (path / "data", path) if (p / "metadata.json").exists()), None)
    if folder is None and path.is_dir():
        raise InputError(
            f"The folder {path} is not a Minari dataset: it has no data/metadata.json."
        )
    minari = require("minari", "minari", "Reading a Minari dataset")
    try:
        dataset = minari.MinariDataset(folder) if folder else minari.load_dataset(path.as_posix())
        episodes = list(dataset.iterate_episodes())
    except (OSError, KeyError, ValueError) as error:
        raise InputError(f"Cannot read the Minari dataset {path}: {error}") from None
    parts = []
    for number, episode in enumerate(episodes):
        length = len(episode.rewards)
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
                "reward": episode.rewards,
                "next_obs": seen[1:],
                "terminated": episode.terminations,
                "truncated": episode.truncations,
            }
        )
    if not parts:
        raise InputError(f"The Minari dataset {path} has no episodes.")
    return table_of(path, {name: np.concatenate([p[name] for p in parts]) for name in parts[0]})
