"""Reads one part of a checkpoint, for use without the trainer."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.algorithm.policy import Policy
from rllib_mbmpo.config.locations import PathLike
from rllib_mbmpo.config.options import NESTED, parse, refuse_unknown
from rllib_mbmpo.control.controller import Controller, Following
from rllib_mbmpo.control.fallback import GuardedPolicy
from rllib_mbmpo.control.guard import Guard
from rllib_mbmpo.control.loaded_model import LoadedModel
from rllib_mbmpo.control.noise import Draws
from rllib_mbmpo.control.planning import Planner
from rllib_mbmpo.control.serving import LoadedPolicy
from rllib_mbmpo.control.tracking import Tracker, tracking_reward
from rllib_mbmpo.data.ledger import Account, Monitor
from rllib_mbmpo.data.plant import KnownFunctions, Reward
from rllib_mbmpo.data.window import Window
from rllib_mbmpo.env.functions import UserFunction
from rllib_mbmpo.errors import InputError, suggestion
from rllib_mbmpo.holdings import Holdings
from rllib_mbmpo.model.learned_model import LearnedModel
from rllib_mbmpo.model.scoring import known_residuals
from rllib_mbmpo.nets.modes import own_torch_modes
from rllib_mbmpo.storage.checkpoint import CODES, POLICY, TRACKER, Checkpoint, fill
from rllib_mbmpo.storage.locations import checkpoint_at
from rllib_mbmpo.storage.stored_settings import NETWORK_CODE, POLICY_CODE


def load_policy(
    path: PathLike,
    fallback: Any = None,
    *,
    unit: str | None = None,
    plan: bool = False,
    reward_fn: Callable[..., Any] | str | None = None,
    **code: Any,
) -> LoadedPolicy:
    """Loads a trained policy. Starts no Ray, needs no env class and reads no pickle.

    Args:
        path: A checkpoint, or a run's folder, whose newest checkpoint is taken.
        fallback: A function of the observation, or a constant action. The fallback acts if a
            reading is dead or outside the range seen, or if a limit is about to be crossed.
        unit: The unit of a fleet to act on. With None, the policy identifies the unit as it runs.
        plan: Whether to improve each action by model-predictive control.
        reward_fn: The reward to plan with. Needed if the stored steps have other rewards than the run.
        **code: The run's own `dynamics_fn`, `model` and `dynamics_model`, if those were your own code.

    Returns:
        A function from an observation to an action.

    Raises:
        InputError: The checkpoint is missing or damaged, or needs `code` that was not given.
    """
    if reward_fn is not None and not plan:
        raise InputError("reward_fn serves only to plan. Give plan=True, or leave it out.")
    with checkpoint_at(path) as folder, own_torch_modes():
        checkpoint = Checkpoint.read(folder, prefixes=())
        obs, action = checkpoint.spaces()
        if fallback is None and not plan:
            controller = load_controller(folder, unit, None, **code)
        else:
            held = _fitted(folder, code, "load_policy")
            controller = _controller(held, unit, _planner(held, reward_fn) if plan else None)
        _rest_at(controller, checkpoint.account, unit)
        if fallback is None:
            return LoadedPolicy(controller, obs, action)
        return GuardedPolicy(_guard(held, controller, unit), obs, action, fallback)


@own_torch_modes()
def load_controller(folder: Path, unit: str | None, seed: int | None, **code: Any) -> Controller:
    """Reads the policy; with exploration noise if given a `seed`. Mostly, no model is read."""
    checkpoint = Checkpoint.read(folder, prefixes=(POLICY, TRACKER, CODES))
    if checkpoint.settings.is_fleet and unit is None:
        return _fitted(folder, code, "load_policy").state.controller(seed=seed)
    obs, action = checkpoint.spaces()
    given, shapes = labelled_code(code, checkpoint), checkpoint.shapes
    settings = shapes.applied_to(checkpoint.settings_with(given, "load_policy", [POLICY_CODE]))
    window = Window.of(obs.columns, action.columns, settings, shapes)
    policy = Policy(window, settings.network, torch.Generator(), shapes.architecture.layer_norm)
    fill(policy, checkpoint.part(POLICY))
    fill(tracker := Tracker(window), checkpoint.part(TRACKER))
    codes = torch.from_numpy(checkpoint.arrays.get(CODES, np.zeros(0)))
    own = None if unit is None else _code_of(unit, checkpoint.monitor, codes)
    draws = None if seed is None else Draws(policy.head, seed)
    return Controller(window, Following(policy, draws=draws), tracker, own)


@own_torch_modes()
def load_guard(folder: Path, unit: str | None = None, **code: Any) -> Guard:
    """Reads the policy, with the models and the range of the data that guard it."""
    held = _fitted(folder, code, "load_policy")
    _rest_at(controller := _controller(held, unit), held.ledger.account, unit)
    return _guard(held, controller, unit)


def _rest_at(controller: Controller, account: Account, unit: str | None) -> None:
    """Lets a first move count from the last action of a plant that runs on."""
    last = account.actuators.get("" if unit is None else str(unit))
    if last and controller.window.with_last_action:
        controller.resting.copy_(torch.tensor(last))


@own_torch_modes()
def load_model(path: PathLike, *, unit: str | None = None, **code: Any) -> LoadedModel:
    """Loads the learned plant. Starts no Ray, needs no env class and reads no pickle.

    Args:
        path: A checkpoint, or a run's folder, whose newest checkpoint is taken.
        unit: Which of a fleet's units to predict.
        **code: The run's `dynamics_fn` and `dynamics_model`, if those were your own code.

    Raises:
        InputError: The checkpoint is missing or damaged, has no fitted models, or needs `code`.
    """
    held = _fitted(path, code, "load_model")
    dynamics, buffer, name = held.state.dynamics, held.buffer(), held.settings.unit(unit)
    model = LearnedModel(dynamics.ensemble, terminal_rewards=dynamics.terminal_rewards(buffer))
    residuals = known_residuals(
        model, buffer, dynamics.calibration, held.settings.dynamics.valid_split_ratio
    )
    rows = buffer.rows_of(name)
    horizon = dynamics.findings.episode_limit or 1 + int(buffer.positions(rows).max())  # Format 1.
    own = _code_of(name, held.ledger.monitor, dynamics.codes) if name else torch.zeros(0)
    first_observations = buffer.data.obs[rows[buffer.positions(rows) == 0]]
    spaces, period = (held.obs, held.action), buffer.stored.logs.period
    return LoadedModel(model, spaces, residuals, first_observations, horizon, own, period)


def _fitted(path: PathLike, code: Mapping[str, Any], call: str) -> Holdings:
    with checkpoint_at(path) as folder:
        checkpoint = Checkpoint.read(folder)
    if not checkpoint.description["findings"].get("fits"):
        raise InputError(
            f"The run in {path} has not fitted its models yet. Call train() or learn()."
        )
    given = labelled_code(code, checkpoint)
    if call == "load_model" and POLICY_CODE not in given:
        checkpoint = checkpoint.without_policy()
    return checkpoint.holdings_with(given, call)


def labelled_code(code: Mapping[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the user's `code` by setting. A bare `custom_model` goes to the network that had one."""
    refuse_unknown("Loading", code, ["dynamics_fn", "custom_model", *NESTED])
    given = {"dynamics_fn": code.get("dynamics_fn")}
    given |= {f"{key}['custom_model']": (code.get(key) or {}).get("custom_model") for key in NESTED}
    if custom := code.get("custom_model"):
        used = [
            label for label in NETWORK_CODE[1:] if label in checkpoint.code and not given[label]
        ]
        given |= dict.fromkeys(used or [POLICY_CODE], custom)
    return {label: value for label, value in given.items() if value is not None}


