"""All that a run has learned, and the controllers that act on it."""

from __future__ import annotations

from copy import deepcopy
from dataclasses import replace
from functools import partial

from torch import Tensor, nn

from rllib_mbmpo.algorithm.agent import Agent, check_memory
from rllib_mbmpo.config.choosing import Facts, Shapes, chosen
from rllib_mbmpo.config.settings import Settings
from rllib_mbmpo.control.baseline import Baseline
from rllib_mbmpo.control.blending import EXCITATION, Blending, Excitation
from rllib_mbmpo.control.controller import Controller, Following, Rule
from rllib_mbmpo.control.exploration import REGRESSED_STEPS, Random, Shielded, TurningBack
from rllib_mbmpo.control.noise import COLOUR, Draws
from rllib_mbmpo.control.tracking import Tracker
from rllib_mbmpo.data.ledger import Ledger
from rllib_mbmpo.data.plant import Plant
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
        self.window = Window.of(obs.columns, action.columns, settings, shapes)
        check_memory(self.window, built)
        self.dynamics = Dynamics(self.window, settings, shapes)
        self.agent = Agent(self.window, settings, shapes.architecture.layer_norm)
        self.tracker = Tracker(self.window)

    def with_dynamics(self, dynamics: Dynamics, plant: Plant, settings: Settings) -> State:
        """Returns a copy around newly fitted `dynamics`. If their window is new, so is its policy."""
        if dynamics.window == self.window:
            new = deepcopy(self, {id(self.dynamics): dynamics})
        else:
            new = State(plant.obs, plant.action, settings, dynamics.shapes).to(
                dynamics.codes.device
            )
            new.dynamics, new.agent.record = dynamics, replace(self.agent.record, share=0.0)
        new.agent.rescale_inputs(dynamics.ensemble.encoder)
        return new

    def on_cpu(self) -> State:
        """Returns this state, or a copy on the CPU if it is on a GPU. Real steps are taken on the CPU."""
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
        """Returns a training episode's controller: random at first, then each adapted policy in turn.

        With a `baseline`, the two controllers' actions are blended by the policy's present share.
        """
        own, seed = self.on_cpu(), derive_seed(settings.seed, Purpose.EPISODE, episode)
        agent, dynamics, window = own.agent, own.dynamics, self.window
        code = dynamics.code_of(unit, ledger)
        shield = dynamics.ensemble if dynamics.findings.fits and window.limited else None
        size = EXCITATION if settings.excitation is None else settings.excitation
        excitation = partial(Excitation, agent.policy, size, dynamics.findings.uncertainty, seed)
        if baseline is not None:
            share = 0.0 if unit and code is None else agent.record.share
            blending = Blending(baseline, agent.policy, share, excitation(), shield, seed)
            return own.wrapped(blending, code, share < 1)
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
        if settings.excitation is not None:
            rule = excitation().around(Following(agent.policy))
        return own.wrapped(Shielded(rule, agent.policy, shield) if shield else rule, code)

    def task_units(self, ledger: Ledger, settings: Settings) -> list[list[int]]:
        """Returns the fitted regimes of a fleet that each task stands for."""
        regimes = ledger.monitor.regimes[: len(self.dynamics.codes)]
        return task_units(regimes, settings.environment.units, len(self.agent.adapted))

    def wrapped(self, rule: Rule, code: Tensor | None, is_shared: bool = False) -> Controller:
        """Wraps `rule` in a controller with a history, trims, and a unit's `code` or its identifier."""
        ensemble, codes = self.dynamics.ensemble, self.dynamics.codes
        unit = (
            code.cpu() if code is not None else Identifier(ensemble, codes) if len(codes) else None
        )
        return Controller(self.window, rule, self.tracker, unit, is_shared)
