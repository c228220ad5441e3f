"""The rules by which training chooses real actions: by chance, or with a shield."""

from collections import deque
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from rllib_mbmpo.algorithm.policy import Policy
from rllib_mbmpo.control.controller import Following, Rule
from rllib_mbmpo.control.noise import Draws
from rllib_mbmpo.control.shield import is_safe, safest
from rllib_mbmpo.data.episodes import Transitions, as_float
from rllib_mbmpo.data.seeds import Purpose, derive_seed, torch_generator
from rllib_mbmpo.data.window import Window
from rllib_mbmpo.model.ensemble import Ensemble
from rllib_mbmpo.model.regression import ridge
from rllib_mbmpo.nets.actions import ActionHead
from rllib_mbmpo.nets.encoder import Encoder

REGRESSED_STEPS, LAGS, LOOK_AHEAD, CANDIDATES = 300, 16, 3, 32  # For `TurningBack`.


class Random:
    """Spreads its actions evenly over the action space."""

    def __init__(self, window: Window, seed: int, colour: float = 0.0) -> None:
        self.window, self._head = window, ActionHead(window.action)
        self._seed, self._draws = seed, Draws(self._head, seed, colour)

    def __call__(self, state: Tensor, offset: Tensor | float, step: int) -> Tensor:
        """Returns a random action. The state matters only for masked classes and the move limit."""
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

    def __init__(self, random: Random, earlier: Transitions) -> None:
        self.window, self._random = random.window, random
        self._encoder = Encoder(self.window.action, {})
        self._limits = torch.tensor([self.window.obs[i].limits for i in self.window.limited]).T
        readings = (as_float(x[:, self.window.limited]) for x in (earlier.obs, earlier.next_obs))
        steps = zip(next(readings), as_float(earlier.action), next(readings), strict=True)
        self._steps = deque(steps, maxlen=REGRESSED_STEPS)
        self._last: tuple[Tensor, Tensor] | None = None

    def __call__(self, state: Tensor, offset: Tensor | float, step: int) -> Tensor:
        """Near a limit, takes the one of several random actions that leads away from it best."""
        reading, action = state[0, self.window.limited], self._random(state, offset, step)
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
        weights = ridge(torch.cat([levels, *lagged], dim=1), changes).mean[levels.shape[1] :]
        return self._encoder(candidates) @ weights.unflatten(0, (len(lagged), -1)).sum(0)


def _standardised(values: Tensor) -> Tensor:
    return (values - values.mean(0)) / (values.std(0) + 1e-30)


class Shielded:
    """Explores, except where the models see that near a limit: there `policy` acts, or retreats."""

    def __init__(self, exploring: Rule, policy: Policy, model: Ensemble) -> None:
        self._exploring, self._careful = exploring, Following(policy)
        self._head, self._model = policy.head, model

    def __call__(self, state: Tensor, offset: Tensor | float, step: int) -> Tensor:
        """Returns the exploring action, or a safer one if the models see it near a limit."""
        action = self._exploring(state, offset, step)
        careful = partial(self._careful, offset=offset)
        if is_safe(self._model, state, action, careful):
            return action
        return safest(self._model, self._head, state, careful(state), careful)
