"""Lays out one iteration's result. Every key is in every result; what is not known yet is NaN.

Fixed keys keep stop criteria, schedulers and CSV columns working from the first iteration.
docs/metrics.md explains each key.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from statistics import fmean
from typing import Any

from rllib_mbmpo.algorithm.agent import Record
from rllib_mbmpo.config.choosing import chosen_numbers, described
from rllib_mbmpo.config.settings import Settings
from rllib_mbmpo.data.dataset import Dataset
from rllib_mbmpo.data.ledger import Ledger
from rllib_mbmpo.data.progress import Progress, Score, numbers
from rllib_mbmpo.holdings import Holdings
from rllib_mbmpo.learning import Metrics
from rllib_mbmpo.legacy import RENAMED_RESULTS
from rllib_mbmpo.model.dynamics import Findings
from rllib_mbmpo.model.scoring import Scorecard

PHASES = ("sampling", "model_fit", "imagination", "meta_update", "evaluation")
UPDATE_METRICS = ("total_loss", "policy_loss", "vf_loss", "entropy", "gradient_norm")
ENTRIES, UNITS = "dynamics/entries/", "units/"
MAX_ENTRY_KEYS_IN_HISTORY = 120
Scores = Sequence[Score]


def episode_statistics(scores: Scores) -> dict[str, float]:
    """Summarises the returns, lengths and successes of some episodes."""
    returns = [score.episode_return for score in scores] or [math.nan]
    lengths = [float(score.length) for score in scores] or [math.nan]
    successes = [score.success for score in scores if score.success is not None]
    return {
        "episode_return_mean": fmean(returns),
        "episode_return_min": min(returns),
        "episode_return_max": max(returns),
        "episode_len_mean": fmean(lengths),
        "success_rate": fmean(successes) if successes else math.nan,
    }


def evaluation_result(scores: Scores) -> dict[str, Any]:
    """Lays out one evaluation."""
    result = {"env_runners": episode_statistics(scores) | {"num_episodes": len(scores)}}
    names = [*dict.fromkeys(score.unit for score in scores if score.unit)]
    units = {
        key: _mean_return(scores, name) for key, name in zip(_as_keys(names), names, strict=True)
    }
    return result | ({"units": units} if units else {})


def _mean_return(scores: Scores, unit: str) -> dict[str, float]:
    return {
        "episode_return_mean": fmean(
            [s.episode_return for s in scores if s.unit == unit] or [math.nan]
        )
    }


def unit_results(held: Holdings, progress: Progress, down: Collection[str]) -> dict[str, Any]:
    """Returns the flat keys of each unit of a fleet."""
    units = unit_figures(held, progress, down)
    return flattened(dict(zip(_as_keys([*units]), units.values(), strict=True)), UNITS)


def unit_figures(
    held: Holdings, progress: Progress, down: Collection[str]
) -> dict[str, dict[str, float]]:
    """Returns each unit's result keys, by its name. The units `down` failed in the last collection."""
    regimes = [regime.unit for regime in held.ledger.monitor.regimes]
    stored = filter(None, held.ledger.dataset.rows.unit_names)
    names = [*dict.fromkeys([*stored, *(held.settings.environment.units or ())])]
    return {
        name: {
            "num_steps": len(held.buffer().rows_of(name)),
            **_mean_return(progress.recent_episodes, name),
            "is_down": int(name in down),
            "is_unlike_fleet": int(name in held.state.dynamics.findings.unlike_units),
            "num_drift_alarms": max(0, regimes.count(name) - 1),
        }
        for name in names
    }


