"""Lays out one iteration's result. Every key is in every result; what is not known yet is NaN.

That keeps stop criteria, schedulers and CSV columns working from the first iteration.
docs/metrics.md explains each key.
"""

from __future__ import annotations

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from ray._private.dict import flatten_dict

from rllib_mbmpo.collection import real_steps
from rllib_mbmpo.dynamics.fitting import FitReport
from rllib_mbmpo.imagination import World
from rllib_mbmpo.legacy import RENAMED_RESULTS

PHASES = ("sampling", "model_fit", "imagination", "meta_update", "evaluation")
UPDATE_METRICS = (
    "total_loss",
    "policy_loss",
    "vf_loss",
    "entropy",
    "gradient_norm",
    "inner_kl",
    "kl_coeff",
)
FAULTS = (
    "runners_lost",
    "jobs_redone",
    "env_errors",
    "non_finite_steps",
    "fits_undone",
    "updates_undone",
)
Scores = Sequence[Sequence[float]]


@dataclass
class Iteration:
    """What one iteration measured."""

    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    new_episodes: Scores = ()
    fit: FitReport | None = None
    world: World | None = None
    updates: list[dict[str, float]] = field(default_factory=list)
    forecast: float = math.nan

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """Adds the time of a block to one of `PHASES`."""
        start = time.perf_counter()
        yield
        self.seconds[phase] += time.perf_counter() - start


def episode_statistics(scores: Scores) -> dict[str, float]:
    """Summarises (return, length) pairs."""
    returns, lengths = zip(*scores, strict=True) if scores else ((math.nan,), (math.nan,))
    return {
        "episode_return_mean": fmean(returns),
        "episode_return_min": min(returns),
        "episode_return_max": max(returns),
        "episode_len_mean": fmean(lengths),
    }


def evaluation_result(scores: Scores) -> dict[str, Any]:
    """Lays out one evaluation."""
    return {"env_runners": episode_statistics(scores) | {"num_episodes": len(scores)}}


def iteration_result(
    iteration: Iteration,
    counters: Counter[str],
    recent: Scores,
    evaluation: Mapping[str, Any] | None,
    ensemble_size: int,
) -> dict[str, Any]:
    """Returns the result as a flat dict with "/" in its keys, the 2023 names included."""

    def mean(name: str) -> float:
        return fmean([update[name] for update in iteration.updates if name in update] or [math.nan])

    fit, shaping = iteration.fit, iteration.world and iteration.world.shaping
    errors = fit.member_errors if fit else [math.nan] * ensemble_size
    result: dict[str, Any] = {
        "num_env_steps_sampled_lifetime": counters["sampled_steps"],
        "num_env_steps_evaluated_lifetime": counters["evaluation_steps"],
        "num_env_steps_lost_lifetime": counters["lost_steps"],
        "num_real_steps_lifetime": real_steps(counters),
        "num_logged_steps": counters["logged_steps"],
        "num_imagined_steps_lifetime": counters["imagined_steps"],
        "env_runners": {
            **episode_statistics(recent),
            "new_episode_return_mean": episode_statistics(iteration.new_episodes)[
                "episode_return_mean"
            ],
            "num_episodes": len(iteration.new_episodes),
            "num_episodes_lifetime": counters["episodes"],
            "num_env_steps_sampled_lifetime": counters["sampled_steps"],
        },
        "dynamics": {
            "train_loss": fit.train_loss if fit else math.nan,
            "validation_error": fmean(errors),
            "member_validation_error": {str(i): error for i, error in enumerate(errors)},
            "reward_error": fit.reward_error if fit else math.nan,
            "disagreement": fit.disagreement if fit else math.nan,
            "disagreement_weight": shaping.weight if shaping else 0.0,
        },
        "imagination": {
            "episode_return_mean": iteration.forecast,
            "return_before_adaptation": mean("return_before_adaptation"),
            "return_after_adaptation": mean("return_after_adaptation"),
        },
        "learners": {"default_policy": {name: mean(name) for name in UPDATE_METRICS}},
        "fault_tolerance": {f"num_{name}": counters[name] for name in FAULTS},
        "timers": {f"{phase}_s": iteration.seconds[phase] for phase in PHASES},
    }
    flat: dict[str, Any] = flatten_dict(result | ({"evaluation": evaluation} if evaluation else {}))
    return flat | {old: flat[new] for old, new in RENAMED_RESULTS.items() if new in flat}


def result_keys(ensemble_size: int, evaluates: bool) -> list[str]:
    """Lists what MB-MPO itself puts in a result."""
    evaluation = evaluation_result([]) if evaluates else None
    keys = iteration_result(Iteration(), Counter(), [], evaluation, ensemble_size)
    return [
        *keys,
        "fault_tolerance/num_healthy_workers",
        "fault_tolerance/num_remote_worker_restarts",
    ]
