"""Chooses the settings that the user has left to the run. Their own values are never rewritten."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from rllib_mbmpo.config.options import AUTOMATIC, as_options, labelled, with_seed
from rllib_mbmpo.config.settings import Settings

LONGEST_EPISODE = 1_000  # A longer one gets no longer effective horizon.
IMAGINED_STEPS = 4_000  # The steps that one meta-step imagines, over all tasks.


class Facts(NamedTuple):
    """The facts about the task from which the automatic settings are chosen.

    Attributes:
        entries: The width of an observation.
        actions: The width of an action.
        horizon: The most steps of an episode.
        steps: The stored real steps.
        divergence: How far two members drift apart in one step, in standard deviations of the data.
    """

    entries: int
    actions: int
    horizon: int = LONGEST_EPISODE
    steps: int = 0
    divergence: float = 0.0


@dataclass(frozen=True)
class Architecture:
    """The parts of the networks. New networks have all; those of an earlier release may lack some."""

    skip_connection: bool = True
    residual: bool = True
    fourier_features: bool = True
    reward_network: bool = True
    terminal_rewards: bool = True
    process_noise: bool = True
    layer_norm: bool = True
    held_action: bool = True
    goals: bool = True


@dataclass(frozen=True)
class Shapes:
    """What the networks are built with, whether the user gave it or the run found it."""

    member_hiddens: tuple[int, ...]
    history_length: int = 1
    angles: dict[Any, float] = field(default_factory=dict)
    architecture: Architecture = Architecture()
    linear_prior: bool = False  # With a history or known physics, the members have one anyway.

    @classmethod
    def at_start(cls, settings: Settings, entries: int) -> Shapes:
        """Returns the shapes of a new run. A wider observation gets wider and deeper members."""
        hiddens = settings.dynamics.fcnet_hiddens
        if hiddens is None:
            hiddens = (8 * round(max(entries, 100) ** 0.5),) * min(2 + entries // 3, 5)
        return cls(hiddens, settings.history_length or 1, settings.environment.angles or {})

    def applied_to(self, settings: Settings) -> Settings:
        """Returns `settings` with these shapes."""
        return replace(
            settings,
            history_length=self.history_length,
            environment=replace(settings.environment, angles=self.angles),
            dynamics=replace(settings.dynamics, fcnet_hiddens=self.member_hiddens),
        )


def for_new_run(settings: Settings, given: Collection[str]) -> Settings:
    """Draws a seed if there is none, and sets `learn_every` to 0 if `train_batch_size` was given."""
    if "train_batch_size" in given and settings.learn_every is None:
        settings = replace(settings, learn_every=0)
    return with_seed(settings)


def chosen(settings: Settings, shapes: Shapes, facts: Facts) -> Settings:
    """Returns `settings` with a value for each that is automatic, and the schedules applied."""
    entries, actions, horizon, steps, divergence = facts

    def ramp(start: float, end: float, half_way: float) -> float:
        return start + (end - start) * steps / (steps + half_way)

    # The policy looks as far ahead as the data supports, and more entries need more data.
    gamma = 1 - 1 / (1 + ramp(0.6, 3, 4 * entries**3) * min(horizon, LONGEST_EPISODE) ** (2 / 3))
    # The critic takes over once the members are half a standard deviation apart. A narrow observation
    # gets long rollouts in any case, or else sensor noise would pass for such a drift.
    trusted = round(min(30, max(4, 100 / entries, 0.5 / (divergence or 1e-9))))
    length = settings.meta.rollout_length or min(horizon, trusted)
    may_explore = not settings.is_guarded and settings.max_real_steps != 0
    meta = _filled(
        settings.meta.at(steps),
        gamma=gamma,
        rollout_length=length,
        rollouts_per_task=math.ceil(IMAGINED_STEPS / length / settings.task_count),
        # Each action must be explored. A ceiling that falls too soon leaves a joint locked at its bound.
        max_log_std=ramp(-0.2, -1.4, 6_000 * actions),
        optimism=ramp(1, 0, 10_000) if may_explore else 0.0,
    )
    # The less of the data is new, the more of what the members have learned is worth keeping.
    dynamics = _filled(settings.dynamics, lr=ramp(0.022, 0.002, 6_000))
    settings = _filled(
        settings, learn_every=0 if settings.is_guarded else round(ramp(100, 300, 2_000))
    )
    return shapes.applied_to(replace(settings, meta=meta, dynamics=dynamics))


def _filled(group: Any, **values: float) -> Any:
    return replace(group, **{k: v for k, v in values.items() if getattr(group, k) is None})


def described(given: Settings, values: Settings) -> str:
    """Lists as text the `values` that were chosen for the settings that `given` leaves automatic."""
    own, found = (labelled(as_options(each)) for each in (given, values))
    shown = {label: found[label] for label in AUTOMATIC if own[label] is None}
    return ", ".join(f"{k}={round(v, 4) if isinstance(v, float) else v}" for k, v in shown.items())


def chosen_numbers(values: Settings) -> dict[str, float]:
    """Returns the value in use of each automatic setting, as numbers for results and curves."""
    hiddens, found = values.dynamics.fcnet_hiddens or (), labelled(as_options(values))
    numbers = {label: found[label] or 0 for label in AUTOMATIC if label != "angles"}
    del numbers["dynamics_model['fcnet_hiddens']"]
    numbers |= {
        "dynamics_model/depth": len(hiddens),
        "dynamics_model/width": max(hiddens, default=0),
    }
    return {key.replace("['", "/").removesuffix("']"): value for key, value in numbers.items()}
