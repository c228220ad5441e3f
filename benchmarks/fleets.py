"""What a fleet saves, for its own units and for a new one.

python -m benchmarks.fleets [CASE ...]
"""

import tempfile
import time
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
from rllib_mbmpo.control.serving import LoadedPolicy

Unit = dict[str, Any]
FLEET, UNSEEN = 8, 4


def cheetah(mass: float = 1.0, damping: float = 1.0, friction: float = 0.0) -> gym.Env[Any, Any]:
    """Returns HalfCheetah-v5 with its masses and damping multiplied, and episodes of 200 steps."""
    env = gym.make("HalfCheetah-v5", max_episode_steps=200)
    model = env.unwrapped.model  # type: ignore[attr-defined]
    model.body_mass[:] *= mass
    model.body_inertia[:] *= mass
    model.dof_damping[:] *= damping
    model.dof_frictionloss[3:] = friction  # Of the joints, in Nm.
    return env


class RadiatingOven(Oven):
    """Loses heat by the fourth power of its temperature too."""

    def __init__(self, radiation: float = 0.0, **constants: Any) -> None:
        super().__init__(**constants)
        self.radiation = radiation

    def step(self, action: Any) -> Any:
        """Radiates, and then steps."""
        self.block -= self.radiation * ((self.block + 273) ** 4 - (self.ambient + 273) ** 4)
        return super().step(action)


def _oven(u: np.ndarray, _: int) -> Unit:
    return {"gain": 0.6 + 0.5 * u[0], "ambient": 15 + 12 * u[1], "dead_time": int(5 * u[2])}


def _pendulum(u: np.ndarray, index: int) -> Unit:
    motor = (-1) ** index * (0.9 + 0.4 * u[2])
    return {"mass": 0.7 + 0.4 * u[0], "length": 0.8 + 0.3 * u[1], "motor": motor}


def _cheetah(u: np.ndarray, _: int) -> Unit:
    return {"mass": 0.5 + u[0], "damping": 0.5 + u[1]}


class Family(NamedTuple):
    """Plants with the same spaces.

    Attributes:
        make: Builds a unit's env.
        unit: Makes a unit of three uniform draws.
        outsider: A unit beyond all draws, with an effect that they lack.
        steps: Those of a run from nothing.
        episodes: How many make a score.
        settings: Those of every run.
    """

    make: Callable[..., gym.Env[Any, Any]]
    unit: Callable[[np.ndarray, int], Unit]
    outsider: Unit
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
    "pendulum": Family(
        Pendulum, _pendulum, {"mass": 0.5, "motor": 1.3, "friction": 0.03}, 600, 10, {}
    ),
    "oven": Family(RadiatingOven, _oven, {"gain": 1.3, "radiation": 1.5e-10}, 600, 5, OVEN),
    "cheetah": Family(cheetah, _cheetah, {"mass": 1.7, "friction": 3.0}, 3_000, 3, {}),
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
    policy = load_policy(folder)
    assert policy.controller.identifier
    policy.controller.identifier.weights.zero_()
    return policy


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


def outside(family: Family, seed: int) -> dict[str, Any]:
    """Scores the outsider after each third of a run's steps, joined to a fleet and from nothing."""
    plant, total = family.outsider, FLEET * family.steps // 3
    given = {"seed": seed, "journal": False, **family.settings}
    thirds = {"train_batch_size": family.steps // 3, "horizon": 200, **given}
    with tempfile.TemporaryDirectory() as root:
        units, make, more = family.units(seed, FLEET), family.make, total + family.steps
        simulator = Trainer(make, units=units, max_real_steps=total, horizon=100, **given)
        fleet = [*checkpoints(simulator, root)][-1]
        joined = Trainer.load(fleet, make, units={"x": plant}, max_real_steps=more, **thirds)
        alone = Trainer(partial(make, **plant), max_real_steps=family.steps, **thirds)
        return {
            key: [family.score(load_policy(f, unit=unit), plant) for f in checkpoints(run, root)]
            for key, run, unit in [("joined", joined, "x"), ("from_nothing", alone, None)]
        }


def scale(family: Family, seed: int) -> dict[str, Any]:
    """Times the second iteration on 2,000 steps each, by the number of units."""
    seconds = {}
    given = {"horizon": 20, "train_batch_size": 2_000, "seed": seed, "journal": False}
    for count in (10, 100):
        units = family.units(seed, count)
        with Trainer(family.make, units=units, **given, **family.settings) as trainer:
            trainer.train()
            started = time.process_time()
            trainer.train()
            seconds[str(count)] = time.process_time() - started
    return seconds


if __name__ == "__main__":
    quick = partial(compare, with_rivals=False)
    kinds: dict[str, Any] = {"": compare, "quick-": quick, "outside-": outside, "scale-": scale}
    cases = {
        prefix + name: partial(case, family)
        for prefix, case in kinds.items()
        for name, family in FAMILIES.items()
    }
    plain = FAMILIES["pendulum"]._replace(settings={"inner_adaptation_steps": 0})
    cases["no-inner-step"] = partial(quick, plain)
    run_cases("fleets", cases, __doc__)
