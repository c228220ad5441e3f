"""Sharpens a plant's policy by the gradient of its cost through the members.

The meta-steps' sampled gradient finds a good policy, but is too noisy to find a precise one. Where
actions are continuous and episodes do not terminate, the exact gradient can be had instead.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rllib_mbmpo.algorithm.policy import Policy
from rllib_mbmpo.control.limits import RISK, intrusion, move_sizes
from rllib_mbmpo.control.tracking import TrackingReward
from rllib_mbmpo.data.buffer import ReplayBuffer
from rllib_mbmpo.data.episodes import as_float
from rllib_mbmpo.data.seeds import torch_generator
from rllib_mbmpo.model.fitting import MAX_WORKING_ROWS
from rllib_mbmpo.model.forecasting import evenly
from rllib_mbmpo.model.learned_model import LearnedModel
from rllib_mbmpo.model.rollout import Walk, rollout
from rllib_mbmpo.model.units import mixed_codes
from rllib_mbmpo.nets.optimisers import Descent, Learned, PreconditionedAdam

STEPS, LR, STARTS = 100, 1e-2, 64
MOST_GRADIENT = 1.0  # Of a rollout's loss, with respect to one output of the policy in one step.
LEAST_LENGTH, STEPS_PER_FRAME, MOST_LENGTH = 24, 7, 80
NEW_SET_POINT_SHARE, ONWARD_SHARE = 0.4, 0.4
# A new set point lies up to this many gaps between two real ones beyond them. A policy learns a limit
# only from set points that press against it, and the data may have none.
BEYOND, BEYOND_WITH_LIMITS = 0.5, 1.5
# The plant may have changed: in this share of rollouts, the actuators are off by a gain and a load.
# The change covers the start's history too, so the policy practises the changed plant's steady state.
CHANGED_SHARE, GAIN_STD, LOAD_STD = 0.25, 0.15, 0.3
OVERSHOOT_COST, LIMIT_COST = 0.1, 20.0
BACK_OFF_RATE, MOST_BACK_OFF = 0.06, 3.0
UNSEEN_SHARE = 0.1  # The models may be wrong by this share of the way from the data to a limit.
# The least error alone is had by amplifying the sensor's noise. So moves cost this share of the
# error, but at most so many stds of the reward for each half range.
MOVES_SHARE, MOST_MOVE_COST = 0.15, 2.0


class Scenarios(NamedTuple):
    """Each member's starts [E, N, S], exogenous entries and noise [E, N, H, ...], and actuators.

    A member gets `gains * action + loads`, both [E, N, A], where the policy has chosen `action`.
    """

    starts: Tensor
    exogenous: Tensor
    noise: Tensor
    gains: Tensor
    loads: Tensor


class Outcome(NamedTuple):
    """The result of running a policy through some `Scenarios`.

    Attributes:
        cost: The mean cost of a step, in stds of the reward.
        intrusion: How far each step goes into each limit's margin, [E, N, H, L].
        ends: The last states, [E, N, S].
    """

    cost: Tensor
    intrusion: Tensor
    ends: Tensor


def can_refine(policy: Policy, model: LearnedModel) -> bool:
    """Says whether the return has a gradient with respect to the policy."""
    return not (
        model.ensemble.can_terminate or policy.head.num_categories or policy.head.has_integers
    )


@dataclass
class Refiner:
    """Minimises the cost, plus a penalty that begins `back_off` before each limit's margin.

    Attributes:
        policy: The network. Its own weights are not changed.
        model: Gradients follow the learned reward, since a `reward_fn` has none. Tests use `reward_fn`.
        buffer: The real steps, from which rollouts start.
        move_cost: The setting `action_change_cost`.
        rng: Draws the scenarios.
        back_off: In stds of each limited entry, [L]. It grows until only the share `RISK` of the steps
            is within the margin, so it follows the disturbances in the data.
    """

    policy: Policy
    model: LearnedModel
    buffer: ReplayBuffer
    move_cost: float
    rng: np.random.Generator
    back_off: Tensor | float = 0.0
    _ends: Tensor | None = None

    def refined(self, candidates: Tensor, effort: float) -> Tensor:
        """Takes gradient steps from the best of the weights `candidates` [C, P].

        Returns:
            The new weights [1, P]; or a candidate that does better on test scenarios, by the
            `back_off` that the steps have found.
        """
        test = self._scenarios(4 * STARTS)
        tried = [(weights, self._tested(weights, test)) for weights in candidates.split(1)]
        weights = self._best(tried).clone().requires_grad_()
        weights.register_hook(lambda gradient: F.normalize(gradient.nan_to_num(0, 0, 0)))
        optimiser = PreconditionedAdam(weights, self.policy.block_shapes).to(weights.device)
        descent = Descent(lambda _: self._step(weights), Learned(weights, optimiser, LR))
        descent.run(range(math.ceil(effort * STEPS)))
        return self._best([*tried, (weights.detach(), self._tested(weights, test))])

    def _best(self, tried: list[tuple[Tensor, Outcome]]) -> Tensor:
        return min(tried, key=lambda pair: self._loss(pair[1]).item())[0]

    @cached_property
    def _unseen(self) -> Tensor:
        """What each margin gains because no real step has come near it, in stds of its entry, [L]."""
        rows = self.buffer.sound(np.arange(len(self.buffer))[-MAX_WORKING_ROWS:])
        seen = as_float(self.buffer.data.next_obs[rows]).to(self.model.device)
        return UNSEEN_SHARE * intrusion(self.model.ensemble, seen).amax(0).neg().relu()

    def _loss(self, outcome: Outcome) -> Tensor:
        depth = (outcome.intrusion + self.back_off).relu().sum(-1).mean()
        return (outcome.cost + LIMIT_COST * depth).nan_to_num(math.inf)

    def _step(self, weights: Tensor) -> Tensor:
        """Returns the loss on new scenarios, and adjusts `back_off`."""
        given = self._scenarios(STARTS)
        if self._ends is not None:
            given = self._onward(given, self._ends, ONWARD_SHARE)
        outcome = self._outcome(weights, given)
        self._ends = outcome.ends
        if self.model.window.limited:  # Early steps may be too near whatever the policy does.
            late = outcome.intrusion.detach().chunk(2, dim=2)[-1].flatten(0, 2)
            error = late.nan_to_num().quantile(1 - RISK, dim=0).clamp(-1, 1)
            self.back_off = (self.back_off + BACK_OFF_RATE * error).clamp(0, MOST_BACK_OFF)
        return self._loss(outcome)

    @torch.no_grad()
    def _tested(self, weights: Tensor, test: Scenarios) -> Outcome:
        """Runs `test`, and on from its ends, so that a slow oscillation shows."""
        first = self._outcome(weights, test)
        second = self._outcome(weights, self._onward(test, first.ends, 1.0))
        both = torch.cat([first.intrusion, second.intrusion], dim=1)
        return Outcome((first.cost + second.cost) / 2, both, second.ends)

    def _scenarios(self, count: int) -> Scenarios:
        """Draws real states. In some the set points have just moved, also beyond the data."""
        model, buffer, rng, window = self.model, self.buffer, self.rng, self.model.window
        shape = (model.size, math.ceil(count / model.size))
        length = min(LEAST_LENGTH + STEPS_PER_FRAME * (window.length - 1), MOST_LENGTH)
        rows = buffer.draw_starts(math.prod(shape), 1.0, 0.05, rng)
        starts, exogenous = buffer.states(rows, window), buffer.exogenous(rows, length, window)
        sample = buffer.data[evenly(np.arange(len(buffer)), 1_000)]
        beyond = BEYOND_WITH_LIMITS if window.limited else BEYOND
        for entry in window.set_points:
            is_moved = torch.from_numpy(rng.random(len(rows)) < NEW_SET_POINT_SHARE)
            one, other = starts.new_tensor(rng.choice(sample.obs[:, entry], (2, len(rows))))
            moved = one.lerp(other, one.new_tensor(rng.uniform(-beyond, 0.5, len(rows))))[is_moved]
            starts[is_moved, entry] = moved
            exogenous[is_moved, :, window.exogenous.index(entry)] = moved[:, None]
        if window.code_size:
            starts = window.with_code(starts, mixed_codes(window.code(starts), buffer.codes, rng))
        generator = torch_generator(int(rng.integers(2**31)))
        normal = torch.randn(2, *shape, len(window.action), generator=generator)
        is_changed = torch.rand(*shape, 1, generator=generator) < CHANGED_SHARE
        gains, loads = (GAIN_STD * normal[0] * is_changed).exp(), LOAD_STD * normal[1] * is_changed
        std, mean = torch.std_mean(as_float(sample.action), dim=0, correction=0)
        parts = (
            starts.unflatten(0, shape),
            exogenous.unflatten(0, shape),
            model.ensemble.noise((*shape, length), generator),
            gains,
            std * loads + mean * (1 - gains),
        )
        return Scenarios._make(part.to(model.device) for part in parts)

    def _onward(self, given: Scenarios, ends: Tensor, share: float) -> Scenarios:
        """Restarts a `share` of the scenarios from `ends`, with the same exogenous changes."""
        goes_on = torch.from_numpy(self.rng.random((*ends.shape[:2], 1)) < share).to(ends.device)
        entries = self.model.window.exogenous
        moved = given.exogenous + (ends - given.starts)[:, :, None, entries]
        seen = given.exogenous.flatten(0, 2)
        moved = moved.clamp(seen.amin(0), seen.amax(0))
        return given._replace(
            starts=torch.where(goes_on, ends, given.starts),
            exogenous=torch.where(goes_on[..., None], moved, given.exogenous),
        )

    def _outcome(self, weights: Tensor, given: Scenarios) -> Outcome:
        policy, ensemble, window = self.policy, self.model.ensemble, self.model.window
        starts, exogenous, noise, gains, loads = given
        length, outputs = noise.shape[2], list[Tensor]()
        # The members' states hold the actions that they got, and the policy's those that it chose.
        scale, shift = 1 + window.action_offset(1 / gains - 1), window.action_offset(-loads / gains)
        # Late actions are not learned from. The rollout ends before their whole effect shows, so on a
        # plant with an inverse response they would learn to move the wrong way.
        early, late = policy.unpack(weights), policy.unpack(weights.detach())
        # In a loop that oscillates, one rollout's gradient would grow until it drowns all others.
        steepest = MOST_GRADIENT / starts.shape[:2].numel()

        def act(states: Tensor, step: int) -> Tensor:
            seen = shift.addcmul(states, scale)
            features = policy.encoder.forward(seen).flatten(0, 1)[None]
            views = early if step < length / 2 else late
            outputs.append(policy.outputs(views, features).view(*states.shape[:2], -1))
            if outputs[-1].requires_grad:
                outputs[-1].register_hook(lambda gradient: gradient.clamp(-steepest, steepest))
            return loads.addcmul(policy.head.to_env(outputs[-1], window.last_action(seen)), gains)

        walk = rollout(ensemble, starts, act, length, noise, exogenous)
        moves = walk.actions.diff(dim=2) / policy.head.half_ranges.clamp(min=1e-12)
        chatter = F.smooth_l1_loss(moves, 0 * moves, reduction="none", beta=0.01).sum(-1).mean()
        cost = self._costs(walk).mean() / ensemble.target_std[-1]
        price = (MOVES_SHARE * cost.abs() / (chatter + 1e-9)).detach().clamp(max=MOST_MOVE_COST)
        overshoot = policy.head.overshoot(torch.stack(outputs)).mean()
        cost = cost + price * chatter + OVERSHOOT_COST * overshoot
        depth = intrusion(ensemble, walk.next_obs) + self._unseen
        return Outcome(cost, depth, walk.last_state.detach())

    def _costs(self, walk: Walk) -> Tensor:
        """Returns by how much each step's reward falls short of the best real one, [E, N, H]."""
        model, ensemble, window = self.model, self.model.ensemble, self.model.window
        # A load may take an action beyond the bounds within which a `reward_fn` is defined.
        allowed = self.policy.head.limited(walk.actions, None)
        known, steps = model.known.reward, (window.latest(walk.states), allowed, walk.next_obs)
        if isinstance(known, TrackingReward):
            costs = known.offset - model.known.batched_reward(*steps)
        elif known and not torch.is_grad_enabled():
            costs = ensemble.high[-1] - model.known.batched_reward(*steps)
        else:
            outcome = ensemble.outcome(walk.outputs, walk.states, walk.actions, walk.next_obs)
            costs = ensemble.high[-1] - ensemble.reward(outcome)
        if self.move_cost:
            costs = costs + self.move_cost * move_sizes(window, walk.states, walk.actions)
        return costs