def _code_of(unit: object, monitor: Monitor, codes: Tensor) -> Tensor:
    """Returns the code of a fleet's `unit`, or refuses a unit that no fit has seen."""
    places = {name: index for index, (name, _) in enumerate(monitor.regimes[: len(codes)])}
    if str(unit) not in places:
        known = (
            f"It knows {', '.join(places):.400}.{suggestion(str(unit), places)}"
            if places
            else "It has no fleet."
        )
        raise InputError(f"The run has not learned from a unit {unit!r}. {known}")
    return codes[places[str(unit)]]


def _controller(held: Holdings, unit: str | None, planner: Planner | None = None) -> Controller:
    code = None if unit is None else _code_of(unit, held.ledger.monitor, held.state.dynamics.codes)
    return held.state.controller(code) if planner is None else held.state.wrapped(planner, code)


def _guard(held: Holdings, controller: Controller, unit: str | None) -> Guard:
    steps = held.ledger.steps_of(None if unit is None else str(unit))
    return Guard(controller, held.state.agent.policy, held.state.dynamics.ensemble, steps)


def _planner(held: Holdings, reward_fn: Callable[..., Any] | str | None) -> Planner:
    agent, dynamics, buffer = held.state.agent, held.state.dynamics, held.buffer()
    reward: Reward | None = tracking_reward(dynamics.window, buffer)
    if function := parse({"reward_fn": reward_fn}).environment.reward_fn:
        reward = UserFunction(function, "reward_fn", (held.obs, held.action, held.obs), np.float32)
    elif dynamics.findings.has_new_goal:
        raise InputError(
            "This policy has learned from a reward_fn that differs from the stored rewards, and the "
            "models know only those. Pass it again: load_policy(folder, plan=True, reward_fn=...)."
        )
    model = LearnedModel(
        dynamics.ensemble, KnownFunctions(reward), dynamics.terminal_rewards(buffer)
    )
    critic = None if agent.record.is_refined else agent.critic
    values = (agent.record.gamma, agent.record.reward_centre, held.settings.action_change_cost)
    return Planner(agent.policy, critic, model, *values)
