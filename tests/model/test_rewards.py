import numpy as np
import pytest
import torch

from rllib_mbmpo.data.episodes import Transitions
from rllib_mbmpo.model.rewards import MAX_TERMINATIONS, TerminalRewards


def episodes(ends):
    """Three steps each, of which only the last is paid. `ends` has its place and its reward."""
    steps = Transitions.zeros(3 * len(ends), 1, 1)
    steps.next_obs[2::3, 0], steps.reward[2::3] = np.transpose(ends)
    steps.terminated[2::3] = True
    return steps


def jumps_at(steps, places):
    reached, terminated = torch.tensor(places).view(-1, 1, 1), torch.ones(len(places), 1) > 0
    return TerminalRewards.of(steps, "cpu").at(reached, terminated).flatten().tolist()


@pytest.mark.parametrize(("rare", "common"), [(100, -100), (-100, 100), (1, 0)])
def test_a_rare_kind_of_end_outlasts_any_run_of_the_other(rare, common):
    steps = episodes([(5.0, rare)] + [(-5.0, common)] * 2 * MAX_TERMINATIONS)
    assert jumps_at(steps, [4.9, -4.9]) == [rare, common]


def test_a_rollout_takes_its_jump_from_where_it_first_terminates():
    rewards = TerminalRewards.of(episodes([(5.0, 100), (-5.0, -100)]), "cpu")
    reached = torch.tensor([[5.0, -5.0, 5.0], [-5.0, -5.0, 5.0], [5.0, 5.0, 5.0]])[..., None]
    terminated = torch.tensor([[0, 1, 0], [0, 0, 1], [0, 0, 0]]) > 0
    assert rewards.at(reached, terminated).tolist() == [[0, -100, 0], [0, 0, 100], [0, 0, 0]]
