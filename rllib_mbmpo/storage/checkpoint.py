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
from torch import Tensor, nn

from rllib_mbmpo.algorithm.agent import Agent
from rllib_mbmpo.config.choosing import left_open
from rllib_mbmpo.config.options import as_options, continuing, parse, with_labelled
from rllib_mbmpo.config.privacy import masked
from rllib_mbmpo.config.settings import Settings
from rllib_mbmpo.data.buffer import RealBuffer
from rllib_mbmpo.data.counters import Comparison, Counters, Progress, Score, numbers
from rllib_mbmpo.data.entries import with_indices
from rllib_mbmpo.data.episodes import Transitions
from rllib_mbmpo.data.spaces import FlatSpace, space_from_json, space_to_json
from rllib_mbmpo.env.ledger import Ledger
from rllib_mbmpo.env.own_loop import PendingAction
from rllib_mbmpo.errors import InputError, warn
from rllib_mbmpo.storage import archive
from rllib_mbmpo.storage.migrations import digest
from rllib_mbmpo.storage.run import Run
from rllib_mbmpo.storage.stored_settings import (
    NETWORK_CODE,
    POLICY_CODE,
    from_stored,
    refuse_missing,
    to_stored,
)

# These shaped what the stored networks have learned, so they stay unless the user says otherwise.
TRAITS = {
    *(
        f"dynamics_model[{k!r}]"
        for k in ("filter_noise", "leave_out_share", "separate_endings", "valid_block_length")
    ),
    *("units", "limits", "valid", "max_action_change", "action_change_cost", "exogenous"),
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
        run.own.settle()
        agent, progress = run.accepted, run.progress
        arrays = {f"agent/{k}": v.cpu().numpy().copy() for k, v in agent.state_dict().items()}
        arrays |= _data_arrays(agent.buffer, agent.counters)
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

    def with_steps(self, ledger: Ledger, pending: Mapping[str, PendingAction]) -> Checkpoint:
        """Returns this checkpoint as it would be after more real steps."""
        description = self.description | _step_state(ledger.counters, ledger.progress, pending)
        return Checkpoint(
            _identified(description), self.arrays | _data_arrays(ledger.buffer, ledger.counters)
        )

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
    def pending(self) -> dict[str, PendingAction]:
        """Each unit's action that awaited `observe`. Whoever loads the run may know no outcome."""
        stored = self.description["pending_actions"]
        return {unit: PendingAction(**each | {"may_lapse": True}) for unit, each in stored.items()}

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
        return Transitions(**{k: v for k, v in self.part("data/").items() if k != "unit"})

    def transitions_of(self, unit: str | None) -> Transitions:
        """Returns those of one unit of a fleet, whose steps make sense only apart."""
        steps, counters = self.transitions(), self.counters
        if not (name := self.settings.unit(unit)):
            return steps
        if name not in counters.units:
            raise InputError(
                f"The run has no steps of {name!r}, only of {', '.join(counters.units):.400}."
            )
        return steps[counters.steps_of(name, np.asarray(self.units()))]

    def units(self) -> np.ndarray | int:
        """Returns each step's place in `counters.units`."""
        return self.arrays.get("data/unit", 0)

    def agent(self, settings: Settings | None = None) -> Agent:
        """Rebuilds the agent on the CPU, by default with its own settings."""
        return self._filled(
            Agent(*self.spaces(), settings or self.settings_with({}, "Trainer.load"))
        )

    def settings_with(
        self, code: Mapping[str, Any], call: str, needed: Collection[str] = NETWORK_CODE
    ) -> Settings:
        """Returns `settings` with `code`, by label. A `needed` part that is missing is refused."""
        if unused := [label for label in code if label not in self.code]:
            raise InputError(f"This run was trained without {unused[0]}, so leave it out.")
        refuse_missing(
            {k: name for k, name in self.code.items() if k in needed and k not in code}, call
        )
        return parse(with_labelled(as_options(self.settings), code))

    def without_policy(self) -> Checkpoint:
        """Returns what opens without the policy's `custom_model`, and has an untrained policy."""
        parts = tuple(
            f"agent/{name}"
            for name in ("policy", "critic", "meta_optimiser", "averaging", "adapted")
        )
        code = {key: name for key, name in self.code.items() if key != POLICY_CODE}
        return Checkpoint(
            self.description | {"code": code},
            {k: v for k, v in self.arrays.items() if not k.startswith(parts)},
        )

    def _filled(self, agent: Agent) -> Agent:
        tensors = {name: torch.from_numpy(array) for name, array in self.part("agent/").items()}
        if (
            tensors.get("adapted", agent.adapted).shape != agent.adapted.shape
        ):  # The number of tasks has changed.
            tensors["adapted"] = tensors["policy.weights"].expand(len(agent.adapted), -1)
        agent.logged_keys = tensors.get("logged_keys", agent.logged_keys).clone()
        agent.take_codes(tensors.get("codes", agent.codes).clone())
        fill(agent, tensors)
        agent.counters = self.counters
        if "data/obs" in self.arrays:
            agent.buffer.add(self.transitions(), self.units())
        return agent

    def restore(self, run: Run, wanted: Settings, given: Collection[str]) -> None:
        """Makes `run` continue from here. A misfit changes nothing.

        Args:
            run: Keeps its spaces and its device.
            wanted: The settings to go on with. The seed and the shapes come from the checkpoint.
            given: Those that the user set. A shape among them must match.
        """
        stored, present = self.settings, run.agent
        if {"angles", "track"} & set(given):
            indexed = with_indices(wanted, present.obs, present.action).environment
            wanted = replace(
                wanted,
                environment=replace(wanted.environment, angles=indexed.angles, track=indexed.track),
            )
        if differing := [
            k for k in NETWORK_CODE if (k in self.code) != (k in to_stored(wanted)[1])
        ]:
            refuse_missing({k: self.code[k] for k in differing if k in self.code}, "Trainer.load")
            raise InputError(f"The checkpoint's networks were built without {differing[0]}.")
        if wanted.is_fleet != stored.is_fleet and ("units" in given or "units" in self.code):
            raise InputError(
                "A run cannot gain or lose `units`. To make a fleet, start a new run, with this "
                "one's steps from `rllib export` as a unit's data."
            )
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


def fill(module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Loads `tensors`. Earlier formats lack some arrays, and have others that nothing reads."""
    own = module.state_dict()
    if misfits := [
        name for name, value in own.items() if tensors.get(name, value).shape != value.shape
    ]:
        raise InputError(
            f"The checkpoint's {misfits[0]} does not fit these networks. Give the same custom_model "
            "that the run was trained with."
        )
    module.load_state_dict({name: tensors.get(name, value) for name, value in own.items()})


def _data_arrays(buffer: RealBuffer, counters: Counters) -> dict[str, np.ndarray]:
    """Views are as good as copies of the columns that cannot change."""
    data = buffer.data
    arrays = vars(data) | {
        k: getattr(data, k).copy() for k in ("reward", "terminated", "truncated")
    }
    arrays |= {"unit": buffer.units.copy()} if counters.units else {}
    return {f"data/{name}": array for name, array in arrays.items()}


def _step_state(
    counters: Counters, progress: Progress, pending: Mapping[str, PendingAction]
) -> dict[str, Any]:
    evaluation = progress.evaluation and numbers(progress.evaluation)
    return {
        "counters": asdict(counters),
        "progress": asdict(replace(progress, evaluation=evaluation)),
        "pending_actions": {unit: asdict(each) for unit, each in pending.items()},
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
