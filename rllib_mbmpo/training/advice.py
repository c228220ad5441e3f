"""Tells the user, once each, what the real data shows about their env."""

from rllib_mbmpo.dynamics.diagnosis import TRIED_HISTORY, history_gain, reward_is_unpredictable
from rllib_mbmpo.dynamics.fitting import FitReport
from rllib_mbmpo.env.functions import disagreements
from rllib_mbmpo.env.simulator import Simulator
from rllib_mbmpo.errors import warn
from rllib_mbmpo.training.agent import Agent

CONVINCING_GAIN = 4.0


def check_functions(agent: Agent, simulator: Simulator) -> None:
    """Compares the user's reward and termination with the first real data. Takes no steps."""
    if not agent.counters.fits:
        for message in disagreements(simulator.reward, simulator.termination, agent.buffer.data):
            warn(message)


def advise(agent: Agent, report: FitReport, reward_is_learned: bool) -> None:
    """Warns about a reward that cannot be predicted, and about hidden state."""
    counters = agent.counters
    if reward_is_learned and not counters.told_about_reward and reward_is_unpredictable(report):
        counters.told_about_reward = True
        warn(
            "The reward cannot be predicted from the observation and action: its error on held-out "
            f"steps is {report.reward_error:.0%} of its variance. It may be rare or noisy, or depend "
            "on something not observed. Add that to the observation, or give a reward_fn."
        )
    is_due = counters.fits.bit_count() == 1  # Fits 1, 2, 4, 8 and so on.
    if is_due and agent.window.length == 1 and not counters.told_about_history:
        gain = history_gain(agent.ensemble, agent.buffer, agent.settings.dynamics.valid_split_ratio)
        if gain > CONVINCING_GAIN:
            counters.told_about_history = True
            warn(
                f"The last {TRIED_HISTORY} steps predict the next observation with {gain:.0f} times "
                "less error than one observation does, so part of the state is hidden or actions "
                f"lag. Set history_length={TRIED_HISTORY}."
            )
