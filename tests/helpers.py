"""Small settings, and a `Trainer` whose insides a test may look at."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from rllib_mbmpo import Trainer
from rllib_mbmpo.config.options import merged, parse
from rllib_mbmpo.config.sources import sources_of
from rllib_mbmpo.env.simulator import Simulator
from rllib_mbmpo.errors import warn
from rllib_mbmpo.learning import imagine_here
from rllib_mbmpo.storage.checkpoint import Checkpoint
from tests.toy_envs import Point

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "stored"
SMALL_META = {"num_maml_steps": 2, "rollout_length": 5, "rollouts_per_task": 8}
SMALL_DYNAMICS = {"ensemble_size": 3, "fcnet_hiddens": (16,), "train_steps": 30}
SMALL_CONFIG = {
    **SMALL_META,
    "dynamics_model": SMALL_DYNAMICS,
    "model": {"fcnet_hiddens": [16]},
    "train_batch_size": 30,
    "seed": 0,
}


def small(network=None, dynamics=None, **other):
    return merged(SMALL_CONFIG, {"model": network or {}, "dynamics_model": dynamics or {}, **other})


def small_config(env=Point, **settings):
    from rllib_mbmpo import MBMPOConfig

    return MBMPOConfig().environment(env).update_from_dict(SMALL_CONFIG).update_from_dict(settings)


def simulator_of(env, env_config=None, **options):
    return Simulator(parse({"env": env, "env_config": env_config or {}, **options}).environment)


class Run(Trainer):
    """A `Trainer` with small settings by default."""

    def __init__(self, env=Point, settings=SMALL_CONFIG, env_config=None, **more):
        super().__init__(env, **{"seed": 0, **settings, "env_config": env_config, **more})

    held = property(lambda self: self._run.held)
    ledger = property(lambda self: self.held.ledger)
    buffer = property(lambda self: self.held.buffer())
    settings = property(lambda self: self.held.values())
    state = property(lambda self: self.held.state)
    window = property(lambda self: self.state.window)
    agent = property(lambda self: self.state.agent)
    dynamics = property(lambda self: self.state.dynamics)
    ensemble = property(lambda self: self.dynamics.ensemble)
    findings = property(lambda self: self.dynamics.findings)
    simulator = property(lambda self: self._run.runners.simulator)
    # Of the round that `fit` has begun.
    model = property(lambda self: self.round._model)
    steps = property(lambda self: self.round._steps)
    report = property(lambda self: self.round._metrics.identified.fit)

    def collect(self):
        list(self._run.collect())

    def fit(self):
        """Collects and fits, and puts the state of that unfinished round in place."""
        self.collect()
        self.round = self._run.fit_ensemble()
        self.held.state = self.round._state
        return self

    def imagined(self):
        """Samples a meta-step."""
        return imagine_here(self.steps.job(), self.model)

    def trained(self, iterations=1):
        for _ in range(iterations):
            self.train()
        return self

    def saved(self, folder):
        return Path(self.save(folder))

    def change_meta(self, **values):
        settings = self.held.settings
        self.held.settings = replace(settings, meta=replace(settings.meta, **values))


JUDGED = {"evaluation_interval": 1, "evaluation_config": {"seed": 1000}}


def steps_to(trainer, target, limit):
    """Trains with `JUDGED` until the target is reached. Returns the real steps used, or infinity."""
    steps = 0
    while steps < limit:
        result = trainer.train()
        steps = result["num_env_steps_sampled_lifetime"]
        if result["evaluation"]["episode_reward_mean"] >= target:
            return steps
    return np.inf


def read_log(source, obs, action, horizon=None, reward=None):
    """Returns the steps of one table, and warns as training would."""
    from rllib_mbmpo.logs import read_logs
    from rllib_mbmpo.logs.table import Expected

    (reading,) = read_logs(sources_of(source), Expected(obs, action, horizon, reward))
    for message in reading.warnings:
        warn(message)
    return reading.steps


def arrays_of(trainer):
    return Checkpoint.of(trainer._run).arrays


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
