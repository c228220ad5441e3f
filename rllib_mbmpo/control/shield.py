"""Checks a real action against the limits, in the models, before it leaves."""

import torch
from torch import Tensor

from rllib_mbmpo.control.limits import excess
from rllib_mbmpo.model.ensemble import Ensemble
from rllib_mbmpo.model.rollout import Act, closed_loop, rollout
from rllib_mbmpo.nets.actions import ActionHead

STEPS_PAST_HISTORY = 3
NOISY_BIAS = 0.5  # In usual errors.
RETREATS = (0.1, -0.1, 0.3, -0.3, 1.0, -1.0)  # As shares of half an action's range.


def worst_excess(
    ensemble: Ensemble,
    state: Tensor,
    action: Tensor,
    policy: Act | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Returns how far any member sees each limit passed, in the models' usual errors, [N, L].

    It is 0 at one such error before the limit. A model with a history has a lag or a dead time, so one
    step shows too little: the members then run on under `policy`, or by default with `action` held.
    Their `bias` [N, O] is added to each step, as far as it exceeds noise and leads towards a limit.
    """
    window = ensemble.window
    if bias is not None:
        obs, noise = window.latest(state), NOISY_BIAS * ensemble.usual_errors
        drift = bias - bias.maximum(-noise).minimum(noise)
        is_away = excess(ensemble, obs + drift) < excess(ensemble, obs)
        bias = drift * ~by_entry(ensemble, is_away)

    def act(states: Tensor, step: int) -> Tensor:
        if policy and step:
            return closed_loop(policy)(states, step)
        return action.expand(len(states), -1, -1)

    length = 1 + (window.length + STEPS_PAST_HISTORY) * (window.length > 1)
    walk = rollout(ensemble, state, act, length, bias=bias)
    usual = ensemble.usual_errors[ensemble.limited].clamp(min=1e-12)
    return excess(ensemble, walk.next_obs).amax((0, 2)) / usual + 1


@torch.inference_mode()
def is_safe(ensemble: Ensemble, state: Tensor, action: Tensor, policy: Act | None) -> bool:
    """Says whether `action` nears no limit. See `worst_excess`."""
    return bool(worst_excess(ensemble, state, action, policy).max() <= 0)


def by_entry(ensemble: Ensemble, flags: Tensor) -> Tensor:
    """Spreads the limited entries' `flags` [N, L] over all, [N, O]."""
    places = torch.eye(len(ensemble.window.obs), device=flags.device)
    return flags.to(places) @ places[ensemble.limited] > 0


@torch.inference_mode()
def safest(
    ensemble: Ensemble, head: ActionHead, state: Tensor, action: Tensor, policy: Act
) -> Tensor:
    """Returns `action` [1, A], or if that nears a limit, the least retreat from it that does not.

    A retreat offsets one actuator, now and in what `policy` does afterwards. Where none is enough the
    best is taken, if it gains more than the models' usual error.
    """
    window, steps = ensemble.window, head.half_ranges.diag()[~head.is_category]
    offsets = torch.cat([torch.zeros_like(action), *(size * steps for size in RETREATS)])
    states = state.expand(len(offsets), -1)
    actions = head.limited(action + offsets, window.last_action(states))

    def retreating(later: Tensor) -> Tensor:
        wanted = policy(later) + offsets.repeat(ensemble.size, 1)
        return head.limited(wanted, window.last_action(later))

    excesses = worst_excess(ensemble, states, actions, retreating).relu().sum(-1)
    best = excesses.argmin()
    return actions[best if excesses[best] <= (excesses[0] - 1).relu() else 0][None]
