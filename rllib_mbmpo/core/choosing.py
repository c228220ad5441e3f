"""Chooses the settings that the user left open, from the spaces, the horizon and the data."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from rllib_mbmpo.core.options import as_options, labelled, parse, with_labelled
from rllib_mbmpo.core.settings import Settings
from rllib_mbmpo.errors import InputError

SMALL, MEDIUM, LARGE = 4, 12, 48  # The most observation features of each class of task.
LEARN_EVERY = 250
LONGEST_VIEW = 333
EXACT_FITS, IDLE_TRIALS = 2, 3  # In a row, before the fit and the meta-steps are cut short.
# They cost the same. The deep members fit more closely, but are too narrow for a wide observation.
_MEMBERS = [f"dynamics_model[{key!r}]" for key in ("fcnet_hiddens", "residual", "waves")]
DEEP = dict(zip(_MEMBERS, ([80] * 6, True, True), strict=True))
SHALLOW = dict(zip(_MEMBERS, ([128] * 3, False, False), strict=True))
# The first steps of a small task. Its models are soon good, but only where it has been.
YOUNG_STEPS = 600
CLIMBING = {  # Little and often, with a short view.
    "learn_every": 100,
    "dynamics_model['batch_size']": 64,
    "dynamics_model['train_steps']": 150,
    "num_maml_steps": 24,
    "gamma": 0.97,
    "lambda_": 0.9,
    "rollout_length": 16,
    "rollouts_per_task": 32,
    "inner_rollouts_per_task": 8,
    "start_recency": 2.0,
    "lr": 0.01,
    "noise_colour": 1.0,
}
ENDING = {  # A slow drift towards an end shows only from afar.
    "dynamics_model['train_steps']": 200,
    "num_maml_steps": 20,
    "gamma": 0.995,
    "lambda_": 0.985,
    "rollout_length": 64,
    "rollouts_per_task": 16,
    "inner_rollouts_per_task": 8,
    "lr": 0.0015,
}
DOSING = {"num_maml_steps": 60, "lr": 0.003}  # How much to push takes longer to learn than where.


@dataclass(frozen=True)
class Facts:
    """What the choice rests on.

    Attributes:
        features: Of one observation: one per quantity, and one per class of each category.
        is_discrete: Whether all of its entries are categories.
        horizon: The most steps of an episode.
        has_amounts: Whether any entry of an action is a quantity.
        terminates: Whether a real episode has terminated.
        steps: The stored real steps.
        is_sparse: Whether most of them have earned the very least reward.
        can_climb: Whether a fit has found a reward to climb.
        was_myopic: Whether the policy has gained only early in its episodes, or has idled.
        breaks_down: Whether episodes have failed for good, and gone on.
        exact_fits: How many fits in a row have found the new steps already well predicted.
        idle_trials: How many trials in a row have found the new policy no better.
    """

    features: int
    is_discrete: bool
    horizon: int
    has_amounts: bool = False
    terminates: bool = False
    steps: int = 0
    is_sparse: bool = False
    can_climb: bool = False
    was_myopic: bool = False
    breaks_down: bool = False
    exact_fits: int = 0
    idle_trials: int = 0


def shapes(facts: Facts) -> dict[str, Any]:
    """Returns what is chosen once, since it sizes the networks."""
    if facts.features <= SMALL or facts.is_discrete:
        width = 64 if facts.features <= 64 else 128
        return {"dynamics_model['fcnet_hiddens']": [width, width]}
    return {
        "dynamics_model['ensemble_size']": 3,
        **(DEEP if facts.features <= LARGE else SHALLOW),
        "dynamics_model['fcnet_activation']": "hardswish",
        "dynamics_model['separate_rewards']": True,
        "model['fcnet_hiddens']": [64, 64] if facts.features <= MEDIUM else [128, 128],
        "model['layer_norm']": True,
        "precondition_critic": True,
    }


def rates(facts: Facts) -> dict[str, Any]:
    """Returns what is chosen anew with each fit."""
    if facts.features <= SMALL or facts.is_discrete:
        return {}
    # The less of the data is new, the more of what the members have learned is worth keeping.
    age = min(_doublings(facts.steps, 2_000), 3)
    chosen = {
        "dynamics_model['batch_size']": 256,
        "dynamics_model['lr']": (0.02, 0.01, 0.007, 0.005)[age],
        "dynamics_model['train_steps']": (250, 200, 150, 150)[age],
        "dynamics_model['weight_decay']": (0.2, 0.2, 0.1, 0.05)[age],
        "max_log_std": -0.25 * (1 + min(_doublings(facts.steps, 1_000), 4)),
        "num_maml_steps": 30,
        "optimism": 0.5 ** _doublings(facts.steps, 5_000),
        "average_over": (0, 30, 60, 120)[age],
        "start_recency": 2.0,
        "reset_start_share": 0.05,
        "inner_rollouts_per_task": 32,
    }
    if facts.is_sparse:  # What leads to the reward is rare too.
        chosen |= {"dynamics_model['hard_share']": 0.33, "prize_start_share": 0.35}
    if facts.terminates:  # An end must weigh more than whatever is gained on the way to it.
        # With a long view from the start, standing still would beat a gait that sometimes falls.
        view = 50 * 2 ** min(_doublings(facts.steps, 4_000), 2)
        return chosen | {
            "gamma": min(max(1 - 5 / facts.horizon, 0.95), 1 - 1 / view),
            "lambda_": 0.95,
            "rollout_length": 24,
            "rollouts_per_task": 64,
            "lr": 0.002,
            "entropy_coeff": 0.03,
            "min_log_std": -1.3,
            "step_tests": True,
        }
    gamma = min(max(1 - 5 / facts.horizon, 0.95), 0.98)
    if facts.breaks_down and facts.steps >= 8_000:
        gamma = min(max(1 - 2.5 / facts.horizon, gamma), 0.995)
    return chosen | {
        "gamma": gamma,
        "lambda_": 0.9,
        "rollout_length": 12,
        "rollouts_per_task": 112,
        "early_start_share": 0.5,
        "noise_colour": 1.0,
        "entropy_coeff": 0.06 if facts.features <= MEDIUM else 0.12,
    }


def _doublings(steps: int, first: int) -> int:
    """Counts how often the data has doubled since there were `first` steps."""
    return int(math.log2(max(steps, first) / first))


# A log from a closed loop hardly tells the action's effect from the state's. A fit that is less
# close then extrapolates better, and no real step will correct it.
PLAIN_SHAPES = {"dynamics_model['precondition']": False, "dynamics_model['skip_connection']": False}
PLAIN_RATES = {
    "dynamics_model['lr']": 5e-3,
    "dynamics_model['train_steps']": 500,
    "dynamics_model['weight_decay']": 0.1,
}

_LARGE = [Facts(MEDIUM + 1, False, 1, terminates=ends, is_sparse=True) for ends in (False, True)]
RATES = sorted({label for facts in _LARGE for label in rates(facts) | PLAIN_RATES})
THREADS = "num_cpus_for_main_process"
CHOOSABLE = sorted({*shapes(_LARGE[0]), *PLAIN_SHAPES, *RATES, THREADS, "angles", "learn_every"})


def left_open(settings: Settings, given: Collection[str]) -> list[str]:
    """Labels the settings that are ours to choose. None, where a setting takes it, says so too."""
    values = labelled(as_options(settings))
    return [label for label in CHOOSABLE if label not in given or values[label] is None]


def at_start(settings: Settings, facts: Facts, given: Collection[str]) -> Settings:
    """Chooses all that can be known before the first step."""
    if settings.meta.step_tests and settings.environment.baseline is not None:
        raise InputError(
            "step_tests=True would take random actions where a baseline is in charge. Leave out "
            "one of the two."
        )
    is_open = left_open(settings, given)
    chosen = shapes(facts) | {"learn_every": 0 if "train_batch_size" in given else LEARN_EVERY}
    if settings.max_real_steps == 0 and facts.features <= MEDIUM:
        chosen |= PLAIN_SHAPES | (SHALLOW if DEEP.items() <= chosen.items() else {})
    sized = with_labelled(as_options(settings), {k: v for k, v in chosen.items() if k in is_open})
    return anew(parse(sized), facts, is_open)


def anew(settings: Settings, facts: Facts, is_open: Collection[str]) -> Settings:
    """Chooses those of `RATES`, and `learn_every`, that are in `is_open`."""
    defaults, group = labelled(as_options(Settings())), settings.meta.rollouts_per_start
    chosen = {label: defaults[label] for label in RATES} | rates(facts)
    if settings.learn_every:
        chosen["learn_every"] = LEARN_EVERY
    chosen |= _young(settings, facts, is_open)
    if facts.was_myopic:
        chosen["gamma"] = max(chosen["gamma"], 1 - 1 / min(facts.horizon / 3, LONGEST_VIEW))
        chosen |= {"rollout_length": 64, "rollouts_per_task": 32, "lambda_": 0.98}
    if settings.minds_moves:  # An episode's first action is of another kind, and needs practice.
        chosen["reset_start_share"] = 0.1
    plant = settings.environment
    if plant.limits or plant.baseline is not None or settings.max_real_steps == 0:
        # Either the unknown is a danger, or no step will explore it.
        chosen |= {"optimism": 0.0, "step_tests": False}
    if not settings.dynamics.precondition:
        chosen |= PLAIN_RATES
    if facts.exact_fits >= EXACT_FITS:
        chosen["dynamics_model['train_steps']"] //= 2
        chosen["num_maml_steps"] //= 2 if facts.idle_trials >= IDLE_TRIALS else 1
    for label in ("rollouts_per_task", "inner_rollouts_per_task"):
        chosen[label] = -(-chosen[label] // group) * group
    changes = {label: value for label, value in chosen.items() if label in is_open}
    return parse(with_labelled(as_options(settings), changes))


def _young(settings: Settings, facts: Facts, is_open: Collection[str]) -> dict[str, Any]:
    """Returns what differs in the first steps of a small task that is free to explore."""
    plant = settings.environment
    is_free = not (plant.limits or plant.baseline is not None or settings.minds_moves)
    sees_all = settings.history_length == 1 and not settings.network.use_lstm
    is_small = facts.features <= SMALL and not facts.is_discrete and sees_all
    if not (is_free and is_small and facts.steps <= YOUNG_STEPS and settings.max_real_steps != 0):
        return {}
    if facts.terminates:
        return ENDING | (DOSING if facts.has_amounts else {})
    may_pause = settings.learn_every and "learn_every" in is_open
    is_dense = facts.can_climb and not facts.is_sparse
    is_long = facts.horizon >= 1.5 * CLIMBING["learn_every"]
    return CLIMBING if may_pause and is_dense and is_long else {}


def described(settings: Settings, is_open: Collection[str]) -> str:
    """Lists the choices that differ from the defaults of docs/config.md."""
    values, defaults = labelled(as_options(settings)), labelled(as_options(Settings()))
    return ", ".join(f"{k}={values[k]}" for k in is_open if values[k] != defaults[k])
