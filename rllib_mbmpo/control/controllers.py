"""The seam between choosing a real action and applying it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.core.seeding import torch_generator
from rllib_mbmpo.core.spaces import FlatSpace, unusable_entry
from rllib_mbmpo.core.window import Window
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

    def __init__(self, window: Window, seed: int) -> None:
        self.window, self._head, self._draws = window, ActionHead(window.action), _Draws(seed)

    def act(self, state: Tensor, step: int) -> Tensor:
        """Ignores the state."""
        return self._head.to_env(self._draws.at(step, self._head.uniform))


class PolicyController:
    """Follows `policy` with `weights` [1, P], and adds its noise if given a seed."""

    def __init__(self, policy: Policy, weights: Tensor, seed: int | None) -> None:
        self.window, self._policy, self._weights = policy.window, policy, policy.unpack(weights)
        self._draws = None if seed is None else _Draws(seed)

    @torch.no_grad()
    def act(self, state: Tensor, step: int) -> Tensor:
        """Evaluates the policy."""
        noise = self._draws.at(step, self._noise) if self._draws else None
        return self._policy.forward(state, noise, self._weights)

    def _noise(self, count: int, generator: torch.Generator) -> Tensor:
        return self._policy.head.noise((count,), generator)


class _Draws:
    """One row of randomness per step, drawn a block at a time. Steps never go back."""

    def __init__(self, seed: int) -> None:
        self._generator, self._drawn = torch_generator(seed), 0
        self._block: tuple[Tensor, ...] = ()

    def at(self, step: int, draw: Callable[[int, torch.Generator], Tensor]) -> Tensor:
        while self._drawn <= step:
            self._block = draw(NOISE_BLOCK, self._generator).split(1)
            self._drawn += NOISE_BLOCK
        return self._block[step % NOISE_BLOCK]


def real_action(controller: Controller, state: Tensor, step: int, space: FlatSpace) -> Any:
    """Returns the controller's action in the env's structure: finite, and within the space."""
    chosen = controller.act(state, step).numpy()[0]
    if not np.isfinite(chosen).all():
        problem = unusable_entry(chosen, space.names)
        raise TrainingError(f"The policy's action is not finite ({problem}); it was not applied.")
    return space.unflatten(chosen, clip=True)
