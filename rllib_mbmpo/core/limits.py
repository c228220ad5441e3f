"""Refuses settings that would exhaust the memory, before anything is allocated."""

from itertools import pairwise

from rllib_mbmpo.core.columns import Columns, num_features
from rllib_mbmpo.core.settings import Settings
from rllib_mbmpo.core.window import Window
from rllib_mbmpo.errors import InputError

MAX_WORKING_BYTES = 8 * 2**30


def check_memory(obs: Columns, action: Columns, settings: Settings) -> None:
    """Estimates one meta-step's peak from the activations that its backward pass keeps."""
    window, meta, network = Window.of(obs, action, settings), settings.meta, settings.network
    hiddens = settings.dynamics.fcnet_hiddens or ()
    width = (
        4 * num_features(window.columns + action)
        + max(hiddens, default=0)
        + 2 * sum(network.fcnet_hiddens)
    )
    width += 8 * network.lstm_cell_size * (window.length - 1) * network.use_lstm
    rollouts = (
        meta.rollouts_per_task + 3 * meta.inner_adaptation_steps * meta.inner_rollouts_per_task
    )
    needed = 4 * width * settings.task_count * rollouts * meta.rollout_length
    if needed > MAX_WORKING_BYTES:
        raise InputError(
            f"{settings.task_count:,} tasks of {meta.rollouts_per_task:,} rollouts of "
            f"{meta.rollout_length:,} steps need about {needed / 2**30:,.0f} GiB; the limit is "
            f"{MAX_WORKING_BYTES / 2**30:g} GiB. Lower num_tasks, rollouts_per_task or "
            "rollout_length."
        )
    in_models, in_policies = (
        sum(a * b for a, b in pairwise((num_features(window.columns), *sizes)))
        for sizes in (hiddens, network.fcnet_hiddens)
    )
    per_member = 14 if settings.dynamics.precondition else 8
    copies = per_member * settings.dynamics.ensemble_size + settings.task_count
    needed = 4 * (copies * in_models + 8 * settings.task_count * in_policies)
    if needed > MAX_WORKING_BYTES:
        raise InputError(
            f"The networks and their gradients need about {needed / 2**30:,.0f} GiB; the limit is "
            f"{MAX_WORKING_BYTES / 2**30:g} GiB. Lower fcnet_hiddens, ensemble_size or num_tasks."
        )
