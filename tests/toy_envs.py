"""Small envs, shared by the tests."""

import ctypes
import fcntl
import os
import signal
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Point(gym.Env):
    """A point on a line, paid for being near 0. It never ends by itself."""

    observation_space = spaces.Box(-5, 5, (1,))
    action_space = spaces.Box(-1, 1, (1,))
    _max_episode_steps = 10

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-2, 2, 1).astype(np.float32)
        return self.x, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.x = np.clip(self.x + 0.5 * action, -5, 5)
        return self.x, -abs(float(self.x[0])), False, False, {}


class Endless(Point):
    _max_episode_steps = None


class Faulty(Point):
    """Counts its steps in a file, across processes, and fails at the listed counts."""

    def __init__(self, log, fault=None, at=(), delay=0.0):
        self.log, self.fault, self.at, self.delay = log, fault, at, delay

    def step(self, action):
        with open(self.log, "ab", buffering=0) as file:
            file.write(b".")
            count = file.tell()
        time.sleep(self.delay)
        obs, reward, *rest = super().step(action)
        if self.at == "always" or count in self.at:
            if self.fault == "raise":
                raise ZeroDivisionError("the valve is stuck")
            if self.fault == "interrupt":
                raise KeyboardInterrupt
            if self.fault == "exit":
                sys.exit(0)
            if self.fault in ("SIGINT", "SIGTERM", "SIGKILL"):
                os.kill(os.getpid(), getattr(signal, self.fault))
            if self.fault == "die":
                os._exit(1)
            if self.fault == "hang":
                time.sleep(600)
            if self.fault == "hang natively":
                mutex, libc = ctypes.create_string_buffer(64), ctypes.PyDLL(None)
                libc.pthread_mutex_lock(mutex)
                libc.pthread_mutex_lock(mutex)
            obs = obs * np.nan if self.fault == "nan" else obs
            reward = np.inf if self.fault == "inf" else reward
        return obs, reward, *rest


class OneSeat(Point):
    """Allows one connection at a time, across processes."""

    def __init__(self, lock, gain=1):
        self.seat = open(lock, "a")
        fcntl.flock(self.seat, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def step(self, action):
        assert not self.seat.closed
        return super().step(action)

    def close(self):
        self.seat.close()


def steps_taken(log):
    return Path(log).stat().st_size if Path(log).exists() else 0


class AnySpaces(gym.Env):
    """Has the given spaces, and pays for a large sum of the action's numbers."""

    _max_episode_steps = 10

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.observation_space.sample(), total(action), False, False, {}


def total(value):
    if isinstance(value, dict | tuple):
        return sum(map(total, value.values() if isinstance(value, dict) else value))
    return float(np.sum(value))


class HiddenReward(Point):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.np_random.normal(), *rest


class WrappedCartPole(gym.Wrapper):
    """As a user wrote it in 2023: ignores `env`, has no `done`, and reads the inner env."""

    _max_episode_steps = 500

    def __init__(self, env, **kwargs):
        super().__init__(gym.make("CartPole-v1"))

    def reward(self, obs, action, obs_next):
        on_track = np.abs(obs_next[:, 0]) <= self.x_threshold
        return (on_track & (np.abs(obs_next[:, 2]) <= self.theta_threshold_radians)).astype(float)


BOX = spaces.Box(-1, 1, (2,))
SPACES = {
    "box": spaces.Box(np.float32([0, -3]), np.float32([100, -1])),
    "column": spaces.Box(0.1, 0.7, (2, 1), np.float64),
    "scalar": spaces.Box(-2, 2, ()),
    "integers": spaces.Box(-3, 4, (2,), np.int32),
    "discrete": spaces.Discrete(3, start=-5),
    "multi-discrete": spaces.MultiDiscrete([[2, 4]], start=[[1, -1]]),
    "multi-binary": spaces.MultiBinary(3),
    "dict": spaces.Dict([("z", spaces.Discrete(2)), ("a", BOX)]),
    "tuple": spaces.Tuple([spaces.Discrete(4), spaces.Dict(x=BOX), spaces.MultiBinary([1, 2])]),
}


class Gusty(Point):
    """Right of 0, a gust of standard deviation 0.3 adds to each step."""

    def step(self, action):
        self.x = self.x + np.float32(0.3 * self.np_random.normal() * (self.x[0] > 0))
        return super().step(action)


class NoisyPoint(Point):
    """Its sensor adds noise of standard deviation 0.3."""

    _max_episode_steps = 40

    def step(self, action):
        obs, *rest = super().step(action)
        return obs + np.float32(0.3 * self.np_random.normal()), *rest


class Follower(gym.Env):
    """A level that should follow a target, which jumps now and then."""

    observation_space = spaces.Box(-9, 9, (2,))
    action_space = spaces.Box(-1, 1, (1,))
    _max_episode_steps, leak = 40, 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.state, {}

    def step(self, action):
        (level, target), rng = self.state, self.np_random
        level = level + 0.3 * action[0] - self.leak
        self.state = np.float32([level, rng.uniform(-1, 1) if rng.random() < 0.1 else target])
        return self.state, -abs(level - target), False, False, {}

    @staticmethod
    def cost(obs, action, next_obs):
        return -np.abs(next_obs[:, 0] - obs[:, 1])


def sluggish(obs):
    return 0.3 * (obs[1:] - obs[:1])


class Lag(gym.Env):
    """A level that leaks away, and a pump whose effect comes `delay` steps late. The target holds."""

    observation_space = spaces.Box(-9, 9, (2,))
    action_space = spaces.Box(-1, 1, (1,))
    _max_episode_steps = 40

    def __init__(self, gain=1.0, load=0.0, delay=0):
        self.gain, self.load, self.delay = gain, load, delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.target = self.np_random.uniform(-1, 1, 2)
        self.queue = [0.0] * self.delay
        return np.float32([self.level, self.target]), {}

    def step(self, action):
        self.queue.append(action[0])
        self.level = 0.8 * self.level + 0.4 * self.gain * self.queue.pop(0) - self.load
        obs = np.float32([self.level, self.target])
        return obs, -abs(self.level - self.target), False, False, {}


def errors_of(policy, env, steps=40, seed=0):
    """Returns how far a `Lag` is from its target after each step."""
    policy.reset()
    obs, errors = env.reset(seed=seed)[0], []
    for _ in range(steps):
        obs = env.step(policy(obs))[0]
        errors.append(abs(obs[0] - obs[1]))
    return np.array(errors)
