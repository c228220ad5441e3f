"""The one loop that unrolls the ensemble: for learning, forecasts and the check of limits."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rllib_mbmpo.data.plant import Reward
from rllib_mbmpo.model.ensemble import Ensemble, snapped
from rllib_mbmpo.model.prior import DRAWS

Act = Callable[[Tensor], Tensor]  # From states [N, S] to actions [N, A].
PerStep = Callable[[Tensor, int], Tensor]  # Takes a tensor [K, N, ...] and the step's number.


class Walk(NamedTuple):
    """What K members predict over H steps from N starts each. A field is [K, N, H, ...] if not stated.

    Attributes:
        states: The state before each step.
        actions: What the controller chose.
        outputs: The member's raw outputs.
        next_obs: The observation after each step.
        last_state: The state after the last step, [K, N, S].
    """

    states: Tensor
    actions: Tensor
    outputs: Tensor
    next_obs: Tensor
    last_state: Tensor


def closed_loop(act: Act) -> PerStep:
    """Lets `act` answer the states of all members in one call."""
    return lambda states, _: act(states.flatten(0, 1)).unflatten(0, states.shape[:2])


def open_loop(actions: Tensor) -> PerStep:
    """Plays `actions` [N, H, A] in each member, whatever the states."""
    return lambda states, step: actions[:, step].to(states.device).expand(len(states), -1, -1)


def rollout(
    ensemble: Ensemble,
    starts: Tensor,
    act: PerStep,
    length: int,
    noise: Tensor | None = None,
    exogenous: Tensor | None = None,
    members: Tensor | None = None,
    bias: Tensor | None = None,
    reward_fn: Reward | None = None,
) -> Walk:
    """Feeds each member its own predictions. Gradients flow through all steps, if they are enabled.

    Args:
        ensemble: The dynamics models.
        starts: First states: [N, S] for all members alike, or [K, N, S].
        act: Maps states to actions.
        length: H, the number of steps.
        noise: From `Ensemble.noise`, [K, N, H, ...]. Without it, each step is the most likely one.
        exogenous: The exogenous entries after each step, [N, H, X] or [K, N, H, X]; by default forecast.
        members: Which K members to use. They may repeat. By default, each is used once.
        bias: Is added to each predicted observation, [N, O].
        reward_fn: Replaces the learned reward, in states that hold rewards.
    """
    window, layers, device = ensemble.window, ensemble.members(members), ensemble.weights.device
    starts = starts.to(device).expand(len(layers[0][0]), -1, -1)
    noise, exogenous = (x if x is None else x.to(device) for x in (noise, exogenous))
    draws = None
    if ensemble.prior and noise is not None and ensemble.num_noisy:
        draws = (noise[:, :, 0, -1].sigmoid() * DRAWS).long().clamp(max=DRAWS - 1)
    state, reward, steps = starts, starts[..., 0], []
    for step, step_noise in enumerate([None] * length if noise is None else noise.unbind(2)):
        action = act(state, step)
        outputs = ensemble.forward(layers, state, action, draws)
        next_obs = ensemble.next_obs(outputs, state, step_noise)
        if ensemble.has_flags:
            next_obs = snapped(next_obs, window.latest(state), ensemble.flag_values)
        if exogenous is not None and window.exogenous:
            real = exogenous[..., step, :].expand(*next_obs.shape[:2], -1)
            next_obs = next_obs.index_copy(-1, ensemble.exogenous_entries, real)
        if bias is not None:
            next_obs = next_obs + bias
        steps.append((state, action, outputs, next_obs))
        if window.with_rewards and reward_fn:
            reward = reward_fn(window.latest(state), action, next_obs)
        elif window.with_rewards:
            reward = ensemble.reward(ensemble.outcome(outputs, state, action, next_obs))
        state = window.shift(state, action, reward, next_obs)
    columns = (torch.stack(column, dim=2) for column in zip(*steps, strict=True))
    return Walk._make([*columns, state])
