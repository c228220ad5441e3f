"""The one door through which the rest of the package predicts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from rllib_mbmpo.core.window import Window
from rllib_mbmpo.dynamics.ensemble import Ensemble


class KnownFunctions(NamedTuple):
    """What is known about the env, as functions of flat rows. None stands for "learn it"."""

    reward: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None
    termination: Callable[[Tensor], Tensor] | None = None


@dataclass(frozen=True)
class Shaping:
    """Adds `weight * clamp(disagreement / usual - 1, 0, limit)` to the imagined reward."""

    weight: float
    usual: float
    limit: float = 10.0


class Paths(NamedTuple):
    """What K members predict over H steps from N starts each, in the env's units.

    Attributes:
        states: The starts and what followed them, [K, N, H + 1, S].
        rewards: The env's reward, [K, N, H]; 0 where the step is not valid.
        bonus: What the members' disagreement adds to it for learning, [K, N, H].
        terminated: Whether the episode ends with this step, [K, N, H].
        valid: False after a termination, and from an undefined reward on, [K, N, H].
    """

    states: Tensor
    rewards: Tensor
    bonus: Tensor
    terminated: Tensor
    valid: Tensor


@dataclass(frozen=True)
class LearnedModel:
    """The ensemble together with what is known of the env. Callers never see raw outputs."""

    ensemble: Ensemble
    known: KnownFunctions = field(default_factory=KnownFunctions)
    shaping: Shaping | None = None

    @property
    def size(self) -> int:
        """The number of members."""
        return self.ensemble.size

    @property
    def window(self) -> Window:
        """The layout of a state."""
        return self.ensemble.window

    def noise(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        """Draws what `roll_out` needs for `shape` = (K, N, H), on the CPU."""
        return self.ensemble.noise(shape, generator)

    @torch.no_grad()
    def roll_out(
        self,
        members: Tensor,
        starts: Tensor,
        act: Callable[[Tensor, int], Tensor],
        length: int,
        noise: Tensor | None = None,
    ) -> Paths:
        """Feeds each member its own predictions. A known function is called once, on all steps.

        Args:
            members: Which to use, [K]. They may repeat.
            starts: First states, [K, N, S].
            act: Maps states [K, N, S] and the step's number to actions [K, N, A].
            length: H, the number of steps.
            noise: From `noise`. Without it, each step is the most likely one.
        """
        ensemble, window = self.ensemble, self.window
        layers = ensemble.members(members)
        step_noises = [None] * length if noise is None else noise.unbind(2)
        state, reward, steps = starts, starts[..., 0], []
        with torch.inference_mode():  # This loop is bound by the cost per call, not by arithmetic.
            for step, step_noise in enumerate(step_noises):
                action = act(state, step)
                outputs = ensemble.forward(layers, state, action)
                next_obs = ensemble.next_obs(outputs, state, step_noise)
                steps.append((state, action, outputs, next_obs))
                if window.with_rewards:
                    reward = self._reward(outputs, state, action, next_obs)
                state = window.shift(state, action, reward, next_obs)
        states, actions, outputs, next_obs = (
            torch.stack(column, dim=2) for column in zip(*steps, strict=True)
        )

        rewards = self._reward(outputs, states, actions, next_obs)
        if self.known.termination is None:
            terminated = ensemble.terminated(outputs)
        else:
            terminated = self.known.termination(next_obs.flatten(0, -2)).view(rewards.shape)
        # A user's reward may be undefined in states that only the model reaches: stop before them.
        valid = (terminated.cumsum(-1) == terminated) & (rewards.isfinite().cumprod(-1) > 0)
        return Paths(
            states=torch.cat([states, state.unsqueeze(2)], dim=2),
            rewards=torch.where(valid, rewards, 0.0),
            bonus=self._bonus(members, states, actions, outputs),
            terminated=terminated,
            valid=valid,
        )

    def _reward(self, outputs: Tensor, state: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        if self.known.reward is None:
            return self.ensemble.reward(outputs)
        rows = (x.flatten(0, -2) for x in (self.window.latest(state), action, next_obs))
        return self.known.reward(*rows).view(state.shape[:-1])

    def _bonus(self, members: Tensor, states: Tensor, actions: Tensor, own: Tensor) -> Tensor:
        ensemble, shaping = self.ensemble, self.shaping
        if shaping is None:
            return torch.zeros_like(states[..., 0])
        neighbours = ensemble.members((members + 1) % ensemble.size)
        other = ensemble(neighbours, states.flatten(1, 2), actions.flatten(1, 2)).view_as(own)
        excess = ensemble.disagreement(own, other) / shaping.usual - 1
        return shaping.weight * excess.clamp(0, shaping.limit)

    def value_range(self, rewards: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
        """Bounds each task's values, [T, 1, 1], given the `rewards` [T, R, H] that it has just seen.

        Rollouts end in states that the critic has not been trained on. Without bounds, its guesses
        there feed back into its own targets and can grow without limit.
        """
        low = rewards.amin((1, 2), keepdim=True).minimum(self.ensemble.low[-1]).clamp(max=0)
        high = rewards.amax((1, 2), keepdim=True).maximum(self.ensemble.high[-1]).clamp(min=0)
        extra = self.shaping.weight * self.shaping.limit if self.shaping else 0.0
        steps = 1 / max(1 - gamma, 1e-6)
        return (low + min(extra, 0)) * steps, (high + max(extra, 0)) * steps
