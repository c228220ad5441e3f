"""The compiled fit."""

import pytest
import torch
from torch._dynamo.utils import counters

from rllib_mbmpo import Trainer, load_model
from rllib_mbmpo.nets import compiling

QUICK = {"num_maml_steps": 1, "history_length": 1, "journal": False, "seed": 0}


def forecast_after_three_fits(folder, **settings):
    members = {"train_steps": 5, "batch_size": 64, "fcnet_hiddens": [16]}
    with Trainer("Pendulum-v1", dynamics_model=members, **QUICK, **settings) as trainer:
        trainer.train()
        trainer.learn()
        trainer.learn()
        return load_model(trainer.save(folder)).predict([1.0, 0.0, 0.0], [[1.0]] * 3).mean


@pytest.mark.slow
def test_a_compiled_fit_gives_the_same_model_from_one_graph_for_all_rounds(tmp_path):
    plain = forecast_after_three_fits(tmp_path / "plain", torch_compile_learner=False)
    assert compiling._can_compile()
    graphs = counters["stats"]["unique_graphs"]
    compiled = forecast_after_three_fits(tmp_path / "compiled", torch_compile_learner=True)
    assert compiled == pytest.approx(plain, abs=1e-3)
    # One graph for the plain members, and perhaps one for a rival with a linear prior.
    assert counters["stats"]["unique_graphs"] - graphs in (1, 2)
    assert not counters["graph_break"]


def test_a_short_run_never_compiles(monkeypatch, tmp_path):
    monkeypatch.setattr(torch, "compile", lambda *_, **__: pytest.fail("It has compiled."))
    assert len(forecast_after_three_fits(tmp_path)) == 3
