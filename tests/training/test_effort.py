"""How much work a run chooses to do, and that its loops would never wait for a device."""

from collections import Counter

import gymnasium as gym
import pytest
from torch.utils._python_dispatch import TorchDispatchMode

from rllib_mbmpo import Trainer
from rllib_mbmpo.training import agent, assessment, loop
from tests.helpers import Run, small
from tests.toy_envs import Point

TINY = {"dynamics_model": {"ensemble_size": 2, "fcnet_hiddens": [16]}, "seed": 0}


def counts(trainer):
    trainer.train()
    settings = trainer._loop.agent.settings
    return settings.dynamics.train_steps, settings.meta.num_maml_steps


@pytest.mark.parametrize(("given", "least"), [({}, 15), ({"num_maml_steps": 30}, 30)])
def test_a_run_eases_off_while_it_gains_nothing(monkeypatch, given, least):
    trainer = Trainer(Point, **TINY, **given, train_batch_size=30, rollout_length=3)
    monkeypatch.setattr(assessment, "EXACT", 1e9)
    monkeypatch.setattr(loop, "trial", lambda *_: (False, False))
    assert [counts(trainer) for _ in range(5)] == [(300, 30)] * 3 + [(150, 30), (150, least)]
    monkeypatch.setattr(assessment, "EXACT", 0.0)
    assert [counts(trainer) for _ in range(2)] == [(150, least), (300, 30)]


@pytest.mark.parametrize(("effort", "expected"), [(1, 4), (2.5, 10), (0.01, 1)])
def test_effort_multiplies_the_steps_of_the_fit_and_of_the_policy(monkeypatch, effort, expected):
    fitted, fit = [], agent.fit
    monkeypatch.setattr(agent, "fit", lambda *args: fitted.append(args[3]) or fit(*args))
    run = Run(settings=small(dynamics={"train_steps": 4}, num_maml_steps=4, effort=effort))
    assert run.trained().agent.counters.updates == expected
    assert [settings.train_steps for settings in fitted] == [expected]


def test_a_model_that_is_wrong_is_not_taken_for_exact():
    class Smooth(gym.Wrapper):
        def step(self, action):
            obs, _, *rest = self.env.step(0.2 * action)
            return obs, float(obs[0]), *rest

    settings = small(dynamics={"train_steps": 300}, train_batch_size=100)
    run = Run(Smooth(Point()), settings).trained(3)
    assert run.agent.counters.exact_fits > 0
    run.agent.ensemble.weights.data.mul_(0.8)
    assert run.trained().agent.counters.exact_fits == 0


class Costly(gym.RewardWrapper):
    def reward(self, reward):
        return -1.0


@pytest.mark.parametrize(
    ("wrap", "given", "expected"),
    [
        (lambda env: env, {}, [1, 3, 5, 7, 8]),
        (Costly, {}, [1, 2, 3]),
        (lambda env: env, {"learn_every": 0}, [1, 2]),
        (lambda env: env, {"limits": {2: (-7.0, 7.0)}}, [1, 2]),
    ],
)
def test_only_the_first_steps_of_a_free_and_dense_task_are_learned_more_often(
    wrap, given, expected
):
    trainer = Trainer(wrap(gym.make("Pendulum-v1")), **TINY, **given, num_maml_steps=1)
    fits = [trainer.train() and trainer._loop.agent.counters.fits for _ in expected]
    assert fits == expected


class Dosed(gym.ActionWrapper):
    action_space = gym.spaces.Box(-1, 1, (1,))

    def action(self, action):
        return int(action[0] > 0)


@pytest.mark.parametrize(("wrap", "expected"), [(lambda env: env, 20), (Dosed, 60)])
def test_a_small_task_that_ends_practises_longer_with_continuous_actions(wrap, expected):
    trainer = Trainer(wrap(gym.make("CartPole-v1")), **TINY, rollout_length=3)
    assert counts(trainer) == (200, expected)


class Waits(TorchDispatchMode):
    """Counts the operations whose result the host must see before it can go on."""

    NAMES = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "_linalg_eigh")

    def __init__(self):
        super().__init__()
        self.seen = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if (name := function.overloadpacket.__name__) in self.NAMES:
            self.seen[name] += 1
        return function(*args, **(kwargs or {}))


def test_no_step_of_a_fit_a_rollout_or_an_update_waits_for_the_device():
    def waits(steps):
        lengths = {"rollout_length": steps, "maml_optimizer_steps": steps, "max_uncertainty": None}
        run = Run(settings=small(dynamics={"train_steps": 31 + steps}, **lengths))
        run.collect()
        with Waits() as mode:
            run.loop.learn()
        return mode.seen

    assert waits(3) == waits(8) != Counter()
