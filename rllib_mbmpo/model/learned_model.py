"""The one door through which the rest of the package predicts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.data.episodes import Transitions, as_float
from rllib_mbmpo.data.window import Window
from rllib_mbmpo.model.ensemble import Ensemble
from rllib_mbmpo.model.rewards import Failure
from rllib_mbmpo.model.rollout import PerStep, Walk, replaying, rollout
from rllib_mbmpo.model.terminations import TerminalRewards

Act = Callable[[Tensor], Tensor]  # From states [N, S] to actions [N, A].
Reward = Callable[
    [Tensor, Tensor, Tensor], Tensor
]  # Of observations, actions and next observations.


class KnownFunctions(NamedTuple):
    """What is known about the env, as functions of flat rows. None stands for "learn it"."""

    reward: Reward | None = None
    termination: Callable[[Tensor], Tensor] | None = None

    def batched_reward(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        """Is `reward` for any leading axes."""
        assert self.reward
        return self.reward(*(x.flatten(0, -2) for x in (obs, action, next_obs))).view(
            obs.shape[:-1]
        )

    def rewards_of(self, steps: Transitions) -> np.ndarray:
        """Returns what `reward` gives for real `steps`; 0 where that is not finite."""
        assert self.reward
        rewards = self.reward(*map(as_float, (steps.obs, steps.action, steps.next_obs)))
        return rewards.nan_to_num(0, 0, 0).double().numpy()


@dataclass(frozen=True)
class Shaping:
    """Adds `weight * clamp(disagreement / usual - 1, 0, limit)` to the imagined reward."""

    weight: float
    usual: float
    limit: float = 10.0


@dataclass(frozen=True)
class Optimism:
    """Adds `weight * (sqrt(disagreement) - sqrt(mean))`, which on the data is about 0.

    So it pays for trying what the members do not know, and not for lasting longer. Of what a last
    step earns below `bearable`, it pays back the share `relief`.
    """

    weight: float
    mean: float
    relief: float = 0.0
    bearable: float = 0.0
    limit: float = 2.0


class Paths(NamedTuple):
    """What K members predict over H steps from N starts each, in the env's units.

    Attributes:
        states: The starts and what followed them, [K, N, H + 1, S].
        actions: What was done in each but the last, [K, N, H, A].
        rewards: The env's reward, [K, N, H]; 0 where the step is not valid.
        bonus: What disagreement, limits and moves add to it for learning, [K, N, H].
        terminated: Whether the episode ends with this step, [K, N, H].
        valid: False after a termination, and from an undefined reward on, [K, N, H].
        uncertainty: How far a member and the next have drifted apart up to this step, in stds of
            the data, [K, N, H]. It is 0 unless asked for.
        last_estimate: The state to go on from, [K, N, S]: the last one, without its sensor noise.
    """

    states: Tensor
    actions: Tensor
    rewards: Tensor
    bonus: Tensor
    terminated: Tensor
    valid: Tensor
    uncertainty: Tensor
    last_estimate: Tensor


class StepCosts(Protocol):
    """What a step costs beside its reward."""

    def __call__(self, model: LearnedModel, walk: Walk, others: Tensor | None) -> Tensor:
        """Returns [K, N, H]. With limits, `others` are a second member's outputs for each step."""


