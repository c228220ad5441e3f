"""The one door through which the rest of the package predicts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from rllib_mbmpo.data.plant import KnownFunctions
from rllib_mbmpo.data.window import Window
from rllib_mbmpo.model.bonus import Bonus
from rllib_mbmpo.model.ensemble import Ensemble
from rllib_mbmpo.model.rewards import TerminalRewards
from rllib_mbmpo.model.rollout import PerStep, Walk, replaying, rollout

Act = Callable[[Tensor], Tensor]  # From states [N, S] to actions [N, A].


class Paths(NamedTuple):
    """What K members predict over H steps from N starts each, in the env's units.

    Attributes:
        states: The starts and what followed them, [K, N, H + 1, S].
        actions: What was done in each but the last, [K, N, H, A].
        rewards: The env's reward, [K, N, H]; 0 where the step is not valid.
        bonus: What disagreement, limits and moves add to it for learning, [K, N, H].
        terminated: Whether the episode ends with this step, [K, N, H].
        valid: False after a termination, and from an undefined reward on, [K, N, H].
    """

    states: Tensor
    actions: Tensor
    rewards: Tensor
    bonus: Tensor
    terminated: Tensor
    valid: Tensor


@dataclass(frozen=True)
class LearnedModel:
    """The ensemble together with what is known of the env.

    Attributes:
        ensemble: The members.
        known: Takes the place of their reward or termination.
        terminal_rewards: What their reward leaves out of a terminal step.
        bonus: What their disagreement adds to a reward, for learning.
        costs: What limits and moves take from it, [K, N, H]. With limits, its second argument has
            another member's outputs for each step.
    """

    ensemble: Ensemble
    known: KnownFunctions = field(default_factory=KnownFunctions)
    terminal_rewards: TerminalRewards | None = None
    bonus: Bonus | None = None
    costs: Callable[[Walk, Tensor | None], Tensor] | None = None

    @property
    def size(self) -> int:
        """The number of members."""
        return self.ensemble.size

    @property
    def window(self) -> Window:
        """The layout of a state."""
        return self.ensemble.window

    @property
    def device(self) -> torch.device:
        """Where the members are."""
        return self.ensemble.weights.device

    @torch.inference_mode()  # The loop is bound by the cost per call, not by arithmetic.
    def walk(
        self,
        members: Tensor,
        starts: Tensor,
        act: PerStep,
        length: int,
        noise: Tensor | None = None,
        exogenous: Tensor | None = None,
    ) -> Walk:
        """Unrolls the members like `roll_out`, but works out no rewards or terminations."""
        ensemble, known = self.ensemble, self.known
        reward_fn = (lambda _, *step: known.batched_reward(*step)) if known.reward else None
        layers, correct = ensemble.members(members), replaying(ensemble, exogenous)
        return rollout(ensemble, layers, starts, act, length, noise, correct, reward_fn=reward_fn)

    @torch.no_grad()
    def roll_out(
        self,
        members: Tensor,
        starts: Tensor,
        act: PerStep,
        length: int,
        noise: Tensor | None = None,
        exogenous: Tensor | None = None,
    ) -> Paths:
        """Feeds each member its own predictions. A known function is called once, on all steps.

        Args:
            members: Which to use, [K]. They may repeat.
            starts: First states, [K, N, S].
            act: Maps states [K, N, S] and the step's number to actions [K, N, A].
            length: H, the number of steps.
            noise: From `Ensemble.noise`. Without it, each step is the most likely one.
            exogenous: The exogenous entries after each step, [K, N, H, X]; by default forecast.
        """
        ensemble, window = self.ensemble, self.window
        walk = self.walk(members, starts, act, length, noise, exogenous)
        states, estimates, actions, outputs, next_obs = walk[:5]
        outcome = ensemble.outcome(outputs, estimates, actions, next_obs)
        if self.known.reward is None:
            rewards = ensemble.reward(outcome)
        else:
            rewards = self.known.batched_reward(window.latest(states), actions, next_obs)
        if self.known.termination is None:
            terminated = ensemble.terminated(outcome, noise)
        else:
            terminated = self.known.termination(next_obs.flatten(0, -2)).view(rewards.shape)
        if self.terminal_rewards and self.known.reward is None:
            rewards = rewards + self.terminal_rewards.at(next_obs, terminated)
        bonus, others = torch.zeros_like(rewards), None
        if self.bonus or window.limited:
            neighbours = ensemble.members((members + 1) % ensemble.size)
            others = ensemble(neighbours, estimates.flatten(1, 2), actions.flatten(1, 2))
            others = others.view_as(outputs)
            if self.bonus:
                bonus = self.bonus(ensemble.disagreement(outputs, others))
        if self.costs:
            bonus = bonus - self.costs(walk, others)
        # A user's reward may be undefined in states that only the model reaches: stop before them.
        valid = (terminated.cumsum(-1) == terminated) & (rewards.isfinite().cumprod(-1) > 0)
        return Paths(
            states=torch.cat([states, walk.last_state.unsqueeze(2)], dim=2),
            actions=actions.clone(),
            rewards=torch.where(valid, rewards, 0.0),
            bonus=bonus,
            terminated=terminated,
            valid=valid,
        )
