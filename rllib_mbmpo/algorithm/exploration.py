"""The seam between choosing a real action and applying it."""

from __future__ import annotations

from collections import deque
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rllib_mbmpo.algorithm.policy import Policy
from rllib_mbmpo.data.episodes import Transitions, as_float
from rllib_mbmpo.data.seeds import Purpose, derive_seed, torch_generator
from rllib_mbmpo.data.spaces import FlatSpace, unusable_entry
from rllib_mbmpo.data.window import Window
from rllib_mbmpo.errors import TrainingError
from rllib_mbmpo.model.ensemble import Ensemble
from rllib_mbmpo.model.regression import ridge
from rllib_mbmpo.nets.actions import ActionHead
from rllib_mbmpo.nets.encoder import Encoder
from rllib_mbmpo.nets.modes import own_torch_modes
from rllib_mbmpo.plant.baseline import Baseline
from rllib_mbmpo.plant.shield import is_safe, safest

NOISE_BLOCK = 256
PERTURBATION = 0.08  # Of half the action's range.
RANDOM_CLASS_SHARE = 0.1
REGRESSED_STEPS, LAGS, LOOK_AHEAD, CANDIDATES = 300, 16, 3, 32  # Of `TurningBack`.


class Controller(Protocol):
    """Picks the actions of one episode, on the CPU.

    Its randomness depends on its seed and the step's number alone. So it can be sent to a runner,
    or built anew in mid-episode.
    """

    window: Window

    def act(self, state: Tensor, step: int, offset: Tensor | float = 0.0) -> Tensor:
        """Maps the `state` [1, S] at the episode's step number `step` to an action [1, A].

        A policy sees that state with `offset` added. A baseline and the models see it as it is.
        """


class RandomController:
    """Spreads its actions evenly over the action space."""

    def __init__(self, window: Window, seed: int, colour: float = 0.0) -> None:
        self.window, self._head = window, ActionHead(window.action)
        self._seed, self._draws = seed, Draws(self._head, seed, colour)

    def act(self, state: Tensor, step: int, offset: Tensor | float = 0.0) -> Tensor:
        """Takes from the state only what is allowed."""
        return self._allowed(self._draws.at(step), state)

    def several(self, state: Tensor, step: int, count: int) -> Tensor:
        """Returns `count` independent actions for `state` [1, S]."""
        generator = torch_generator(derive_seed(self._seed, Purpose.ACT, step))
        return self._allowed(self._head.noise((count,), generator), state)

    def _allowed(self, noise: Tensor, state: Tensor) -> Tensor:
        head, window = self._head, self.window
        action = head.to_env(head.uniform(noise, window.forbidden(state)))
        return (
            head.limited(action, window.last_action(state)) if window.with_last_action else action
        )