def iteration_result(
    rounds: Sequence[Metrics],
    seconds: Mapping[str, float],
    ledger: Ledger,
    findings: Findings,
    record: Record,
    progress: Progress,
    settings: Settings,
    obs_names: Sequence[str],
) -> dict[str, Any]:
    """Returns the result as a flat dict with "/" in its keys, the 2023 names included."""

    def mean(name: str) -> float:
        values = [update[name] for each in rounds for update in each.updates if name in update]
        return fmean(values or [math.nan])

    last, comparison, unknown = rounds[-1], progress.comparison, [math.nan] * len(obs_names)
    fit = last.identified and last.identified.fit
    errors = [math.nan] * settings.dynamics.ensemble_size
    card = (
        last.identified.card if last.identified else Scorecard(unknown, unknown, unknown, errors, 0)
    )
    errors = card.member_errors
    drifting = [entry for each in rounds if each.identified for entry in each.identified.drifting]
    account, monitor = ledger.account, ledger.monitor
    new = episode_statistics(account.scores)
    faults = dict.fromkeys(("runners_lost", "learners_lost", "jobs_redone"), 0) | progress.faults
    faults |= {"env_errors": account.env_errors, "non_finite_steps": account.non_finite_steps}
    faults |= {"fits_undone": findings.fits_undone, "updates_undone": record.updates_undone}
    result: dict[str, Any] = {
        "num_env_steps_sampled_lifetime": account.sampled_steps,
        "num_env_steps_evaluated_lifetime": account.evaluation_steps,
        "num_env_steps_lost_lifetime": account.lost_steps,
        "num_real_steps_lifetime": account.real_steps,
        "num_logged_steps": ledger.dataset.rows.logs.num_steps,
        "num_imagined_steps_lifetime": record.imagined_steps,
        "env_runners": {
            **episode_statistics(progress.recent_episodes),
            "new_episode_return_mean": new["episode_return_mean"],
            "num_episodes": len(account.scores),
            "num_episodes_lifetime": account.episodes,
            "num_env_steps_sampled_lifetime": account.sampled_steps,
        },
        "chosen_settings": described(settings, last.settings),
        "chosen": chosen_numbers(last.settings),
        "dynamics": {
            "history_length": last.settings.history_length,
            "delay": math.nan if findings.delay is None else findings.delay,
            "train_loss": fit.train_loss if fit else math.nan,
            "validation_error": fmean(errors),
            "member_validation_error": {str(i): error for i, error in enumerate(errors)},
            **_entry_results(card, obs_names, drifting),
            "reward_error": fit.reward_error if fit else math.nan,
            "disagreement": fit.disagreement if fit else math.nan,
            "disagreement_weight": last.bonus_weight,
        },
        "limits": {
            "num_violations": monitor.violations - progress.reported_violations,
            "num_violations_lifetime": monitor.violations,
            "imagined_violation_share": last.imagined_violations,
        },
        "drift": {
            "alarm": int(bool(drifting)),
            "num_alarms_lifetime": len(monitor.alarms),
        },
        "baseline": {
            "policy_share": record.share if comparison else math.nan,
            "is_beaten": int(comparison.verdict == "better") if comparison else math.nan,
            **_interval("gain", comparison and comparison.gain),
            **_interval("real_gain", comparison and comparison.real_gain),
        },
        "imagination": {
            "episode_return_mean": last.forecast,
            "rollout_length": last.settings.meta.rollout_length or math.nan,
            "num_adapting_steps": last.adapting_steps,
            "return_before_adaptation": mean("return_before_adaptation"),
            "return_after_adaptation": mean("return_after_adaptation"),
        },
        "learners": {"default_policy": {name: mean(name) for name in UPDATE_METRICS}},
        "fault_tolerance": {
            **{f"num_{name}": count for name, count in faults.items()},
            "num_healthy_workers": 0,
            "num_remote_worker_restarts": 0,
        },
        "timers": {
            f"{phase}_s": seconds.get(phase, 0.0) + sum(each.seconds[phase] for each in rounds)
            for phase in PHASES
        },
    }
    if progress.evaluation or settings.evaluation_interval:
        result["evaluation"] = progress.evaluation or evaluation_result([])
    flat = flattened(result)
    return flat | {old: flat[new] for old, new in RENAMED_RESULTS.items() if new in flat}


def _interval(name: str, values: Sequence[float] | None) -> dict[str, float]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), values or [math.nan] * 3, strict=True))


def _entry_results(
    card: Scorecard, names: Sequence[str], drifting: Sequence[int]
) -> dict[str, Any]:
    columns = {name: getattr(card, name) for name in ("error", "no_change_error", "inside_band")}
    columns["drift"] = [int(index in drifting) for index in range(len(names))]
    moving = [
        share for share, e in zip(card.inside_band, card.no_change_error, strict=True) if e > 0
    ]
    return {
        "num_new_steps": card.num_new_steps,
        "inside_band": fmean(moving or card.inside_band or [math.nan]),
        "entries": {
            name: {key: v[index] for key, v in columns.items()}
            for index, name in enumerate(_as_keys(names))
        },
    }


def _as_keys(names: Sequence[str]) -> list[str]:
    """Keeps the characters that trackers such as MLflow allow, but for the slash, which nests."""
    keys = [re.sub(r" ?([^\w .-] ?)+", "_", name).strip("_. ") for name in names]
    counts = Counter(keys)
    return [key if key and counts[key] == 1 else f"{key}.{i}" for i, key in enumerate(keys)]


def for_history(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Trims a result for the checkpoint's history. A wide observation's per-entry keys are dropped."""
    per_entry = [key for key in flat if key.startswith((ENTRIES, UNITS))]
    dropped = set(per_entry) if len(per_entry) > MAX_ENTRY_KEYS_IN_HISTORY else set()
    dropped |= {*RENAMED_RESULTS, *(key for key in flat if key.startswith("chosen/"))}
    return numbers({key: value for key, value in flat.items() if key not in dropped})


def result_keys(settings: Settings) -> list[str]:
    """Lists what MB-MPO itself puts in a result, apart from the keys under `ENTRIES`."""
    blank = (Ledger(Dataset(0, 0)), Findings(), Record(), Progress())
    return list(iteration_result([Metrics(settings)], {}, *blank, settings, ()))


def flattened(result: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Joins nested keys with "/"."""
    flat: dict[str, Any] = {}
    for key, value in result.items():
        is_group = isinstance(value, Mapping)
        flat |= flattened(value, f"{prefix}{key}/") if is_group else {f"{prefix}{key}": value}
    return flat


def nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Splits keys at "/" into nested dicts."""
    result: dict[str, Any] = {}
    for key, value in flat.items():
        *groups, name = key.split("/")
        reduce(lambda part, group: part.setdefault(group, {}), groups, result)[name] = value
    return result
