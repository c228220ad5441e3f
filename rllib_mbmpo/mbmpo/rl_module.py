"""The policy as an RLModule, and the Learner that holds it."""

from dataclasses import asdict
from typing import Any

import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.core.learner.torch.torch_learner import TorchLearner
from ray.rllib.core.rl_module.torch import TorchRLModule

from rllib_mbmpo import ray_hooks
from rllib_mbmpo.algorithm.policy import Policy
from rllib_mbmpo.config.options import parse
from rllib_mbmpo.config.settings import Settings
from rllib_mbmpo.data.entries import with_indices
from rllib_mbmpo.data.spaces import FlatSpace
from rllib_mbmpo.data.window import Window
from rllib_mbmpo.holdings import Holdings
from rllib_mbmpo.nets.modes import own_torch_modes

ray_hooks.silence_module_notice()


def model_config_of(settings: Settings, layer_norm: bool = True) -> dict[str, Any]:
    """Returns the shapes that the module is built from, as saved modules hold them."""
    shapes: dict[str, Any] = {
        "history_length": settings.history_length,
        "network": asdict(settings.network) | {"layer_norm": layer_norm},
    }
    env = settings.environment
    angles = {k: v for k, v in (env.angles or {}).items() if isinstance(k, int)}
    shapes |= {"angles": angles, "max_action_change": env.max_action_change}
    track = {k: v for k, v in (env.track or {}).items() if isinstance(k, int)}
    shapes |= {"track": track or None, "units": {} if settings.is_fleet else None}
    shapes |= {"action_change_cost": settings.action_change_cost, "mask_actions": env.mask_actions}
    return {"settings": shapes}


class MBMPOModule(TorchRLModule):
    """Maps flat states under `obs` [N, S] to flat actions in the env's units under `actions`.

    `action_dist_inputs` has the logits of categories; for quantities, the means and then the log
    standard deviations, in the env's units too.
    """

    model_config: dict[str, Any]

    @own_torch_modes()
    def setup(self) -> None:
        """Builds the network. On the learner, the run's own takes its place."""
        shapes = self.model_config["settings"]
        settings = parse({"mask_actions": False} | shapes | {"model": shapes["network"]})
        obs = FlatSpace(self.observation_space, "obs")
        action = FlatSpace(self.action_space, "action")
        window = Window.of(obs.columns, action.columns, with_indices(settings, obs, action))
        self.policy = Policy(
            window, settings.network, torch.Generator(), shapes["network"].get("layer_norm", False)
        )

    def _forward(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        return self._outputs(self._states(batch), None)

    def _forward_exploration(self, batch: dict[str, Any], **kwargs: Any) -> dict[str, Any]:
        states = self._states(batch)
        noise = self.policy.head.noise((len(states),), torch.default_generator)
        return self._outputs(states, noise.to(states.device))

    def _outputs(self, states: torch.Tensor, noise: torch.Tensor | None) -> dict[str, Any]:
        policy, head = self.policy, self.policy.head
        weights, count = policy.unpack(policy.weights), head.num_quantities
        logits = policy.outputs(weights, policy.encoder(states)[None])[0] @ head.class_places.T
        means = policy(states).index_select(-1, head.draw_order)[:, :count]
        stds = (weights.log_std[0] + head.radius[:count].clamp(min=1e-12).log()).expand_as(means)
        inputs = torch.cat([means, stds, logits], dim=-1)
        return {Columns.ACTIONS: policy(states, noise), Columns.ACTION_DIST_INPUTS: inputs}

    def _states(self, batch: dict[str, Any]) -> torch.Tensor:
        states = torch.as_tensor(batch[Columns.OBS]).to(self.policy.weights)
        return states.reshape(len(states), -1)


class MBMPOLearner(TorchLearner):
    """Holds the RLModule, which shares the run's deployed policy."""

    def adopt(self, held: Holdings) -> None:
        """Takes the present policy in place of any earlier one, whose shapes may have differed."""
        module, shapes = self.module[DEFAULT_MODULE_ID], held.state.dynamics.shapes
        module.policy = held.state.agent.policy
        module.model_config = model_config_of(
            shapes.applied_to(held.settings), shapes.architecture.layer_norm
        )

    def configure_optimizers_for_module(self, module_id: str, config: Any = None) -> None:
        """Registers none: the run has its own, whose state is plain arrays."""

    def compute_loss_for_module(self, **kwargs: Any) -> Any:
        """Refuses RLlib's flat batches, which have no task axis."""
        raise TypeError("MB-MPO learns from meta-batches: call algo.train().")