@dataclass(frozen=True)
class LearnedModel:
    """The ensemble together with what is known of the env. Callers never see raw outputs."""

    ensemble: Ensemble
    known: KnownFunctions = field(default_factory=KnownFunctions)
    shaping: Shaping | None = None
    reward_offset: float = 0.0
    failure: Failure = field(default_factory=Failure)
    terminal_rewards: TerminalRewards | None = None
    optimism: Optimism | None = None
    costs: StepCosts | None = None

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
    def resolution(self) -> Tensor:
        """The least error that is worth telling from none, for each entry, [O]."""
        return 1e-3 * self.ensemble.change_stds() + 1e-12

    def even_noise(self, shape: tuple[int, int, int], generator: torch.Generator) -> Tensor:
        """Like `noise`, for (H, K, N) with N even: each step's has mean 0 and std 1 exactly."""
        noise = torch.stack([self.noise(shape[1:], generator) for _ in range(shape[0])])
        first, second = noise[..., : self.ensemble.num_noisy].chunk(2, dim=2)
        first /= first.square().mean((1, 2), keepdim=True).sqrt()
        second.copy_(-first)
        return noise

    @torch.no_grad()
    def corrected(self, state: Tensor, action: Tensor, reading: Tensor) -> Tensor:
        """Returns the state [N, S] after a real step that led to `reading` [N, O]."""
        ensemble = self.ensemble
        outputs = ensemble.outputs_of_all(state, action)
        estimate = ensemble.mean_obs(ensemble.next_obs(outputs, state)).lerp(reading, ensemble.gain)
        reward = ensemble.reward(ensemble.outcome_part(outputs)).mean(0)
        return self.window.shift(state, action, reward, estimate)

    def noise(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        """Draws what `roll_out` needs for `shape` = (K, N, H), on the CPU."""
        return self.ensemble.noise(shape, generator)

    @torch.inference_mode()  # The loop is bound by the cost per call, not by arithmetic.
    def walk(
        self,
        members: Tensor,
        starts: Tensor,
        act: PerStep,
        length: int,
        noise: Tensor | None = None,
        outside: Tensor | None = None,
    ) -> Walk:
        """Is `roll_out` without the rewards and ends."""
        ensemble, known = self.ensemble, self.known
        reward_fn = (lambda _, *step: known.batched_reward(*step)) if known.reward else None
        layers, correct = ensemble.members(members), replaying(ensemble, outside)
        return rollout(ensemble, layers, starts, act, length, noise, correct, reward_fn=reward_fn)

    @torch.no_grad()
    def roll_out(
        self,
        members: Tensor,
        starts: Tensor,
        act: PerStep,
        length: int,
        noise: Tensor | None = None,
        doubting: bool = False,
        outside: Tensor | None = None,
    ) -> Paths:
        """Feeds each member its own predictions. A known function is called once, on all steps.

        Args:
            members: Which to use, [K]. They may repeat.
            starts: First states, [K, N, S].
            act: Maps states [K, N, S] and the step's number to actions [K, N, A].
            length: H, the number of steps.
            noise: From `noise`. Without it, each step is the most likely one.
            doubting: Whether to work out the `uncertainty`, which takes a second member's view.
            outside: The exogenous entries after each step, [K, N, H, X]; by default forecast.
        """
        ensemble, window = self.ensemble, self.window
        walk = self.walk(members, starts, act, length, noise, outside)
        states, estimates, actions, outputs, next_obs = walk[:5]
        outcome = ensemble.outcome(outputs, estimates, actions, next_obs)
        if self.known.reward is None:
            rewards = ensemble.reward(outcome)
        else:
            rewards = self.known.batched_reward(window.latest(states), actions, next_obs)
        bonus = uncertainty = torch.zeros_like(rewards)
        others = None
        if doubting or self.shaping or self.optimism or window.limited:
            neighbours = ensemble.members((members + 1) % ensemble.size)
            others = ensemble(neighbours, estimates.flatten(1, 2), actions.flatten(1, 2))
            others = others.view_as(outputs)
            bonus, uncertainty = (
                self._bonus(outputs, others),
                ensemble.drift(outputs, others).cumsum(-1),
            )
        if self.costs:
            bonus = bonus - self.costs(self, walk, others)
        if self.known.termination is None:
            terminated = ensemble.terminated(outcome, noise)
        else:
            terminated = self.known.termination(next_obs.flatten(0, -2)).view(rewards.shape)
        if self.terminal_rewards and self.known.reward is None:
            rewards = rewards + self.terminal_rewards.at(next_obs, terminated)
        if (hope := self.optimism) and hope.relief:
            penalty = (hope.bearable - rewards).nan_to_num(0, 0, 0).relu()
            bonus = bonus + hope.relief * penalty * terminated
        # A user's reward may be undefined in states that only the model reaches: stop before them.
        valid = (terminated.cumsum(-1) == terminated) & (rewards.isfinite().cumprod(-1) > 0)
        return Paths(
            states=torch.cat([states, walk.last_state.unsqueeze(2)], dim=2),
            actions=actions.clone(),
            rewards=torch.where(valid, rewards, 0.0),
            bonus=bonus,
            terminated=terminated,
            valid=valid,
            uncertainty=uncertainty,
            last_estimate=walk.last_estimate.clone(),
        )

    def _bonus(self, own: Tensor, others: Tensor) -> Tensor:
        if hope := self.optimism:
            disagreement = self.ensemble.disagreement(own, others).clamp(max=hope.limit)
            return hope.weight * (disagreement.sqrt() - hope.mean**0.5)
        if (shaping := self.shaping) is None:
            return torch.zeros_like(own[..., 0])
        excess = self.ensemble.disagreement(own, others) / shaping.usual - 1
        return shaping.weight * excess.clamp(0, shaping.limit)

    def gains(self, rewards: Tensor, terminated: Tensor, gamma: float) -> Tensor:
        """Returns the `rewards` as the policy learns from them, but for the bonus."""
        return self._gains(rewards, terminated, gamma / max(1 - gamma, 1e-3))

    def episode_gains(self, rewards: Tensor, terminated: Tensor) -> Tensor:
        """Is `gains` without a discount, for an episode that ends with the last axis."""
        left = torch.arange(rewards.shape[-1], device=rewards.device).flip(0)
        return self._gains(rewards, terminated, left)

    def _gains(self, rewards: Tensor, terminated: Tensor, steps_left: Tensor | float) -> Tensor:
        has_failed = terminated & (rewards < self.failure.below)
        return rewards - self.reward_offset - self.failure.cost * steps_left * has_failed

    def value_range(self, rewards: Tensor, bonus: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
        """Bounds each task's values, [T, 1, 1], given the `rewards` [T, R, H] that it has just seen.

        Rollouts end in states that the critic has not been trained on. Without bounds, its guesses
        there feed back into its own targets and can grow without limit.
        """
        low, high = (
            ends[-1] - self.reward_offset for ends in (self.ensemble.low, self.ensemble.high)
        )
        low = (rewards.amin((1, 2), keepdim=True) - self.reward_offset).minimum(low).clamp(max=0)
        high = (rewards.amax((1, 2), keepdim=True) - self.reward_offset).maximum(high).clamp(min=0)
        extra = self.shaping.weight * self.shaping.limit if self.shaping else 0.0
        extra += self.optimism.weight * self.optimism.limit**0.5 if self.optimism else 0.0
        steps = 1 / max(1 - gamma, 1e-6)
        costs = bonus.amin((1, 2), keepdim=True).clamp(max=min(extra, 0))
        least, most = self.terminal_rewards.jumps.aminmax() if self.terminal_rewards else (0.0, 0.0)
        return (low + costs) * steps + min(least, 0), (high + max(extra, 0)) * steps + max(most, 0)
