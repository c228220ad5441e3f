"""All that a run has learned, and the controllers that act on it."""

from __future__ import annotations

from copy import deepcopy
from dataclasses import dataclass

from torch import Tensor, nn

from rllib_mbmpo.algorithm.agent import Agent, check_memory
from rllib_mbmpo.config.choosing import LONGEST_EPISODE, Facts, Shapes, chosen
from rllib_mbmpo.config.options import with_seed
from rllib_mbmpo.config.settings import Settings
from rllib_mbmpo.control.baseline import Baseline
from rllib_mbmpo.control.controller import Controller, Following, Rule
from rllib_mbmpo.control.drift import watch
from rllib_mbmpo.control.exploration import REGRESSED_STEPS, Blending, Random, Shielded, TurningBack
from rllib_mbmpo.control.noise import COLOUR, Draws
from rllib_mbmpo.control.tracking import Tracker
from rllib_mbmpo.data.buffer import ReplayBuffer
from rllib_mbmpo.data.dataset import Dataset
from rllib_mbmpo.data.entries import with_indices
from rllib_mbmpo.data.ledger import Ledger
from rllib_mbmpo.data.seeds import Purpose, derive_seed
from rllib_mbmpo.data.spaces import FlatSpace
from rllib_mbmpo.data.window import Window
from rllib_mbmpo.model.dynamics import Dynamics
from rllib_mbmpo.model.units import Identifier, task_units
from rllib_mbmpo.nets.modes import own_torch_modes


class State(nn.Module):
    """The models, the policy and its tracker. Learning makes a new state, and leaves this one alone."""

    @own_torch_modes()
    def __init__(
        self, obs: FlatSpace, action: FlatSpace, settings: Settings, shapes: Shapes
    ) -> None:
        """Builds untrained networks. `settings` must give entries by index."""
        super().__init__()
        built = chosen(settings, shapes, Facts(len(obs.columns), len(action.columns)))
        self.window = Window.of(obs.columns, action.columns, built)
        check_memory(self.window, built)
        self.dynamics = Dynamics(self.window, settings, shapes)
        self.agent = Agent(self.window, settings, shapes.architecture.layer_norm)
        self.tracker = Tracker(self.window)

    def on_cpu(self) -> State:
        """Returns the state where controllers need it."""
        return self if self.dynamics.codes.device.type == "cpu" else deepcopy(self).cpu()

    @own_torch_modes()
    def controller(self, code: Tensor | None = None, seed: int | None = None) -> Controller:
        """Returns the meta-policy as users get it, on the CPU, with its noise if given a `seed`.

        In a fleet, it acts on the unit with `code`. Without one it identifies the unit as it runs.
        """
        own = self.on_cpu()
        draws = None if seed is None else Draws(own.agent.policy.head, seed)
        return own.wrapped(Following(own.agent.policy, draws=draws), code)

    @own_torch_modes()
    def explorer(
        self, ledger: Ledger, settings: Settings, episode: int, unit: str, baseline: Baseline | None
    ) -> Controller:
        """Returns what acts in a training episode: chance at first, then each adapted policy in turn.

        With a `baseline` it is that, and as much of the policy as has been borne out.
        """
        own, seed = self.on_cpu(), derive_seed(settings.seed, Purpose.EPISODE, episode)
        agent, dynamics, window = own.agent, own.dynamics, self.window
        code = dynamics.code_of(unit, ledger)
        shield = dynamics.ensemble if dynamics.findings.fits and window.limited else None
        if baseline is not None:
            share = 0.0 if unit and code is None else agent.record.share
            return own.wrapped(
                Blending(baseline, agent.policy, share, shield, seed), code, share < 1
            )
        if not agent.record.updates:
            random = Random(window, seed, COLOUR)
            if not window.limited:
                return Controller(window, random)
            return Controller(
                window, TurningBack(random, dynamics.view(ledger).recent(REGRESSED_STEPS))
            )
        tasks = [
            task
            for task, units in enumerate(self.task_units(ledger, settings))
            if not unit or ledger.monitor.latest_regimes.get(unit) in units
        ]
        weights = agent.adapted[[tasks[episode % len(tasks)]]] if tasks else None
        rule: Rule = Following(agent.policy, weights, Draws(agent.policy.head, seed, COLOUR))
        return own.wrapped(Shielded(rule, agent.policy, shield) if shield else rule, code)

    def task_units(self, ledger: Ledger, settings: Settings) -> list[list[int]]:
        """Returns the fitted regimes of a fleet that each task stands for."""
        regimes = ledger.monitor.regimes[: len(self.dynamics.codes)]
        return task_units(regimes, settings.environment.units, len(self.agent.adapted))

    def wrapped(self, rule: Rule, code: Tensor | None, is_shared: bool = False) -> Controller:
        """Gives `rule` its history, the trims, and the `code` of its unit or what identifies that."""
        ensemble, codes = self.dynamics.ensemble, self.dynamics.codes
        unit = (
            code.cpu() if code is not None else Identifier(ensemble, codes) if len(codes) else None
        )
        return Controller(self.window, rule, self.tracker, unit, is_shared)


@dataclass
class Holdings:
    """What a checkpoint keeps of a run, besides its progress.

    Attributes:
        obs: The flat form of an observation.
        action: That of an action.
        settings: The user's, with a seed and with entries by index. None stands for automatic.
        ledger: The real steps.
        state: What has been learned from them. Each round replaces it.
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
        """Has no step, and untrained networks. Refuses settings that cannot hold for these spaces."""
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
        found = self.state.dynamics.findings
        widths = (len(self.obs.columns), len(self.action.columns))
        facts = Facts(*widths, found.episode_limit or LONGEST_EPISODE, found.fitted_rows)
        return chosen(self.settings, self.state.dynamics.shapes, facts)

    def episode_length(self, stated: int | None, default: int) -> int:
        """Returns the `stated` limit; or how long the env has let its episodes run, or else `default`."""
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
        """Is `State.controller` for a unit by its name."""
        return self.state.controller(self.state.dynamics.code_of(unit, self.ledger), seed)
