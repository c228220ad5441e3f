"""Sharpens a policy that follows set points, by the gradient of its error through the members.

The meta-steps' sampled gradient finds a good policy, but is too noisy to find a precise one. Where the
reward is the tracking error and episodes do not terminate, the exact gradient can be had instead.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rllib_mbmpo.algorithm.agent import Agent
from rllib_mbmpo.data.seeds import Purpose, derive_seed, torch_generator
from rllib_mbmpo.data.set_points import errors
from rllib_mbmpo.model.learned_model import LearnedModel
from rllib_mbmpo.model.rollout import replaying, rollout
from rllib_mbmpo.model.scoring import evenly
from rllib_mbmpo.model.units import mixed_codes
from rllib_mbmpo.nets.optimisers import Adam, Learned, minimise
from rllib_mbmpo.plant.limits import excess, margins, move_sizes
from rllib_mbmpo.plant.tracking import TrackingReward, tracking_reward

STEPS, LR, STARTS = 60, 5e-3, 32
LEAST_LENGTH, STEPS_PER_FRAME, MOST_LENGTH = 25, 2, 70
NEW_SET_POINT_SHARE, ONWARD_SHARE = 0.5, 0.4
# The plant is not quite the models: its actuators are off by these stds of a gain and of a load.
GAIN_STD, LOAD_STD = 0.1, 0.1
OVERSHOOT_COST, LIMIT_COST = 0.1, 6.0
# Per squared move, in half ranges. The least error alone is had by amplifying the sensor's noise.
CHATTER_COST = 0.3


class Scenarios(NamedTuple):
    """Each member's starts [E, N, S], exogenous entries and noise [E, N, H, ...], and actuators."""

    starts: Tensor
    outside: Tensor
    noise: Tensor
    gains: Tensor
    loads: Tensor


def refined_reward(agent: Agent) -> TrackingReward | None:
    """Returns the reward that the policy is refined on, if it can be."""
    head = agent.policy.head
    is_smooth = not (agent.ensemble.can_terminate or head.num_categories or head.has_integers)
    return tracking_reward(agent) if is_smooth else None


def refine(agent: Agent, model: LearnedModel, effort: float) -> None:
    """Goes on from the deployed weights or the former ones, whichever do better. It deploys the best."""
    policy, reward = agent.policy, refined_reward(agent)
    if reward is None:
        return
    rng = np.random.default_rng(derive_seed(agent.seed, Purpose.REFINE, agent.fit_state.fits))
    test, count = _scenarios(agent, model, 4 * STARTS, rng), math.ceil(effort * STEPS)

    @torch.no_grad()
    def tested(weights: Tensor) -> float:
        first, ends = _cost(agent, model, weights, test, reward.scale)
        second, _ = _cost(agent, model, weights, _onward(agent, test, ends, 1.0, rng), reward.scale)
        return (first + second).nan_to_num(math.inf).item()

    start = min(policy.weights.detach(), agent.averaging.former, key=tested)
    weights = start.clone().requires_grad_()
    weights.register_hook(lambda gradient: F.normalize(gradient.nan_to_num(0, 0, 0)))
    ends: Tensor | None = None

    def cost_of_new_scenarios(_: Tensor) -> Tensor:
        nonlocal ends
        given = _scenarios(agent, model, STARTS, rng)
        given = given if ends is None else _onward(agent, given, ends, ONWARD_SHARE, rng)
        cost, ends = _cost(agent, model, weights, given, reward.scale)
        return cost

    minimise(
        cost_of_new_scenarios, torch.arange(count).unbind(), Learned(weights, Adam(weights), LR)
    )
    agent.averaging.deploy(policy, min(start, weights.detach(), key=tested).clone())


