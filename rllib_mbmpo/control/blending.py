"""How training acts on a live plant: small test moves, around the baseline and the policy."""

from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from rllib_mbmpo.algorithm.policy import Policy
from rllib_mbmpo.control.baseline import Baseline
from rllib_mbmpo.control.controller import Following, Rule
from rllib_mbmpo.control.noise import Draws
from rllib_mbmpo.control.shield import is_safe, safest
from rllib_mbmpo.control.step_tests import IDENTIFIED
from rllib_mbmpo.data.episodes import as_float
from rllib_mbmpo.model.ensemble import Ensemble
from rllib_mbmpo.nets.modes import own_torch_modes

EXCITATION = 0.02  # The default with a baseline.
LEAST_SHARE = 0.15  # Test moves shrink to this share once an action's effect is known.
HOLD_PER_FRAME = 3
RANDOM_CLASSES = 5  # The share of steps with a random class, over `excitation`.


class Excitation:
    """Adds a pseudo-random binary signal to each quantity, and now and then tries a random class.

    An action gets the full `size` until its effect is identified, and then less with its
    `uncertainty`. Each level is held for three times the models' history, so that slow responses show.
    """

    @own_torch_modes()
    def __init__(self, policy: Policy, size: float, uncertainty: list[float], seed: int) -> None:
        self._window, self._head, self._size = policy.window, policy.head, size
        columns = self._window.action
        ranges = np.array([c.high - c.low if c.bounded else 2.0 for c in columns])
        shares = np.clip(np.array(uncertainty or 1.0) / IDENTIFIED, LEAST_SHARE, 1)
        self._sizes = as_float(np.minimum(size * shares * ranges, [c.max_change for c in columns]))
        self._draws, self._coins = Draws(policy.head, seed), np.random.default_rng(seed)

    def _moves(self, step: int) -> Tensor:
        head, noise = self._head, self._draws.at(step // (HOLD_PER_FRAME * self._window.length))
        signs = head.in_column_order(head.sample(0 * noise, noise.new_zeros(()), noise)).sign()
        return self._sizes * signs * ~head.is_category

    def hidden(self, state: Tensor, step: int) -> Tensor:
        """Removes the test move from the state's last action, so that test moves do not add up."""
        if not (step and self._window.with_last_action):
            return state
        return state - F.pad(self._moves(step - 1), (len(self._window.plant_columns), 1))

    def __call__(self, action: Tensor, state: Tensor, step: int) -> Tensor:
        """Returns `action` [1, A] with the test moves of `step`. It may lie outside the space."""
        head = self._head
        chance = head.to_env(head.uniform(self._draws.at(step), self._window.forbidden(state)))
        classes = chance if self._coins.random() < RANDOM_CLASSES * self._size else action
        return torch.where(head.is_category, classes, action + self._moves(step))

    def around(self, rule: Rule) -> Rule:
        """Returns `rule` with the test moves added."""

        def excited(state: Tensor, offset: Tensor | float, step: int) -> Tensor:
            wanted = self(rule(self.hidden(state, step), offset, step), state, step)
            return self._head.limited(wanted, self._window.last_action(state))

        return excited


class Blending:
    """Moves `share` of the way from the baseline's action to the policy's, and adds test moves.

    Where `model` sees that near a limit, the baseline acts alone. If the policy has a share, it may
    have led to where the baseline is too slow, so that action is checked too.
    """

    def __init__(
        self,
        baseline: Baseline,
        policy: Policy,
        share: float,
        excitation: Excitation,
        model: Ensemble | None,
        seed: int,
    ) -> None:
        self.window, self.baseline, self._head = policy.window, baseline, policy.head
        self._policy, self._excitation = Following(policy), excitation
        self._share, self._model, self._coins = share, model, np.random.default_rng([seed, 1])

    def __call__(self, state: Tensor, offset: Tensor | float, step: int) -> Tensor:
        """Asks or informs the baseline at every step, so that its own state keeps up."""
        head, last = self._head, self.window.last_action(state)
        policy = partial(self._policy, offset=offset) if self._share else None
        obs = self.window.latest(state)[0].numpy()
        usual = as_float(self.baseline(obs))[None] if self._share < 1 else None
        seen = self._excitation.hidden(state, step)
        action = self._policy(seen, offset) if self._share or usual is None else usual
        if self._share:
            is_own, other = self._coins.random() < self._share, action if usual is None else usual
            classes, quantities = action if is_own else other, other.lerp(action, self._share)
            action = torch.where(head.is_category, classes, quantities)
        action = head.limited(self._excitation(action, state, step), last)
        if self._model and not is_safe(self._model, state, action, policy):
            action = head.limited(
                as_float(self.baseline(obs))[None] if usual is None else usual, last
            )
            return safest(self._model, head, state, action, policy) if policy else action
        if usual is None:
            self.baseline.stand_by(obs, action[0].numpy())
        return action
