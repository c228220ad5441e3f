"""How much work a run chooses to do, and that its loops would never wait for a device."""

from collections import Counter

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

from rllib_mbmpo.model import dynamics
from tests.helpers import Run, small


@pytest.mark.parametrize(("effort", "expected"), [(1, 4), (2.5, 10), (0.01, 1)])
def test_effort_multiplies_the_steps_of_the_fit_and_of_the_policy(monkeypatch, effort, expected):
    fitted, fit = [], dynamics.fit
    monkeypatch.setattr(dynamics, "fit", lambda *args: fitted.append(args[3]) or fit(*args))
    run = Run(settings=small(dynamics={"train_steps": 4}, num_maml_steps=4, effort=effort))
    assert run.trained().agent.record.updates == expected
    assert [settings.train_steps for settings in fitted] == [expected]


class Waits(TorchDispatchMode):
    """Counts the operations whose result the host must see before it can go on."""

    NAMES = ("_local_scalar_dense", "nonzero", "masked_select", "equal")

    def __init__(self):
        super().__init__()
        self.seen = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if (name := function.overloadpacket.__name__) in self.NAMES:
            self.seen[name] += 1
        return function(*args, **(kwargs or {}))


def test_no_step_of_a_fit_a_rollout_or_an_update_waits_for_the_device():
    def waits(steps):
        lengths = {"rollout_length": steps, "maml_optimizer_steps": steps}
        run = Run(settings=small(dynamics={"train_steps": 31 + steps}, **lengths))
        run.collect()
        with Waits() as mode:
            run._run.learn()
        return mode.seen

    assert waits(3) == waits(8) != Counter()
