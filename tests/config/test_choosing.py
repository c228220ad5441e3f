"""The automatic settings have no cliff, and never overrule the user's."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rllib_mbmpo import Trainer
from rllib_mbmpo.config.choosing import Facts, Shapes, chosen, chosen_numbers
from rllib_mbmpo.config.options import as_options, parse
from rllib_mbmpo.config.settings import Settings
from rllib_mbmpo.storage.checkpoint import Checkpoint
from tests.helpers import small
from tests.toy_envs import Point

FACTS = st.builds(
    Facts,
    st.integers(6, 400),
    st.integers(1, 30),
    st.integers(30, 100_000),
    st.integers(100, 10**7),
)


def values(facts):
    return chosen(Settings(), Shapes.at_start(Settings(), facts.entries), facts)


def sizes(facts):
    numbers = chosen_numbers(values(facts))
    return np.array([*(numbers | {"gamma": 1 / (1 - numbers["gamma"])}).values()])


@given(FACTS)
def test_one_more_entry_or_a_tenth_more_steps_change_each_by_a_third_at_most(facts):
    wider = facts._replace(entries=facts.entries + 1)
    longer = facts._replace(horizon=int(1.1 * facts.horizon), steps=int(1.1 * facts.steps))
    for other in (wider, longer):
        np.testing.assert_allclose(sizes(other), sizes(facts), rtol=1 / 3)


@given(st.builds(Facts, *[st.integers(1, 5_000)] * 3, st.integers(0, 10**9)))
def test_any_task_gets_valid_settings(facts):
    assert parse(as_options(values(facts))) == values(facts)


def test_rollouts_are_shorter_the_faster_the_members_drift_apart_unless_the_observation_is_narrow():
    def lengths(entries):
        tasks = (Facts(entries, 2, divergence=gap) for gap in (0.0, 0.01, 0.05, 1.0))
        return [values(facts).meta.rollout_length for facts in tasks]

    assert lengths(24) == [30, 30, 10, 4]
    assert lengths(3) == [30, 30, 30, 30]


@pytest.mark.parametrize(("members", "is_shortened"), [(1, False), (3, True)])
def test_the_fit_sets_the_rollouts_length_and_a_loaded_run_knows_it(
    members, is_shortened, tmp_path
):
    fit = {"ensemble_size": members, "train_steps": 300}
    settings = small(dynamics=fit, rollout_length=None, history_length=1, horizon=200)
    trainer = Trainer("HalfCheetah-v5", **settings)
    length = trainer.train()["chosen"]["rollout_length"]
    assert (length < 30) == is_shortened
    assert Trainer.load(trainer.save(tmp_path))._run.held.values().meta.rollout_length == length


def test_what_was_chosen_is_in_the_result_and_the_stored_setting_stays_automatic(tmp_path):
    trainer = Trainer(Point, **small(optimism=0.25))
    numbers = trainer.train()["chosen"]
    stored = Checkpoint.read(trainer.save(tmp_path)).options
    assert (stored["gamma"], stored["optimism"], numbers["optimism"]) == (None, 0.25, 0.25)
    assert numbers["gamma"] == pytest.approx(0.93, abs=0.02)
