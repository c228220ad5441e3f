"""Decides whether the members' disagreement attracts the policy, repels it, or is left out."""

import torch

from rllib_mbmpo.config.settings import MetaSettings
from rllib_mbmpo.data.episodes import Transitions
from rllib_mbmpo.model.ensemble import Ensemble, Examples
from rllib_mbmpo.model.fitting import FitReport
from rllib_mbmpo.model.learned_model import KnownFunctions, Optimism, Shaping
from rllib_mbmpo.model.rewards import poor_reward, sparsity

FLAT_SHARE = 0.02
# Members are that, if they disagree this much on the data, in standard deviations of a step's change.
GOOD, POOR = 0.04, 0.12
NEGLIGIBLE = 0.01  # Such a bonus is not worth a second member's view of every step.


def choose_shaping(
    ensemble: Ensemble, known: KnownFunctions, examples: Examples, report: FitReport, offline: bool
) -> Shaping | None:
    """Returns the shaping for one iteration.

    Without real steps, nothing can correct the model, so the policy pays for going where the
    members disagree more than they do on the data. With real steps but nothing to climb yet,
    it is paid for going there.

    Args:
        ensemble: Freshly fitted.
        known: The known reward, if any.
        examples: Real steps in random order.
        report: Of that fit.
        offline: Whether the env is never stepped.
    """
    if report.usual_disagreement <= 0:
        return None
    std, size = ensemble.target_std[-1].item(), abs(ensemble.target_mean[-1].item())
    reward_unit = std or size or 1.0
    if offline:
        return Shaping(-0.1 * reward_unit, report.usual_disagreement)
    best = examples.reward.max().item()
    if best < 0 and not ensemble.can_terminate and examples.reward.eq(best).float().mean() > 0.5:
        # Each step costs the same but for mishaps, so there must be an end to find.
        return Shaping(-10 * best, report.usual_disagreement)
    termination_matters = ensemble.can_terminate and (
        std or size or ensemble.final_reward is not None
    )
    if not termination_matters and (std == 0 or _ignores_state(ensemble, known, examples)):
        return Shaping(10 * reward_unit, report.usual_disagreement)
    return None


def choose_optimism(
    ensemble: Ensemble, report: FitReport, recent: Transitions, settings: MetaSettings
) -> Optimism | None:
    """Returns the bonus beside a reward that can be climbed. It fades as the members come to agree.

    Without it, the policy perfects the first gait that it finds, and the data never shows another.
    Sparse rewards hold it up: the members may agree only because little has happened yet.

    Poor members also foresee ends that would not come, and with a penalty on those, keeping still
    beats any attempt. So that penalty is eased, but never to less than what going on poorly costs.
    """
    doubt = min(1.0, max(0.0, (report.disagreement - GOOD) / (POOR - GOOD)))
    share = max(sparsity(recent.reward) ** 2, doubt)
    weight = settings.optimism * share * ensemble.target_std[-1].item()
    if weight <= 0 or share <= NEGLIGIBLE:
        return None
    if ensemble.final_reward is None:
        return Optimism(weight, report.disagreement)
    relief = 1 - (1 - min(1.0, settings.optimism * doubt)) ** 2
    bearable = poor_reward(recent) / max(1 - settings.gamma, 1e-3)
    return Optimism(weight, report.disagreement, relief, bearable)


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
