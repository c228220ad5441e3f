"""The seam between choosing a real action and applying it."""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.core.seeding import torch_generator
from rllib_mbmpo.core.spaces import FlatSpace, unusable_entry
from rllib_mbmpo.core.window import Window
from rllib_mbmpo.dynamics.model import LearnedModel
from rllib_mbmpo.errors import TrainingError
from rllib_mbmpo.maml.actions import ActionHead
from rllib_mbmpo.maml.policy import Policy

NOISE_BLOCK = 256


class Controller(Protocol):
    """Picks the actions of one episode, on the CPU.

    Its randomness depends on its seed and the step's number alone. So it can be sent to a runner,
    or built anew in mid-episode.
    """

    window: Window

    def act(self, state: Tensor, step: int) -> Tensor:
        """Maps the `state` [1, S] at the episode's step number `step` to an action [1, A]."""


class RandomController:
    """Spreads its actions evenly over the action space."""

    def __init__(self, window: Window, seed: int, colour: float = 0.0) -> None:
        self.window, self._head = window, ActionHead(window.action)
        self._draws = Draws(self._head, seed, colour)

    def act(self, state: Tensor, step: int) -> Tensor:
        """Takes from the state only what is allowed."""
        head, window = self._head, self.window
        action = head.to_env(head.uniform(self._draws.at(step), window.forbidden(state)))
        return (
            head.limited(action, window.last_action(state)) if window.with_last_action else action
        )


class PolicyController:
    """Follows `policy` with `weights` [1, P], and adds its noise if given a seed."""

    def __init__(
        self, policy: Policy, weights: Tensor, seed: int | None, colour: float = 0.0
    ) -> None:
        self.window, self._policy, self._weights = policy.window, policy, policy.unpack(weights)
        self._draws = None if seed is None else Draws(policy.head, seed, colour)

    @torch.no_grad()
    def act(self, state: Tensor, step: int) -> Tensor:
        """Evaluates the policy."""
        noise = self._draws.at(step) if self._draws else None
        return self._policy.forward(state, noise, self._weights)


class Shielded:
    """Explores, except where the models see that cross a limit: there `careful` acts, with no noise."""

    def __init__(self, exploring: Controller, careful: Controller, model: LearnedModel) -> None:
        self.window, self._exploring, self._careful, self._model = (
            careful.window,
            exploring,
            careful,
            model,
        )

    @torch.no_grad()
    def act(self, state: Tensor, step: int) -> Tensor:
        """Checks each action before it leaves."""
        action = self._exploring.act(state, step)
        is_near = self._model.about_to_cross(state, action).any()
        return self._careful.act(state, step) if is_near else action


class Draws:
    """One row of randomness per step, drawn a block at a time. Steps never go back."""

    def __init__(self, head: ActionHead, seed: int, colour: float) -> None:
        self._head, self._colour = head, colour
        self._generator, self._drawn = torch_generator(seed), 0
        self._block: tuple[Tensor, ...] = ()

    def at(self, step: int) -> Tensor:
        """Returns that step's row, [1, D]."""
        while self._drawn <= step:
            noise = self._head.noise((NOISE_BLOCK,), self._generator)
            if self._colour and (count := self._head.num_quantities):
                noise[:, :count] = coloured(noise[:, :count], self._colour)
            self._block = noise.split(1)
            self._drawn += NOISE_BLOCK
        return self._block[step % NOISE_BLOCK]


def coloured(white: Tensor, exponent: float) -> Tensor:
    """Filters `white` [steps, A] to a power of 1 / frequency ** exponent, at the same variance."""
    amplitude = torch.fft.fftfreq(len(white)).abs().clamp(min=1 / len(white)) ** (-exponent / 2)
    amplitude /= amplitude.square().mean().sqrt()
    filtered: Tensor = torch.fft.ifft(torch.fft.fft(white, dim=0) * amplitude[:, None], dim=0)
    return filtered.real


def real_action(controller: Controller, state: Tensor, step: int, space: FlatSpace) -> Any:
    """Returns the controller's action in the env's structure: finite, and within the space."""
    chosen = controller.act(state, step).numpy()[0]
    if not np.isfinite(chosen).all():
        problem = unusable_entry(chosen, space.names)
        raise TrainingError(f"The policy's action is not finite ({problem}); it was not applied.")
    return space.unflatten(chosen, clip=True)
