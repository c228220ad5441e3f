"""The learned plant and its policy around an operating point, as linear systems."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.algorithm.policy import Policy
from rllib_mbmpo.data.window import Window
from rllib_mbmpo.model.ensemble import Ensemble

FREQUENCIES = np.geomspace(1e-3, math.pi, 400)  # In radians per step.


class Matrices(NamedTuple):
    """The matrices of x' = A x + B u and y = C x + D u."""

    a: np.ndarray
    b: np.ndarray
    c: np.ndarray
    d: np.ndarray


class Margins(NamedTuple):
    """The stability margins of one actuator's loop, with the others closed. Infinity: no crossover.

    Attributes:
        gain: The factor on that actuator's gain at which the loop becomes unstable.
        phase: The lag, in degrees, at which it does.
        peak_sensitivity: The most that the loop amplifies a disturbance.
    """

    gain: float
    phase: float
    peak_sensitivity: float


def _jacobians(function: Callable[..., Tensor], *points: Tensor) -> list[np.ndarray]:
    """Differentiates the mean of `function` over N `points` [N, ...] by a shift of each argument."""

    def mean(*shifts: Tensor) -> Tensor:
        return function(*(x + shift for x, shift in zip(points, shifts, strict=True))).mean(0)

    shifts = tuple(torch.zeros_like(x[0]) for x in points)
    found = torch.autograd.functional.jacobian(mean, shifts)
    return [each.double().numpy() for each in found]


def _plant(ensemble: Ensemble, states: Tensor, actions: Tensor) -> list[np.ndarray]:
    """Returns how the next observation depends on the state and on the action."""

    def step(state: Tensor, action: Tensor) -> Tensor:
        each = (x.expand(ensemble.size, -1, -1) for x in (state, action))
        return ensemble.next_obs(ensemble(ensemble.members(), *each), state).mean(0)

    return _jacobians(step, states, actions)


def _shift(window: Window, states: Tensor, actions: Tensor) -> list[np.ndarray]:
    """Returns how the next state is put together from the state, the action and the next observation."""
    no_reward = torch.zeros(len(states))
    points = states, actions, window.latest(states)
    return _jacobians(
        lambda state, action, obs: window.shift(state, action, no_reward, obs), *points
    )


def _history_of(window: Window, entries: list[int], actions: list[int]) -> list[int]:
    """Returns the columns of a state's frames that hold those `entries` and `actions`."""
    own = [*entries, *(len(window.obs) + index for index in actions)]
    return [start + index for start in window.obs_starts[1:] for index in own]


def state_space(ensemble: Ensemble, state: Tensor, action: Tensor) -> Matrices:
    """Linearises the members' mean at `state` [1, S] and `action` [1, A].

    The inputs are the action's quantities and then the measured disturbances. The outputs are the
    readings. Categories and set points stay as they are.
    """
    window, readings = ensemble.window, ensemble.window.readings
    moved = [index for index, column in enumerate(window.action) if not column.classes]
    loads = [i for i in window.exogenous if not (window.obs[i].classes or i in window.set_points)]
    by_state, by_action = _plant(ensemble, state, action)
    kept, of_action, of_obs = _shift(window, state, action)
    a, b = kept + of_obs @ by_state, of_action + of_obs @ by_action
    own = readings + _history_of(window, readings + loads, moved)
    inputs = np.hstack([b[np.ix_(own, moved)], a[np.ix_(own, loads)]])
    outputs = np.eye(len(own))[: len(readings)]
    return Matrices(a[np.ix_(own, own)], inputs, outputs, 0 * outputs @ inputs)


def loop_margins(ensemble: Ensemble, policy: Policy, states: Tensor) -> list[Margins]:
    """Returns each action's margins, from the closed loop's mean slopes at `states` [N, S]."""
    window, actions = ensemble.window, policy(states).detach()
    (gains,) = _jacobians(policy, states)
    by_state, by_action = _plant(ensemble, states, actions)
    kept, of_action, of_obs = _shift(window, states, actions)
    of_obs[:, window.exogenous] = 0
    plant_a, plant_b = kept + of_obs @ by_state, of_action + of_obs @ by_action
    controller_a, unit = kept + of_action @ gains, np.eye(len(kept))
    sensitivities = []
    for z in np.exp(1j * FREQUENCIES):
        plant = by_state @ np.linalg.solve(z * unit - plant_a, plant_b) + by_action
        controller = gains @ np.linalg.solve(z * unit - controller_a, of_obs)
        sensitivities.append(np.linalg.inv(np.eye(len(gains)) - controller @ plant).diagonal())
    return [margins_of(1 / each - 1) for each in np.transpose(sensitivities)]


def margins_of(loop: np.ndarray) -> Margins:
    """Reads the margins off a stable loop's response at `FREQUENCIES`."""
    is_real = np.append(np.diff(loop.imag > 0), True)  # At the Nyquist frequency it always is.
    critical = -loop.real[is_real & (-1 < loop.real) & (loop.real < 0)]
    crossovers = loop[:-1][np.diff(np.abs(loop) > 1)]
    return Margins(
        gain=float((1 / critical).min(initial=np.inf)),
        phase=float(np.abs(np.angle(-crossovers, deg=True)).min(initial=np.inf)),
        peak_sensitivity=float(1 / np.abs(1 + loop).min()),
    )
