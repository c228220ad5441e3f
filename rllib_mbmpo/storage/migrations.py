"""Brings older checkpoints and journals up to today's format. Arrays that they lack start afresh.

A stored run keeps its networks and the settings that its user gave, and trains on with today's learner.
The first round of learning replaces any networks of an earlier architecture.
"""

import ast
import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from rllib_mbmpo.config.options import DECLARED, NESTED
from rllib_mbmpo.data.columns import num_features
from rllib_mbmpo.data.journal import Record
from rllib_mbmpo.data.spaces import FlatSpace, space_from_json
from rllib_mbmpo.nets.optimisers import MOST_AXES

Description = dict[str, Any]

# What format 1 meant by a setting that its description does not hold.
FORMAT_1_DEFAULTS: dict[str, Any] = {"angles": "{}", "learn_every": 0, "mask_actions": False}
FORMAT_1_DYNAMICS = dict.fromkeys(("probabilistic", "separate_endings", "skip_connection"), False)
# Format 1 holds these only in RLlib's pickle.
FORMAT_1_UNKNOWN = ["env_config", "horizon", "reward_fn", "termination_fn", "evaluation_interval"]
# Format 2 chose these settings by stage of training. Unless the user gave them, they are dropped.
FORMAT_2_CHOICES = {"lambda_", "lr", "reset_start_share"}
# Format 3's settings of the members, by the parts of `Architecture` that they stood for.
ARCHITECTURE = {
    "skip_connection": "skip_connection",
    "residual": "residual",
    "fourier_features": "waves",
    "reward_network": "separate_rewards",
    "terminal_rewards": "separate_endings",
    "process_noise": "probabilistic",
}

# Format 3's counters, by their owners of today.
ACCOUNT = """sampled_steps evaluation_steps lost_steps episodes episodes_started evaluation_episodes
    env_errors non_finite_steps longest_truncated actuators""".split()
FINDINGS = """fits fits_undone fitted_rows episode_limit clock_length outliers stale_rows
    searched_rows delay unlike_units has_new_goal""".split()
RECORD = ("updates", "updates_undone", "failed_updates_in_a_row", "imagined_steps")
FAULTS = ("runners_lost", "learners_lost", "jobs_redone")

# The arrays of formats 1 to 3, by the start of their names. The first match counts.
RENAMED_ARRAYS = {
    "agent/logged_keys": "data/log_keys",
    "agent/ensemble.ending_scale": "state/dynamics.ensemble.termination_scale",
    "agent/ensemble.obs_spread": "state/dynamics.ensemble.obs_std",
    "agent/ensemble.outcomes.change_spread": "state/dynamics.ensemble.outcomes.change_std",
    "agent/ensemble.target_spread": "state/dynamics.ensemble.target_std",
    "agent/ensemble": "state/dynamics.ensemble",
    "agent/model_optimiser": "state/dynamics.optimiser",
    "agent/calibration.misses": "state/dynamics.calibration.residuals",
    "agent/calibration": "state/dynamics.calibration",
    "agent/codes": "state/dynamics.codes",
    "agent/policy.tracker": "state/tracker",
    "agent/meta_optimiser.policy_moments": "state/agent.policy_optimiser",
    "agent/meta_optimiser.critic_moments": "state/agent.critic_optimiser",
    "agent/": "state/agent.",
}


def renamed(name: str) -> str:
    """Returns today's name for an array of formats 1 to 3."""
    old = next((start for start in RENAMED_ARRAYS if name.startswith(start)), "")
    return RENAMED_ARRAYS.get(old, "") + name.removeprefix(old)


