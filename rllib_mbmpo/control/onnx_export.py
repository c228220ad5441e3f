"""Writes the policy as an ONNX graph that takes and returns the env's own units."""

from __future__ import annotations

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
from rllib_mbmpo.control.guard import Guard
from rllib_mbmpo.data.spaces import FlatSpace
from rllib_mbmpo.errors import require
from rllib_mbmpo.nets.modes import own_torch_modes

OPSET = 18


class _Graph(nn.Module):
    """The controller with one tensor per leaf of the spaces, then the state and reward if it has any."""

    def __init__(self, source: Controller | Guard, obs: FlatSpace, action: FlatSpace) -> None:
        super().__init__()
        self.guard = source if isinstance(source, Guard) else None
        self.obs = obs
        self.action = action
        self.controller = source.controller if isinstance(source, Guard) else source

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        controller, count = self.controller, len(self.obs.leaves)
        stop = len(inputs) - len(self.action.leaves) * (self.guard is not None)
        obs, status = _rows(inputs[:count], self.obs), list[Tensor]()
        memory, prev_reward = (*inputs[count:stop], obs[:, 0], obs[:, 0])[:2]
        if self.guard is None:
            actions, memory = controller(obs, memory, prev_reward)
        else:
            # A graph without memory has no port for a hold either.
            hold, width = obs.new_zeros(obs.shape[0], self.guard.hold_width), self.guard.hold_width
            if controller.memory_width:
                hold, memory = memory[:, :width], memory[:, width:]
            proposal = self.guard(hold, obs, memory, prev_reward)
            actions, memory, *status = self.guard.decide(
                proposal, _rows(inputs[stop:], self.action)
            )
            memory = torch.cat([proposal.hold, memory], dim=-1)
        outputs, start = [], 0
        for _, leaf in self.action.leaves:
            part = actions[:, start : (start := start + math.prod(leaf.shape))]
            is_float = np.issubdtype(leaf.dtype, np.floating)
            outputs.append((part if is_float else part.long()).reshape(-1, *leaf.shape))
        return (*outputs, *[memory] * bool(controller.memory_width), *status)


def _rows(parts: list[Tensor], flat: FlatSpace) -> Tensor:
    leaves = zip(parts, flat.leaves, strict=True)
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
    source: Controller | Guard, obs: FlatSpace, action: FlatSpace, path: Path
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
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It would miss torchvision.
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            graph,
            (list(inputs.values()),),
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=([{0: "batch"}] * len(inputs),),
            opset_version=OPSET,
            verbose=False,
        )
    assert program is not None
    _save(program.model_proto, path)
    return list(inputs), outputs


def _save(model: Any, path: Path) -> None:
    """Leaves out torch's notes, which name our source files, and asks for the oldest runtime."""
    import onnx

    graph = model.graph
    values = (*graph.input, *graph.output, *graph.value_info, *graph.initializer)
    for part in (model, graph, *graph.node, *values):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    model.ir_version = onnx.helper.find_min_ir_version_for(model.opset_import)
    onnx.save(model, path)
