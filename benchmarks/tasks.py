"""The tasks, and the one way that every method is judged on them."""

import math
import os
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TransformAction, TransformObservation

Env = gym.Env[Any, Any]
Act = Callable[[Any, float], Any]
# BRO's returns at 50,000 simulator steps: means of the result files in the SimbaV2 repository.
BRO = {
    "acrobot-swingup": 42,
    "ball_in_cup-catch": 967,
    "cartpole-balance": 999,
    "cartpole-balance_sparse": 864,
    "cartpole-swingup": 867,
    "cartpole-swingup_sparse": 617,
    "cheetah-run": 373,
    "finger-spin": 937,
    "finger-turn_easy": 493,
    "finger-turn_hard": 352,
    "fish-swim": 122,
    "hopper-hop": 54,
    "hopper-stand": 254,
    "pendulum-swingup": 832,
    "quadruped-run": 561,
    "quadruped-walk": 533,
    "reacher-easy": 867,
    "reacher-hard": 713,
    "walker-run": 566,
    "walker-stand": 942,
    "walker-walk": 934,
}
EVALUATION_SEEDS = range(1000, 1010)


@dataclass(frozen=True)
class Task:
    """An env, the return that counts as solving it, and when to give up.

    Attributes:
        make: Builds the env.
        target: The return to reach.
        max_steps: The real steps that MB-MPO gets.
        peer_steps: The real steps that a peer gets.
        peer_interval: Steps between a peer's evaluations.
        judging_interval: And anyone's under `--to-end`.
        tuned_steps: The real steps that the tuned example gets, if more.
        judged_in: The task whose env judges a policy, if not this one's.
    """

    make: Callable[[], Env]
    target: float
    max_steps: int
    peer_steps: int = 0
    peer_interval: int = 200
    judging_interval: int = 5_000
    tuned_steps: int = 0
    judged_in: str | None = None


def observing(env_id: str, entries: list[int]) -> Env:
    """Hides all of the observation but `entries`."""
    env = gym.make(env_id)
    space: Any = env.observation_space
    visible = spaces.Box(space.low[entries], space.high[entries])
    return TransformObservation(env, lambda obs: obs[entries], visible)


class DelayedPendulum(gym.Wrapper[Any, Any, Any, Any]):
    """Pendulum-v1, whose actions take effect two steps late."""

    def __init__(self) -> None:
        super().__init__(gym.make("Pendulum-v1"))

    def reset(self, **options: Any) -> Any:
        """Empties the pipeline."""
        self._waiting = deque([np.zeros(1, dtype=np.float32)] * 2)
        return self.env.reset(**options)

    def step(self, action: Any) -> Any:
        """Applies the action of two steps ago."""
        self._waiting.append(action)
        return self.env.step(self._waiting.popleft())


class NoisySensors(gym.ObservationWrapper[Any, Any, Any]):
    """Adds Gaussian noise of the given standard deviations to each observation."""

    def __init__(self, env_id: str, spreads: tuple[float, ...]) -> None:
        super().__init__(gym.make(env_id))
        self.observation_space = spaces.Box(-np.inf, np.inf, (len(spreads),))
        self._stds = spreads

    def observation(self, observation: Any) -> Any:
        """Draws from the env's own generator, so that a seed repeats an episode."""
        return (observation + self.np_random.normal(0, self._stds)).astype(np.float32)


def control_suite(name: str, repeat: int = 2) -> Env:
    """A DeepMind Control task such as "cheetah-run", from states. Needs dm_control and shimmy."""
    os.environ.setdefault("MUJOCO_GL", "disable")
    return RepeatedAction(gym.make(f"shimmy:dm_control/{name}-v0"), repeat, 1_000)


class RepeatedAction(gym.Wrapper[Any, Any, Any, Any]):
    """Holds each action for `repeat` steps of an env whose episodes have `limit` steps."""

    def __init__(self, env: Env, repeat: int, limit: int) -> None:
        super().__init__(env)
        self._repeat, self._max_episode_steps = repeat, limit // repeat

    def step(self, action: Any) -> Any:
        """Returns the last observation and the sum of the rewards."""
        total = 0.0
        for _ in range(self._repeat):
            obs, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if terminated or truncated:
                break
        return obs, total, terminated, truncated, info


def raw_angle_pendulum(wrapped: bool) -> Env:
    """Pendulum-v1, seen as its angle and speed."""
    env: Any = gym.make("Pendulum-v1")

    def observe(obs: np.ndarray) -> np.ndarray:
        angle = np.arctan2(obs[1], obs[0]) if wrapped else env.unwrapped.state[0]
        return np.array([angle, obs[2]], dtype=np.float32)

    return TransformObservation(env, observe, spaces.Box(-np.inf, np.inf, (2,)))


class OddRewards(gym.RewardWrapper[Any, Any]):
    """Pendulum-v1 with `offset` added to each reward, and `freak` to its hundredth."""

    def __init__(self, offset: float = 0.0, freak: float = 0.0) -> None:
        super().__init__(gym.make("Pendulum-v1"))
        self._offset, self._freak, self._steps = offset, freak, 0

    def reward(self, reward: Any) -> float:
        """Counts over all episodes."""
        self._steps += 1
        return float(reward) + self._offset + self._freak * (self._steps == 100)


