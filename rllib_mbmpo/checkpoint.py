"""Our part of a checkpoint: one archive of plain arrays and JSON, which needs no pickle and no Ray.

Everything that training changes is in this one file, and it is replaced in one step. So a kill
during a save leaves the previous checkpoint whole. The archive's checksums reveal damage.
"""

from __future__ import annotations

import json
import math
import os
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rllib_mbmpo.agent import Agent
from rllib_mbmpo.dynamics.buffer import RealBuffer
from rllib_mbmpo.env.spaces import Codec, space_from_json, space_to_json
from rllib_mbmpo.errors import InputError, TrainingError
from rllib_mbmpo.settings import Settings, settings_from_json
from rllib_mbmpo.trajectories import Transitions

FORMAT_VERSION = 1
FILE_NAME = "mbmpo_state.npz"
DESCRIPTION = "description.json"
# These have one entry per task or inner step, and start afresh if that count has changed.
RESIZABLE = ("adapted", "meta_optimiser.kl_coeffs")

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class State:
    """A copy of all that a run has learned and collected.

    Attributes:
        description: Plain values: version, settings, spaces, counters, and the caller's `run`.
        arrays: `agent/...` for the networks and optimisers, `data/...` for the real steps.
    """

    description: dict[str, Any]
    arrays: dict[str, np.ndarray]

    @classmethod
    def of(cls, agent: Agent, obs: Codec, action: Codec, run: Mapping[str, Any]) -> State:
        """Captures `agent`. `run` holds the iteration, the history of results and the env's name."""
        arrays = {f"agent/{k}": v.cpu().numpy().copy() for k, v in agent.state_dict().items()}
        # Stored rows never change, so views of them are as good as copies.
        arrays |= {f"data/{name}": array for name, array in vars(agent.buffer.data).items()}
        description = {
            "format_version": FORMAT_VERSION,
            "settings": asdict(agent.settings),
            "observation_space": space_to_json(obs.space),
            "action_space": space_to_json(action.space),
            "counters": dict(agent.counters),
            "run": run,
        }
        return cls(_plain(description), arrays)

    @property
    def run(self) -> dict[str, Any]:
        """What the caller of `of` added."""
        return dict(self.description["run"])

    @property
    def settings(self) -> Settings:
        """The settings that it was trained with."""
        return settings_from_json(self.description["settings"])

    def codecs(self) -> tuple[Codec, Codec]:
        """Returns the flat forms of its observation and action spaces."""
        obs, action = (self.description[f"{name}_space"] for name in ("observation", "action"))
        return Codec(space_from_json(obs), "obs"), Codec(space_from_json(action), "action")

    def part(self, prefix: str) -> dict[str, np.ndarray]:
        """Returns the arrays whose names start with `prefix`, without it."""
        return {k.removeprefix(prefix): v for k, v in self.arrays.items() if k.startswith(prefix)}

    def transitions(self) -> Transitions:
        """Returns the real data."""
        return Transitions(**self.part("data/"))

    def agent(self) -> Agent:
        """Rebuilds the agent, on the CPU."""
        obs, action = self.codecs()
        agent = Agent(obs.columns, action.columns, self.settings)
        self.load_into(agent)
        return agent

    def load_into(self, agent: Agent) -> None:
        """Replaces the state of `agent`, which keeps its own settings. A misfit changes nothing."""
        obs, action = self.codecs()
        if (obs.columns, action.columns) != (agent.window.obs, agent.window.action):
            raise InputError(
                f"The checkpoint is of an env with other spaces: {obs.space} and {action.space}."
            )
        ours, theirs = _architecture(agent.settings), _architecture(self.settings)
        if changed := [f"{k}={v!r} (here {ours[k]!r})" for k, v in theirs.items() if v != ours[k]]:
            raise InputError(f"The checkpoint's networks were built with {', '.join(changed)}.")
        tensors = {name: torch.from_numpy(array) for name, array in self.part("agent/").items()}
        for name in RESIZABLE:
            if tensors[name].shape != (own := agent.get_buffer(name)).shape:
                tensors[name] = (
                    tensors["policy.weights"].expand_as(own) if name == "adapted" else own
                )
        agent.load_state_dict(tensors)
        agent.counters = Counter(self.description["counters"])
        agent.buffer = RealBuffer(len(obs.columns), len(action.columns))
        agent.buffer.add(self.transitions())
        agent.settings = replace(agent.settings, seed=self.settings.seed)

    def write(self, folder: Path) -> None:
        """Saves into `folder`, replacing an earlier state only once this one is on disk."""
        if bad := [name for name, array in self.arrays.items() if not np.isfinite(array).all()]:
            raise TrainingError(f"{bad[0]} holds NaN or infinity, so no checkpoint was written.")
        partial = folder / f"{FILE_NAME}.partial"
        with partial.open("wb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(DESCRIPTION, json.dumps(self.description, allow_nan=False))
                for name, array in self.arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, array, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(folder / FILE_NAME)

    @classmethod
    def read(cls, folder: PathLike, prefixes: tuple[str, ...] = ("agent/", "data/")) -> State:
        """Loads the description, and the arrays whose names start with one of `prefixes`."""
        path = Path(folder) / FILE_NAME
        if not path.is_file():
            raise InputError(f"{folder} is not an MB-MPO checkpoint: it has no {FILE_NAME}.")
        try:
            with zipfile.ZipFile(path) as archive:
                description = json.loads(archive.read(DESCRIPTION))
                version = int(description["format_version"])
                names = [n for n in archive.namelist() if n.startswith(prefixes)]
                arrays = dict(_read_arrays(archive, names)) if version <= FORMAT_VERSION else {}
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"The checkpoint {path} is damaged ({error}). Use an earlier one."
            ) from None
        if version > FORMAT_VERSION:
            raise InputError(
                f"The checkpoint {path} has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade rllib-mbmpo."
            )
        return cls(description, arrays)


def _read_arrays(archive: zipfile.ZipFile, names: list[str]) -> Iterable[tuple[str, np.ndarray]]:
    for name in names:
        with archive.open(name) as member:
            array = np.lib.format.read_array(member, allow_pickle=False)
            member.read()  # The checksum is compared at the end of the member.
        yield name.removesuffix(".npy"), array


def _architecture(settings: Settings) -> dict[str, object]:
    keys = ("ensemble_size", "fcnet_hiddens", "precondition", "probabilistic")
    return {
        **{f"model[{key!r}]": value for key, value in asdict(settings.network).items()},
        "history_length": settings.history_length,
        "precondition_critic": settings.meta.precondition_critic,
        **{f"dynamics_model[{key!r}]": getattr(settings.dynamics, key) for key in keys},
    }


def _plain(value: Any) -> Any:
    """Copies `value` as JSON would hold it. A metric that is not known (NaN) becomes None."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value
