"""Writes real steps as a table that reads back exactly."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from rllib_mbmpo.data.episodes import Transitions

SUFFIXES = (".csv", ".tsv", ".parquet", ".npz")


def write_log(path: Path, steps: Transitions) -> None:
    """Writes `steps` in the format that the suffix of `path`, one of `SUFFIXES`, names."""
    starts, stops = steps.episode_bounds()
    columns: dict[str, Any] = {"episode": np.arange(len(starts)).repeat(stops - starts)}
    for name in ("obs", "action", "reward", "terminated", "truncated", "next_obs"):
        array = getattr(steps, name)
        is_wide = array.ndim == 2
        columns |= {f"{name}_{i}": c for i, c in enumerate(array.T)} if is_wide else {name: array}
    if (suffix := path.suffix.lower()) == ".npz":
        with path.open("wb") as file:
            np.savez(file, **columns)
    elif suffix == ".parquet":
        pd.DataFrame(columns).to_parquet(path, index=False)
    else:
        pd.DataFrame(columns).to_csv(path, sep="\t" if suffix == ".tsv" else ",", index=False)
