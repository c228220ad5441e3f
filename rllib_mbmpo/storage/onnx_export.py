"""Writes the policy as an ONNX graph that takes and returns the env's own units."""

from __future__ import annotations

import io
import math
import warnings
from pathlib import Path

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rllib_mbmpo.control.actor import Actor
from rllib_mbmpo.core.spaces import FlatSpace
from rllib_mbmpo.errors import require

OPSET = 17


class _Graph(nn.Module):
    """The actor with one tensor per leaf of the spaces, then the state and reward if it has any."""

    def __init__(self, actor: Actor) -> None:
        super().__init__()
        self.actor = actor

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        actor, count = self.actor, len(self.actor.obs.leaves)
        sizes = [math.prod(leaf.shape) for _, leaf in actor.obs.leaves]
        leaves = zip(inputs[:count], sizes, strict=True)
        obs = torch.cat([x.reshape(-1, size).float() for x, size in leaves], dim=1)
        memory, prev_reward = (*inputs[count:], obs[:, 0], obs[:, 0])[:2]
        actions, memory = actor(obs, memory, prev_reward)
        outputs, start = [], 0
        for _, leaf in actor.action.leaves:
            part = actions[:, start : (start := start + math.prod(leaf.shape))]
            is_float = np.issubdtype(leaf.dtype, np.floating)
            outputs.append((part if is_float else part.long()).reshape(-1, *leaf.shape))
        return (*outputs, memory) if actor.memory_width else tuple(outputs)


def _names(flat: FlatSpace) -> list[str]:
    return [".".join([flat.role, *map(str, path)]) for path, _ in flat.leaves]


def export_onnx(actor: Actor, path: Path) -> tuple[list[str], list[str]]:
    """Writes the deterministic policy, and returns the names of its inputs and outputs."""
    require("onnx", "export", "Writing ONNX")
    inputs, outputs = _names(actor.obs), _names(actor.action)
    examples = [
        torch.zeros(
            2, *leaf.shape, dtype=torch.float32 if isinstance(leaf, spaces.Box) else torch.int64
        )
        for _, leaf in actor.obs.leaves
    ]
    if actor.memory_width:
        inputs.append("state")
        outputs.append("next_state")
        examples.append(torch.zeros(2, actor.memory_width))
    if actor.policy.window.with_rewards:
        inputs.append("prev_reward")
        examples.append(torch.zeros(2))
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        # The tracing exporter needs no further package, and our graph has no data-dependent branch.
        torch.onnx.export(
            _Graph(actor).eval(),
            tuple(examples),
            file,  # type: ignore[arg-type]
            input_names=inputs,
            output_names=outputs,
            dynamic_axes={name: {0: "batch"} for name in inputs + outputs},
            opset_version=OPSET,
            dynamo=False,
        )
    path.write_bytes(file.getvalue())
    return inputs, outputs
