"""Seeded runs with the default settings. benchmarks/ has the figures over several seeds."""

import pytest

from benchmarks.tasks import TASKS
from rllib_mbmpo.settings import NetworkSettings, Settings
from tests.helpers import Run

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("task", "history", "steps"),
    [
        ("pendulum", 1, 1_500),
        ("cartpole", 1, 3_000),
        ("mountaincar", 1, 3_000),
        ("messy-pendulum", 1, 1_500),
        ("blind-cartpole", 4, 4_000),
    ],
)
def test_solves(task, history, steps):
    run = Run(TASKS[task].make, Settings(seed=7, history_length=history))
    assert run.steps_to(TASKS[task].target, steps) <= steps


def test_the_lstm_balances_a_pole_whose_speed_it_cannot_see():
    settings = Settings(seed=7, network=NetworkSettings(use_lstm=True, max_seq_len=3))
    assert Run(TASKS["blind-cartpole"].make, settings).steps_to(200, 3_000) <= 3_000


def test_learns_from_a_log_alone():
    logger = Run("Pendulum-v1", Settings(seed=7, train_batch_size=2_000))
    logger.collector.collect()
    run = Run("Pendulum-v1", Settings(seed=7, max_real_steps=0))
    run.agent.add_logged(logger.agent.buffer.data)
    run.train(5)
    assert run.agent.counters["sampled_steps"] == 0
    logger.agent.policy = run.agent.policy
    assert logger.score() > -250
