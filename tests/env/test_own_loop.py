import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from rllib_mbmpo.data.seeds import Purpose, derive_seed
from rllib_mbmpo.errors import InputError, TrainingError
from tests.helpers import Run, arrays_of, assert_same_arrays, small
from tests.toy_envs import BOX, SPACES, Point

LSTM = {"use_lstm": True, "lstm_use_prev_action": True, "lstm_use_prev_reward": True}


def own(obs=Point.observation_space, action=Point.action_space, **settings):
    return Run(None, small(**settings), observation_space=obs, action_space=action)


def play(trainer, env, obs, steps, ends=False):
    for step in range(1, steps + 1):
        obs, reward, *_ = env.step(trainer.act(obs))
        trainer.observe(obs, reward, truncated=ends and step == steps)
    return obs


@pytest.mark.parametrize("settings", [{}, {"network": LSTM}])
def test_it_learns_exactly_what_train_would(settings):
    trainer, env = own(horizon=10, **settings), Point()
    for episode in range(6):
        play(trainer, env, env.reset(seed=derive_seed(0, Purpose.EPISODE, episode))[0], 10, True)
        if episode % 3 == 2:
            result = trainer.learn()
    reference = Run(settings=small(**settings)).trained()
    assert result["env_runners"] == reference.train()["env_runners"]
    assert_same_arrays(arrays_of(trainer), arrays_of(reference))


def test_an_episode_stays_open_through_learning_and_saving(tmp_path):
    ends = []
    for reload in (False, True):
        trainer, env = own(history_length=3), Point()
        obs = play(trainer, env, env.reset(seed=0)[0], 7)
        assert np.isnan(trainer.learn()["episode_reward_mean"])
        obs = play(trainer, env, obs, 3)
        trainer = Run.load(trainer.save(tmp_path)) if reload else trainer
        obs, reward, *_ = env.step(trainer.act(obs))
        trainer = Run.load(trainer.save(tmp_path)) if reload else trainer
        trainer.observe(obs, reward, truncated=True)
        result, data = trainer.learn(), trainer.buffer.data
        assert (result["episode_len_mean"], result["episode_reward_mean"]) == (
            11,
            data.reward.sum(),
        )
        ends.append(arrays_of(trainer))
    assert_same_arrays(*ends)


@given(
    st.lists(st.sampled_from(["on", "jump", "terminated", "truncated"]), min_size=1, max_size=12)
)
def test_no_episode_spans_an_end_or_a_jump(events):
    trainer, x, starts = own(), 0.0, []
    for index, event in enumerate(events):
        if index == 0 or event == "jump" or events[index - 1] in ("terminated", "truncated"):
            starts.append(index)
        x += event == "jump"
        trainer.act([x])
        trainer.observe([x := x + 0.25], 1.0, event == "terminated", event == "truncated")
    buffer = trainer.buffer
    assert buffer.episode_starts.tolist() == buffer.data.episode_bounds()[0].tolist() == starts
    assert (buffer.data.next_obs - buffer.data.obs == 0.25).all()
    assert trainer.ledger.account.episodes == sum(event.endswith("ted") for event in events)


def test_the_applied_action_is_what_is_stored():
    trainer = own()
    trainer.act([0.0])
    trainer.observe([0.1], 0.0, applied_action=[0.25])
    assert trainer.buffer.data.action.tolist() == [[0.25]]


@pytest.mark.parametrize("name", SPACES)
def test_any_space_goes_in_and_out_in_its_own_structure(name):
    space = SPACES[name]
    trainer = own(space, space)
    for _ in range(2):
        assert space.contains(trainer.act(space.sample()))
        trainer.observe(space.sample(), 1)
        steps = trainer.learn()["timesteps_total"]
    assert steps == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([np.nan], 0.0), r"obs\[0\] = nan"),
        (([1.0, 2.0], 0.0), "should fit Box"),
        (([1.0], np.inf), "one finite number as the reward"),
        (([1.0], [1.0, 2.0]), "one finite number as the reward"),
        (([1.0], None), "one finite number as the reward"),
        (([1.0], 0.0, "no"), "terminated must be True or False"),
        (([1.0], 0.0, False, False, [1.0, 1.0]), "action should fit"),
    ],
)
def test_a_bad_report_is_named_and_can_be_given_again(arguments, message):
    trainer = own()
    action = trainer.act([0.5])
    with pytest.raises(InputError, match=message):
        trainer.observe(*arguments)
    trainer.observe([1.0], 2.0)
    data = trainer.buffer.data
    assert (data.obs.tolist(), data.action.tolist()) == ([[0.5]], [action.tolist()])


def test_a_class_outside_the_space_is_refused():
    with pytest.raises(InputError, match="obs = 7, but it must be a whole number from 0 to 2"):
        own(spaces.Discrete(3), BOX).act(7)


def test_calls_out_of_order_are_named_and_lose_nothing():
    trainer = own()
    with pytest.raises(InputError, match="no real step to learn from"):
        trainer.learn()
    with pytest.raises(InputError, match=r"call act\(obs\) first"):
        trainer.observe([0.0], 0.0)
    trainer.act([0.5])
    with pytest.raises(InputError, match=r"before observe\(\)"):
        trainer.act([0.6])
    trainer.observe([0.6], 0.0)
    with pytest.raises(InputError, match=r"call act\(obs\) first"):
        trainer.observe([0.6], 0.0)
    with pytest.raises(InputError, match="no env to step"):
        trainer.train()
    assert trainer.buffer.data.obs.tolist() == [[0.5]]


def test_a_step_with_no_usable_outcome_is_given_up_and_counted():
    trainer = own()
    trainer.act([0.5])
    with pytest.raises(InputError):
        trainer.observe([np.nan], 0.0)
    trainer.act([0.7])
    trainer.observe([0.8], 0.0)
    result = trainer.learn()
    assert (result["num_env_steps_lost_lifetime"], result["num_real_steps_lifetime"]) == (1, 2)


def test_asking_the_meta_policy_disturbs_no_episode():
    trainer, env = own(), Point()
    obs = play(trainer, env, env.reset(seed=0)[0], 3)
    assert trainer.act([4.0], explore=False) == trainer.act([4.0], explore=False)
    play(trainer, env, obs, 3)
    assert trainer.buffer.episode_starts.tolist() == [0]


def test_the_cap_holds():
    trainer, env = own(max_real_steps=4), Point()
    obs = play(trainer, env, env.reset(seed=0)[0], 4)
    with pytest.raises(TrainingError, match="max_real_steps=4 is used up"):
        trainer.act(obs)
    assert trainer.learn()["done"]


def test_train_cuts_an_open_episode_before_it_resets_the_env():
    trainer, env = Run(), Point()
    play(trainer, env, env.reset(seed=0)[0], 3)
    assert trainer.trained().buffer.episode_starts.tolist() == [0, 3, 13, 23]
