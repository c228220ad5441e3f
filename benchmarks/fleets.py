"""What a fleet saves, for its own units and for a new one.

python -m benchmarks.fleets [CASE ...]
"""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from benchmarks.cases import run_cases
from examples.oven import SETTINGS, Oven
from examples.sim_to_plant import Pendulum
from rllib_mbmpo import Trainer, load_policy
from rllib_mbmpo.deploy.actor import LoadedPolicy
from rllib_mbmpo.deploy.loading import load_actor

Unit = dict[str, Any]
FLEET, UNSEEN = 8, 2


def cheetah(mass: float = 1.0, damping: float = 1.0) -> gym.Env[Any, Any]:
    """Returns HalfCheetah-v5 with its masses and damping multiplied, and episodes of 200 steps."""
    env = gym.make("HalfCheetah-v5", max_episode_steps=200)
    model = env.unwrapped.model  # type: ignore[attr-defined]
    model.body_mass[:] *= mass
    model.body_inertia[:] *= mass
    model.dof_damping[:] *= damping
    return env


def _oven(u: np.ndarray, _: int) -> Unit:
    return {"gain": 0.6 + 0.5 * u[0], "ambient": 15 + 12 * u[1], "dead_time": int(5 * u[2])}


def _pendulum(u: np.ndarray, index: int) -> Unit:
    motor = (-1) ** index * (0.9 + 0.4 * u[2])
    return {"mass": 0.7 + 0.4 * u[0], "length": 0.8 + 0.3 * u[1], "motor": motor}


def _cheetah(u: np.ndarray, _: int) -> Unit:
    return {"mass": 0.5 + u[0], "damping": 0.5 + u[1]}


class Family(NamedTuple):
    """An env, what makes a unit of three uniform draws, the steps of a run from nothing, and settings."""

    make: Callable[..., gym.Env[Any, Any]]
    unit: Callable[[np.ndarray, int], Unit]
    steps: int
    episodes: int
    settings: dict[str, Any]

    def units(self, seed: int, count: int) -> dict[str, Unit]:
        """Draws `count` of them."""
        draws = np.random.default_rng(seed).random((count, 3))
        return {str(index): self.unit(u, index) for index, u in enumerate(draws)}

    def score(self, policy: Any, unit: Unit) -> float:
        """Returns the mean return over 200 steps. Each episode starts with an empty memory."""
        env, total = self.make(**unit), 0.0
        for seed in range(1000, 1000 + self.episodes):
            policy.reset()
            obs = env.reset(seed=seed)[0]
            for _ in range(200):
                obs, reward, *_ = env.step(policy(obs))
                total += float(reward)
        return total / self.episodes


OVEN = {key: SETTINGS[key] for key in ("obs_names", "track")}
FAMILIES = {
    "pendulum": Family(Pendulum, _pendulum, 600, 10, {}),
    "oven": Family(Oven, _oven, 600, 5, OVEN),
    "cheetah": Family(cheetah, _cheetah, 3_000, 3, {}),
}


class Pooled(gym.Wrapper[Any, Any, Any, Any]):
    """Is each of `units` in turn, an episode at a time, and does not say which."""

    def __init__(self, family: Family, units: list[Unit]) -> None:
        self._envs = [family.make(**unit) for unit in units]
        super().__init__(self._envs[0])

    def reset(self, **options: Any) -> Any:
        """Goes on to the next unit."""
        self._envs.append(self._envs.pop(0))
        self.env = self._envs[0]
        return self.env.reset(**options)


def checkpoints(trainer: Trainer, root: str) -> Iterator[str]:
    """Trains up to the cap, and yields a checkpoint after each iteration."""
    with trainer:
        while True:
            is_done = trainer.train()["done"]
            yield trainer.save(Path(tempfile.mkdtemp(dir=root)))
            if is_done:
                return


def unadapted(folder: str) -> LoadedPolicy:
    """Returns a fleet's meta-policy: its belief never leaves the prior."""
    actor = load_actor(folder)
    assert actor.observer.identifier
    actor.observer.identifier.weights.zero_()
    return LoadedPolicy(actor)


def compare(family: Family, seed: int, with_rivals: bool = True) -> dict[str, Any]:
    """Gives a fleet a third of the steps of separate runs, and an unseen unit a tenth of one's."""
    units, few = family.units(seed, FLEET + UNSEEN), family.steps // 10
    own, total = dict([*units.items()][:FLEET]), FLEET * family.steps // 3
    given = {"seed": seed, "journal": False, **family.settings}
    shared = {"max_real_steps": total, "horizon": 100, **given}
    more = {"max_real_steps": total + few, "train_batch_size": few, "journal": False}
    row: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as root:

        def last(trainer: Trainer) -> str:
            return [*checkpoints(trainer, root)][-1]

        def note(key: str, policy: Any, unit: Unit) -> None:
            row.setdefault(key, []).append(family.score(policy, unit))

        fleet = last(Trainer(family.make, units=own, **shared))
        for name, unit in units.items():
            if name in own:
                note("fleet", load_policy(fleet, unit=name), unit)
                continue
            joined = last(Trainer.load(fleet, family.make, units={name: unit}, **more))
            note("adapted", load_policy(joined, unit=name), unit)
            note("unadapted", unadapted(fleet), unit)
            note("adapting", load_policy(fleet), unit)
        if not with_rivals:
            return row
        pooled = last(Trainer(partial(Pooled, family, [*own.values()]), **shared))
        for name, unit in units.items():
            make = partial(family.make, **unit)
            alone = load_policy(last(Trainer(make, max_real_steps=family.steps, **given)))
            note("separate" if name in own else "from_nothing", alone, unit)
            if name not in own:
                note("pooled", load_policy(last(Trainer.load(pooled, make, **more))), unit)
    return row


def outside(seed: int) -> dict[str, Any]:
    """Scores each 200 steps on a pendulum that is lighter than any draw, and has friction."""
    family, plant = FAMILIES["pendulum"], {"mass": 0.5, "motor": 1.3, "friction": 0.03}
    given = {"seed": seed, "journal": False, "train_batch_size": 200}
    with tempfile.TemporaryDirectory() as root:
        simulator = Trainer(Pendulum, units=family.units(seed, FLEET), max_real_steps=1600, **given)
        fleet = [*checkpoints(simulator, root)][-1]
        joined = Trainer.load(fleet, Pendulum, units={"x": plant}, max_real_steps=2200, **given)
        alone = Trainer(partial(Pendulum, **plant), max_real_steps=600, **given)
        return {
            key: [family.score(load_policy(f, unit=unit), plant) for f in checkpoints(run, root)]
            for key, run, unit in [("joined", joined, "x"), ("from_nothing", alone, None)]
        }


def scale(seed: int) -> dict[str, Any]:
    """Times the second iteration on 2,000 steps each, by the number of units."""
    seconds = {}
    for count in (10, 100):
        units = FAMILIES["pendulum"].units(seed, count)
        given = {"horizon": 20, "train_batch_size": 2_000, "seed": seed, "journal": False}
        with Trainer(Pendulum, units=units, **given) as trainer:
            seconds[str(count)] = [trainer.train()["time_this_iter_s"] for _ in range(2)][-1]
    return seconds


if __name__ == "__main__":
    cases = {name: partial(compare, family) for name, family in FAMILIES.items()}
    plain = FAMILIES["pendulum"]._replace(settings={"inner_adaptation_steps": 0})
    cases["no-inner-step"] = partial(compare, plain, with_rivals=False)
    run_cases("fleets", {**cases, "outside": outside, "scale": scale}, __doc__)