def migrated_arrays(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Converts the arrays whose meaning or shape has changed."""
    # An optimiser whose axes are now split into blocks starts afresh. Its networks are unchanged.
    too_wide = tuple(
        name.partition(".axes.")[0]
        for name, array in arrays.items()
        if ".axes." in name and array.shape[-1] > MOST_AXES
    )
    arrays = {name: array for name, array in arrays.items() if not name.startswith(too_wide)}
    # Formats 2 and 3 held the learning weights and their mean as leads over the deployed ones.
    for old, new in (("lead", "learning"), ("mean_lead", "average")):
        if (lead := arrays.pop(f"state/agent.averaging.{old}", None)) is not None:
            arrays[f"state/agent.{new}"] = arrays["state/agent.policy.weights"] + lead
    return arrays


def digest(description: Description) -> str:
    """Makes a checkpoint's id."""
    return hashlib.sha256(json.dumps(description).encode()).hexdigest()[:20]


def _from_format_1(old: Description) -> Description:
    settings, run = dict(old["settings"]), dict(old["run"])
    meta, dynamics, network = (settings.pop(key) for key in ("meta", "dynamics", "network"))
    dynamics = FORMAT_1_DYNAMICS | dynamics
    if dynamics["fcnet_hiddens"] is None:
        obs = FlatSpace(space_from_json(old["observation_space"]), "obs")
        dynamics["fcnet_hiddens"] = [64, 64] if num_features(obs.columns) <= 8 else [128, 128, 128]
    env = run.pop("env")
    return {
        "format_version": 2,
        "id": digest(old),
        "rllib_files": "without checksums",
        "settings": FORMAT_1_DEFAULTS
        | settings
        | meta
        | {"dynamics_model": dynamics, "model": network},
        "env_name": env,
        "code": {} if env == "logged data" else {"env": env},
        "uses_env_methods": True,
        "unknown": FORMAT_1_UNKNOWN,
        "observation_space": old["observation_space"],
        "action_space": old["action_space"],
        "counters": old["counters"],
        "progress": run,
        "pending_action": None,
    }


def _from_format_2(old: Description) -> Description:
    counters, progress = old["counters"], dict(old["progress"])
    if (comparison := progress.get("comparison")) and comparison[0] == "better":
        reason = "the version that compared them did not check the models, so learn once more"
        progress["comparison"] = ["unclear", reason, *comparison[2:]]
    told = [key for key in counters if key.startswith("told_about_")]
    advised = [key.removeprefix("told_about_") for key in told if counters[key]]
    dropped = FORMAT_2_CHOICES.intersection(counters.get("left_open", []))
    settings = {key: value for key, value in old["settings"].items() if key not in dropped}
    # Early files lack these.
    plain = dict.fromkeys(("residual", "separate_rewards", "waves"), False)
    settings["dynamics_model"] = plain | settings["dynamics_model"]
    settings["model"] = {"layer_norm": False} | settings["model"]
    return old | {
        "format_version": 3,
        "settings": settings,
        "pending_actions": {"": old["pending_action"]} if old["pending_action"] else {},
        "lineage": {old["id"]: 0},
        "counters": counters | {"stale_rows": counters.get("drift_row", 0), "advised": advised},
        "progress": progress,
    }


def _from_format_3(old: Description, units: np.ndarray | None) -> Description:
    counters, progress = defaultdict[str, Any](int, old["counters"]), dict(old["progress"])

    def part(names: Sequence[str]) -> Description:
        return {name: old["counters"][name] for name in names if name in old["counters"]}

    rows = counters["sampled_steps"] + counters["logged_steps"] - counters["non_finite_steps"]
    names, drifting = counters["units"] or [], counters["drifting"] or []
    # A name came again for a unit that had drifted, and the steps since then were relabelled.
    regimes = [
        [name, int(np.argmax(units == index)) if name in names[:index] else 0]
        for index, name in enumerate(names)
    ]
    alarms = counters["drift_alarms"]
    findings = {
        "fitted_rows": max(0, rows - counters["env_errors"] - counters["unfitted_steps"]),
        "alarms_seen": alarms - bool(drifting),
    }
    history = [each | {"training_iteration": n} for n, each in enumerate(progress["history"], 1)]
    is_tracking = old["settings"].get("track", "None") != "None"
    scores = progress.pop("new_episodes", [])
    kept = {key: value for key, value in old.items() if key not in ("counters", "pending_actions")}
    return kept | {
        "format_version": 4,
        "horizon": counters["episode_limit"] or None,
        "settings": _todays_settings(old["settings"], counters["left_open"] or []),
        "shapes": _shapes(old["settings"], old["observation_space"]),
        "account": part(ACCOUNT) | {"scores": scores, "pending": old["pending_actions"]},
        "monitor": part(["watched_rows", "violations"])
        | {"alarms": [[counters["drift_row"], drifting]] * alarms}
        | {"regimes": regimes, "shares": counters["stretches"] or []},
        "unit_names": names,
        "logs": {
            "period": counters["log_period"],
            "units": counters["log_units"] or {},
            "num_steps": counters["logged_steps"],
            "last_size": (counters["fitted_rows"] + 1) * counters["is_collected"],
        },
        "findings": findings | part(FINDINGS),
        "record": part(RECORD)
        | {"share": counters["policy_share"], "reward_centre": counters["reward_offset"]}
        | {"gamma": old["settings"]["gamma"], "is_refined": is_tracking},
        "progress": progress
        | part(["reported_violations", "advised"])
        | {"history": history, "faults": part(FAULTS)},
    }


def _todays_settings(stored: Description, left_open: Sequence[str]) -> Description:
    """Drops the settings that are gone, and the values that the run chose, but for fixed shapes."""

    def is_kept(label: str) -> bool:
        declared = DECLARED.get(label)
        return bool(
            declared and (label not in left_open or (declared.shape and not declared.is_automatic))
        )

    nested = {
        group: {key: value for key, value in stored[group].items() if is_kept(f"{group}[{key!r}]")}
        for group in NESTED
    }
    return {key: value for key, value in stored.items() if is_kept(key)} | nested


def _shapes(settings: Description, obs_space: Description) -> Description:
    members, network = settings["dynamics_model"], settings["model"]
    architecture = {new: members[old] for new, old in ARCHITECTURE.items()}
    # A part that the run has no use for is not lacking. Otherwise good networks would be replaced.
    has_history = settings["history_length"] > 1 or network["use_lstm"]
    obs = FlatSpace(space_from_json(obs_space), "obs")
    architecture["held_action"] = not has_history
    architecture["goals"] = all(column.goal_of is None for column in obs.columns)
    return {
        "member_hiddens": members["fcnet_hiddens"] or [],
        "history_length": settings["history_length"],
        "angles": [*(ast.literal_eval(settings["angles"]) or {}).items()],
        "architecture": architecture | {"layer_norm": network["layer_norm"]},
        "linear_prior": False,
    }


def migrated(description: Description, units: np.ndarray | None) -> Description:
    """Applies each migration from the description's version on. `units` is an old fleet's array."""
    steps: dict[int, Callable[[Description], Description]] = {
        1: _from_format_1,
        2: _from_format_2,
        3: partial(_from_format_3, units=units),
    }
    while (version := description["format_version"]) in steps:
        description = steps[version](description)
    return description


def migrated_records(records: list[Record]) -> list[Record]:
    """Translates a journal's file of 0.2 or 0.3, whose first record says which kind it is."""
    if not (records and "kind" in records[0]):
        return records
    header, *rest = records
    if header["kind"] == "charge":
        return [{"counts": {header["counter"]: header["end"]}, "end": 1}]
    if header["kind"] == "own loop":
        return [_own_loop_record(record) for record in rest]
    unit, is_evaluation = header.get("unit", ""), header["kind"] == "evaluation"
    paid = "evaluation_steps" if is_evaluation else "sampled_steps"
    found: list[Record] = [{"episode": header["number"], "evaluation": is_evaluation, "unit": unit}]
    taken = 0
    for record in rest:
        if "begun" in record:
            record = {"begun": None}
        elif "end" in record:
            counts = {paid: record["end"] - taken, "lost_steps": record["lost"]}
            faults = {"env_errors": record["error"], "non_finite_steps": record["bad_value"]}
            record = {"counts": counts | faults, "end": 1}
        else:
            step = record | {"unit": unit, "reset": not (taken or header["continues"])}
            record, taken = {"counts": {paid: 1}} if is_evaluation else step, taken + 1
        found.append(record)
    return found


def _own_loop_record(record: Record) -> Record:
    found = {"unit": record.get("unit", ""), "answers": 1, "begun": record.get("act", False)}
    if (step := record.get("step")) is None:
        return found | {"counts": {"lost_steps": record.get("lost", 0)}}
    runs_on = not step.terminated and (not step.truncated or "cut" in record)
    return found | {"step": step, "runs_on": runs_on}
