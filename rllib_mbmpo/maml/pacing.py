"""Lets the members' disagreement decide how far an iteration imagines, and how often it adapts."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from rllib_mbmpo.core.settings import MetaSettings
from rllib_mbmpo.core.trajectories import Rollouts

TRUSTED_QUANTILE = (
    0.75  # Of the trusted lengths: a quarter of the rollouts last at least that long.
)
MAX_SHORTENING = 2
USUAL_MARGIN = 1.5
RARELY = 0.03
# Members that drift this far apart over a rollout, in spreads of the data, are different tasks.
DISTINCT = 0.3
MOST_ADAPTATION = 0.1


@dataclass(frozen=True)
class Pace:
    """How the meta-steps after one fit go.

    Attributes:
        num_steps: The meta-steps.
        rollout_length: The steps of a rollout.
        shortening: How many times as many rollouts there are, since they are shorter.
        adapting_steps: How many of the meta-steps adapt.
        max_uncertainty: Where a rollout is cut, if anywhere.
        uncertainty: The members' median drift over a whole rollout.
    """

    num_steps: int
    rollout_length: int
    shortening: float
    adapting_steps: int
    max_uncertainty: float | None
    uncertainty: float

    def applied_to(self, settings: MetaSettings, step: int) -> MetaSettings:
        """Returns the settings of meta-step number `step`. Those that adapt are spread evenly."""
        total, group = self.num_steps, settings.rollouts_per_start
        adapts = (step + 1) * self.adapting_steps // total > step * self.adapting_steps // total
        counts = (settings.rollouts_per_task, settings.inner_rollouts_per_task)
        outer, inner = (group * int(count * self.shortening / group) for count in counts)
        return replace(
            settings,
            rollout_length=self.rollout_length,
            rollouts_per_task=outer,
            inner_rollouts_per_task=inner,
            inner_adaptation_steps=settings.inner_adaptation_steps * adapts,
            max_uncertainty=self.max_uncertainty,
        )


def choose_pace(probe: Rollouts, settings: MetaSettings, is_shaped: bool) -> Pace:
    """Reads a probe: rollouts of the full length with their uncertainty, none of them cut.

    While disagreement is part of the reward, as a bonus or a penalty, it must be imagined to count.
    """
    length, limit = probe.valid.shape[-1], settings.max_uncertainty
    reached = (probe.uncertainty * probe.valid).amax(-1)
    uncertainty, trusted = reached.median().item(), length
    if limit is not None and not is_shaped:
        # One that ends by itself first says nothing against the full length.
        lengths = ((probe.uncertainty <= limit) | (reached <= limit)[..., None]).sum(-1) + 1
        trusted = math.ceil(lengths.float().quantile(TRUSTED_QUANTILE).item())
        trusted = min(length, max(trusted, math.ceil(length / MAX_SHORTENING)))
        # Where even the shortest rollouts pass the limit, only the unusually unsure ones are cut.
        limit = max(limit, USUAL_MARGIN * probe.uncertainty[..., trusted - 1].median().item())
        if (probe.uncertainty[..., :trusted] > limit)[
            probe.valid[..., :trusted]
        ].float().mean() < RARELY:
            limit = None  # Cutting so little is not worth a second member's view of every step.
    share = settings.adaptation_share or MOST_ADAPTATION * min(1.0, uncertainty / DISTINCT)
    # The last step always adapts, since the adapted policies collect the next real steps.
    adapting_steps = max(1, round(share * settings.num_maml_steps))
    return Pace(
        settings.num_maml_steps,
        trusted,
        length / trusted,
        adapting_steps,
        None if is_shaped else limit,
        uncertainty,
    )
