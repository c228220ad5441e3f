"""MB-MPO without Ray."""

import os
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, Literal, Self, overload

import gymnasium as gym
import torch

from rllib_mbmpo.background import Background
from rllib_mbmpo.config import options
from rllib_mbmpo.config.absent import Absent
from rllib_mbmpo.config.choosing import for_new_run
from rllib_mbmpo.config.locations import PathLike, is_remote, location_of
from rllib_mbmpo.config.settings import EnvSettings, Settings
from rllib_mbmpo.config.sources import absolute, anchored
from rllib_mbmpo.data.entries import without_restated
from rllib_mbmpo.data.spaces import FlatSpace
from rllib_mbmpo.diagnostics.results import nested
from rllib_mbmpo.env.runners import EpisodeRunner
from rllib_mbmpo.env.simulator import Simulator
from rllib_mbmpo.errors import warn
from rllib_mbmpo.holdings import Holdings
from rllib_mbmpo.persistence import Persistence, journal_setting
from rllib_mbmpo.run import Run
from rllib_mbmpo.storage.checkpoint import Checkpoint
from rllib_mbmpo.storage.journal_folders import announce_left_behind
from rllib_mbmpo.storage.resuming import (
    STORED,
    journal_to_go_on_in,
    resumption,
    state_to_load,
    warn_of_resumption,
)
from rllib_mbmpo.storage.run_folders import find_checkpoint
from rllib_mbmpo.storage.stored_settings import FUNCTIONS, NETWORK_CODE

ENV_KEYS = ("env", "env_config", "units")


