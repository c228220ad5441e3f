"""MB-MPO without Ray."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self

import gymnasium as gym
import torch

from rllib_mbmpo.core import options
from rllib_mbmpo.core.settings import EnvSettings, Settings
from rllib_mbmpo.core.spaces import FlatSpace
from rllib_mbmpo.data.logs import anchored, read_log
from rllib_mbmpo.env.runner import EpisodeRunner
from rllib_mbmpo.env.simulator import Simulator
from rllib_mbmpo.errors import warn
from rllib_mbmpo.storage.checkpoint import Checkpoint, PathLike
from rllib_mbmpo.storage.locations import checkpoint_at, folder_for, is_remote
from rllib_mbmpo.training.absent import Absent
from rllib_mbmpo.training.agent import Agent
from rllib_mbmpo.training.loop import Loop
from rllib_mbmpo.training.results import nested
from rllib_mbmpo.training.runners import LocalRunners

ENV_KEYS = ("env", "env_config")
FUNCTION_KEYS = ("reward_fn", "termination_fn")


class Trainer:
    """Learns a policy from few real steps, which either it or the caller takes.

    Example:
        >>> trainer = Trainer(env="Pendulum-v1", seed=0)
        >>> result = trainer.train()
    """

    _loop: Loop

    def __init__(self, env: Any = None, **settings: Any) -> None:
        """Builds the env and the networks.

        Args:
            env: A Gymnasium id, a dotted path, a class, a function or an env. Without one, give
                `observation_space` and `action_space`.
            **settings: Any key of docs/config.md.
        """
        wanted, _ = _read({"env": env, **settings})
        options.check_data_source(wanted)
        runners = _runners(wanted.environment, wanted)
        simulator = runners.simulator
        try:
            self._loop = _new_loop(simulator.obs, simulator.action, wanted, runners)
            self._add_log(wanted.initial_data)
        except BaseException:
            runners.close()
            raise

    @classmethod
    def load(cls, folder: PathLike, env: Any = None, **changes: Any) -> Self:
        """Continues a run that a `Trainer` or an `MBMPO` saved. Reads no pickle.

        Args:
            folder: A checkpoint, or a run's folder, whose newest checkpoint is taken.
            env: The env to go on with. Needed to train unless the run named its env in text.
            **changes: Settings to change, and any function that the run was trained with.
        """
        with checkpoint_at(folder) as local:
            checkpoint = Checkpoint.read(local)
        stored, changes = checkpoint.options, changes | ({} if env is None else {"env": env})
        if isinstance(env, gym.Env):
            stored.pop("env_config", None)
        wanted, given = _read(changes, stored)
        absent = _absent(checkpoint, given, is_instance=isinstance(env, gym.Env))
        obs, action = checkpoint.spaces()
        environment = wanted.environment
        if "env_config" in absent.code:
            absent.check(ENV_KEYS * (env is not None))
            environment = replace(environment, env=None)
        if environment.env is None:
            spaces: dict[str, Any] = {"observation_space": obs.space, "action_space": action.space}
            environment = replace(
                environment, **{k: v for k, v in spaces.items() if k not in given}
            )
        # An env that only the checkpoint names is built when it is first needed.
        runners = _runners(environment, wanted, checkpoint)
        try:
            if {"env", "observation_space", "action_space"} & set(given):
                obs, action = runners.simulator.obs, runners.simulator.action
            trainer = cls._around(_new_loop(obs, action, wanted, runners))
            checkpoint.restore(trainer._loop, wanted, given)
            trainer._loop.absent = absent
            if wanted.initial_data != stored.get("initial_data"):
                trainer._add_log(wanted.initial_data)
        except BaseException:
            runners.close()
            raise
        return trainer

    @classmethod
    def _around(cls, loop: Loop) -> Self:
        trainer = cls.__new__(cls)
        trainer._loop = loop
        return trainer

    def _add_log(self, source: str | None) -> None:
        if source is not None:
            agent = self._loop.agent
            agent.add_logged(read_log(source, agent.obs, agent.action))

    def train(self) -> dict[str, Any]:
        """Collects real episodes, learns from all data, and returns the result of docs/metrics.md."""
        loop = self._loop
        loop.absent.check(options.FLAT)

        def training_step() -> None:
            loop.collect()
            loop.learn()

        return self._iterate(training_step)

    def act(self, obs: Any, explore: bool = True) -> Any:
        """Returns the action to apply, within the action space. Report its outcome with `observe`.

        A new episode begins after the last one's end, or if `obs` is not what `observe` last got.

        Args:
            obs: One observation, in the space's structure and units.
            explore: Whether to act as training does. If not, the meta-policy acts without noise.
        """
        return self._loop.own.act(obs, explore)

    def observe(
        self,
        next_obs: Any,
        reward: float,
        terminated: bool = False,
        truncated: bool = False,
        applied_action: Any = None,
    ) -> None:
        """Stores what came of the last `act`.

        Args:
            next_obs: The observation after the step.
            reward: The step's reward.
            terminated: Whether the episode has ended, and nothing follows.
            truncated: Whether it was cut off, say by a time limit.
            applied_action: What the plant really got, if not what `act` returned.
        """
        self._loop.own.observe(next_obs, reward, terminated, truncated, applied_action)

    def learn(self) -> dict[str, Any]:
        """Like `train`, on the steps stored so far. An open episode stays open."""
        loop = self._loop
        loop.absent.check([*FUNCTION_KEYS, *ENV_KEYS * loop.absent.uses_env_methods])
        return self._iterate(loop.learn)

    def _iterate(self, training_step: Callable[[], None]) -> dict[str, Any]:
        return nested(self._loop.iterate(training_step, self.evaluate))

    def evaluate(self) -> dict[str, Any]:
        """Runs the deterministic meta-policy in the env. The steps count against the cap."""
        self._loop.absent.check([*ENV_KEYS, "evaluation_config"])
        return self._loop.evaluate()

    def save(self, folder: PathLike) -> str:
        """Writes a checkpoint into `folder`, a path or a URI, and returns where it is."""
        with folder_for(folder) as local:
            Checkpoint.of(self._loop).write(local)
        return os.fspath(folder if is_remote(folder) else local)

    def close(self) -> None:
        """Closes the envs that the trainer built. An instance that it was given stays open."""
        self._loop.runners.close()
        self._loop.evaluation_runners.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _read(
    keywords: Mapping[str, Any], stored: Mapping[str, Any] | None = None
) -> tuple[Settings, list[str]]:
    """Returns the settings, and the labels of those that `keywords` set."""
    given, reasons = options.read_keywords(keywords)
    if isinstance(given.get("initial_data"), str | os.PathLike):
        given["initial_data"] = anchored(given["initial_data"])
    settings = options.parse(options.merged(stored or {}, given))
    options.warn_without_effect(reasons | ({} if stored else options.overruled(settings)))
    return settings, options.labels(given)


def _absent(checkpoint: Checkpoint, given: Collection[str], is_instance: bool) -> Absent:
    supplied = {*given, *ENV_KEYS * is_instance}
    code = {key: name for key, name in checkpoint.code.items() if key not in supplied}
    unknown = [key for key in checkpoint.description["unknown"] if key not in supplied]
    if unknown and "env" not in code:
        warn(
            f"This checkpoint has format 1, which does not say whether the run had {', '.join(unknown)}"
            ". Pass any that it had to Trainer.load, or use MBMPO.from_checkpoint."
        )
        unknown = []
    description = checkpoint.description
    return Absent(code, unknown, description["env_name"], description["uses_env_methods"])


def _runners(
    environment: EnvSettings, settings: Settings, checkpoint: Checkpoint | None = None
) -> LocalRunners:
    def make() -> Simulator:
        simulator = Simulator(environment)
        if checkpoint is not None:
            try:
                checkpoint.check_spaces(simulator.obs, simulator.action)
            except BaseException:
                simulator.close()
                raise
        for note in simulator.notes:
            warn(note)
        return simulator

    return LocalRunners(EpisodeRunner(make, settings))


def _new_loop(obs: FlatSpace, action: FlatSpace, settings: Settings, runners: LocalRunners) -> Loop:
    agent = Agent(obs, action, settings).to(_device(settings))
    if not settings.evaluates_elsewhere:
        return Loop(agent, runners)
    env = replace(settings.evaluation_env, observation_space=obs.space, action_space=action.space)
    make = partial(Simulator, env)
    return Loop(agent, runners, LocalRunners(EpisodeRunner(make, settings)))


def _device(settings: Settings) -> torch.device:
    if settings.num_gpus and not torch.cuda.is_available():
        warn(f"num_gpus={settings.num_gpus:g}, but torch finds no GPU, so this runs on the CPU.")
    return torch.device("cuda" if settings.num_gpus and torch.cuda.is_available() else "cpu")
