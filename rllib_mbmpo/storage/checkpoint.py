"""A copy of all that a run has learned and collected, and the way back from it."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Mapping
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rllib_mbmpo.algorithm.agent import Agent
from rllib_mbmpo.config.choosing import left_open
from rllib_mbmpo.config.options import continuing, parse
from rllib_mbmpo.config.privacy import masked
from rllib_mbmpo.config.settings import Settings
from rllib_mbmpo.data.counters import Comparison, Counters, Progress, Score
from rllib_mbmpo.data.entries import with_indices
from rllib_mbmpo.data.episodes import Transitions
from rllib_mbmpo.data.spaces import FlatSpace, space_from_json, space_to_json
from rllib_mbmpo.diagnostics.results import numbers
from rllib_mbmpo.env.ledger import Ledger
from rllib_mbmpo.env.own_loop import PendingAction
from rllib_mbmpo.errors import InputError, warn
from rllib_mbmpo.storage import archive
from rllib_mbmpo.storage.migrations import digest
from rllib_mbmpo.storage.run import Run
from rllib_mbmpo.storage.stored_settings import from_stored, to_stored

# These shaped what the stored networks have learned, so they stay unless the user says otherwise.
TRAITS = {
    *(
        f"dynamics_model[{k!r}]"
        for k in ("filter_noise", "leave_out_share", "separate_endings", "valid_block_length")
    ),
    *("limits", "valid", "max_action_change", "action_change_cost", "exogenous"),
}

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Checkpoint:
    """Plain values and arrays. docs/architecture.md describes the format.

    Attributes:
        description: The settings, spaces, counters and progress.
        arrays: `agent/...` for the networks and optimisers, `data/...` for the real steps.
    """

    description: dict[str, Any]
    arrays: dict[str, np.ndarray]

    @classmethod
    def of(cls, run: Run) -> Checkpoint:
        """Captures a run."""
        agent, data, progress = run.accepted, run.agent.buffer.data, run.progress
        arrays = {f"agent/{k}": v.cpu().numpy().copy() for k, v in agent.state_dict().items()}
        arrays |= _data_arrays(data)
        options, code = to_stored(agent.settings)
        env = agent.settings.environment.env
        env_name = (
            env if isinstance(env, str | None) else getattr(env, "__name__", type(env).__name__)
        )
        description = {
            "format_version": archive.FORMAT_VERSION,
            "lineage": run.lineage,
            "settings": options,
            "env_name": env_name or run.absent.env_name,
            "code": code | run.absent.code,
            "uses_env_methods": run.uses_env_methods,
            "unknown": run.absent.unknown,
            "observation_space": space_to_json(agent.obs.space),
            "action_space": space_to_json(agent.action.space),
            **_step_state(agent.counters, progress, run.own.pending),
        }
        return cls(_identified(description), arrays)

    def with_steps(self, ledger: Ledger, pending: PendingAction | None) -> Checkpoint:
        """Returns this checkpoint as it would be after more real steps."""
        description = self.description | _step_state(ledger.counters, ledger.progress, pending)
        return Checkpoint(_identified(description), self.arrays | _data_arrays(ledger.buffer.data))

    @classmethod
    def read(cls, folder: PathLike, prefixes: tuple[str, ...] = ("agent/", "data/")) -> Checkpoint:
        """Loads the description, and the arrays whose names start with one of `prefixes`."""
        return cls(*archive.read(Path(folder), prefixes))

    def write(self, folder: Path, rllib_files: bool = False) -> None:
        """Saves into `folder`, which must exist. `rllib_files` says whether RLlib's are there too."""
        archive.write(folder, self.description | {"rllib_files": rllib_files}, self.arrays)

    @property
    def id(self) -> str:
        """Tells it from any other."""
        return str(self.description["id"])

    def descends_from(self, other: Checkpoint) -> bool:
        """Says whether `other` is this state or an earlier one of the same run."""
        ours, theirs = self.description["lineage"], other.description["lineage"]
        return all(ours.get(branch, -1) >= age for branch, age in theirs.items())

    @property
    def pending(self) -> PendingAction | None:
        """The action that awaited `observe`. Whoever loads the run may know no outcome."""
        stored = self.description["pending_action"]
        return PendingAction(**stored | {"may_lapse": True}) if stored else None

    @property
    def options(self) -> dict[str, Any]:
        """The settings that it was trained with, apart from those in `code`."""
        return from_stored(self.description["settings"])

    @property
    def code(self) -> dict[str, str]:
        """The name of each class, function or object among the settings, by its setting."""
        return dict(self.description["code"])

    @property
    def settings(self) -> Settings:
        """`options`, checked."""
        return parse(self.options)

    @property
    def counters(self) -> Counters:
        """The lifetime counts."""
        return Counters(**deepcopy(self.description["counters"]))

    @property
    def progress(self) -> Progress:
        """How far the run had come."""
        progress = Progress(**self.description["progress"])
        evaluation = {
            k: math.nan if v is None else v for k, v in (progress.evaluation or {}).items()
        }
        return replace(
            progress,
            history=list(progress.history),
            recent_episodes=[Score(*score) for score in progress.recent_episodes],
            new_episodes=[Score(*score) for score in progress.new_episodes],
            evaluation=evaluation or None,
            comparison=progress.comparison and Comparison(*progress.comparison),
        )

    def lacks_log(self, wanted: Settings) -> bool:
        """Says whether `wanted` may have another `initial_data` than this run had."""
        ours = masked(self.options.get("initial_data"))
        return bool(to_stored(wanted)[0].get("initial_data", ...) != ours)

    def spaces(self) -> tuple[FlatSpace, FlatSpace]:
        """Returns the flat forms of its observation and action spaces."""
        obs, action = (self.description[f"{name}_space"] for name in ("observation", "action"))
        names = self.description["settings"]
        return (
            FlatSpace(space_from_json(obs), "obs", names.get("obs_names")),
            FlatSpace(space_from_json(action), "action", names.get("action_names")),
        )

    def check_spaces(self, obs: FlatSpace, action: FlatSpace) -> None:
        """Refuses spaces in whose entries its numbers would mean something else."""
        stored = self.spaces()
        for theirs, ours in zip(stored, (obs, action), strict=True):
            paths = [[str(path) for path, _ in flat.leaves] for flat in (theirs, ours)]
            is_reordered = any(
                first != second and sorted(first) == sorted(second)
                for first, second in (paths, (theirs.names, ours.names))
            )
            if is_reordered:
                raise InputError(
                    f"The checkpoint has the entries {', '.join(theirs.names)}, in that order, but "
                    f"here they are {', '.join(ours.names)}."
                )
            if theirs.columns != ours.columns and theirs.space != ours.space:
                raise InputError(
                    f"The checkpoint is of an env with other spaces: {stored[0].space} and "
                    f"{stored[1].space}."
                )

    def part(self, prefix: str) -> dict[str, np.ndarray]:
        """Returns the arrays whose names start with `prefix`, without it."""
        return {k.removeprefix(prefix): v for k, v in self.arrays.items() if k.startswith(prefix)}

    def transitions(self) -> Transitions:
        """Returns the real data."""
        return Transitions(**self.part("data/"))

    def agent(self) -> Agent:
        """Rebuilds the agent with its own settings, on the CPU."""
        return self._filled(Agent(*self.spaces(), self.settings))

    def _filled(self, agent: Agent) -> Agent:
        tensors = {name: torch.from_numpy(array) for name, array in self.part("agent/").items()}
        if tensors["adapted"].shape != agent.adapted.shape:  # The number of tasks has changed.
            tensors["adapted"] = tensors["policy.weights"].expand_as(agent.adapted)
        agent.logged_keys = tensors.get("logged_keys", agent.logged_keys).clone()
        # Earlier formats lack some arrays, and have others that nothing reads.
        agent.load_state_dict({k: tensors.get(k, own) for k, own in agent.state_dict().items()})
        agent.counters = self.counters
        agent.buffer.add(self.transitions())
        return agent

    def restore(self, run: Run, wanted: Settings, given: Collection[str]) -> None:
        """Makes `run` continue from here. A misfit changes nothing.

        Args:
            run: Keeps its spaces and its device.
            wanted: The settings to go on with. The seed and the shapes come from the checkpoint.
            given: Those that the user set. A shape among them must match.
        """
        stored, present = self.settings, run.agent
        if "angles" in given:
            wanted = with_indices(wanted, present.obs, present.action)
        self.check_spaces(present.obs, present.action)
        is_open = left_open(wanted, given)
        settings = continuing(stored, wanted, given, [*is_open, *TRAITS.difference(given)])
        if settings.minds_moves != stored.minds_moves:
            raise InputError(
                "max_action_change and action_change_cost give the policy one more input, so a run "
                "cannot gain its first of them or lose its last. Start a new run, with this one's "
                "steps from `rllib export` as initial_data."
            )
        names = {
            key: getattr(wanted.environment, key) or getattr(stored.environment, key)
            for key in ("obs_names", "action_names")
        }
        environment = replace(settings.environment, **names)
        settings = replace(settings, seed=stored.seed, environment=environment)
        # The networks were built for the stored columns, which an equal space need not give today.
        obs, action = (
            FlatSpace((ours if ours.columns == theirs.columns else theirs).space, ours.role, given)
            for ours, theirs, given in zip(
                (present.obs, present.action), self.spaces(), names.values(), strict=True
            )
        )
        agent = self._filled(Agent(obs, action, settings)).to(present.device)
        agent.counters.left_open = [k for k in agent.counters.left_open if k in is_open]
        if wanted.seed not in (None, stored.seed):
            warn(f"The run goes on with its own seed {stored.seed}, not seed={wanted.seed}.")
        run.continue_from(agent, self.progress, self.pending)
        run.branch_from(self.description["lineage"])


def _data_arrays(data: Transitions) -> dict[str, np.ndarray]:
    """Of the stored rows only the ends can change, so views of the rest are as good as copies."""
    arrays = vars(data) | {"terminated": data.terminated.copy(), "truncated": data.truncated.copy()}
    return {f"data/{name}": array for name, array in arrays.items()}


def _step_state(
    counters: Counters, progress: Progress, pending: PendingAction | None
) -> dict[str, Any]:
    evaluation = progress.evaluation and numbers(progress.evaluation)
    return {
        "counters": asdict(counters),
        "progress": asdict(replace(progress, evaluation=evaluation)),
        "pending_action": pending and asdict(pending),
    }


def _identified(description: dict[str, Any]) -> dict[str, Any]:
    plain = _plain(description)
    return plain | {"id": digest(plain)}


def _plain(value: Any) -> Any:
    """Copies `value` as JSON would hold it. A metric that is not known (NaN) becomes None."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value
