"""Reads one part of a checkpoint, for use without the trainer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.algorithm.agent import Agent
from rllib_mbmpo.algorithm.observer import Observer
from rllib_mbmpo.algorithm.planning import Planner
from rllib_mbmpo.algorithm.policy import Policy
from rllib_mbmpo.config.options import NESTED, parse, refuse_unknown
from rllib_mbmpo.data.ledger import Monitor
from rllib_mbmpo.data.window import Window
from rllib_mbmpo.deploy.actor import Actor, LoadedPolicy
from rllib_mbmpo.deploy.fallback import GuardedPolicy
from rllib_mbmpo.deploy.guard import Guard
from rllib_mbmpo.deploy.model import LoadedModel
from rllib_mbmpo.env.functions import UserFunction
from rllib_mbmpo.errors import InputError, suggestion
from rllib_mbmpo.model.learned_model import LearnedModel
from rllib_mbmpo.model.scoring import known_misses
from rllib_mbmpo.nets.modes import own_torch_modes
from rllib_mbmpo.storage.checkpoint import Checkpoint, PathLike, fill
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
        fallback: A function of the observation, or a constant action. It acts on a dead reading, on
            one outside the range seen, and where a limit is about to be crossed.
        unit: The unit of a fleet to act on. Without, the policy works that out as it runs.
        plan: Whether to improve each action by model-predictive control.
        reward_fn: The run's own, to plan with. It is needed if the stored steps have other rewards.
        **code: The run's own `dynamics_fn`, `model` and `dynamics_model`, as it was given them.
    """
    if reward_fn is not None and not plan:
        raise InputError("reward_fn serves only to plan. Give plan=True, or leave it out.")
    if fallback is None and not plan:
        return LoadedPolicy(load_actor(path, unit, **code))
    with own_torch_modes():
        agent = _fitted_agent(path, code, "load_policy")
        actor = _actor(agent, unit)
        actor.planner = _planner(agent, reward_fn) if plan else None
        guard = None if fallback is None else _guard(agent, actor, unit)
    return LoadedPolicy(actor) if guard is None else GuardedPolicy(guard, fallback)


@own_torch_modes()
def load_actor(path: PathLike, unit: str | None = None, **code: Any) -> Actor:
    """Reads the policy; and the models, only if it has to identify its unit."""
    with checkpoint_at(path) as folder:
        checkpoint = Checkpoint.read(folder, prefixes=("agent/policy.", "agent/codes"))
    if checkpoint.settings.is_fleet and unit is None:
        return _actor(_fitted_agent(path, code, "load_policy"), unit)
    settings = checkpoint.settings_with(
        labelled_code(code, checkpoint), "load_policy", [POLICY_CODE]
    )
    obs, action = checkpoint.spaces()
    policy = Policy(
        Window.of(obs.columns, action.columns, settings), settings.network, torch.Generator()
    )
    fill(
        policy,
        {name: torch.from_numpy(array) for name, array in checkpoint.part("agent/policy.").items()},
    )
    if unit is None:
        return Actor(policy, obs, action)
    codes = torch.from_numpy(checkpoint.arrays.get("agent/codes", np.zeros(0)))
    return Actor(
        policy, obs, action, Observer(policy.tracker, _code_of(unit, checkpoint.monitor, codes))
    )


@own_torch_modes()
def load_guard(path: PathLike, unit: str | None = None, **code: Any) -> Guard:
    """Reads the policy with all that it takes to guard it."""
    agent = _fitted_agent(path, code, "load_policy")
    return _guard(agent, _actor(agent, unit), unit)


@own_torch_modes()
def load_model(path: PathLike, *, unit: str | None = None, **code: Any) -> LoadedModel:
    """Loads the learned plant. Starts no Ray, needs no env class and reads no pickle.

    Args:
        path: A checkpoint, or a run's folder, whose newest checkpoint is taken.
        unit: Which of a fleet's units to predict.
        **code: As for `load_policy`.
    """
    agent = _fitted_agent(path, code, "load_model")
    buffer, name = agent.buffer, agent.settings.unit(unit)
    model = LearnedModel(agent.ensemble, terminal_rewards=agent.terminal_rewards())
    misses = known_misses(model, buffer, agent.calibration, agent.settings.dynamics)
    rows = buffer.rows_of(name)
    horizon = agent.fit_state.episode_limit or 1 + int(buffer.positions(rows).max())  # Format 1.
    own = _code_of(name, agent.ledger.monitor, agent.codes) if name else torch.zeros(0)
    starts = rows[buffer.positions(rows) == 0]
    return LoadedModel(
        model, (agent.obs, agent.action), misses, buffer.data.obs[starts], horizon, own
    )


def _fitted_agent(path: PathLike, code: Mapping[str, Any], call: str) -> Agent:
    with checkpoint_at(path) as folder:
        checkpoint = Checkpoint.read(folder)
    if not checkpoint.fit_state.fits:
        raise InputError(
            f"The run in {path} has not fitted its models yet. Call train() or learn()."
        )
    given = labelled_code(code, checkpoint)
    if call == "load_model" and POLICY_CODE not in given:
        checkpoint = checkpoint.without_policy()
    return checkpoint.agent_with(given, call)


def labelled_code(code: Mapping[str, Any], checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns what the user has given again, by its setting. `custom_model` stands for the only one."""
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
    """Refuses a unit that no fit has seen."""
    places = {name: index for index, (name, _) in enumerate(monitor.regimes[: len(codes)])}
    if str(unit) not in places:
        known = (
            f"It knows {', '.join(places):.400}.{suggestion(str(unit), places)}"
            if places
            else "It has no fleet."
        )
        raise InputError(f"The run has not learned from a unit {unit!r}. {known}")
    return codes[places[str(unit)]]


def _actor(agent: Agent, unit: str | None) -> Actor:
    own = (
        None
        if unit is None
        else Observer(agent.policy.tracker, _code_of(unit, agent.ledger.monitor, agent.codes))
    )
    return Actor(agent.policy, agent.obs, agent.action, own or agent.observer())


def _guard(agent: Agent, actor: Actor, unit: str | None) -> Guard:
    steps = agent.ledger.steps_of(None if unit is None else str(unit))
    return Guard(actor, LearnedModel(agent.ensemble), steps)


def _planner(agent: Agent, reward_fn: Callable[..., Any] | str | None) -> Planner:
    if function := parse({"reward_fn": reward_fn}).environment.reward_fn:
        flats = (agent.obs, agent.action, agent.obs)
        return Planner(agent, UserFunction(function, "reward_fn", flats, np.float32))
    if agent.fit_state.has_new_goal:
        raise InputError(
            "This policy has learned from a reward_fn that differs from the stored rewards, and the "
            "models know only those. Pass it again: load_policy(folder, plan=True, reward_fn=...)."
        )
    return Planner(agent)