class Trainer:
    """Learns a policy from few real steps, which either it or the caller takes.

    Examples:
        >>> trainer = Trainer(env="Pendulum-v1", seed=0)
        >>> result = trainer.train()
    """

    def __init__(self, env: Any = None, **settings: Any) -> None:
        """Builds the env and the networks.

        Args:
            env: A Gymnasium id, a dotted path, a class, a function or an env. Without one, give
                `observation_space` and `action_space`.
            **settings: Any key of the config reference, docs/config.md.

        Raises:
            InputError: A setting is unknown or out of range, or the env's spaces are not supported.
        """
        wanted, given = _read({"env": env, **settings})
        options.check_data_source(wanted)
        journal = journal_setting(wanted)
        resumed = resumption(journal) if journal else None
        seeded = for_new_run(wanted, given)
        if resumed:
            seeded = replace(seeded, seed=resumed.checkpoint.settings.seed)
        runners = _runners(wanted.environment, seeded)
        try:
            simulator = runners.simulator
            held = Holdings.new(simulator.obs, simulator.action, seeded)
            self._take(Persistence(_new_run(held, runners), journal, wanted, given))
            self._persistence.start(resumed)
            if resumed:
                warn_of_resumption(resumed)
            with self._run.evaluating():  # An evaluation env that cannot work is refused now.
                pass
        except BaseException:
            runners.close()
            raise
        announce_left_behind(journal or None)

    @classmethod
    def load(cls, folder: PathLike, env: Any = None, **changes: Any) -> Self:
        """Continues a run that a `Trainer` or an `MBMPO` saved. Reads no pickle.

        Args:
            folder: A checkpoint, or a run's folder. A run's folder or its last checkpoint also
                brings back the journalled steps. Nothing is written until the next real step.
            env: The env to go on with. Needed to train unless the run named its env in text.
            **changes: Settings to change, and any function that the run was trained with.

        Raises:
            InputError: The checkpoint is damaged or too new, or does not fit `env` or `changes`.
        """
        checkpoint, resumed = state_to_load(folder, changes.get("journal", STORED))
        stored, changes = checkpoint.options, changes | ({} if env is None else {"env": env})
        stored["journal"] = journal_to_go_on_in(checkpoint, resumed)
        if isinstance(env, gym.Env):
            stored.pop("env_config", None)
        named = {} if env is None else _drop_named_envs(stored, changes)
        obs, action = checkpoint.spaces()
        if names := options.parse({"obs_names": changes.get("obs_names")}).environment.obs_names:
            obs = FlatSpace(obs.space, obs.role, names)
        wanted, given = _read(changes, without_restated(stored, changes, obs))
        absent = _absent(checkpoint, given, isinstance(env, gym.Env), named)
        absent.check(NETWORK_CODE)
        environment = wanted.environment
        if "env_config" in absent.code:
            absent.check(["env_config"] * (env is not None))
            environment = replace(environment, env=None)
        if environment.env is None:
            spaces: dict[str, Any] = {"observation_space": obs.space, "action_space": action.space}
            environment = replace(
                environment, **{k: v for k, v in spaces.items() if k not in given}
            )
        # An env that only the checkpoint names is built when it is first needed.
        runners = _runners(environment, replace(wanted, seed=stored["seed"]), checkpoint)
        try:
            if {"env", "observation_space", "action_space"} & set(given):
                obs, action = runners.simulator.obs, runners.simulator.action
            run = _new_run(Holdings.new(obs, action, wanted, checkpoint.shapes), runners)
            run.absent = absent
            persistence = Persistence(run, journal_setting(wanted), wanted, given)
            source = None if resumed or is_remote(folder) else find_checkpoint(location_of(folder))
            persistence.restore(checkpoint, resumed, source)
            # A log may have grown, under the same name.
            if "initial_data" in given and not checkpoint.lacks_log(wanted):
                persistence.add_data(wanted.initial_data)
        except BaseException:
            runners.close()
            raise
        announce_left_behind(resumed.segment.folder.parent if resumed else None)
        return cls.around(persistence)

    @classmethod
    def around(cls, persistence: Persistence) -> Self:
        """Returns the trainer of a run that has been built already, as `MBMPO` builds its own."""
        trainer = cls.__new__(cls)
        trainer._take(persistence)
        return trainer

    def _take(self, persistence: Persistence) -> None:
        self._persistence, self._run = persistence, persistence.run
        self._background = Background(self._run)

    def add_data(
        self, source: Any, obs: Any = None, action: Any = None, time: Any = None, **more: Any
    ) -> int:
        """Adds the steps of a log that the run lacks, and returns how many. An error adds none.

        The next `train()` learns from them in place of new real steps.

        Args:
            source: A file, a folder, a URI, a DataFrame, a dict as for `initial_data`, or a list.
            obs: The names of the columns that hold the observation, in the space's order.
            action: The names of the columns that hold the action.
            time: The name of the time column.
            **more: The other options of docs/logged-data.md, such as a fleet's `unit`.

        Raises:
            InputError: The log cannot be read, is ambiguous, or does not fit the spaces.
        """
        given = {"path": source, "obs": obs, "action": action, "time": time, **more}
        return self._persistence.add_data(given)

    def train(self) -> dict[str, Any]:
        """Runs one iteration: collects real episodes, fits the ensemble, and updates the policy.

        Returns:
            A nested dict with the keys of docs/metrics.md.

        Raises:
            InputError: There is no env, or a loaded run lacks one of its functions.
            TrainingError: The env keeps failing, or learning diverges. The real steps are kept.
        """
        self._run.absent.check(options.FLAT)
        return self._iterate(self._training_step)

    def _training_step(self) -> None:
        for share in self._run.collect():
            self._run.learn(share)

    def act(self, obs: Any, explore: bool = True, unit: str | None = None) -> Any:
        """Returns the action to apply, within the action space. Report its outcome with `observe`.

        The episode goes on until `observe` gets `terminated` or `truncated`, whatever `obs` is.

        Args:
            obs: One observation, in the space's structure and units.
            explore: Whether to act as training does. If not, the meta-policy acts without noise.
            unit: In a fleet, whose observation it is. A new name joins the fleet.

        Raises:
            InputError: `obs` has a wrong shape or a dead reading, or `max_real_steps` is used up.
        """
        self._run.absent.check(["baseline"] * explore)
        with self._run.exclusive():
            return self._run.own.act(obs, explore, self._run.held.settings.unit(unit))

    def observe(
        self,
        next_obs: Any,
        reward: float | None = None,
        terminated: bool = False,
        truncated: bool = False,
        applied_action: Any = None,
        unit: str | None = None,
    ) -> None:
        """Stores the outcome of the action that `act` last returned.

        Args:
            next_obs: The observation after the step.
            reward: The step's reward. With `track` it may be left out.
            terminated: Whether the episode has ended, and nothing follows.
            truncated: Whether it was cut off, say by a time limit.
            applied_action: The action that the plant really got, if it differs from the one that
                `act` returned. An entry that is NaN keeps the returned value.
            unit: In a fleet, whose step it is.

        Raises:
            InputError: No `act` came before, or a value cannot be used. Nothing is stored then.
        """
        with self._run.exclusive():
            outcome = (next_obs, reward, terminated, truncated, applied_action)
            self._run.own.observe(*outcome, self._run.held.settings.unit(unit))

    @overload
    def learn(self, wait: Literal[True] = True) -> dict[str, Any]: ...

    @overload
    def learn(self, wait: Literal[False]) -> Future[dict[str, Any]]: ...

    def learn(self, wait: bool = True) -> dict[str, Any] | Future[dict[str, Any]]:
        """Fits the ensemble and updates the policy on the stored steps. Takes no real step.

        Args:
            wait: If False, another process learns while `act` and `observe` go on, and the new policy
                takes over when it is ready. A `Future` of the result is returned at once.

        Returns:
            A result like that of `train`.

        Raises:
            InputError: There are no stored steps yet.
            TrainingError: Learning diverges. The former policy stays.
        """
        run = self._run
        run.absent.check([*FUNCTIONS, *ENV_KEYS * run.absent.uses_env_methods])
        return self._iterate(run.learn) if wait else self._background.start()

    def _iterate(self, training_step: Callable[[], None]) -> dict[str, Any]:
        self._background.wait()
        with self._persistence.rescuing():
            return nested(self._run.iterate(training_step, self._evaluate))

    def evaluate(self) -> dict[str, Any]:
        """Runs the policy without noise in the env. The steps count against `max_real_steps`.

        Returns:
            The episodes' statistics, such as `["env_runners"]["episode_return_mean"]`.
        """
        with self._persistence.rescuing():
            return self._evaluate()

    def _evaluate(self) -> dict[str, Any]:
        self._run.absent.check([*ENV_KEYS, "evaluation_config"])
        return self._run.evaluate()

    def save(self, folder: PathLike) -> str:
        """Writes a checkpoint into `folder`, a path or a URI, and returns where it is.

        If `folder` holds a checkpoint of another run, that is first copied to `NAME.former-TIME`.
        """
        return self._persistence.save(folder)

    def close(self) -> None:
        """Closes the envs that the trainer built. A given env stays open.

        Steps that no checkpoint holds stay in the journal.
        """
        try:
            self._background.close()
            self._run.runners.close()
            self._run.evaluation_runners.close()
        finally:
            self._persistence.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _read(
    keywords: Mapping[str, Any], stored: Mapping[str, Any] | None = None
) -> tuple[Settings, list[str]]:
    """Returns the settings, and the names of the ones that `keywords` give."""
    given, reasons = options.read_keywords(keywords)
    if "initial_data" in given:
        given["initial_data"] = anchored(given["initial_data"])
    if isinstance(given.get("journal"), str | os.PathLike):
        given["journal"] = absolute(given["journal"])
    settings = options.parse(options.merged(stored or {}, given))
    options.warn_without_effect(reasons | ({} if stored else options.overruled(settings)))
    return settings, options.labels(given)


