"""Chooses the settings that the user left open.

Each is a smooth function of the number of entries, the episodes' length and the amount of data.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any, NamedTuple

from rllib_mbmpo.config.options import AUTOMATIC, as_options, labelled, parse, with_labelled
from rllib_mbmpo.config.settings import MOST_UNIT_TASKS, Settings

LONGEST_EPISODE = 1_000  # A longer one gets no longer effective horizon.


class Facts(NamedTuple):
    """What the choice rests on.

    Attributes:
        entries: Of one observation.
        features: One per quantity among those, and one per class of each category.
        actions: The entries of an action.
        horizon: The most steps of an episode.
        steps: The stored real steps.
    """

    entries: int
    features: int
    actions: int
    horizon: int
    steps: int = 0

    @property
    def size(self) -> float:
        """Follows `entries` while they are few, and levels off at 40: wide observations repeat much."""
        return 1 / (1 / self.entries + 1 / 40)

    @property
    def breadth(self) -> float:
        """Rises from 0 to 1 with the entries."""
        return self.size**4 / (self.size**4 + 10**4)

    def maturity(self, half_way: float) -> float:
        """Rises from 0 to 1 with the data."""
        return self.steps / (self.steps + half_way)


def shapes(facts: Facts) -> dict[str, Any]:
    """Returns what is chosen once, since it sizes the networks."""
    size = facts.size
    width = 8 * round(7 + size / 5 + math.sqrt(facts.features) / 4)
    depth = round(2 + 4 * size**3 / (size**3 + 7**3) * min(1, 88 / width) ** 2)
    return {
        "dynamics_model['ensemble_size']": round(3 + 2 / (1 + (size / 5) ** 4)),
        "dynamics_model['fcnet_hiddens']": [width] * depth,
        "model['fcnet_hiddens']": [16 * round(4 + 4 * facts.breadth)] * 2,
    }


def rates(facts: Facts, tasks: int) -> dict[str, Any]:
    """Returns what is chosen anew with each fit."""
    size, age = facts.size, facts.maturity(6_000)
    # The policy looks as far ahead as the data supports, and more entries need more data.
    span = 3 * min(facts.horizon, LONGEST_EPISODE) ** (2 / 3)
    span = 1 + span * (0.2 + 0.8 * facts.maturity(size**4))
    # The more entries, the sooner noise drowns an action's effect, and the critic must take over.
    length = round(1 + 1 / (1.5 / span + 1 / 64 + facts.breadth / 20))  # The models may shorten it.
    return {
        "learn_every": round(100 + 200 * facts.maturity(20_000 / size)),
        "dynamics_model['batch_size']": round(48 + 220 * facts.maturity(4_000 / size)),
        # The less of the data is new, the more of what the members have learned is worth keeping.
        "dynamics_model['lr']": round(0.022 - 0.02 * age, 4),
        "dynamics_model['train_steps']": round(200 - 70 * age),
        "dynamics_model['weight_decay']": round(size**2 / (size**2 + 64) * 0.8 * (1 - age), 3),
        "num_maml_steps": round(14 + 5.6 * size**0.5),
        "gamma": round(1 - 1 / span, 4),
        "lambda_": round(0.97 - 0.07 * facts.breadth, 3),
        "rollout_length": length,
        "rollouts_per_task": round(1_900 * size**0.3 / max(length, 10) / tasks + 1),
        "entropy_coeff": round(0.035 * facts.actions**0.6, 3),
        # Each action must be explored. A ceiling that falls too soon leaves a joint locked at its bound.
        "max_log_std": round(-0.2 - 1.2 * facts.maturity(6_000 * facts.actions), 2),
        "optimism": round(1 - facts.maturity(10_000), 2),
        "average_over": round(160 * age**2),
    }


def left_open(given: Collection[str]) -> list[str]:
    """Labels the settings that are ours to choose."""
    return [label for label in AUTOMATIC if label not in given]


def at_start(settings: Settings, facts: Facts, given: Collection[str]) -> Settings:
    """Chooses all that can be known before the first step."""
    is_open = left_open(given)
    chosen = shapes(facts) | {"learn_every": int("train_batch_size" not in given)}
    return anew(_with(settings, chosen, is_open), facts, is_open)


def anew(settings: Settings, facts: Facts, is_open: Collection[str]) -> Settings:
    """Chooses those of the `rates` that are in `is_open`."""
    count = max(settings.dynamics.ensemble_size, min(settings.task_count, MOST_UNIT_TASKS))
    chosen, group = rates(facts, count), settings.meta.rollouts_per_start
    chosen["rollouts_per_task"] = math.ceil(chosen["rollouts_per_task"] / group) * group
    if not settings.learn_every or _is_guarded(settings):  # It must not be left alone to run on.
        chosen["learn_every"] = 0
    if _is_guarded(settings) or settings.max_real_steps == 0:
        chosen["optimism"] = 0.0  # Either the unknown is a danger, or no step will explore it.
    return _with(settings, chosen, is_open)


def _is_guarded(settings: Settings) -> bool:
    """Says whether the plant has limits to keep, or a controller in service."""
    return bool(settings.environment.limits) or settings.environment.baseline is not None


def _with(settings: Settings, chosen: dict[str, Any], is_open: Collection[str]) -> Settings:
    changes = {label: value for label, value in chosen.items() if label in is_open}
    return parse(with_labelled(as_options(settings), changes))


def described(settings: Settings, is_open: Collection[str]) -> str:
    """Lists the choices that differ from the defaults of docs/config.md."""
    values, defaults = labelled(as_options(settings)), labelled(as_options(Settings()))
    return ", ".join(f"{k}={values[k]}" for k in is_open if values[k] != defaults[k])


def chosen_numbers(settings: Settings) -> dict[str, float]:
    """Returns the values that run, of the settings that a run may choose, for results and curves."""
    values, found = labelled(as_options(settings)), dict[str, float]()
    for label in AUTOMATIC:
        key, value = label.replace("['", "/").removesuffix("']"), values[label]
        if label.endswith("['fcnet_hiddens']"):
            found |= {f"{key}/depth": len(value or ()), f"{key}/width": max(value or [0])}
        elif label != "angles":
            found[key] = value or 0
    return found
