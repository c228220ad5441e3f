import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from rllib_mbmpo import Trainer
from rllib_mbmpo.errors import InputError
from tests.helpers import Run, arrays_of, small
from tests.toy_envs import Lag

SPACES = {"observation_space": Lag.observation_space, "action_space": Lag.action_space}


def go_on(run, env, obs, steps, explore=True):
    actions = []
    for _ in range(steps):
        actions.append(run.act(obs, explore))
        obs, reward, *_ = env.step(actions[-1])
        run.observe(obs, reward)
    return obs, np.ravel(actions)


def test_the_plant_runs_on_and_the_new_policy_takes_over_without_a_bump(tmp_path):
    env = Lag()
    with Run(None, SPACES, track={0: "obs[1]"}) as run:
        obs, _ = go_on(run, env, env.reset(seed=0)[0], 200)
        future = run.learn(wait=False)
        obs, before = go_on(run, env, obs, 30, explore=False)
        assert not future.done() and run.learn(wait=False) is future
        assert future.result()["training_iteration"] == 1
        obs, after = go_on(run, env, obs, 40, explore=False)
        assert abs(after[0] - before[-1]) <= 0.41 and abs(obs[0] - obs[1]) < 0.15
        assert len(arrays_of(Trainer.load(run.save(tmp_path)))["data/obs"]) == 270


def test_it_learns_what_waiting_would():
    env, weights = Lag(), []
    for wait in (True, False):
        with Run(None, small(**SPACES)) as run:
            go_on(run, env, env.reset(seed=0)[0], 50)
            run.learn() if wait else run.learn(wait=False).result()
            weights.append(run.agent.policy.weights.detach())
    np.testing.assert_allclose(*weights, atol=1e-5)


def test_a_function_that_cannot_be_sent_is_named():
    env, lock = Lag(), threading.Lock()
    with Run(None, small(**SPACES), reward_fn=lambda o, a, n: lock.locked() - n[:, 0]) as run:
        go_on(run, env, env.reset(seed=0)[0], 20)
        with pytest.raises(InputError, match="cannot be copied"):
            run.learn(wait=False)


def test_a_process_that_has_died_is_replaced():
    env, others = Lag(), set(psutil.Process().children())
    with Run(None, small(**SPACES)) as run:
        go_on(run, env, env.reset(seed=0)[0], 20)
        run.learn(wait=False).result()
        own = set(psutil.Process().children()) - others
        (worker := max(own, key=lambda child: child.memory_info().rss)).kill()
        psutil.wait_procs([worker], 2)
        time.sleep(0.5)  # For the pool's thread to notice.
        assert run.learn(wait=False).result()["training_iteration"] == 2


def test_threads_that_start_learning_at_once_share_one_round():
    env = Lag()
    with Run(None, small(**SPACES)) as run, ThreadPoolExecutor(3) as threads:
        go_on(run, env, env.reset(seed=0)[0], 20)
        futures = {*threads.map(lambda _: run.learn(wait=False), range(3))}
        assert [future.result()["training_iteration"] for future in futures] == [1]


ORPHANING = """
import os, psutil
from tests.helpers import Run
run = Run(journal=False).trained()
run.learn(wait=False)
print(*(child.pid for child in psutil.Process().children()), flush=True)
os.kill(os.getpid(), 9)
"""


def test_no_process_outlives_a_killed_parent():
    # The output ends only once every process that has inherited the pipe has ended.
    done = subprocess.run([sys.executable, "-c", ORPHANING], capture_output=True, timeout=120)
    assert done.returncode == -9 and done.stdout.split()
