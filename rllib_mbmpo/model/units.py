"""Tells the units of a fleet apart. Each has a code: a few numbers that end its states.

The members and the policy are shared, and see that code. The fit learns the codes together with the
members. A unit that it has not seen is identified among candidates, by which predicts its steps best.
"""

from __future__ import annotations

from itertools import combinations, islice

import numpy as np
import torch
from torch import Tensor, nn

from rllib_mbmpo.model.ensemble import Ensemble, Examples

MOST_CANDIDATES = 64
MIXTURES = (0.5, 0.25, 0.75)
FORGETTING, SHARPNESS = 0.98, 1.0  # Per step, and per usual error.
MOST_MISS = 50.0
UNLIKE = 2.0  # A median miss, in usual errors.
MIXED_SHARE, MOST_MIXING = 0.5, 0.5


class Identifier(nn.Module):
    """A Bayesian filter over candidate codes: the units', and mixtures of two of them.

    Its belief [N, C] holds log weights. Zeros are the prior, whose code gives the meta-policy.
    """

    candidates: Tensor
    weights: Tensor

    def __init__(self, ensemble: Ensemble, codes: Tensor) -> None:
        super().__init__()
        self.ensemble = ensemble
        pairs = [*islice(combinations(codes, 2), MOST_CANDIDATES)]
        pairs.sort(key=lambda pair: float(torch.dist(*pair)))
        mixed = [first.lerp(second, share) for share in MIXTURES for first, second in pairs]
        self.register_buffer("candidates", torch.stack([*codes, *mixed][:MOST_CANDIDATES]))
        is_judged = torch.tensor([not column.exogenous for column in ensemble.window.obs])
        unit = ensemble.usual_errors + 0.02 * ensemble.change_stds() + 1e-12
        self.register_buffer("weights", is_judged.to(unit) / unit)

    def misses(self, state: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        """Returns each candidate's errors on N real steps, in usual errors, [N, C, O]."""
        ensemble, count = self.ensemble, len(self.candidates)
        each = state[:, None].expand(-1, count, -1)
        each = ensemble.window.with_code(each, self.candidates).flatten(0, 1)
        actions = action[:, None].expand(-1, count, -1).flatten(0, 1)
        reached = ensemble.mean_next_obs(each, actions).unflatten(0, (-1, count))
        misses = ensemble.difference(reached, next_obs[:, None]).abs() * self.weights
        return misses.clamp(max=MOST_MISS)

    def updated(self, belief: Tensor, state: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        """Returns the belief after one more step."""
        belief = FORGETTING * belief - SHARPNESS * self.misses(state, action, next_obs).sum(-1)
        return belief - belief.amax(-1, keepdim=True)

    def code(self, belief: Tensor) -> Tensor:
        """Returns the expected code, [N, K]."""
        return belief.softmax(-1) @ self.candidates

    def best_for(self, steps: Examples) -> tuple[Tensor, bool]:
        """Returns the likeliest candidate for a unit's `steps`, and whether even that misses them."""
        misses = self.misses(steps.state, steps.action, steps.next_obs)
        best = misses.sum((0, 2)).argmin()
        return self.candidates[best], bool(misses[:, best].median(0).values.max() > UNLIKE)


def mixed_codes(own: Tensor, codes: Tensor, rng: np.random.Generator) -> Tensor:
    """Moves some of `own` [N, K] towards other units' `codes`: the policy practises between units."""
    others = codes[rng.integers(len(codes), size=len(own))]
    shares = rng.uniform(0, MOST_MIXING, len(own)) * (rng.random(len(own)) < MIXED_SHARE)
    return own.lerp(others.to(own), torch.from_numpy(shares).to(own)[:, None])
