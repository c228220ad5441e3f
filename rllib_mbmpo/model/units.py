"""Tells the units of a fleet apart. Each has a code: a few numbers that end its states.

The members and the policy are shared, and see that code. The fit learns the codes together with the
members. A unit that it has not seen is identified among candidates, by which predicts its steps best.
"""

from collections.abc import Collection, Sequence
from itertools import combinations, islice

import numpy as np
import torch
from torch import Tensor, nn

from rllib_mbmpo.data.buffer import Regime
from rllib_mbmpo.model.ensemble import Ensemble, Examples
from rllib_mbmpo.model.forecasting import NEGLIGIBLE_ERROR

MOST_CANDIDATES = 64
MIXTURES = (0.5, 0.25, 0.75)
FORGETTING = 0.98  # Per step.
MOST_RESIDUAL = 50.0
UNLIKE = 2.0  # A median residual, in usual errors.


class Identifier(nn.Module):
    """A Bayesian filter over candidate codes: the units', and mixtures of two of them.

    Its belief [N, C] holds log weights. Zeros are the prior, whose code gives the meta-policy.
    """

    def __init__(self, ensemble: Ensemble, codes: Tensor) -> None:
        super().__init__()
        self.ensemble = ensemble
        pairs = [*islice(combinations(codes, 2), MOST_CANDIDATES)]
        pairs.sort(key=lambda pair: float(torch.dist(*pair)))
        mixed = [first.lerp(second, share) for share in MIXTURES for first, second in pairs]
        self.candidates = nn.Buffer(torch.stack([*codes, *mixed][:MOST_CANDIDATES]))
        unit = ensemble.usual_errors + NEGLIGIBLE_ERROR * ensemble.change_stds() + 1e-12
        self.weights = nn.Buffer(~ensemble.is_exogenous / unit)

    def residuals(self, state: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        """Returns each candidate's errors on N real steps, in usual errors, [N, C, O]."""
        ensemble, count = self.ensemble, len(self.candidates)
        each = state[:, None].expand(-1, count, -1)
        each = ensemble.window.with_code(each, self.candidates).flatten(0, 1)
        actions = action[:, None].expand(-1, count, -1).flatten(0, 1)
        reached = ensemble.mean_next_obs(each, actions).unflatten(0, (-1, count))
        residuals = ensemble.difference(reached, next_obs[:, None]).abs() * self.weights
        return residuals.clamp(max=MOST_RESIDUAL)

    def updated(self, belief: Tensor, state: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        """Returns the belief after one more step."""
        belief = FORGETTING * belief - self.residuals(state, action, next_obs).sum(-1)
        return belief - belief.amax(-1, keepdim=True)

    def code(self, belief: Tensor) -> Tensor:
        """Returns the expected code, [N, K]."""
        return belief.softmax(-1) @ self.candidates

    def best_for(self, steps: Examples) -> tuple[Tensor, bool]:
        """Returns the likeliest candidate for a unit's `steps`, and whether even that fits badly."""
        residuals = self.residuals(steps.state, steps.action, steps.next_obs)
        best = residuals.sum((0, 2)).argmin()
        return self.candidates[best], bool(residuals[:, best].median(0).values.max() > UNLIKE)


def mixed_codes(own: Tensor, codes: Tensor, rng: np.random.Generator) -> Tensor:
    """Moves half of `own` [N, K] up to halfway to other units' `codes`, to practise between units."""
    others = codes[rng.integers(len(codes), size=len(own))]
    shares = rng.uniform(-1, 1, len(own)).clip(min=0) / 2
    return own.lerp(others.to(own), torch.from_numpy(shares).to(own)[:, None])


def task_units(
    regimes: Sequence[Regime], stepped: Collection[str] | None, count: int
) -> list[list[int]]:
    """Deals the units' latest `regimes` out to `count` tasks, by their places in that list.

    The units that are no longer `stepped` share half of the tasks, so that they are not forgotten.
    """
    places = {regime.unit: index for index, regime in enumerate(regimes)}
    active = [index for name, index in places.items() if name in (stepped or places)]
    others = [index for index in places.values() if index not in active]
    if not (active and others and count > 1):
        return _dealt(active + others, count)
    return _dealt(active, count // 2) + _dealt(others, count - count // 2)


def _dealt(units: list[int], count: int) -> list[list[int]]:
    return [units[task % min(count, len(units) or 1) :: count] for task in range(count)]
