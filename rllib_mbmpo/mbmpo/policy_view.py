"""The meta-policy with the acting methods of RLlib's former `Policy`."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from ray.rllib.core import DEFAULT_MODULE_ID
from torch import Tensor

from rllib_mbmpo.algorithm.policy import Policy
from rllib_mbmpo.control.onnx_export import export_onnx
from rllib_mbmpo.control.serving import LoadedPolicy
from rllib_mbmpo.data.seeds import Purpose, derive_seed, torch_generator
from rllib_mbmpo.errors import InputError, warn
from rllib_mbmpo.run import Run
from rllib_mbmpo.state import State
from rllib_mbmpo.storage.locations import folder_for


class PolicyView:
    """Acts with whatever meta-policy the run holds now, also after a restore."""

    def __init__(self, run: Run) -> None:
        self._run, held = run, run.held
        self.observation_space, self.action_space = held.obs.space, held.action.space
        # Apart from training's streams, so that acting by hand does not change a run.
        self._exploration = torch_generator(derive_seed(held.settings.seed, Purpose.ACT))
        self._served: tuple[State, LoadedPolicy] | None = None
        self._explores = False

    @property
    def _policy(self) -> LoadedPolicy:
        held = self._run.held
        if self._served is None or self._served[0] is not held.state:
            state = held.state.on_cpu()
            controller = state.wrapped(partial(self._choose, state.agent.policy), None)
            self._served = held.state, LoadedPolicy(controller, held.obs, held.action)
        return self._served[1]

    def _choose(self, policy: Policy, state: Tensor, offset: Tensor | float, _: int) -> Tensor:
        noise = policy.head.noise((len(state),), self._exploration) if self._explores else None
        return policy.forward(state + offset, noise)

    @staticmethod
    def check_id(policy_id: str) -> None:
        """Refuses any policy but the default one."""
        if policy_id != DEFAULT_MODULE_ID:
            raise InputError(f"There is one policy, {DEFAULT_MODULE_ID!r}, and no {policy_id!r}.")

    def get_initial_state(self) -> list[np.ndarray]:
        """Returns the `state` for an episode's first step; empty for a policy without memory."""
        width = self._policy.controller.memory_width
        return [np.zeros(width, dtype=np.float32)] if width else []

    def compute_single_action(
        self,
        obs: Any,
        state: Sequence[np.ndarray] | None = None,
        *,
        prev_action: Any = None,
        prev_reward: float | None = None,
        explore: bool | None = False,
        policy_id: str = DEFAULT_MODULE_ID,
    ) -> tuple[Any, list[np.ndarray], dict[str, Any]]:
        """Returns `(action, next_state, info)`. `MBMPO.compute_single_action` explains the arguments."""
        self.check_id(policy_id)
        policy, memory, network = self._policy, self._memory(state), self._run.held.settings.network
        if memory is not None and policy.obs.batch_size(obs) is not None:
            raise InputError("A state belongs to one observation. For batches, use load_policy.")
        if memory is not None and prev_action is None:
            if network.use_lstm and network.lstm_use_prev_action:
                raise InputError("This policy needs prev_action: the action of the last step.")
        policy.memory, self._explores = memory, bool(explore)
        action = policy(obs, prev_reward, prev_action)
        return (
            action,
            [policy.memory[0]] if policy.memory is not None and policy.memory.size else [],
            {},
        )

    def _memory(self, state: Sequence[np.ndarray] | None) -> np.ndarray | None:
        width = self._policy.controller.memory_width
        if not width:
            return None
        if state is None or not len(state):
            advice = (
                "Start each episode with get_initial_state(), then pass the state that "
                "the last call returned."
            )
            if self._run.held.settings.asks_for_history:
                raise InputError(f"This policy has a history, so it needs state. {advice}")
            warn(
                f"This policy has a memory, so all calls without state count as one episode. {advice}"
            )
            kept = self._policy.memory
            return kept if kept is not None and len(kept) == 1 else None
        # Zeros of any shape start an episode: 2023 scripts often build them by hand.
        if not any(np.any(part) for part in state):
            return None
        if np.shape(state[0]) != (width,) or len(state) != 1:
            raise InputError(
                f"state must be what the last call returned: one array of {width} values."
            )
        return np.asarray(state)

    def for_each(
        self,
        observations: Mapping[Any, Any],
        state: Mapping[Any, Any] | None,
        *,
        prev_action: Sequence[Any] | None = None,
        prev_reward: Sequence[float] | None = None,
        full_fetch: bool = False,
        **options: Any,
    ) -> Any:
        """Returns a dict of actions; or, given a `state`, `(actions, states, infos)`."""
        if not isinstance(observations, Mapping):
            raise InputError(
                "compute_actions takes a dict of observations. For batches, use load_policy."
            )
        triples = {
            key: self.compute_single_action(
                obs,
                (state or {}).get(key, self.get_initial_state()) if state is not None else None,
                prev_action=None if prev_action is None else prev_action[index],
                prev_reward=None if prev_reward is None else prev_reward[index],
                **options,
            )
            for index, (key, obs) in enumerate(observations.items())
        }
        parts = tuple({key: triple[i] for key, triple in triples.items()} for i in range(3))
        return parts if state is not None or full_fetch else parts[0]

    def export_model(self, export_dir: Any, onnx: int | None = None) -> None:
        """Writes `model.onnx` in our own opset; or `model.pt`, from flat states to flat actions."""
        held = self._run.held
        with folder_for(export_dir) as folder:
            if onnx:
                logs = held.ledger.dataset.rows.logs
                export_onnx(held.controller(), held.obs, held.action, logs, folder / "model.onnx")
            else:
                torch.save(held.state.on_cpu().agent.policy, folder / "model.pt")
