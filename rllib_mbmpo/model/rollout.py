"""The one loop that unrolls the ensemble: for learning, forecasts and the check of limits."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rllib_mbmpo.model.ensemble import Ensemble, snapped
from rllib_mbmpo.model.prior import DRAWS
from rllib_mbmpo.nets.networks import Layers

PerStep = Callable[[Tensor, int], Tensor]  # Takes a tensor [K, N, ...] and the step's number.


class Walk(NamedTuple):
    """What K members predict over H steps from N starts each. A field is [K, N, H, ...] if not stated.

    Attributes:
        states: What the controller saw before each step.
        estimates: What the member worked on: the same, but with the actions that reached it.
        actions: What the controller chose.
        outputs: The member's raw outputs.
        next_obs: The observation after each step.
        last_state: The state after the last step, [K, N, S].
    """

    states: Tensor
    estimates: Tensor
    actions: Tensor
    outputs: Tensor
    next_obs: Tensor
    last_state: Tensor


def rollout(
    ensemble: Ensemble,
    members: Layers,
    starts: Tensor,
    act: PerStep,
    length: int,
    noise: Tensor | None = None,
    correct: PerStep | None = None,
    actuate: PerStep | None = None,
    reward_fn: Callable[[int, Tensor, Tensor, Tensor], Tensor] | None = None,
) -> Walk:
    """Feeds each member its own predictions. Gradients flow through all steps, if they are enabled.

    Args:
        ensemble: Gives the layout and the scaling.
        members: The layers of K members.
        starts: First states, [K, N, S].
        act: Maps states to actions.
        length: H, the number of steps.
        noise: From `Ensemble.noise`, [K, N, H, ...]. Without it, each step is the most likely one.
        correct: Changes each predicted observation, by what is known or assumed of it.
        actuate: Changes each action on its way to the members. The controller does not see that.
        reward_fn: Of the step's number, observations, actions and next observations. It replaces
            the learned reward, in states that hold rewards.
    """
    window, step_noises = ensemble.window, [None] * length if noise is None else noise.unbind(2)
    draws = None
    if ensemble.prior and noise is not None and ensemble.num_noisy:
        draws = (noise[:, :, 0, -1].sigmoid() * DRAWS).long().clamp(max=DRAWS - 1)
    state, estimate, reward, steps = starts, starts, starts[..., 0], []
    for step, step_noise in enumerate(step_noises):
        action = act(state, step)
        applied = actuate(action, step) if actuate else action
        outputs = ensemble.forward(members, estimate, applied, draws)
        next_obs = ensemble.next_obs(outputs, estimate, step_noise)
        if ensemble.has_flags:
            next_obs = snapped(next_obs, window.latest(state), ensemble.flag_values)
        if correct:
            next_obs = correct(next_obs, step)
        steps.append((state, estimate, action, outputs, next_obs))
        if window.with_rewards and reward_fn:
            reward = reward_fn(step, window.latest(state), applied, next_obs)
        elif window.with_rewards:
            reward = ensemble.reward(ensemble.outcome(outputs, estimate, applied, next_obs))
        state = window.shift(state, action, reward, next_obs)
        estimate = window.shift(estimate, applied, reward, next_obs) if actuate else state
    columns = (torch.stack(column, dim=2) for column in zip(*steps, strict=True))
    return Walk._make([*columns, state])


def replaying(ensemble: Ensemble, exogenous: Tensor | None) -> PerStep | None:
    """Returns the correction that puts in the `exogenous` entries [K, N, H, X] after each step."""
    if exogenous is None or not ensemble.window.exogenous:
        return None
    entries = torch.tensor(ensemble.window.exogenous, device=exogenous.device)
    return lambda obs, step: obs.index_copy(
        -1, entries, exogenous[:, :, step].expand(*obs.shape[:2], -1)
    )
