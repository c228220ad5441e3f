"""Small settings, and the training loop without Ray."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from rllib_mbmpo.agent import Agent
from rllib_mbmpo.checkpoint import State
from rllib_mbmpo.collection import Collector
from rllib_mbmpo.env.episodes import run_episode
from rllib_mbmpo.env.making import find_creator
from rllib_mbmpo.env.simulator import Simulator
from rllib_mbmpo.imagination import imagine_and_adapt
from rllib_mbmpo.settings import DynamicsSettings, MetaSettings, NetworkSettings, Settings
from tests.toy_envs import Point

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
SMALL_META = {"num_maml_steps": 2, "rollout_length": 5, "rollouts_per_task": 8}
SMALL_DYNAMICS = {"ensemble_size": 3, "fcnet_hiddens": (16,), "train_steps": 30}
SMALL_CONFIG = {
    **SMALL_META,
    "dynamics_model": SMALL_DYNAMICS,
    "model": {"fcnet_hiddens": [16]},
    "train_batch_size": 30,
    "seed": 0,
}


def small(network=None, dynamics=None, meta=None, **other):
    return Settings(
        dynamics=DynamicsSettings(**SMALL_DYNAMICS | (dynamics or {})),
        network=NetworkSettings(**{"fcnet_hiddens": (16,)} | (network or {})),
        meta=MetaSettings(**SMALL_META | (meta or {})),
        **{"train_batch_size": 30} | other,
    )


def small_config(env=Point, **settings):
    from rllib_mbmpo import MBMPOConfig

    return MBMPOConfig().environment(env).update_from_dict(SMALL_CONFIG).update_from_dict(settings)


def simulator_of(env, env_config=None, **options):
    return Simulator(find_creator(env), env_config or {}, **options)


class Run:
    """MB-MPO in this process."""

    def __init__(self, env=Point, settings=None, env_config=None, **options):
        self.simulator = simulator = simulator_of(env, env_config, **options)
        self.agent = Agent(simulator.obs.columns, simulator.action.columns, settings or small())
        self.collector = Collector(self.agent, self, simulator.horizon)

    def available(self):
        return 1

    def run_episodes(self, jobs):
        return [run_episode(self.simulator, job) for job in jobs]

    def fit(self):
        self.collector.collect()
        self.world, self.report = self.agent.fit_models(self.simulator.rules)
        return self

    def imagine(self):
        job = self.agent.imagination_job(self.simulator.horizon)
        return imagine_and_adapt(job, self.world, self.simulator.rules)

    def train(self, iterations=1):
        for _ in range(iterations):
            self.fit()
            for step in range(self.agent.settings.meta.num_maml_steps):
                self.agent.meta_update(self.imagine(), step)
        return self

    def score(self, episodes=10):
        return np.mean([gain for gain, _ in self.collector.evaluate(episodes, 1000, False)])

    def steps_to(self, target, limit):
        """Trains until the target is reached, and returns the real steps used; else infinity."""
        while len(self.agent.buffer) < limit:
            if self.train().score() >= target:
                return len(self.agent.buffer)
        return np.inf

    def save(self, folder, iteration=1):
        run = {"iteration": iteration, "history": [], "env": "toy"}
        Path(folder).mkdir(parents=True, exist_ok=True)
        State.of(self.agent, self.simulator.obs, self.simulator.action, run).write(Path(folder))
        return folder

    def change_meta(self, **values):
        settings = self.agent.settings
        self.agent.settings = replace(settings, meta=replace(settings.meta, **values))


def python(code, *arguments, **options):
    """Runs code in a new process, and returns what it printed."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def rllib_command(*arguments):
    return [sys.executable, "-m", "rllib_mbmpo", *map(str, arguments)]


def rllib(*arguments, **options):
    """Runs the command in a new process, with a Ray of its own."""
    done = subprocess.run(
        rllib_command(*arguments),
        capture_output=True,
        text=True,
        timeout=500,
        env=os.environ | {"RAY_ADDRESS": "local"},
        **options,
    )
    # The first Ray in a new home folder says that it has made a token there.
    done.stderr = re.sub(r".*Generated new authentication token.*\n", "", done.stderr)
    return done


def assert_same_arrays(first, second):
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_array_equal(first[name], second[name], err_msg=name)
