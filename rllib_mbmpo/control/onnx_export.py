"""Writes the policy as an ONNX graph that takes and returns the env's own units."""

import json
import logging
import math
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rllib_mbmpo.control.controller import Controller
from rllib_mbmpo.control.guard import STATUSES, Guard
from rllib_mbmpo.data.dataset import Logs
from rllib_mbmpo.data.spaces import LARGEST_VALUE, FlatSpace
from rllib_mbmpo.errors import require
from rllib_mbmpo.nets.modes import own_torch_modes

OPSET = 18
PORTS = {
    "obs": "The readings, in the order of obs_names.",
    "state": "The last next_state. Zeros start anew.",
    "prev_reward": "The reward of the last step.",
    "fallback_action": "What the controller in service would do now.",
    "applied_action": "Optional: what the plant really got last. NaN stands for the last action.",
    "action": "What to apply, in the order of action_names.",
    "next_state": "Pass it as state in the next step.",
    "status": f"0 if the policy has acted, or else why the fallback has: {dict(enumerate(STATUSES))}.",
}


class _Graph(nn.Module):
    """The controller, with one tensor for each leaf of the spaces."""

    def __init__(self, source: Controller | Guard, obs: FlatSpace, action: FlatSpace) -> None:
        super().__init__()
        self.guard = source if isinstance(source, Guard) else None
        self.obs = obs
        self.action = action
        self.controller = source.controller if isinstance(source, Guard) else source

    def forward(self, inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        controller, guard, status = self.controller, self.guard, list[Tensor]()
        obs, applied = _rows(inputs, self.obs), None
        memory, prev_reward = inputs.get("state", obs[:, :0]), inputs.get("prev_reward", obs[:, 0])
        if controller.memory_width:  # The default has one row, whatever the batch.
            rows = torch.arange(obs.shape[0])
            given = {name: inputs[name] for name in _ports(self.action, "applied_")}
            given = {name: x[rows.clamp(max=x.shape[0] - 1)] for name, x in given.items()}
            applied = _rows(given, self.action, "applied_")
            applied = torch.where(applied.abs() < LARGEST_VALUE, applied, torch.nan)
        if guard is None:
            actions, memory = controller(obs, memory, prev_reward, applied)
        else:
            fallback = _rows(inputs, self.action, "fallback_")
            # A graph without memory has no port for a hold either.
            hold = obs.new_zeros(obs.shape[0], guard.hold_width)
            if applied is not None:
                hold, memory = memory.tensor_split([guard.hold_width], dim=1)
            proposal = guard(hold, obs, memory, prev_reward, applied, fallback)
            actions, memory, *status = guard.decide(proposal, fallback)
            memory = torch.cat([proposal.hold, memory], dim=-1)
        outputs, start = [], 0
        for _, leaf in self.action.leaves:
            part = actions[:, start : (start := start + math.prod(leaf.shape))]
            is_float = np.issubdtype(leaf.dtype, np.floating)
            outputs.append((part if is_float else part.long()).reshape(-1, *leaf.shape))
        return (*outputs, *[memory] * bool(controller.memory_width), *status)


def _rows(inputs: dict[str, Tensor], flat: FlatSpace, prefix: str = "") -> Tensor:
    leaves = zip((inputs[name] for name in _ports(flat, prefix)), flat.leaves, strict=True)
    return torch.cat(
        [x.reshape(-1, math.prod(leaf.shape)).float() for x, (_, leaf) in leaves], dim=1
    )


def _ports(flat: FlatSpace, prefix: str = "") -> dict[str, Tensor]:
    """Returns an example for each leaf, under its name."""
    return {
        prefix + ".".join([flat.role, *map(str, path)]): torch.zeros(
            2, *leaf.shape, dtype=torch.float32 if isinstance(leaf, spaces.Box) else torch.int64
        )
        for path, leaf in flat.leaves
    }


@own_torch_modes()
def export_onnx(
    source: Controller | Guard, obs: FlatSpace, action: FlatSpace, logs: Logs, path: Path
) -> tuple[list[str], list[str]]:
    """Writes the deterministic policy, and returns the names of its inputs and outputs."""
    require("onnxscript", "export", "Writing ONNX")
    graph = _Graph(source, obs, action).eval()
    controller = graph.controller
    guard = graph.guard
    inputs = _ports(obs)
    outputs = list(_ports(action))
    if controller.memory_width:
        inputs["state"] = torch.zeros(
            2, controller.memory_width + (guard.hold_width if guard else 0)
        )
        outputs.append("next_state")
    if controller.window.with_rewards:
        inputs["prev_reward"] = torch.zeros(2)
    if guard is not None:
        inputs |= _ports(action, "fallback_")
        outputs.append("status")
    optional = _ports(action, "applied_") if controller.memory_width else {}
    inputs |= {name: example.float() for name, example in optional.items()}
    axes = {
        name: {0: f"rows_{list(inputs).index(name)}" if name in optional else "batch"}
        for name in inputs
    }
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # torch.onnx warns of torchvision.
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            graph,
            (),
            kwargs={"inputs": inputs},
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes={"inputs": axes},
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    described = {
        **{f"{flat.role}_names": flat.names for flat in (obs, action)},
        **{
            f"{flat.role}_units": [
                logs.units.get(f"{flat.role}_{i}") for i in range(len(flat.names))
            ]
            for flat in (obs, action)
        },
        "period": logs.period or None,
        "period_unit": logs.units.get("time"),
        "ports": {name: PORTS[name.partition(".")[0]] for name in (*inputs, *outputs)},
    }
    defaults = {name: np.full_like(inputs[name][:1].numpy(), np.nan) for name in optional}
    _save(program.model_proto, described, defaults, path)
    return list(inputs), outputs


def _save(
    model: Any, described: dict[str, Any], defaults: dict[str, np.ndarray], path: Path
) -> None:
    """Saves with the oldest IR version. Our metadata replaces torch's, which names source files."""
    import onnx

    graph = model.graph
    values = (*graph.input, *graph.output, *graph.value_info, *graph.initializer)
    for part in (model, graph, *graph.node, *values):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    onnx.helper.set_model_props(model, {key: json.dumps(each) for key, each in described.items()})
    graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in defaults.items())
    model.ir_version = onnx.helper.find_min_ir_version_for(model.opset_import)
    onnx.save(model, path)
