"""The settings, the real steps and the learned state of one run."""

from __future__ import annotations

from dataclasses import dataclass

from rllib_mbmpo.config.choosing import Shapes
from rllib_mbmpo.config.options import with_seed
from rllib_mbmpo.config.settings import Settings
from rllib_mbmpo.control.baseline import Baseline
from rllib_mbmpo.control.controller import Controller
from rllib_mbmpo.control.drift import watch
from rllib_mbmpo.data.buffer import ReplayBuffer
from rllib_mbmpo.data.dataset import Dataset
from rllib_mbmpo.data.entries import with_indices
from rllib_mbmpo.data.ledger import Ledger
from rllib_mbmpo.data.spaces import FlatSpace
from rllib_mbmpo.state import State


@dataclass
class Holdings:
    """What a checkpoint keeps of a run, besides its progress.

    Attributes:
        obs: The flat form of an observation.
        action: The flat form of an action.
        settings: The user's, with a seed and with entries by index. None stands for automatic.
        ledger: The real steps.
        state: The models and the policy. Each round of learning replaces the state.
    """

    obs: FlatSpace
    action: FlatSpace
    settings: Settings
    ledger: Ledger
    state: State

    @classmethod
    def new(
        cls, obs: FlatSpace, action: FlatSpace, settings: Settings, shapes: Shapes | None = None
    ) -> Holdings:
        """Starts with no steps and untrained networks. Refuses settings that do not fit the spaces."""
        settings = with_indices(with_seed(settings), obs, action)
        if settings.environment.baseline is not None:
            Baseline(settings.environment.baseline, obs, action, is_imagined=True)
        state = State(obs, action, settings, shapes or Shapes.at_start(settings, len(obs.columns)))
        return cls(
            obs, action, settings, Ledger(Dataset(len(obs.columns), len(action.columns))), state
        )

    @property
    def budget(self) -> float:
        """The real steps that may still be taken."""
        return self.ledger.budget(self.settings.max_real_steps)

    def buffer(self) -> ReplayBuffer:
        """Returns the real steps so far, with all that the fits have inferred about them."""
        return self.state.dynamics.view(self.ledger)

    def values(self) -> Settings:
        """Returns the settings with the values of the last round."""
        return self.state.dynamics.values(self.settings)

    def episode_length(self, stated: int | None, default: int) -> int:
        """Returns the `stated` time limit, or else the longest truncated episode, or else `default`."""
        longest = max(
            self.ledger.account.longest_truncated, self.state.dynamics.findings.clock_length
        )
        return stated or longest or default

    def watch(self, is_logged: bool = False) -> None:
        """Looks at the new steps for broken limits and for drift."""
        watch(self.ledger, self.state.dynamics, self.obs.names, is_logged)

    def real_baseline(self) -> Baseline | None:
        """Returns the controller in service for a new real episode, if there is one."""
        given = self.settings.environment.baseline
        return None if given is None else Baseline(given, self.obs, self.action)

    def controller(self, unit: str = "", seed: int | None = None) -> Controller:
        """Returns the deployed policy for the `unit` of that name; with noise, if given a `seed`."""
        return self.state.controller(self.state.dynamics.code_of(unit, self.ledger), seed)
