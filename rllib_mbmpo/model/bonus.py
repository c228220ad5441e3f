"""The one term by which the members' disagreement attracts the policy, or repels it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from rllib_mbmpo.config.settings import Settings
from rllib_mbmpo.data.plant import KnownFunctions
from rllib_mbmpo.model.ensemble import Ensemble, Examples
from rllib_mbmpo.model.fitting import FitReport

OFFLINE_WEIGHT, FLAT_WEIGHT = -0.3, 10.0  # In standard deviations of the reward.
FLAT_SHARE = 0.02  # A reward is flat if the state explains less than this share of its std.


@dataclass(frozen=True)
class Bonus:
    """Adds `weight * (sqrt(disagreement / usual) - 1)` to an imagined reward; about 0 on the data.

    Attributes:
        weight: If negative, only disagreement above the usual one counts.
        usual: The disagreement on held-out steps.
    """

    weight: float
    usual: float

    def __call__(self, disagreement: Tensor) -> Tensor:
        """Returns the bonus of each step."""
        excess = (disagreement.clamp(max=2) / self.usual).sqrt() - 1
        return self.weight * (excess if self.weight > 0 else excess.relu())


def choose_bonus(
    ensemble: Ensemble,
    known: KnownFunctions,
    examples: Examples,
    report: FitReport,
    settings: Settings,
) -> Bonus | None:
    """Returns the bonus of one round, given real `examples` in random order and the fit's `report`.

    Without real steps nothing can correct the models, so disagreement is a penalty. While no state is
    better than another, it is all that there is to seek. Otherwise its weight is `optimism`, which
    fades as the members come to agree, but not while most rewards are the same.
    """
    if report.disagreement <= 0:
        return None
    std, size = ensemble.target_std[-1].item(), abs(ensemble.target_mean[-1].item())
    unit, has_jumps = std or size or 1.0, ensemble.final_reward is not None
    if settings.max_real_steps == 0:
        return Bonus(OFFLINE_WEIGHT * unit, report.usual_disagreement)
    termination_matters = ensemble.can_terminate and (std or size or has_jumps)
    has_goals = known.reward and ensemble.window.goals  # Hindsight brings their rewards in reach.
    if not (termination_matters or has_goals) and (
        std == 0 or _ignores_state(ensemble, known, examples)
    ):
        return Bonus(FLAT_WEIGHT * unit, report.disagreement)
    rewards = examples.reward
    share = max(report.doubt, rewards.eq(rewards.median()).float().mean().item() ** 2)
    weight = settings.meta.optimism * share * std * report.disagreement**0.5
    if weight <= 0 or share < FLAT_SHARE / 2:
        return None  # So small a bonus does not repay running a second member at each step.
    return Bonus(weight, report.disagreement)


def _ignores_state(ensemble: Ensemble, known: KnownFunctions, examples: Examples) -> bool:
    """Says whether the reward is only a cost of acting: the same when states are swapped."""

    def rewards(shift: int) -> torch.Tensor:
        state, next_obs = examples.state.roll(shift, 0), examples.next_obs.roll(shift, 0)
        if known.reward is None:
            outputs = ensemble.outputs_of_all(state, examples.action).mean(0)
            return ensemble.reward(ensemble.outcome_part(outputs))
        return known.reward(ensemble.window.latest(state), examples.action, next_obs)

    # Not on the real rewards' scale: the members may predict a rare one far too small.
    usual = rewards(0)
    return bool((rewards(1) - usual).square().mean().sqrt() <= FLAT_SHARE * usual.std(correction=0))
