"""The Learner, which owns all state."""

import secrets
from dataclasses import replace
from typing import Any

from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.learner.torch.torch_learner import TorchLearner

from rllib_mbmpo.agent import Agent
from rllib_mbmpo.env.spaces import Codec
from rllib_mbmpo.limits import check_memory
from rllib_mbmpo.settings import settings_from_json


class MBMPOLearner(TorchLearner):
    """Holds the `agent` on the configured device, and shares its policy with the RLModule."""

    def build(self) -> None:
        """Creates the agent."""
        super().build()
        module = self.module[DEFAULT_MODULE_ID]
        settings = settings_from_json(module.model_config["settings"])
        if self.config.seed is None:
            settings = replace(settings, seed=secrets.randbits(31))
        obs, action = Codec(module.observation_space, "obs"), Codec(module.action_space, "action")
        check_memory(obs.columns, action.columns, settings)
        self.agent = Agent(obs.columns, action.columns, settings).to(self._device)
        module.policy = self.agent.policy

    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        """Registers none: the agent has its own, whose state is plain arrays."""

    def compute_loss_for_module(self, **kwargs: Any) -> Any:
        """Refuses RLlib's flat batches, which have no task axis."""
        raise TypeError("MB-MPO learns from meta-batches: call learner.agent.meta_update().")
