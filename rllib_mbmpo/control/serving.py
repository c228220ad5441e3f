"""Acts with a trained policy in the env's own structure and units, without Ray."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.control.controller import Controller
from rllib_mbmpo.data.episodes import as_float
from rllib_mbmpo.data.spaces import FlatSpace, read_back
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.nets.modes import own_torch_modes


class LoadedPolicy:
    """The deterministic meta-policy of a checkpoint.

    Attributes:
        observation_space: The space of the observations that the policy takes.
        action_space: The space that its actions lie in.
        status: "ok" if the policy chose the last action. Otherwise, why the fallback did.
        controller: The policy as a torch module on flattened observations.
        memory: The controller's state for N envs, [N, M]. It is None at an episode's start.
    """

    def __init__(self, controller: Controller, obs: FlatSpace, action: FlatSpace) -> None:
        self.controller, self.obs, self.action, self.status = controller, obs, action, "ok"
        self.memory: np.ndarray | None = None
        self.observation_space, self.action_space = obs.space, action.space

    def reset(self) -> None:
        """Forgets the history. Call it at the start of each episode."""
        self.memory = None

    @own_torch_modes()
    @torch.no_grad()
    def __call__(self, obs: Any, prev_reward: Any = None, applied_action: Any = None) -> Any:
        """Returns the action for one observation, or the actions for a batch.

        Args:
            obs: As the env gives it, or with a batch axis in front of each array.
            prev_reward: The last step's reward, if trained with `lstm_use_prev_reward`.
            applied_action: The action that the plant really got last, if it differs from the one
                returned. An entry that is NaN keeps the returned value.

        Raises:
            InputError: `obs` has a wrong shape, or a dead reading and there is no fallback.
        """
        actions, memory = self.controller(*self._inputs(obs, applied_action, prev_reward))
        self.memory, is_batch = memory.numpy(), self.obs.batch_size(obs) is not None
        return self.action.unflatten((actions if is_batch else actions[0]).numpy(), clip=True)

    def _inputs(
        self, obs: Any, prev_action: Any, prev_reward: Any, may_be_dead: bool = False
    ) -> list[Tensor]:
        """Checks and flattens the controller's arguments. With `may_be_dead`, a reading may be NaN."""
        window, memory, width = self.controller.window, self.memory, self.controller.memory_width
        count = self.obs.batch_size(obs)
        size = 1 if count is None else count
        rows = self.obs.flatten(obs, count).reshape(size, len(self.obs.columns))
        if memory is None or not width:
            memory = np.zeros((size, width))
        elif len(memory) != size:
            raise InputError(f"The episode began with {len(memory)} observation(s), not {size}.")
        begun = bool(memory.any())
        uses_reward = begun and window.with_rewards
        if uses_reward and prev_reward is None:
            raise InputError("This policy needs prev_reward: the reward of the last step.")
        inputs = {
            "obs": rows,
            "state": memory,
            "prev_reward": np.broadcast_to(prev_reward if uses_reward else 0.0, size),
        }
        if width:
            unknown = np.full((size, len(self.action.columns)), np.nan)
            inputs["prev_action"] = read_back(prev_action, unknown, self.action, count)
        if not may_be_dead and (problem := window.dead_reading(rows, self.obs.names)):
            raise InputError(f"obs holds NaN, infinity or a dead reading: {problem}.")
        tensors = {name: as_float(values) for name, values in inputs.items()}
        checked = ["state"] if may_be_dead else ["obs", "state", "prev_reward"]
        if bad := [name for name in checked if not tensors[name].isfinite().all()]:
            raise InputError(f"{bad[0]} holds NaN or infinity: {inputs[bad[0]]}.")
        return list(tensors.values())
