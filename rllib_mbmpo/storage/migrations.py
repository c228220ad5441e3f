"""Brings the description of an older checkpoint up to today's format. Arrays that it lacks start afresh.

A stored run keeps its networks and the settings that its user gave, and trains on with today's learner.
"""

import hashlib
import json
from collections.abc import Callable
from typing import Any

from rllib_mbmpo.data.columns import num_features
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

RENAMED_ARRAYS = {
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


_STEPS: dict[int, Callable[[Description], Description]] = {1: _from_format_1, 2: _from_format_2}


def migrated(description: Description) -> Description:
    """Applies each migration from the description's version on."""
    while step := _STEPS.get(description["format_version"]):
        description = step(description)
    return description
