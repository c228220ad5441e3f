"""Acts with a trained policy in the env's own structure and units, without Ray."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rllib_mbmpo.algorithm.agent import Agent
from rllib_mbmpo.algorithm.observer import Observer
from rllib_mbmpo.algorithm.planning import Planner
from rllib_mbmpo.algorithm.policy import Policy
from rllib_mbmpo.data.episodes import as_float
from rllib_mbmpo.data.spaces import FlatSpace, read_back
from rllib_mbmpo.errors import InputError
from rllib_mbmpo.nets.modes import own_torch_modes


class Actor(nn.Module):
    """The policy with its memory made explicit.

    A memory row holds the observer's, the last state, the last action, and who chose that: 1 for the
    policy, and 2 for a fallback. Zeros start an episode. A plain policy's memory has the width 0.

    Attributes:
        planner: Improves on the policy's actions, if there is one.
    """

    def __init__(
        self, policy: Policy, obs: FlatSpace, action: FlatSpace, observer: Observer | None = None
    ) -> None:
        super().__init__()
        self.policy, self.obs, self.action = policy, obs, action
        self.observer, window = observer or Observer(policy.tracker), policy.window
        self.planner: Planner | None = None
        self._widths = [self.observer.width, len(window.columns), len(window.action), 1]
        self.memory_width = sum(self._widths) if window.lookback or self.observer.width else 0

    @classmethod
    def of(cls, agent: Agent, unit: str = "") -> Actor:
        """Acts with what `agent` has learned, for one of its units or for one that it identifies."""
        return cls(agent.policy, agent.obs, agent.action, agent.observer(unit))

    def forward(
        self,
        obs: Tensor,
        memory: Tensor,
        prev_reward: Tensor,
        prev_action: Tensor | None = None,
        noise: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Maps rows [N, O], [N, M] and [N] to actions [N, A] and the next memory [N, M].

        `prev_action` [N, A] is what was really applied; by default, what we last returned.
        """
        state, observed = self.state(obs, memory, prev_reward, prev_action)
        action = self.choose(state, observed, noise)
        return action, self.memory(observed, state, action)

    def state(
        self, obs: Tensor, memory: Tensor, prev_reward: Tensor, prev_action: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Returns the state [N, S], and the observer's memory."""
        window, observed = self.policy.window, obs[:, :0]
        state = window.start(obs, prev_action)
        if self.memory_width:
            observed, before, asked, chooser = self.parts(memory)
            applied = asked if prev_action is None else prev_action
            state = torch.where(chooser > 0, window.shift(before, applied, prev_reward, obs), state)
        if self.observer.width:
            is_own = (chooser == 1) & self.observer.is_as_asked(asked, applied)
            observed = self.observer(observed, before, applied, state, chooser > 0, is_own)
        return self.observer.coded(state, observed), observed

    def choose(self, state: Tensor, observed: Tensor, noise: Tensor | None = None) -> Tensor:
        """Returns the actions, [N, A]."""
        seen = state + self.observer.offset(observed) if self.observer.width else state
        return self.planner.act(seen) if self.planner else self.policy.forward(seen, noise)

    def parts(self, memory: Tensor) -> tuple[Tensor, ...]:
        """Splits `memory` into the four things that it holds."""
        return memory.split_with_sizes(self._widths, dim=-1)

    def memory(
        self, observed: Tensor, state: Tensor, action: Tensor, is_fallback: Tensor | bool = False
    ) -> Tensor:
        """Returns the memory once `action` has been taken in `state`."""
        memory = torch.cat(
            [observed, state, action, torch.ones_like(action[:, :1]) + is_fallback], dim=-1
        )
        return memory[:, : self.memory_width]

    @own_torch_modes()
    @torch.no_grad()
    def act(
        self,
        obs: Any,
        memory: np.ndarray | None,
        prev_action: Any = None,
        prev_reward: Any = None,
        generator: torch.Generator | None = None,
    ) -> tuple[Any, np.ndarray]:
        """Acts on one observation or a batch, with exploration noise if given a `generator`.

        Returns:
            The action or actions, and the next memory, [N, M]. None starts an episode.
        """
        count, tensors = (
            self.obs.batch_size(obs),
            self.inputs(obs, memory, prev_action, prev_reward),
        )
        device = self.policy.weights.device
        noise = (
            self.policy.head.noise((len(tensors[0]),), generator).to(device) if generator else None
        )
        actions, new_memory = self(*(tensor.to(device) for tensor in tensors), noise=noise)
        rows = actions.cpu().numpy()
        action = self.action.unflatten(rows[0] if count is None else rows, clip=True)
        return action, new_memory.cpu().numpy()

    def inputs(
        self,
        obs: Any,
        memory: np.ndarray | None,
        prev_action: Any,
        prev_reward: Any,
        may_be_dead: bool = False,
    ) -> list[Tensor]:
        """Checks and flattens the arguments of `forward`. With `may_be_dead`, a reading may be NaN."""
        count = self.obs.batch_size(obs)
        size = 1 if count is None else count
        rows = self.obs.flatten(obs, count).reshape(size, len(self.obs.columns))
        if memory is None or not self.memory_width:
            memory = np.zeros((size, self.memory_width))
        elif len(memory) != size:
            raise InputError(f"The episode began with {len(memory)} observation(s), not {size}.")
        begun = bool(memory.any())
        uses_reward = begun and self.policy.window.with_rewards
        if uses_reward and prev_reward is None:
            raise InputError("This policy needs prev_reward: the reward of the last step.")
        inputs = {
            "obs": rows,
            "state": memory,
            "prev_reward": np.broadcast_to(prev_reward if uses_reward else 0.0, size),
        }
        if prev_action is not None and (begun or self.policy.window.with_last_action):
            asked = memory[:, -1 - len(self.action.columns) : -1] + np.where(
                memory[:, -1:] > 0, 0, np.nan
            )
            applied = read_back(prev_action, asked, self.action, count)
            if np.isfinite(applied).all():
                inputs["prev_action"] = applied
        if not may_be_dead and (problem := self.policy.window.dead_reading(rows, self.obs.names)):
            raise InputError(f"obs holds NaN, infinity or a dead reading: {problem}.")
        tensors = {name: as_float(values) for name, values in inputs.items()}
        checked = [name for name in tensors if not (may_be_dead and name in ("obs", "prev_reward"))]
        if bad := [name for name in checked if not tensors[name].isfinite().all()]:
            raise InputError(f"{bad[0]} holds NaN or infinity: {inputs[bad[0]]}.")
        return list(tensors.values())


class LoadedPolicy:
    """The deterministic meta-policy of a checkpoint.

    Attributes:
        observation_space: What it takes.
        action_space: What its actions lie in.
        status: "ok" if the policy chose the last action; or why the fallback did, with the entries.
    """

    def __init__(self, actor: Actor) -> None:
        self._actor = actor
        self._memory: np.ndarray | None = None
        self.status = "ok"
        self.observation_space, self.action_space = actor.obs.space, actor.action.space

    def reset(self) -> None:
        """Forgets the history. Call it at the start of each episode."""
        self._memory = None

    def __call__(self, obs: Any, prev_reward: Any = None, applied_action: Any = None) -> Any:
        """Returns the action for one observation, or the actions for a batch.

        Args:
            obs: As the env gives it, or with a batch axis in front of each array.
            prev_reward: The last step's reward, if trained with `lstm_use_prev_reward`.
            applied_action: What the plant really got last, if not what was last returned. NaN
                stands for that too.
        """
        action, self._memory = self._actor.act(obs, self._memory, applied_action, prev_reward)
        return action
