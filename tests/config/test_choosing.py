"""The defaults have no cliff: a little more of anything changes each of them a little."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rllib_mbmpo.config.choosing import Facts, at_start, rates, shapes
from rllib_mbmpo.config.settings import Settings

FACTS = st.builds(
    lambda entries, *rest: Facts(entries, entries, *rest),
    st.integers(3, 400),
    st.integers(1, 30),
    st.integers(10, 100_000),
    st.integers(100, 10**7),
)


def sizes(facts):
    chosen = rates(facts, 3)
    chosen["gamma"] = 1 / (1 - chosen["gamma"])
    return np.abs([*chosen.values(), *(np.size(v) for v in shapes(facts).values())])


@given(FACTS)
def test_one_more_entry_or_a_tenth_more_steps_change_little(facts):
    wider = facts._replace(entries=facts.entries + 1, features=facts.features + 1)
    longer = facts._replace(horizon=int(1.1 * facts.horizon), steps=int(1.1 * facts.steps))
    for other in (wider, longer):
        np.testing.assert_allclose(sizes(other), sizes(facts), rtol=0.4, atol=1)


@given(st.builds(Facts, *[st.integers(1, 5_000)] * 4, st.integers(0, 10**9)))
def test_any_task_gets_valid_settings(facts):
    meta = at_start(Settings(), facts, ()).meta
    assert 0 < meta.gamma < 1 and meta.rollouts_per_task % meta.rollouts_per_start == 0
