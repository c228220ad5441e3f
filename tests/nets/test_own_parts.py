import runpy

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from rllib_mbmpo import Trainer, load_model, load_policy
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.nets.custom import CustomNetwork
from tests.helpers import ROOT, Run, arrays_of, assert_same_arrays, rllib, small
from tests.toy_envs import Point


class Mine(nn.Sequential):
    def __init__(self, inputs, outputs):
        super().__init__(nn.Linear(inputs, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, outputs))


def rough(obs, action):
    return obs + 0.2 * action


OWN = {"dynamics_fn": rough, "model": {"custom_model": Mine}}
OWN["dynamics_model"] = {"custom_model": Mine}


def test_a_stack_gives_what_each_module_would():
    built = []
    network = CustomNetwork(lambda *sizes: built.append(Mine(*sizes)) or built[-1], 3, 2)
    weights, x = network.initial(2, torch.Generator()), torch.linspace(-1, 1, 30).view(2, 5, 3)
    wanted = torch.stack([module(rows) for module, rows in zip(built[1:], x, strict=True)])
    torch.testing.assert_close(network(network.unpack(weights), x), wanted)
    assert not torch.equal(weights[0], weights[1])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    run = Run(settings={"train_batch_size": 30, "num_maml_steps": 2, **OWN}).trained()
    return run, run.saved(tmp_path_factory.mktemp("own") / "saved")


def test_own_parts_resume_exactly(trained):
    run, folder = trained
    resumed = Trainer.load(folder, Point, journal=False, **OWN)
    for each in (run, resumed):
        each.train()
    assert_same_arrays(arrays_of(run), arrays_of(resumed))


def test_a_missing_part_is_named(trained):
    _, folder = trained
    with pytest.raises(InputError, match=r"model\['custom_model'\].*Mine"):
        load_policy(folder)
    with pytest.raises(InputError, match="dynamics_fn"):
        load_model(folder, dynamics_model=OWN["dynamics_model"])
    with pytest.raises(InputError, match="dynamics_fn"):
        Trainer.load(folder, Point)


def test_a_custom_policy_exports(trained, tmp_path):
    _, folder = trained
    done = rllib("export", folder, "--model", f"{__name__}.Mine", "-o", tmp_path / "p.onnx")
    assert done.returncode == 0, done.stderr
    obs = np.float32([[-1], [0.5], [2]])
    (actions,) = onnxruntime.InferenceSession(tmp_path / "p.onnx").run(None, {"obs": obs})
    np.testing.assert_allclose(actions, load_policy(folder, model=OWN["model"])(obs), atol=1e-5)


def test_a_wrong_constant_is_mended_from_few_steps(tmp_path):
    def law(obs, action):
        return obs + 0.3 * torch.sin(6 * action)

    class Wavy(Point):
        def step(self, action):
            return super().step(np.sin(6 * action))

    actions, errors = np.linspace(-1, 1, 21).reshape(-1, 1, 1), []
    for code in ({"dynamics_fn": law}, {}):
        model = load_model(Run(Wavy, **code).trained().saved(tmp_path / str(len(code))), **code)
        reached = model.predict(np.zeros((21, 1)), actions).mean
        errors.append(np.abs(reached - 0.5 * np.sin(6 * actions)).mean())
    assert errors[0] < 0.02 and errors[1] > 5 * errors[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (small(dynamics_fn=lambda obs, action: obs.numpy()), "torch tensor of shape"),
        ({"model": {"custom_model": nn.Tanh}}, "num_inputs, num_outputs"),
        ({"model": {"custom_model": lambda n, _: nn.Linear(n, 9)}}, r"gave \(3, 9\)"),
    ],
)
def test_a_part_that_cannot_work_is_refused_before_any_real_step(settings, message):
    with pytest.raises(InputError, match=message):
        Run(settings=settings)


@pytest.mark.parametrize(
    "name", ["known_physics", "own_member", "own_policy", "own_model_loss", "own_policy_loss"]
)
def test_an_example_is_short_and_uses_public_names(name):
    path = ROOT / "examples" / f"{name}.py"
    assert len(path.read_text().splitlines()) < 40 and "rllib_mbmpo." not in path.read_text()
    assert "Trainer" in runpy.run_path(path)
