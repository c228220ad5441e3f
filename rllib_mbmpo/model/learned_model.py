"""Predicts states, rewards and terminations from the ensemble and the user's known functions."""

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
from rllib_mbmpo.model.rollout import PerStep, Walk, rollout
from rllib_mbmpo.nets.custom import CustomNetwork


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

    @property
    def runs_user_code(self) -> bool:
        """Whether a rollout calls a known function, known physics or a custom network."""
        is_custom = isinstance(self.ensemble.network, CustomNetwork)
        return any(self.known) or bool(self.ensemble.dynamics_fn) or is_custom

    @torch.inference_mode()  # The loop is bound by the cost per call, not by arithmetic.
    def walk(
        self,
        starts: Tensor,
        act: PerStep,
        length: int,
        noise: Tensor | None = None,
        exogenous: Tensor | None = None,
        members: Tensor | None = None,
    ) -> Walk:
        """Calls `rollout` without gradients. States that hold rewards get the known ones."""
        known = self.known.batched_reward if self.known.reward else None
        return rollout(
            self.ensemble, starts, act, length, noise, exogenous, members, reward_fn=known
        )

    @torch.no_grad()
    def roll_out(
        self,
        starts: Tensor,
        act: PerStep,
        length: int,
        noise: Tensor | None = None,
        exogenous: Tensor | None = None,
        members: Tensor | None = None,
    ) -> Paths:
        """Adds rewards and terminations to a `walk`. A known function is called once, on all steps."""
        ensemble, window = self.ensemble, self.window
        members = torch.arange(self.size, device=self.device) if members is None else members
        noise = noise if noise is None else noise.to(self.device)
        walk = self.walk(starts, act, length, noise, exogenous, members)
        states, actions, outputs, next_obs, last_state = walk
        outcome = ensemble.outcome(outputs, states, actions, next_obs)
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
            others = ensemble(neighbours, states.flatten(1, 2), actions.flatten(1, 2))
            others = others.view_as(outputs)
            if self.bonus:
                bonus = self.bonus(ensemble.disagreement(outputs, others))
        if self.costs:
            bonus = bonus - self.costs(walk, others)
        # A user's reward may be undefined in states that only the model reaches: stop before them.
        valid = (terminated.cumsum(-1) == terminated) & (rewards.isfinite().cumprod(-1) > 0)
        return Paths(
            states=torch.cat([states, last_state.unsqueeze(2)], dim=2),
            actions=actions.clone(),
            rewards=torch.where(valid, rewards, 0.0),
            bonus=bonus,
            terminated=terminated,
            valid=valid,
        )
