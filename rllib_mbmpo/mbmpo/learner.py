"""The Learner: RLlib's way to the device and to the weights."""

from typing import Any

from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.learner.torch.torch_learner import TorchLearner

from rllib_mbmpo.training.agent import Agent


class MBMPOLearner(TorchLearner):
    """Holds the trainer's `agent`, and shares its policy with the RLModule."""

    def adopt(self, agent: Agent) -> None:
        """Takes `agent` in place of any earlier one."""
        self.agent = agent
        self.module[DEFAULT_MODULE_ID].adopt(agent.policy, agent.settings)

    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        """Registers none: the agent has its own, whose state is plain arrays."""

    def compute_loss_for_module(self, **kwargs: Any) -> Any:
        """Refuses RLlib's flat batches, which have no task axis."""
        raise TypeError("MB-MPO learns from meta-batches: call learner.agent.meta_update().")