def _scenarios(
    agent: Agent, model: LearnedModel, count: int, rng: np.random.Generator
) -> Scenarios:
    """Draws real states. In some the set points have just moved, to where they were in another."""
    buffer, window, shape = agent.buffer, agent.window, (model.size, count)
    length = min(LEAST_LENGTH + STEPS_PER_FRAME * window.length, MOST_LENGTH)
    rows, others = (buffer.draw_starts(math.prod(shape), 1.0, 0.1, rng) for _ in range(2))
    starts, outside = buffer.states(rows, window), buffer.outside(rows, length, window)
    is_moved = torch.from_numpy(rng.random(len(rows)) < NEW_SET_POINT_SHARE)
    for entry in {int(to) for _, to in window.targets if isinstance(to, str)}:
        values = starts.new_tensor(buffer.data.obs[others, entry])
        moved = values.lerp(values.roll(1), values.new_tensor(rng.random(len(rows)) ** 4))[is_moved]
        starts[is_moved, entry] = moved
        outside[is_moved, :, window.exogenous.index(entry)] = moved[:, None]
    if window.code_size:
        starts = window.with_code(starts, mixed_codes(window.code(starts), buffer.codes, rng))
    generator = torch_generator(int(rng.integers(2**31)))
    gains, loads = torch.randn(2, *shape, len(window.action), generator=generator)
    spread = starts.new_tensor(buffer.data.action[evenly(np.arange(len(buffer)), 1_000)].std(0))
    parts = (
        starts.unflatten(0, shape),
        outside.unflatten(0, shape),
        model.noise((*shape, length), generator),
        1 + GAIN_STD * gains,
        LOAD_STD * spread * loads,
    )
    return Scenarios._make(part.to(agent.device) for part in parts)


def _onward(
    agent: Agent, given: Scenarios, ends: Tensor, share: float, rng: np.random.Generator
) -> Scenarios:
    """Lets a `share` go on from where other rollouts ended, so that a slow oscillation shows."""
    goes_on = torch.from_numpy(rng.random((*ends.shape[:2], 1)) < share).to(ends.device)
    held = ends[:, :, None, agent.window.exogenous]
    return given._replace(
        starts=torch.where(goes_on, ends, given.starts),
        outside=torch.where(goes_on[..., None], held, given.outside),
    )


def _cost(
    agent: Agent, model: LearnedModel, weights: Tensor, given: Scenarios, scale: float
) -> tuple[Tensor, Tensor]:
    """Returns the mean cost of a step in stds of the reward, and the last states.

    `scale` is the reward per unit of error.
    """
    policy, ensemble, window = agent.policy, model.ensemble, agent.window
    views, members = policy.unpack(weights), ensemble.network.unpack(ensemble.weights.detach())
    outputs: list[Tensor] = []
    first: list[Tensor] = []

    def act(states: Tensor, _: int) -> Tensor:
        features = policy.encoder(states).flatten(0, 1)[None]
        outputs.append(policy.outputs(views, features)[0].unflatten(0, states.shape[:2]))
        return policy.head.to_env(outputs[-1], window.last_action(states))

    def actuate(action: Tensor, _: int) -> Tensor:
        first.append(action.detach())
        return first[0].lerp(action, given.gains) + given.loads

    length, correct = given.noise.shape[2], replaying(ensemble, given.outside)
    walk = rollout(ensemble, members, given.starts, act, length, given.noise, correct, actuate)
    states, actions, reached = walk.states, walk.actions, walk.next_obs
    costs = scale * errors(window, window.latest(states), reached).abs().sum(-1)
    if move_cost := agent.settings.action_change_cost:
        costs = costs + move_cost * move_sizes(window, states, actions)
    costs = costs / ensemble.target_std[-1] + OVERSHOOT_COST * policy.head.overshoot(
        torch.stack(outputs, 2)
    )
    if window.limited:
        depth = (excess(ensemble, reached) / margins(ensemble) + 1).relu()
        costs = costs + LIMIT_COST * F.smooth_l1_loss(depth, 0 * depth, reduction="none").sum(-1)
    moves = actions.diff(dim=2) / policy.head.radius.clamp(min=1e-12)
    return costs.mean() + CHATTER_COST * moves.square().sum(-1).mean(), walk.last_state.detach()