class TurningBack:
    """Acts at random, but turns back from a limit that the plant is past or is heading for.

    No model has been fitted yet. Which way is back comes from a regression of each limited entry's
    change on the latest actions, over the steps so far.
    """

    def __init__(self, random: RandomController, earlier: Transitions) -> None:
        self.window, self._random = random.window, random
        self._encoder = Encoder(self.window.action, {})
        self._limits = torch.tensor([self.window.obs[i].limits for i in self.window.limited]).T
        readings = (as_float(x[:, self.window.limited]) for x in (earlier.obs, earlier.next_obs))
        steps = zip(next(readings), as_float(earlier.action), next(readings), strict=True)
        self._steps = deque(steps, maxlen=REGRESSED_STEPS)
        self._last: tuple[Tensor, Tensor] | None = None

    def act(self, state: Tensor, step: int, offset: Tensor | float = 0.0) -> Tensor:
        """Near a limit, takes the one of several random actions that leads away from it best."""
        reading, action = state[0, self.window.limited], self._random.act(state, step)
        heading = reading
        if self._last is not None:
            self._steps.append((*self._last, reading))
            heading = reading + LOOK_AHEAD * (reading - self._last[0])
        low, high = self._limits
        sides = (reading.maximum(heading) > high).float() - (reading.minimum(heading) < low).float()
        if sides.any() and len(self._steps) > 1:
            actions = self._random.several(state, step, CANDIDATES)
            action = actions[(self._effects(actions) @ sides).argmin(), None]
        self._last = reading, action[0]
        return action

    def _effects(self, candidates: Tensor) -> Tensor:
        """Returns how each of `candidates` [C, A] would move the limited entries if held, [C, L]."""
        before, actions, after = map(torch.stack, zip(*self._steps, strict=True))
        self._encoder.calibrate(actions)
        taken, count = self._encoder(actions), len(actions)
        lagged = [F.pad(taken, (0, 0, lag, 0))[:count] for lag in range(1 + min(count // 5, LAGS))]
        levels, changes = (_standardised(x) for x in (before, after - before))
        weights = ridge(torch.cat([levels, *lagged], dim=1), changes)[levels.shape[1] :]
        return self._encoder(candidates) @ weights.unflatten(0, (len(lagged), -1)).sum(0)


def _standardised(values: Tensor) -> Tensor:
    return (values - values.mean(0)) / (values.std(0) + 1e-30)


class PolicyController:
    """Follows `policy` with `weights` [1, P], and adds its noise if given a seed."""

    def __init__(
        self, policy: Policy, weights: Tensor, seed: int | None, colour: float = 0.0
    ) -> None:
        self.window, self._policy, self._weights = policy.window, policy, policy.unpack(weights)
        self._draws = None if seed is None else Draws(policy.head, seed, colour)

    @torch.no_grad()
    def act(self, state: Tensor, step: int, offset: Tensor | float = 0.0) -> Tensor:
        """Evaluates the policy."""
        noise = self._draws.at(step) if self._draws else None
        return self._policy.forward(state + offset, noise, self._weights)


class Shielded:
    """Explores, except where the models see that near a limit: there `policy` acts, or retreats."""

    def __init__(self, exploring: Controller, policy: Policy, model: Ensemble) -> None:
        self.window, self._exploring = policy.window, exploring
        self._head, self._model = policy.head, model
        self._careful = PolicyController(policy, policy.weights.detach(), None)

    @torch.no_grad()
    def act(self, state: Tensor, step: int, offset: Tensor | float = 0.0) -> Tensor:
        """Checks each action before it leaves."""
        action = self._exploring.act(state, step, offset)
        careful = partial(self._careful.act, step=step, offset=offset)
        if is_safe(self._model, state, action, careful):
            return action
        return safest(self._model, self._head, state, careful(state), careful)


class Draws:
    """One row of randomness per step, drawn a block at a time."""

    def __init__(self, head: ActionHead, seed: int, colour: float) -> None:
        self._head, self._seed, self._colour = head, seed, colour
        self._number, self._block = -1, torch.zeros(0).split(1)

    def at(self, step: int) -> Tensor:
        """Returns that step's row, [1, D]."""
        if (number := step // NOISE_BLOCK) != self._number:
            seed = derive_seed(self._seed, Purpose.EPISODE, number) if number else self._seed
            noise = self._head.noise((NOISE_BLOCK,), torch_generator(seed))
            if self._colour:
                normal, gumbel = noise.tensor_split([self._head.num_quantities], dim=1)
                noise = torch.cat(
                    [coloured(normal, self._colour), _coloured_gumbel(gumbel, self._colour)], dim=1
                )
            self._number, self._block = number, noise.split(1)
        return self._block[step % NOISE_BLOCK]


def coloured(white: Tensor, exponent: float) -> Tensor:
    """Filters `white` [steps, A] to a power of 1 / frequency ** exponent, at the same variance."""
    if not white.numel():
        return white
    amplitude = torch.fft.fftfreq(len(white)).abs().clamp(min=1 / len(white)) ** (-exponent / 2)
    amplitude /= amplitude.square().mean().sqrt()
    filtered: Tensor = torch.fft.ifft(torch.fft.fft(white, dim=0) * amplitude[:, None], dim=0)
    return filtered.real


def _coloured_gumbel(white: Tensor, exponent: float) -> Tensor:
    """Colours it as a normal of the same rank, so that each class keeps its chance but comes in runs."""
    normal = torch.special.ndtri(white.double().neg().exp().neg().exp()).clamp(-6, 6)
    log_ranks: Tensor = torch.special.log_ndtr(coloured(normal, exponent))
    return log_ranks.neg().log().neg().to(white)


@own_torch_modes()
def real_action(controller: Controller, state: Tensor, step: int, space: FlatSpace) -> Any:
    """Returns the controller's action in the env's structure: finite, and within the space."""
    chosen = controller.act(state, step).numpy()[0]
    if not np.isfinite(chosen).all():
        problem = unusable_entry(chosen, space.names)
        raise TrainingError(f"The policy's action is not finite ({problem}); it was not applied.")
    return space.unflatten(chosen, clip=True)


class BlendingController:
    """Moves `share` of the way from the baseline's action to the policy's, and perturbs that gently.

    Where `model` sees that near a limit, the baseline acts alone. If the policy has a share, it may
    have led to where the baseline is too slow, so that action is checked too.
    """

    @own_torch_modes()
    def __init__(
        self,
        baseline: Baseline,
        policy: Policy,
        share: float,
        model: Ensemble | None,
        seed: int,
    ) -> None:
        self.window, self.baseline, self._head = policy.window, baseline, policy.head
        self._policy = PolicyController(policy, policy.weights.detach(), None)
        self._share, self._model, self._draws = share, model, Draws(policy.head, seed, 0.0)
        columns = self.window.action
        self._is_category = torch.tensor([bool(column.classes) for column in columns])
        radii = [(c.high - c.low) / 2 if c.bounded else 1.0 for c in columns]
        self._stds = torch.tensor(
            [min(PERTURBATION * r, c.max_change / 3) for r, c in zip(radii, columns, strict=True)]
        )
        self._coins = np.random.default_rng(seed)

    @torch.no_grad()
    def act(self, state: Tensor, step: int, offset: Tensor | float = 0.0) -> Tensor:
        """Asks or informs the baseline at every step, so that its own state keeps up."""
        head, last = self._head, self.window.last_action(state)
        policy = partial(self._policy.act, step=step, offset=offset) if self._share else None
        obs = self.window.latest(state)[0].numpy()
        usual = as_float(self.baseline(obs))[None] if self._share < 1 else None
        action = self._policy.act(state, step, offset) if self._share or usual is None else usual
        if self._share:
            is_own, other = self._coins.random() < self._share, action if usual is None else usual
            action = torch.where(
                self._is_category, action if is_own else other, other.lerp(action, self._share)
            )
        noise = self._draws.at(step)
        nudge = head.in_column_order(
            head.sample(torch.zeros_like(noise), noise.new_zeros(()), noise)
        )
        chance = head.to_env(head.uniform(noise, self.window.forbidden(state)))
        is_random = self._coins.random() < RANDOM_CLASS_SHARE
        nudged = action + self._stds * nudge.clamp(-2, 2)
        action = torch.where(self._is_category, chance if is_random else action, nudged)
        action = head.limited(action, last)
        if self._model and not is_safe(self._model, state, action, policy):
            action = head.limited(
                as_float(self.baseline(obs))[None] if usual is None else usual, last
            )
            return safest(self._model, head, state, action, policy) if policy else action
        if usual is None:
            self.baseline.stand_by(obs, action[0].numpy())
        return action
