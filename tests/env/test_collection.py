import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rllib_mbmpo.env.runners import EpisodeRunner
from rllib_mbmpo.errors import InputError, MBMPOWarning, TrainingError
from tests.helpers import Run, assert_same_arrays, small
from tests.toy_envs import Endless, Faulty, Point, steps_taken


class Unreliable(EpisodeRunner):
    """Pretends to be `width` runners, which lose the calls whose numbers are in `lose`."""

    def __init__(self, run, width, lose):
        super().__init__(run._run.runners._make, run.held.settings)
        self.width, self.lose, self.calls, self.stepped = width, lose, 0, 0
        run._run.runners = self

    def available(self):
        return self.width

    def run_episodes(self, jobs):
        results = []
        for episode in super().run_episodes(jobs):
            self.calls += 1
            self.stepped += episode.num_steps
            results.append(None if self.calls in self.lose else episode)
        return results


@given(st.integers(1, 5), st.sets(st.integers(1, 9), max_size=4), st.integers(1, 150))
def test_the_cap_holds_and_the_counts_cover_every_step(width, lose, cap):
    run = Run("CartPole-v1", small(max_real_steps=cap, train_batch_size=100), horizon=25)
    runners = Unreliable(run, width, lose)
    run.collect()
    account = run.ledger.account
    assert account.sampled_steps == len(run.buffer)
    assert account.sampled_steps <= runners.stepped <= account.real_steps <= cap
    assert len(run.buffer) >= 100 or account.real_steps == cap


@given(st.integers(1, 5), st.sets(st.integers(1, 9), max_size=4))
def test_the_data_depends_on_neither_runners_nor_losses(width, lose):
    plain, run = (Run("CartPole-v1", small(train_batch_size=100), horizon=25) for _ in range(2))
    Unreliable(run, width, lose)
    for each in (plain, run):
        each.collect()
    assert_same_arrays(vars(run.buffer.data), vars(plain.buffer.data))
    assert 100 <= len(run.buffer) < 125


def test_all_of_the_warm_up_is_kept_and_it_is_uniform_in_env_units():
    data = Run("Pendulum-v1", small(train_batch_size=1000)).fit().buffer.data
    assert len(data) == 1000
    assert np.histogram(data.action, bins=4, range=(-2, 2))[0].min() > 200


def test_stored_actions_are_those_that_the_env_got():
    data = Run().trained(2).buffer.data
    np.testing.assert_allclose(data.next_obs, (data.obs + 0.5 * data.action).clip(-5, 5), atol=1e-6)


def test_a_done_method_leaves_the_time_limit_on_and_time_outs_are_truncations():
    class WithDone(Point):
        def done(self, obs):
            return np.zeros(len(obs), dtype=bool)

    data = Run(WithDone).fit().buffer.data
    assert np.flatnonzero(data.truncated).tolist() == [9, 19, 29]
    assert not data.terminated.any()


def test_an_endless_env_is_cut_at_the_stated_default():
    with pytest.warns(MBMPOWarning, match="cut after 1,000 steps"):
        assert len(Run(Endless).fit().buffer) == 1000


def test_real_episodes_take_the_adapted_policies_in_turn():
    run = Run().trained()
    bias = run.agent.policy.unpack(run.agent.adapted).layers[-1][1]
    bias[:, 0, 0] = bias.new_tensor([50, -50, 50])
    assert run.fit().buffer.data.action[30::10, 0].tolist() == [1, -1, 1]


@pytest.mark.parametrize(("fault", "named"), [("nan", r"obs\[0\] = nan"), ("inf", "reward = inf")])
def test_non_finite_values_stay_out_of_the_data(tmp_path, fault, named):
    run = Run(Faulty, env_config={"log": tmp_path / "log", "fault": fault, "at": [4]})
    with pytest.warns(MBMPOWarning, match=named):
        run.trained()
    data, account = run.buffer.data, run.ledger.account
    assert all(np.isfinite(array).all() for array in vars(data).values())
    assert data.truncated[2] and account.non_finite_steps == 1
    assert account.sampled_steps == steps_taken(tmp_path / "log") == len(data) + 1


def test_an_env_that_gives_only_nan_stops_training(tmp_path):
    run = Run(Faulty, env_config={"log": tmp_path / "log", "fault": "nan", "at": "always"})
    with pytest.warns(MBMPOWarning), pytest.raises(TrainingError, match=r"obs\[0\] = nan"):
        run.trained()
    assert steps_taken(tmp_path / "log") == 5


def test_nan_never_reaches_the_simulator(tmp_path):
    run = Run(Faulty, env_config={"log": tmp_path / "log"}).trained()
    run.agent.adapted.fill_(np.nan)
    with pytest.raises(TrainingError, match="not finite"):
        run.trained()
    assert steps_taken(tmp_path / "log") == 30


def test_more_steps_than_the_buffer_takes_are_refused_before_the_first(tmp_path):
    run = Run(Faulty, small(train_batch_size=10**12), {"log": tmp_path / "log"})
    with pytest.raises(InputError, match="buffer's limit"):
        run.trained()
    assert steps_taken(tmp_path / "log") == 0


def test_ctrl_c_keeps_the_steps_so_far(tmp_path):
    run = Run(Faulty, env_config={"log": tmp_path / "log", "fault": "interrupt", "at": [15]})
    with pytest.raises(KeyboardInterrupt):
        run.trained()
    assert (len(run.buffer), run.ledger.account.lost_steps) == (14, 1)


def test_evaluation_starts_no_episode_that_the_cap_would_cut():
    run = Run(settings=small(max_real_steps=55, evaluation_duration=5)).trained()
    with pytest.warns(MBMPOWarning, match="only 2 of 5"):
        assert run.evaluate()["env_runners"]["num_episodes"] == 2
    assert run.held.budget == 5 and len(run.buffer) == 30