def messy_pendulum() -> Env:
    """Pendulum-v1 with a Dict observation, a constant, odd scales and a (1, 1) action in [0, 100]."""
    parts = {"angle": (2,), "goal": (1,), "speed": (1,)}
    space = spaces.Dict({k: spaces.Box(-np.inf, np.inf, s, np.float64) for k, s in parts.items()})

    def observe(obs: np.ndarray) -> dict[str, np.ndarray]:
        obs = obs.astype(np.float64)
        return {"angle": obs[:2] * 1e6, "goal": np.array([7.0]), "speed": obs[2:] * 1e-3}

    env: Env = TransformObservation(gym.make("Pendulum-v1"), observe, space)
    return TransformAction(env, lambda a: a[0] / 25 - 2, spaces.Box(0, 100, (1, 1)))


def padded(env_id: str) -> Env:
    """Adds two entries that follow from the others."""
    env = gym.make(env_id)
    space = spaces.Box(-np.inf, np.inf, (spaces.flatdim(env.observation_space) + 2,))
    return TransformObservation(
        env, lambda obs: np.append(obs, [obs[0] + obs[1], 2 * obs[-1]]), space
    )


def dc_motor() -> Env:
    """Current control, in episodes of 500 steps. Needs gym-electric-motor."""
    env_id = "gym_electric_motor:Cont-CC-PermExDc-v0"
    return gym.make(env_id, max_episode_steps=500, disable_env_checker=True, visualization=())


def _gym(env_id: str, *arguments: Any, **options: Any) -> Task:
    return Task(partial(gym.make, env_id), *arguments, **options)


TASKS = {
    "pendulum": _gym("Pendulum-v1", -200, 3_000, 60_000),
    "cartpole": _gym("CartPole-v1", 475, 6_000, 50_000, 256),
    "mountaincar": _gym("MountainCar-v0", -130, 15_000, 100_000, 2_048),
    "mountaincar-continuous": _gym("MountainCarContinuous-v0", 90, 10_000),
    "acrobot": _gym("Acrobot-v1", -100, 6_000),
    "frozenlake": _gym("FrozenLake-v1", 0.6, 4_000),
    "cliffwalking": Task(partial(gym.make, "CliffWalking-v1", max_episode_steps=200), -20, 4_000),
    "inverted-pendulum": _gym("InvertedPendulum-v5", 950, 5_000),
    "inverted-double-pendulum": _gym("InvertedDoublePendulum-v5", 9_000, 5_000),
    "swimmer": _gym("Swimmer-v5", 300, 30_000),
    "reacher": _gym("Reacher-v5", -6, 10_000, 10_000, 1_000, 1_000),
    "halfcheetah": _gym("HalfCheetah-v5", 6_000, 50_000, 50_000, 5_000),
    "hopper": _gym("Hopper-v5", 2_500, 30_000, 100_000, 5_000, tuned_steps=100_000),
    "walker2d": _gym("Walker2d-v5", 2_000, 50_000, 100_000, 5_000),
    "ant": Task(partial(gym.make, "Ant-v5", include_cfrc_ext_in_observation=False), 3_000, 50_000),
    "humanoid": _gym("Humanoid-v5", math.inf, 50_000),
    "padded-pendulum": Task(partial(padded, "Pendulum-v1"), -200, 3_000),
    "padded-cartpole": Task(partial(padded, "CartPole-v1"), 475, 6_000),
    "dc-motor": Task(dc_motor, -10, 5_000, judging_interval=1_000),
    "messy-pendulum": Task(messy_pendulum, -200, 3_000),
    "noisy-pendulum": Task(partial(NoisySensors, "Pendulum-v1", (0.1, 0.1, 0.8)), -300, 3_000),
    "bipedal-walker": _gym("BipedalWalker-v3", 250, 50_000),
    "lunarlander": _gym("LunarLander-v3", 200, 30_000),
    "lunarlander-continuous": _gym("LunarLanderContinuous-v3", 200, 30_000),
    **{
        name: Task(partial(control_suite, name), bro, 25_000, 25_000, 100)
        for name, bro in BRO.items()
    },
    # No setting was tuned on these. They have no target: each takes all of its steps.
    "parking": Task(partial(gym.make, "highway_env:parking-v0", 100), math.inf, 10_000),
    "point-maze": _gym("gymnasium_robotics:PointMaze_UMazeDense-v3", math.inf, 10_000),
    "raw-angle-pendulum": Task(partial(raw_angle_pendulum, wrapped=False), -200, 3_000),
    "wrapped-angle-pendulum": Task(partial(raw_angle_pendulum, wrapped=True), -200, 3_000),
    "offset-pendulum": Task(partial(OddRewards, offset=10_000), -200, 3_000, judged_in="pendulum"),
    "freak-pendulum": Task(partial(OddRewards, freak=-1e6), -200, 3_000, judged_in="pendulum"),
    "blind-pendulum": Task(partial(observing, "Pendulum-v1", [0, 1]), -250, 4_000),
    "blind-cartpole": Task(partial(observing, "CartPole-v1", [0, 2]), 475, 10_000),
    "delayed-pendulum": Task(DelayedPendulum, -300, 5_000),
}


def judge(env: Env, new_episode: Callable[[], Act]) -> float:
    """Returns the mean return over reset seeds 1000-1009.

    Args:
        env: An env that training does not use.
        new_episode: Returns a deterministic function from (observation, last reward) to an action.
    """
    total = 0.0
    for seed in EVALUATION_SEEDS:
        act, (obs, _), reward, ended = new_episode(), env.reset(seed=seed), 0.0, False
        while not ended:
            obs, gained, terminated, truncated, _ = env.step(act(obs, reward))
            reward, ended = float(gained), terminated or truncated
            total += reward
    return total / len(EVALUATION_SEEDS)
