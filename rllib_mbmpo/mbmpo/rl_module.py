"""The policy as an RLModule."""

from typing import Any

import torch
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.util import log_once

from rllib_mbmpo.agent import make_window
from rllib_mbmpo.env.spaces import Codec
from rllib_mbmpo.maml.policy import Policy
from rllib_mbmpo.settings import settings_from_json

# RLlib's own constructor uses this deprecated form, and would warn the user about it.
log_once("RLModule(config=[RLModuleConfig object])")


class MBMPOModule(TorchRLModule):
    """Maps flat states under `obs` [N, S] to flat actions in the env's units under `actions`."""

    def setup(self) -> None:
        """Builds the network. On the learner, the agent's own takes its place."""
        settings = settings_from_json(self.model_config["settings"])
        obs, action = Codec(self.observation_space, "obs"), Codec(self.action_space, "action")
        window = make_window(obs.columns, action.columns, settings)
        self.policy = Policy(window, settings.network, torch.Generator())

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return {Columns.ACTIONS: self.policy(self._states(batch))}

    def _forward_exploration(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        states = self._states(batch)
        noise = self.policy.head.noise((len(states),), torch.default_generator)
        return {Columns.ACTIONS: self.policy(states, noise.to(states.device))}

    def _states(self, batch: dict[str, Any]) -> torch.Tensor:
        states = torch.as_tensor(batch[Columns.OBS]).to(self.policy.weights)
        return states.reshape(len(states), -1)
