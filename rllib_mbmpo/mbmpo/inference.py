"""The part of `MBMPO` that acts on the user's observations."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from ray.rllib.core import DEFAULT_MODULE_ID

from rllib_mbmpo.errors import InputError
from rllib_mbmpo.mbmpo.building import Building
from rllib_mbmpo.seeding import Purpose, derive_seed, torch_generator


class Inference(Building):
    """Acts with the meta-policy."""

    def get_initial_state(self) -> list[np.ndarray]:
        """Returns the `state` for an episode's first step; empty for a policy without history."""
        width = self._actor.memory_width
        return [np.zeros(width, dtype=np.float32)] if width else []

    def compute_single_action(
        self,
        observation: Any = None,
        state: Sequence[np.ndarray] | None = None,
        *,
        prev_action: Any = None,
        prev_reward: float | None = None,
        explore: bool | None = False,
        full_fetch: bool = False,
        policy_id: str = DEFAULT_MODULE_ID,
        obs: Any = None,
    ) -> Any:
        """Returns an action within the action space, in the env's units and dtype.

        Args:
            observation: As the env gives it.
            state: From `get_initial_state()` or the last call. A policy with history needs it.
            prev_action: The action last applied. `lstm_use_prev_action` needs it after the first
                step. Otherwise it defaults to the action last returned.
            prev_reward: The last reward. `lstm_use_prev_reward` needs it after the first step.
            explore: Whether to add the policy's noise.
            full_fetch: Whether to return the triple even without a `state`.
            policy_id: There is only the default one.
            obs: Another name for `observation`.

        Returns:
            The action; or, given a `state`, `(action, next_state, info)`.
        """
        _check_policy_id(policy_id)
        observation = obs if observation is None else observation
        memory = self._memory(state)
        if memory is not None and self._actor.obs.batch_size(observation) is not None:
            raise InputError("A state belongs to one observation. For batches, use load_policy.")
        network = self._agent.settings.network
        if memory is not None and prev_action is None:
            if network.use_lstm and network.lstm_use_prev_action:
                raise InputError("This policy needs prev_action: the action of the last step.")
        generator = self._exploration if explore else None
        action, memory = self._actor.act(observation, memory, prev_action, prev_reward, generator)
        if state is None and not full_fetch:
            return action
        return action, [memory[0]] if self._actor.memory_width else [], {}

    compute_action = compute_single_action

    def _memory(self, state: Sequence[np.ndarray] | None) -> np.ndarray | None:
        width = self._actor.memory_width
        if not width:
            return None
        if state is None or not len(state):
            raise InputError(
                "This policy has a history, so it needs state. Start each episode with "
                "get_initial_state(), then pass the state that the last call returned."
            )
        # Zeros of any shape start an episode: 2023 scripts often build them by hand.
        if not any(np.any(part) for part in state):
            return None
        if np.shape(state[0]) != (width,) or len(state) != 1:
            raise InputError(
                f"state must be what the last call returned: one array of {width} values."
            )
        return np.asarray(state)

    @cached_property
    def _exploration(self) -> torch.Generator:
        """Apart from training's streams, so that acting by hand does not change a run."""
        return torch_generator(derive_seed(self._agent.settings.seed, Purpose.ACT))

    def get_module(self, module_id: str = DEFAULT_MODULE_ID) -> Any:
        """Returns the RLModule, which always holds the present meta-policy."""
        return self._learner.module.get(module_id)

    def set_weights(self, weights: dict[str, Any]) -> None:
        """Replaces the meta-policy with what `get_weights` returned."""
        self.learner_group.set_weights(weights)
        self._agent.adapted.copy_(self._agent.policy.weights.detach())

    def get_policy(self, policy_id: str = DEFAULT_MODULE_ID) -> PolicyView:
        """Returns what 2023 scripts use of a `Policy`."""
        _check_policy_id(policy_id)
        return PolicyView(self)


class PolicyView:
    """The meta-policy with the acting methods of RLlib's former `Policy`."""

    def __init__(self, algo: Inference) -> None:
        self._algo = algo
        self.observation_space = algo._simulator.obs.space
        self.action_space = algo._simulator.action.space

    def get_initial_state(self) -> list[np.ndarray]:
        """Like the algorithm's."""
        return self._algo.get_initial_state()

    def compute_single_action(self, obs: Any, state: Any = None, **options: Any) -> Any:
        """Like the algorithm's, but always returns `(action, next_state, info)`."""
        return self._algo.compute_single_action(obs, state, full_fetch=True, **options)


def _check_policy_id(policy_id: str) -> None:
    if policy_id != DEFAULT_MODULE_ID:
        raise InputError(f"There is one policy, {DEFAULT_MODULE_ID!r}, and no {policy_id!r}.")
