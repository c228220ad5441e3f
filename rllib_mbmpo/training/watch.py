"""Looks at real steps as they come in: for broken limits, and for a plant that has changed."""

from rllib_mbmpo.core.torch_modes import own_torch_modes
from rllib_mbmpo.dynamics.constraints import violated
from rllib_mbmpo.dynamics.drift import WINDOW, find_drift
from rllib_mbmpo.errors import warn
from rllib_mbmpo.training.agent import Agent

LEAST_FITTED_ROWS = 150
SETTLING_ROWS = 300


@own_torch_modes()
def watch(agent: Agent, is_logged: bool = False) -> None:
    """Takes in the rows since the last call, which a log brought if `is_logged`."""
    counters, buffer = agent.counters, agent.buffer
    first, counters.watched_rows = counters.watched_rows, len(buffer)
    if first == len(buffer):
        return
    share = None if is_logged else counters.policy_share
    if not counters.stretches or counters.stretches[-1][1] != share:
        counters.stretches.append([first, share])
    if agent.window.limited and not is_logged:
        counters.violations += int(violated(agent.window.obs, buffer.data.next_obs[first:]).sum())
    is_settling = counters.drift_alarms and first < counters.drift_row + SETTLING_ROWS
    if (
        counters.fitted_rows < LEAST_FITTED_ROWS
        or is_settling
        or not agent.ensemble.usual_errors.any()
    ):
        return
    fitted = counters.fitted_rows
    row, shifts = find_drift(agent.ensemble, buffer, max(fitted, first - WINDOW + 1), fitted)
    if shifts:
        counters.drift_alarms, counters.drift_row = counters.drift_alarms + 1, row
        counters.stale_rows = row
        counters.drifting = sorted(shifts)
        listed = ", ".join(
            f"{agent.obs.names[i]} ({shift:+.3g} a step)" for i, shift in shifts.items()
        )
        warn(
            f"Drift: since stored step {row:,}, the plant has left the models' band in {listed}. "
            "The steps from there on now count for more."
        )