def _drop_named_envs(stored: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, str]:
    """Removes the stored settings that name another env, since building that env runs its code.

    Returns:
        The name of each such env, by the setting that must be given again.
    """
    named = {}
    for key in ("env_config", "evaluation_config"):
        value = stored.get(key) or {}
        names = [value.get("env"), (value.get("env_config") or {}).get("env")]
        if found := [name for name in names if isinstance(name, str) and name != changes["env"]]:
            named[key] = found[0]
            del stored[key]
    return named


def _absent(
    checkpoint: Checkpoint, given: Collection[str], is_instance: bool, named: Mapping[str, str]
) -> Absent:
    supplied = {*given, *ENV_KEYS * is_instance}
    code = {key: name for key, name in {**checkpoint.code, **named}.items() if key not in supplied}
    unknown = [key for key in checkpoint.description["unknown"] if key not in supplied]
    if unknown and "env" not in code:
        warn(
            f"This checkpoint has format 1, which does not say whether the run had {', '.join(unknown)}"
            ". Pass any that it had to Trainer.load, or use MBMPO.from_checkpoint."
        )
        unknown = []
    description = checkpoint.description
    env = None if "env" in supplied else checkpoint.options.get("env")
    is_ours = str(env).startswith("rllib_mbmpo.env.mbmpo_env.")
    return Absent(
        code,
        unknown,
        description["env_name"],
        description["uses_env_methods"],
        None if "env" in supplied else description["horizon"],
        None if env in gym.registry or is_ours else env,
    )


def _runners(
    environment: EnvSettings, settings: Settings, checkpoint: Checkpoint | None = None
) -> EpisodeRunner:
    def make(unit_config: Mapping[str, Any]) -> Simulator:
        simulator = Simulator(environment, seed=settings.seed, unit_config=unit_config)
        if checkpoint is not None:
            try:
                checkpoint.check_spaces(simulator.obs, simulator.action)
            except BaseException:
                simulator.close()
                raise
        for note in simulator.notes:
            warn(note)
        return simulator

    return EpisodeRunner(make, settings)


def _new_run(held: Holdings, runners: EpisodeRunner) -> Run:
    obs, action, settings = held.obs, held.action, held.settings
    held.state.to(_device(settings))
    if not settings.evaluates_elsewhere:
        return Run(held, runners)
    env = replace(settings.evaluation_env, observation_space=obs.space, action_space=action.space)
    evaluating = EpisodeRunner(lambda _: Simulator(env, seed=settings.seed), settings)
    return Run(held, runners, evaluating)


def _device(settings: Settings) -> torch.device:
    if settings.num_gpus and not torch.cuda.is_available():
        warn(f"num_gpus={settings.num_gpus:g}, but torch finds no GPU, so this runs on the CPU.")
    return torch.device("cuda" if settings.num_gpus and torch.cuda.is_available() else "cpu")
