"""Says whether real steps identify the plant, and which test moves would."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rllib_mbmpo.config.choosing import Shapes
from rllib_mbmpo.config.settings import Settings
from rllib_mbmpo.control.step_tests import StepTests, step_tests, untried_classes
from rllib_mbmpo.data.buffer import ReplayBuffer
from rllib_mbmpo.data.columns import Column
from rllib_mbmpo.data.dataset import Dataset
from rllib_mbmpo.data.episodes import Transitions
from rllib_mbmpo.data.spaces import FlatSpace
from rllib_mbmpo.data.window import Window
from rllib_mbmpo.model.dynamics import Dynamics
from rllib_mbmpo.model.history import arx_order
from rllib_mbmpo.model.identification import linear_model
from rllib_mbmpo.nets.modes import own_torch_modes, torch_threads

INSUFFICIENT = "The data is insufficient"
SELDOM = 0.1  # The share of steps in which a set point or a coarse sensor changes, at most.


def _change_shares(steps: Transitions) -> np.ndarray:
    return np.asarray((steps.next_obs != steps.obs).mean(0))


@own_torch_modes()
def linear_step_tests(steps: Transitions, window: Window) -> StepTests:
    """Fits an ARX model to `steps`, and steps each action in it.

    An entry that seldom changes may be a set point, which under feedback would take the actions'
    credit, or a measured disturbance. So the model is fitted with and without those, and the surer
    of the two counts.
    """
    is_lively = _change_shares(steps) > SELDOM
    choices = [np.ones_like(is_lively), *[is_lively] * (len(set(is_lively)) > 1)]
    with torch_threads(1):
        tried = [_step_tests_on(steps, window, is_kept) for is_kept in choices]
    return min(tried, key=lambda tests: tests.uncertainty.max().item())


def _step_tests_on(steps: Transitions, window: Window, is_kept: np.ndarray) -> StepTests:
    obs = tuple(column for column, kept in zip(window.obs, is_kept, strict=True) if kept)
    dataset, window = Dataset(len(obs), len(window.action)), Window(obs, window.action)
    dataset.extend(replace(steps, obs=steps.obs[:, is_kept], next_obs=steps.next_obs[:, is_kept]))
    buffer, settings = ReplayBuffer(dataset.rows), Settings(seed=0)
    untrained = Dynamics(window, settings, Shapes(member_hiddens=(1,)))
    linear = linear_model(untrained, buffer, settings, arx_order(window, buffer))
    return step_tests(linear.ensemble, buffer)


def missing_tests(steps: Transitions, action: FlatSpace, unidentified: Sequence[int]) -> str | None:
    """Names the test moves that would show the effect of the unidentified actions."""
    if not unidentified:
        return None
    untried = untried_classes(action.columns, steps.action)
    moves = [
        f"try {action.names[i]} = {' and '.join(map(str, untried[i][:10]))}"
        if untried[i]
        else f"step {action.names[i]} up and down{_size(action.columns[i], steps.action[:, i])}"
        for i in unidentified
    ]
    return (
        f"{INSUFFICIENT}: it does not show the effect of "
        f"{', '.join(action.names[i] for i in unidentified)}. Under feedback, an action may only answer "
        f"the disturbances. In manual mode or on top of the controller, {', and '.join(moves)}: about "
        "ten times each, holding each level until the readings settle."
    )


def _size(column: Column, taken: np.ndarray) -> str:
    return f" by {2 * taken.std():.2g} or more" if np.ptp(taken) and not column.classes else ""


def coarse_readings(steps: Transitions, window: Window) -> str | None:
    """Returns a warning if the readings change so seldom that a single step shows nothing."""
    share = _change_shares(steps)[window.readings].max(initial=0)
    if not 0 < share < SELDOM:
        return None
    return (
        f"The readings change in only {share:.0%} of the steps, so one step hides the plant's response "
        f"in the sensor's resolution. Give the log a period about {1 / share:.0f} times as long."
    )
