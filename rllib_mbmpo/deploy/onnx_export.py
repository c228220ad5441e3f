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

from rllib_mbmpo.data.spaces import FlatSpace
from rllib_mbmpo.deploy.actor import Actor
from rllib_mbmpo.deploy.guard import Guard
from rllib_mbmpo.errors import require
from rllib_mbmpo.nets.modes import own_torch_modes

OPSET = 18


class _Graph(nn.Module):
    """The actor with one tensor per leaf of the spaces, then the state and reward if it has any."""

    def __init__(self, actor: Actor, guard: Guard | None) -> None:
        super().__init__()
        self.actor, self.guard = actor, guard

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        actor, count = self.actor, len(self.actor.obs.leaves)
        stop = len(inputs) - len(actor.action.leaves) * (self.guard is not None)
        obs, status = _rows(inputs[:count], actor.obs), list[Tensor]()
        memory, prev_reward = (*inputs[count:stop], obs[:, 0], obs[:, 0])[:2]
        if self.guard is None:
            actions, memory = actor(obs, memory, prev_reward)
        else:
            # A graph without memory has no port for a hold either.
            hold, width = obs.new_zeros(obs.shape[0], self.guard.hold_width), self.guard.hold_width
            if actor.memory_width:
                hold, memory = memory[:, :width], memory[:, width:]
            proposal = self.guard(hold, obs, memory, prev_reward)
            actions, memory, *status = self.guard.decide(
                proposal, _rows(inputs[stop:], actor.action)
            )
            memory = torch.cat([proposal.hold, memory], dim=-1)
        outputs, start = [], 0
        for _, leaf in actor.action.leaves:
            part = actions[:, start : (start := start + math.prod(leaf.shape))]
            is_float = np.issubdtype(leaf.dtype, np.floating)
            outputs.append((part if is_float else part.long()).reshape(-1, *leaf.shape))
        return (*outputs, *[memory] * bool(actor.memory_width), *status)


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
def export_onnx(source: Actor | Guard, path: Path) -> tuple[list[str], list[str]]:
    """Writes the deterministic policy, and returns the names of its inputs and outputs."""
    require("onnxscript", "export", "Writing ONNX")
    actor, guard = (source.actor, source) if isinstance(source, Guard) else (source, None)
    inputs, outputs = _ports(actor.obs), list(_ports(actor.action))
    if actor.memory_width:
        inputs["state"] = torch.zeros(2, actor.memory_width + (guard.hold_width if guard else 0))
        outputs.append("next_state")
    if actor.policy.window.with_rewards:
        inputs["prev_reward"] = torch.zeros(2)
    if guard is not None:
        inputs |= _ports(actor.action, "fallback_")
        outputs.append("status")
    logging.getLogger("torch.onnx").setLevel(
        logging.ERROR
    )  # It reports that torchvision is absent.
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program = torch.onnx.export(
            _Graph(actor, guard).eval(),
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
