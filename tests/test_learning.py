"""Seeded runs with the default settings. benchmarks/ has the figures over several seeds."""

from itertools import islice

import pytest

from benchmarks.tasks import TASKS
from rllib_mbmpo import Trainer
from rllib_mbmpo.cli.tables import write_log
from tests.helpers import JUDGED, Run, python, steps_to

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("task", "steps"),
    [
        ("padded-cartpole", 1_500),  # It has six entries, and a termination to avoid.
        ("mountaincar", 1_500),
        ("pendulum", 800),
        pytest.param("messy-pendulum", 1_000, marks=pytest.mark.thorough),
        pytest.param("delayed-pendulum", 1_200, marks=pytest.mark.thorough),
        pytest.param("blind-pendulum", 1_600, marks=pytest.mark.thorough),
        pytest.param("blind-cartpole", 2_000, marks=pytest.mark.thorough),
        pytest.param("noisy-pendulum", 2_400, marks=pytest.mark.thorough),
    ],
)
def test_two_of_three_seeds_solve(task, steps):
    trainers = (Trainer(TASKS[task].make, seed=seed, **JUDGED) for seed in range(3))
    solved = filter(lambda trainer: steps_to(trainer, TASKS[task].target, steps) <= steps, trainers)
    assert len(list(islice(solved, 2))) == 2


def test_a_robot_with_eleven_entries_learns_to_hop():
    """Random actions earn 20, and none 150."""
    trainer = Trainer("Hopper-v5", seed=0)
    while trainer.evaluate()["env_runners"]["episode_return_mean"] < 300:
        assert trainer.train()["num_env_steps_sampled_lifetime"] < 8_000


@pytest.mark.thorough
def test_a_solved_task_stays_solved():
    trainer = Trainer("Pendulum-v1", seed=0, **JUDGED)
    assert steps_to(trainer, -200, 2_000) <= 2_000
    assert min(trainer.train()["evaluation"]["episode_reward_mean"] for _ in range(2)) > -230


@pytest.mark.thorough
def test_the_lstm_balances_a_pole_whose_speed_it_cannot_see():
    model = {"use_lstm": True, "max_seq_len": 3}
    trainer = Trainer(TASKS["blind-cartpole"].make, seed=0, model=model, **JUDGED)
    assert steps_to(trainer, 200, 3_000) <= 3_000


@pytest.mark.thorough
def test_learns_from_a_log_alone(tmp_path):
    logger = Run("Pendulum-v1", seed=0, train_batch_size=2_000).fit()
    write_log(tmp_path / "log.npz", logger.buffer.data)
    trainer = Trainer("Pendulum-v1", seed=0, max_real_steps=0, initial_data=tmp_path / "log.npz")
    assert [trainer.train()["num_real_steps_lifetime"] for _ in range(3)] == [0] * 3
    judge = Trainer.load(trainer.save(tmp_path), max_real_steps=None, **JUDGED)
    assert judge.evaluate()["env_runners"]["episode_return_mean"] > -250


OWN_LOOP = """
import sys
import gymnasium as gym
from benchmarks.tasks import judge
from rllib_mbmpo import Trainer, load_policy

env, folder = gym.make("Pendulum-v1"), sys.argv[1]
Trainer(observation_space=env.observation_space, action_space=env.action_space, seed=0).save(folder)
for episode in range(6):
    trainer, obs, truncated = Trainer.load(folder), env.reset(seed=episode)[0], False
    while not truncated:
        obs, reward, terminated, truncated, _ = env.step(trainer.act(obs))
        trainer.observe(obs, reward, terminated, truncated)
    steps = trainer.learn()["num_real_steps_lifetime"]
    policy = load_policy(trainer.save(folder))
    if (score := judge(env, lambda: lambda obs, _: policy(obs))) > -400:  # Random: -1,200.
        break
print(steps, score, "ray" in sys.modules)
"""


def test_a_users_own_loop_learns_from_spaces_alone_and_without_ray(tmp_path):
    steps, score, has_ray = python(OWN_LOOP, tmp_path).split()
    assert int(steps) <= 1_200 and float(score) > -400 and has_ray == "False"
