"""Brings older checkpoints and journals up to today's format. Arrays that they lack start afresh.

A stored run keeps its networks and the settings that its user gave, and trains on with today's learner.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from rllib_mbmpo.config.options import AUTOMATIC
from rllib_mbmpo.data.columns import num_features
from rllib_mbmpo.data.journal import Record
from rllib_mbmpo.data.spaces import FlatSpace, space_from_json

Description = dict[str, Any]

# What format 1 meant by a setting that its description does not hold.
FORMAT_1_DEFAULTS: dict[str, Any] = {
    "angles": "{}",
    "average_over": 0,
    "critic_lr": 6e-3,
    "entropy_coeff_schedule": None,
    "evaluation_duration": 10,
    "gamma_schedule": None,
    "hold_back": False,
    "learn_every": 0,
    "lr_schedule": None,
    "mask_actions": False,
    "max_log_std": 0.0,
    "max_uncertainty": None,
    "metrics_num_episodes_for_smoothing": 5,
    "noise_colour": 0.0,
    "num_consecutive_env_runner_failures_tolerance": 5,
    "num_cpus_for_main_process": 1,
    "optimism": 0.0,
    "reset_start_share": 0.0,
    "sample_timeout_s": 600.0,
    "start_recency": 1.0,
    "use_gae": True,
}
FORMAT_1_DYNAMICS: dict[str, Any] = {
    "fcnet_activation": "silu",
    "filter_noise": False,
    "leave_out_share": 0.0,
    "precondition": False,
    "probabilistic": False,
    "separate_endings": False,
    "skip_connection": False,
    "valid_block_length": 1,
}
# Format 1 holds these only in RLlib's pickle.
FORMAT_1_UNKNOWN = ["env_config", "horizon", "reward_fn", "termination_fn", "evaluation_interval"]
# What steered rules that are gone.
FORMAT_2_RULES = """adaptation_share early_start_share kl_coeff kl_target
    precondition_critic prize_start_share step_tests""".split()
# What those rules set, unless the user did. The values of one stage of a run would not suit the next.
FORMAT_2_CHOICES = frozenset(
    """inner_rollouts_per_task lambda_ lr min_log_std noise_colour reset_start_share
    start_recency""".split()
)
FORMAT_3_CHOICES = """angles average_over entropy_coeff gamma learn_every max_log_std num_maml_steps
    num_cpus_for_main_process optimism rollout_length rollouts_per_task model['fcnet_hiddens']
    dynamics_model['batch_size'] dynamics_model['ensemble_size'] dynamics_model['fcnet_hiddens']
    dynamics_model['lr'] dynamics_model['train_steps'] dynamics_model['weight_decay']""".split()
FORMAT_2_COUNTERS = ("was_myopic", "breaks_down", "exact_fits", "idle_trials")

# Format 3's counters, by their owners of today.
ACCOUNT = """sampled_steps evaluation_steps lost_steps episodes episodes_started evaluation_episodes
    env_errors non_finite_steps longest_truncated actuators""".split()
FIT_STATE = """fits fits_undone fitted_rows episode_limit clock_length outliers stale_rows
    searched_rows delay unlike_units has_new_goal is_shaped reward_offset""".split()
POLICY_STATE = """updates updates_undone failed_updates_in_a_row imagined_steps imagine_draws
    update_draws weights_draws best_return""".split()
FAULTS = ("runners_lost", "learners_lost", "jobs_redone")

RENAMED_ARRAYS = {
    "agent/logged_keys": "data/log_keys",
    "agent/ensemble.ending_scale": "agent/ensemble.termination_scale",
    "agent/ensemble.obs_spread": "agent/ensemble.obs_std",
    "agent/ensemble.outcomes.change_spread": "agent/ensemble.outcomes.change_std",
    "agent/ensemble.target_spread": "agent/ensemble.target_std",
}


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
    counters = {k: v for k, v in counters.items() if k not in (*FORMAT_2_COUNTERS, *told)}
    left_open = counters.get("left_open", [])
    dropped = {*FORMAT_2_RULES, *FORMAT_2_CHOICES.intersection(left_open)}
    settings = {key: value for key, value in old["settings"].items() if key not in dropped}
    plain = dict.fromkeys(
        ("residual", "separate_rewards", "waves"), False
    )  # Early files lack these.
    settings["dynamics_model"] = plain | settings["dynamics_model"]
    settings["model"] = {"layer_norm": False} | settings["model"]
    settings["dynamics_model"].pop("hard_share", None)
    counters["left_open"] = [label for label in left_open if label in FORMAT_3_CHOICES]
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
    fit_state = {
        "fitted_rows": max(0, rows - counters["env_errors"] - counters["unfitted_steps"]),
        "attempts": counters["fit_draws"],
        "alarms_seen": alarms - bool(drifting),
    }
    history = [each | {"training_iteration": n} for n, each in enumerate(progress["history"], 1)]
    scores = progress.pop("new_episodes", [])
    kept = {key: value for key, value in old.items() if key not in ("counters", "pending_actions")}
    return kept | {
        "format_version": 4,
        "horizon": counters["episode_limit"] or None,
        "left_open": [label for label in counters["left_open"] or [] if label in AUTOMATIC],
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
        "fit_state": fit_state | part(FIT_STATE),
        "policy_state": part(POLICY_STATE) | {"share": counters["policy_share"]},
        "progress": progress
        | part(["reported_violations", "advised"])
        | {"history": history, "faults": part(FAULTS)},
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
