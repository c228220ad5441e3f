"""Sharpens a policy that follows set points, by the gradient of its error through the members.

The meta-steps' sampled gradient finds a good policy, but is too noisy to find a precise one. Where the
reward is the tracking error and episodes do not terminate, the exact gradient can be had instead.
"""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rllib_mbmpo.algorithm.policy import Policy
from rllib_mbmpo.control.limits import excess, margins, move_sizes
from rllib_mbmpo.control.tracking import TrackingReward
from rllib_mbmpo.data.buffer import ReplayBuffer
from rllib_mbmpo.data.seeds import torch_generator
from rllib_mbmpo.model.learned_model import LearnedModel
from rllib_mbmpo.model.rollout import replaying, rollout
from rllib_mbmpo.model.scoring import evenly
from rllib_mbmpo.model.units import mixed_codes
from rllib_mbmpo.nets.optimisers import Adam, Learned, minimise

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
    exogenous: Tensor
    noise: Tensor
    gains: Tensor
    loads: Tensor


def can_refine(policy: Policy, model: LearnedModel) -> bool:
    """Says whether the reward is the tracking error, and has a gradient with respect to the policy."""
    is_rough = (
        model.ensemble.can_terminate or policy.head.num_categories or policy.head.has_integers
    )
    return isinstance(model.known.reward, TrackingReward) and not is_rough


def refined(
    policy: Policy,
    candidates: Tensor,
    model: LearnedModel,
    buffer: ReplayBuffer,
    move_cost: float,
    effort: float,
    seed: int,
) -> Tensor:
    """Returns the best of the weights `candidates` [C, P], or its refinement if better; [1, P]."""
    rng, cost_of = np.random.default_rng(seed), partial(_cost, policy, model, move_cost)
    test, count = _scenarios(buffer, model, 4 * STARTS, rng), math.ceil(effort * STEPS)
    entries = model.window.exogenous

    @torch.no_grad()
    def tested(weights: Tensor) -> float:
        first, ends = cost_of(weights, test)
        second, _ = cost_of(weights, _onward(entries, test, ends, 1.0, rng))
        return (first + second).nan_to_num(math.inf).item()

    start = min(candidates.split(1), key=tested)
    weights = start.clone().requires_grad_()
    weights.register_hook(lambda gradient: F.normalize(gradient.nan_to_num(0, 0, 0)))
    ends: Tensor | None = None

    def cost_of_new_scenarios(_: Tensor) -> Tensor:
        nonlocal ends
        given = _scenarios(buffer, model, STARTS, rng)
        given = given if ends is None else _onward(entries, given, ends, ONWARD_SHARE, rng)
        cost, ends = cost_of(weights, given)
        return cost

    minimise(
        cost_of_new_scenarios, torch.arange(count).unbind(), Learned(weights, Adam(weights), LR)
    )
    return min(start, weights.detach(), key=tested)


def _scenarios(
    buffer: ReplayBuffer, model: LearnedModel, count: int, rng: np.random.Generator
) -> Scenarios:
    """Draws real states. In some the set points have just moved, to where they were in another."""
    window, shape = model.window, (model.size, count)
    length = min(LEAST_LENGTH + STEPS_PER_FRAME * window.length, MOST_LENGTH)
    rows, others = (buffer.draw_starts(math.prod(shape), 1.0, 0.1, rng) for _ in range(2))
    starts, exogenous = buffer.states(rows, window), buffer.exogenous(rows, length, window)
    is_moved = torch.from_numpy(rng.random(len(rows)) < NEW_SET_POINT_SHARE)
    for entry in {int(to) for _, to in window.targets if isinstance(to, str)}:
        values = starts.new_tensor(buffer.data.obs[others, entry])
        moved = values.lerp(values.roll(1), values.new_tensor(rng.random(len(rows)) ** 4))[is_moved]
        starts[is_moved, entry] = moved
        exogenous[is_moved, :, window.exogenous.index(entry)] = moved[:, None]
    if window.code_size:
        starts = window.with_code(starts, mixed_codes(window.code(starts), buffer.codes, rng))
    generator = torch_generator(int(rng.integers(2**31)))
    gains, loads = torch.randn(2, *shape, len(window.action), generator=generator)
    spread = starts.new_tensor(buffer.data.action[evenly(np.arange(len(buffer)), 1_000)].std(0))
    parts = (
        starts.unflatten(0, shape),
        exogenous.unflatten(0, shape),
        model.ensemble.noise((*shape, length), generator),
        1 + GAIN_STD * gains,
        LOAD_STD * spread * loads,
    )
    return Scenarios._make(part.to(model.device) for part in parts)


def _onward(
    entries: list[int], given: Scenarios, ends: Tensor, share: float, rng: np.random.Generator
) -> Scenarios:
    """Lets a `share` go on from where other rollouts ended, so that a slow oscillation shows."""
    goes_on = torch.from_numpy(rng.random((*ends.shape[:2], 1)) < share).to(ends.device)
    held = ends[:, :, None, entries]
    return given._replace(
        starts=torch.where(goes_on, ends, given.starts),
        exogenous=torch.where(goes_on[..., None], held, given.exogenous),
    )


def _cost(
    policy: Policy, model: LearnedModel, move_cost: float, weights: Tensor, given: Scenarios
) -> tuple[Tensor, Tensor]:
    """Returns the mean cost of a step in stds of the reward, and the last states."""
    ensemble, window = model.ensemble, model.window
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

    length, correct = given.noise.shape[2], replaying(ensemble, given.exogenous)
    walk = rollout(ensemble, members, given.starts, act, length, given.noise, correct, actuate)
    states, actions, reached = walk.states, walk.actions, walk.next_obs
    costs = -model.known.batched_reward(window.latest(states), actions, reached)
    if move_cost:
        costs = costs + move_cost * move_sizes(window, states, actions)
    costs = costs / ensemble.target_std[-1] + OVERSHOOT_COST * policy.head.overshoot(
        torch.stack(outputs, 2)
    )
    if window.limited:
        depth = (excess(ensemble, reached) / margins(ensemble) + 1).relu()
        costs = costs + LIMIT_COST * F.smooth_l1_loss(depth, 0 * depth, reduction="none").sum(-1)
    moves = actions.diff(dim=2) / policy.head.radius.clamp(min=1e-12)
    return costs.mean() + CHATTER_COST * moves.square().sum(-1).mean(), walk.last_state.detach()
