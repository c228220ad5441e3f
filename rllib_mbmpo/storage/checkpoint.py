"""Captures all that a run has learned and collected, and restores a run from that copy."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from copy import deepcopy
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from rllib_mbmpo.algorithm.agent import Record
from rllib_mbmpo.config.absent import refuse_missing
from rllib_mbmpo.config.choosing import Architecture, Shapes
from rllib_mbmpo.config.locations import PathLike
from rllib_mbmpo.config.options import as_options, continuing, parse, with_labelled
from rllib_mbmpo.config.privacy import masked
from rllib_mbmpo.config.settings import Settings
from rllib_mbmpo.data.buffer import Regime
from rllib_mbmpo.data.dataset import NO_ROW, Dataset, Logs
from rllib_mbmpo.data.entries import with_indices
from rllib_mbmpo.data.episodes import Transitions
from rllib_mbmpo.data.ledger import Account, Alarm, Ledger, Monitor, PendingAction
from rllib_mbmpo.data.progress import Comparison, Progress, Score, numbers
from rllib_mbmpo.data.spaces import FlatSpace, space_from_json, space_to_json
from rllib_mbmpo.data.window import CODE_SIZE
from rllib_mbmpo.errors import InputError, warn
from rllib_mbmpo.holdings import Holdings
from rllib_mbmpo.model.dynamics import Findings
from rllib_mbmpo.nets.custom import CustomNetwork
from rllib_mbmpo.run import Run
from rllib_mbmpo.storage import archive
from rllib_mbmpo.storage.migrations import digest
from rllib_mbmpo.storage.stored_settings import NETWORK_CODE, POLICY_CODE, from_stored, to_stored

# Settings that shaped the stored networks. A restored run keeps them unless the user gives others.
TRAITS = {"units", "limits", "valid", "max_action_change", "action_change_cost", "exogenous"}
LEARNED = "state/"
POLICY, TRACKER, CODES = (
    LEARNED + name for name in ("agent.policy.", "tracker.", "dynamics.codes")
)

OTHER_PHYSICS = "dynamics_fn gives other results than the one that the models were fitted with."


@dataclass(frozen=True)
class Checkpoint:
    """Plain values and arrays. docs/architecture.md describes the format.

    Attributes:
        description: The settings, spaces, counts and progress.
        arrays: `state/...` for the networks and optimisers, `data/...` for the real steps.
    """

    description: dict[str, Any]
    arrays: dict[str, np.ndarray]

    @classmethod
    def of(cls, run: Run) -> Checkpoint:
        """Captures a run."""
        held, state, progress = run.held, run.held.state, run.progress
        arrays = {LEARNED + k: v.cpu().numpy().copy() for k, v in state.state_dict().items()}
        shapes = state.dynamics.shapes
        evaluation = progress.evaluation and numbers(progress.evaluation)
        options, code = to_stored(held.settings)
        env = held.settings.environment.env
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
            "observation_space": space_to_json(held.obs.space),
            "action_space": space_to_json(held.action.space),
            "horizon": run.stated_horizon,
            "shapes": asdict(shapes) | {"angles": [*shapes.angles.items()]},
            "findings": asdict(state.dynamics.findings),
            "record": asdict(state.agent.record),
            "progress": {f.name: getattr(progress, f.name) for f in fields(progress)}
            | {"evaluation": evaluation},
        }
        return cls(description, arrays).with_steps(held.ledger)

    def with_steps(self, ledger: Ledger) -> Checkpoint:
        """Returns this checkpoint with the real steps of `ledger`, which it shares."""
        rows = ledger.dataset.rows
        arrays = vars(rows.steps) | {"begins": rows.column("previous") == NO_ROW}
        arrays |= {"unit": rows.column("unit"), "log_keys": rows.logs.keys}
        description = _plain(
            self.description
            | {"account": asdict(ledger.account), "monitor": asdict(ledger.monitor)}
            | {"unit_names": rows.unit_names}
            | {"logs": {key: value for key, value in vars(rows.logs).items() if key != "keys"}}
        )
        return Checkpoint(
            description | {"id": digest(description)},
            self.arrays | {f"data/{name}": array for name, array in arrays.items()},
        )

    def without(self, *prefixes: str) -> Checkpoint:
        """Returns a copy without the arrays whose names have a prefix. On loading, those start afresh."""
        return replace(
            self, arrays={k: v for k, v in self.arrays.items() if not k.startswith(prefixes)}
        )

    @classmethod
    def read(cls, folder: PathLike, prefixes: tuple[str, ...] = (LEARNED, "data/")) -> Checkpoint:
        """Loads the description, and the arrays whose names start with one of `prefixes`."""
        return cls(*archive.read(Path(folder), prefixes))

    def write(self, folder: Path, rllib_files: bool = False) -> None:
        """Saves into `folder`, which must exist. `rllib_files` says whether RLlib's are there too."""
        archive.write(folder, self.description | {"rllib_files": rllib_files}, self.arrays)

    @property
    def id(self) -> str:
        """The checkpoint's unique id."""
        return str(self.description["id"])

    def descends_from(self, other: Checkpoint) -> bool:
        """Says whether `other` is this state or an earlier one of the same run."""
        ours, theirs = self.description["lineage"], other.description["lineage"]
        return all(ours.get(branch, -1) >= age for branch, age in theirs.items())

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
    def account(self) -> Account:
        """The counts of real steps. A pending action may lapse, since its outcome may be unknown."""
        stored = deepcopy(self.description["account"])
        pending = stored["pending"].items()
        stored["pending"] = {u: PendingAction(**each | {"may_lapse": True}) for u, each in pending}
        return Account(**stored | {"scores": [Score(*score) for score in stored["scores"]]})

    @property
    def monitor(self) -> Monitor:
        """The violations, drift alarms and regimes that were seen in the real steps."""
        stored = deepcopy(self.description["monitor"])
        stored["alarms"] = [Alarm(*alarm) for alarm in stored["alarms"]]
        return Monitor(**stored | {"regimes": [Regime(*regime) for regime in stored["regimes"]]})

    @property
    def logs(self) -> Logs:
        """The period, units and sizes of the added logs, without the keys of their steps."""
        return Logs(**self.description["logs"])

    @property
    def shapes(self) -> Shapes:
        """What its networks were built with."""
        stored = self.description["shapes"]
        found = (tuple(stored["member_hiddens"]), stored["history_length"], dict(stored["angles"]))
        return Shapes(*found, Architecture(**stored["architecture"]), stored["linear_prior"])

    @property
    def progress(self) -> Progress:
        """How far the run had come."""
        progress = Progress(**deepcopy(self.description["progress"]))
        evaluation = {
            k: math.nan if v is None else v for k, v in (progress.evaluation or {}).items()
        }
        return replace(
            progress,
            recent_episodes=[Score(*score) for score in progress.recent_episodes],
            evaluation=evaluation or None,
            comparison=progress.comparison and Comparison(*progress.comparison),
        )

    def lacks_log(self, wanted: Settings) -> bool:
        """Says whether the settings `wanted` may name another `initial_data` than this run had."""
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
        """Refuses spaces whose entries differ from the checkpoint's, in kind or in order."""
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
        """Returns the arrays whose names start with `prefix`, keyed by the rest of their names."""
        return {k.removeprefix(prefix): v for k, v in self.arrays.items() if k.startswith(prefix)}

    def ledger(self) -> Ledger:
        """Rebuilds the real steps and their counts."""
        dataset = Dataset(*(len(flat.columns) for flat in self.spaces()))
        arrays = self.part("data/")
        if count := len(arrays.get("obs", ())):
            names = np.array(self.description["unit_names"] or [""], dtype=object)
            units = names[arrays.get("unit", np.zeros(count, dtype=int))]
            places = {name: np.flatnonzero(units == name) for name in names}
            steps = Transitions(*(arrays[each.name] for each in fields(Transitions)))
            dataset.append(steps, places, arrays.get("begins", np.zeros(count, dtype=bool)))
        logs = replace(self.logs, keys=arrays.get("log_keys", Logs().keys))
        dataset.rows = replace(dataset.rows, logs=logs)
        return Ledger(dataset, self.account, self.monitor)

    def transitions(self) -> Transitions:
        """Returns the real steps, with each episode in one piece."""
        return self.ledger().steps_of()

    def transitions_of(self, unit: str | None) -> Transitions:
        """Returns the steps of one unit of a fleet, since two units' steps cannot be mixed."""
        name, ledger = self.settings.unit(unit), self.ledger()
        if name and name not in (names := ledger.dataset.rows.unit_names):
            raise InputError(f"The run has no steps of {name!r}, only of {', '.join(names):.400}.")
        return ledger.steps_of(name)

    def holdings(self, settings: Settings, *spaces: FlatSpace) -> Holdings:
        """Rebuilds the real steps and the state, on the CPU; by default for the stored `spaces`."""
        obs, action = spaces or self.spaces()
        held = replace(Holdings.new(obs, action, settings, self.shapes), ledger=self.ledger())
        state, arrays = held.state, self.part(LEARNED)
        state.dynamics.codes = torch.from_numpy(
            arrays.get("dynamics.codes", np.zeros((0, CODE_SIZE), np.float32))
        ).clone()
        if arrays.get("agent.adapted", np.zeros(0)).shape != state.agent.adapted.shape:
            arrays.pop("agent.adapted", None)  # The checkpoint was stored with another num_tasks.
        for name in ("learning", "average", "adapted"):
            if (weights := arrays.get("agent.policy.weights")) is not None:
                arrays.setdefault(
                    f"agent.{name}", weights.repeat(len(getattr(state.agent, name)), 0)
                )
        fill(state, arrays)
        state.dynamics.findings = Findings(**deepcopy(self.description["findings"]))
        state.agent.record = Record(**self.description["record"])
        return held

    def holdings_with(self, code: Mapping[str, Any], call: str) -> Holdings:
        """Rebuilds the holdings with the run's settings, and the `code` that the user gave to `call`."""
        held = self.holdings(self.settings_with(code, call))
        if not held.state.dynamics.ensemble.has_its_physics():
            raise InputError(f"{OTHER_PHYSICS} Give the function that the run was trained with.")
        return held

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
        code = {key: name for key, name in self.code.items() if key != POLICY_CODE}
        return replace(
            self.without(f"{LEARNED}agent."), description=self.description | {"code": code}
        )

    def restore(self, run: Run, wanted: Settings, given: Collection[str]) -> None:
        """Makes `run` continue from here. A misfit changes nothing.

        Args:
            run: Keeps its spaces and its device.
            wanted: The settings to go on with. The seed and the shapes come from the checkpoint.
            given: The labels of the settings that the user gave. A shape among those must match.
        """
        stored, present = self.settings, run.held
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
        settings = continuing(stored, self.shapes.applied_to(stored), wanted, given, TRAITS)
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
        held = self.holdings(settings, obs, action)
        held.state.to(present.state.dynamics.codes.device)
        if not held.state.dynamics.ensemble.has_its_physics():
            warn(f"{OTHER_PHYSICS} They are wrong until the run has learned once more.")
        if wanted.seed not in (None, stored.seed):
            warn(f"The run goes on with its own seed {stored.seed}, not seed={wanted.seed}.")
        run.continue_from(held, self.progress)
        run.branch_from(self.description["lineage"])


def fill(module: nn.Module, arrays: Mapping[str, np.ndarray]) -> None:
    """Loads `arrays`. Earlier formats lack some, and have others that nothing reads."""
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    own = module.state_dict()
    if misfits := [
        name for name, value in own.items() if tensors.get(name, value).shape != value.shape
    ]:
        raise InputError(
            f"The checkpoint's {misfits[0]} does not fit these networks. Give the same custom_model "
            "that the run was trained with."
        )
    module.load_state_dict({name: tensors.get(name, value) for name, value in own.items()})
    if not all(part.is_as_stored() for part in module.modules() if isinstance(part, CustomNetwork)):
        raise InputError(
            "custom_model gives other results with the same weights than the run's own did. Give the "
            "same code. A random tensor in it must be a buffer, so that the checkpoint holds it."
        )


def _plain(value: Any) -> Any:
    """Copies `value` as JSON would hold it. A metric that is not known (NaN) becomes None."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value
