import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rllib_mbmpo.data.buffer import ReplayBuffer
from rllib_mbmpo.data.columns import Column
from rllib_mbmpo.data.dataset import MAX_BYTES, Dataset
from rllib_mbmpo.data.episodes import Transitions
from rllib_mbmpo.data.window import Window
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.model.fitting import split_rows


def episode(first, length, terminated=False):
    obs, last = (
        np.arange(first, first + length, dtype=float)[:, None],
        np.arange(length) == length - 1,
    )
    return Transitions(
        obs, -obs, obs[:, 0] / 2, obs + 1, last & terminated, last & (not terminated)
    )


def filled(*episodes):
    dataset = Dataset(1, 1)
    for steps in episodes:
        dataset.extend(steps)
    return ReplayBuffer(dataset.rows)


def test_keeps_every_step_in_order_far_beyond_ten_thousand():
    buffer = filled(*(episode(1000 * i, 1000, terminated=i == 3) for i in range(30)))
    np.testing.assert_array_equal(buffer.data.obs[:, 0], np.arange(30_000))
    assert buffer.terminal_rows.tolist() == [3999]
    assert buffer.data.truncated.sum() == 29


def test_validation_rows_never_become_training_rows():
    trained, held = set(), set()
    for i in range(8):
        buffer = filled(*[episode(0, 100, terminated=True)] * (i + 1))
        train, validation = split_rows(buffer, 0.2, np.random.default_rng(i))
        trained |= set(train)
        held |= set(validation)
    assert not trained & held
    assert len(trained | held) == 800
    assert 140 < len(held) < 180


def test_windows_shift_exactly_and_stop_at_the_start_of_an_episode():
    window = Window((Column(),), (Column(),), length=3, with_rewards=True)
    states = filled(episode(10, 4), episode(50, 3)).states(np.arange(3, 7), window)
    assert states.tolist() == [
        [13, 12, -12, 6, 11, -11, 5.5],
        [50, 50, 0, 0, 50, 0, 0],
        [51, 50, -50, 25, 50, 0, 0],
        [52, 51, -51, 25.5, 50, -50, 25],
    ]
    step = torch.tensor([-51.0]), torch.tensor(25.5), torch.tensor([52.0])
    assert torch.equal(window.shift(states[2], *step), states[3])


def test_refuses_to_pass_its_limit():
    Dataset(1, 1).check_room(10_000_000)
    with pytest.raises(InputError, match="limit of 8 GiB"):
        Dataset(1, 1).check_room(MAX_BYTES // 30)


@pytest.mark.parametrize(("recency", "newest_eighth"), [(1, 1 / 8), (3, 1 / 2)])
def test_starts_favour_new_rows_and_reach_all(recency, newest_eighth):
    rows = filled(episode(0, 80)).draw_starts(20_000, recency, 0, np.random.default_rng(0))
    assert set(rows) == set(range(80))
    assert (rows >= 70).mean() == pytest.approx(newest_eighth, abs=0.02)


def test_a_share_of_the_starts_are_resets():
    buffer = filled(episode(0, 500), episode(500, 500))
    rows = buffer.draw_starts(20_000, 1, 0.2, np.random.default_rng(0))
    assert [(rows == first).mean() for first in (0, 500)] == pytest.approx([0.1, 0.1], abs=0.02)


@pytest.mark.parametrize(("episodes", "early"), [(1, 0.3), (2, 0.5 + 0.5 * 0.3)])
def test_a_share_of_the_starts_lie_early_unless_there_is_only_one_episode(episodes, early):
    buffer = filled(*(episode(500 * index, 500) for index in range(episodes)))
    rows = buffer.draw_starts(20_000, 1, 0, np.random.default_rng(0), early_share=0.5)
    assert (rows % 500 < 150).mean() == pytest.approx(early, abs=0.02)


def test_a_stored_step_cannot_be_written_to_and_a_view_does_not_change():
    dataset = Dataset(1, 1)
    dataset.extend(episode(0, 3)[:2])
    early = ReplayBuffer(dataset.rows)
    dataset.extend(episode(10, 2, terminated=True))
    late = ReplayBuffer(dataset.rows, clock_length=2, implied_reward=lambda obs, _: obs[:, 0] - 7)
    assert early.data.truncated.tolist() == [False, False]
    assert late.data.truncated.tolist() == [False, True, False, True]
    assert (late.data.terminated.any(), late.data.reward[0]) == (False, -7)
    stored = dataset.rows.steps
    assert (stored.truncated.any(), stored.terminated[3], stored.reward[0]) == (False, True, 0)
    with pytest.raises(ValueError, match="read-only"):
        stored.reward[0] = 1


@given(st.lists(st.tuples(st.sampled_from("abc"), st.booleans()), min_size=1, max_size=40))
def test_units_that_take_turns_have_the_episodes_that_they_would_have_alone(turns):
    fleet, alone = Dataset(1, 1), {unit: Dataset(1, 1) for unit, _ in turns}
    for number, (unit, begins) in enumerate(turns):
        for dataset in (fleet, alone[unit]):
            dataset.extend(episode(number, 2)[:1], unit, begins)
    mixed, window = ReplayBuffer(fleet.rows), Window((Column(),), (Column(),), length=3)
    for unit, dataset in alone.items():
        rows, own = mixed.rows_of(unit), ReplayBuffer(dataset.rows)
        places = np.arange(len(own))
        assert torch.equal(mixed.states(rows, window), own.states(places, window))
        assert mixed.ahead(rows, 4)[0].tolist() == rows[own.ahead(places, 4)[0]].tolist()
        assert mixed.in_episodes(rows).truncated.tolist() == own.data.truncated.tolist()
