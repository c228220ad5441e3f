"""The ensemble of dynamics models, evaluated as one batched network."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rllib_mbmpo.config.choosing import Shapes
from rllib_mbmpo.config.settings import DynamicsSettings
from rllib_mbmpo.data.columns import Column, num_features
from rllib_mbmpo.data.episodes import Transitions
from rllib_mbmpo.data.seeds import gumbel_noise, seeded_globals
from rllib_mbmpo.data.spaces import LARGEST_VALUE
from rllib_mbmpo.data.window import Window
from rllib_mbmpo.model.loss import Prediction, Target
from rllib_mbmpo.model.outcomes import Outcomes
from rllib_mbmpo.model.prior import LinearPrior, Physics, inputs_that_matter
from rllib_mbmpo.nets.custom import CustomNetwork, Network
from rllib_mbmpo.nets.encoder import Encoder, mean_and_std
from rllib_mbmpo.nets.networks import MLP, Layers, derived

ERROR_OFFSET = 2.0
NEVER_WRAPPED = -(2.0**100)
SAMPLE_ROWS = 16  # This many stored steps show whether a loaded `dynamics_fn` is the run's own.
UNSEEN_CLASS = 100.0  # A class that the data lacks counts as this many stds outside the data.


class Examples(NamedTuple):
    """Real steps as tensors: [N, S], [N, A], [N], [N, O] and [N]."""

    state: Tensor
    action: Tensor
    reward: Tensor
    next_obs: Tensor
    terminated: Tensor


class Ensemble(nn.Module):
    """Predicts the next observation, the reward and termination, in the env's units.

    A member's outputs are, in order: the standardised change of each quantity, the standardised
    reward, a logit per class of each category, each quantity's expected absolute error if the
    members are probabilistic, and a logit for termination. All scaling is held in buffers, so a
    copy of the module is the whole model. `gain` is 1, except in a model of version 0.3 or earlier
    that filters a noisy sensor: there it is the Kalman gain.
    """

    def __init__(
        self,
        window: Window,
        settings: DynamicsSettings,
        generator: torch.Generator,
        dynamics_fn: Callable[..., Tensor] | None,
        shapes: Shapes,
    ) -> None:
        super().__init__()
        architecture = shapes.architecture
        self.window, self.size = window, settings.ensemble_size
        self.has_exogenous = bool(window.exogenous)  # torch.compile cannot trace a cached property.
        self.dynamics_fn = dynamics_fn and Physics(dynamics_fn)
        known = (Column(),) * len(window.obs) * bool(dynamics_fn)
        self.encoder = Encoder(window.plant_columns + window.action + known, window.successors)
        self.obs_encoder = Encoder(tuple(replace(c, period=0.0) for c in window.obs), {})
        quantities = [i for i, column in enumerate(window.obs) if not column.classes]
        categories = [i for i, column in enumerate(window.obs) if column.classes]
        self.num_quantities, self.num_categories = len(quantities), len(categories)
        self.num_noisy = self.num_quantities if architecture.process_noise else 0
        num_outputs = self.obs_encoder.width + self.num_noisy + 2
        self.prior: LinearPrior | None = None
        if dynamics_fn or window.length > 1 or shapes.linear_prior:
            self.prior = LinearPrior(self.encoder.width, self.num_quantities)
        self.network: Network = MLP(
            (self.encoder.width, *settings.fcnet_hiddens, num_outputs),
            settings.fcnet_activation,
            architecture.skip_connection,
            residual=architecture.residual,
            fourier_inputs=num_features(window.obs) * architecture.fourier_features,
        )
        if settings.custom_model:
            self.network = CustomNetwork(settings.custom_model, self.encoder.width, num_outputs)
        self.weights = nn.Parameter(self.network.initial(self.size, generator, last_scale=0.3))
        self.outcomes: Outcomes | None = None
        if architecture.reward_network:
            self.outcomes = Outcomes(window.obs, self.encoder.width, generator)

        self._add_scaling()
        self._add_layout(quantities, categories, num_outputs)
        if dynamics_fn:
            width = 2 * len(window.obs) + len(window.action)
            self.physics_sample = nn.Buffer(torch.zeros(SAMPLE_ROWS, width))
        hidden = window.set_points if self.outcomes else {}  # A joint reward needs the set points.
        places = [
            num_features(window.columns[: first + i]) for first in window.obs_starts for i in hidden
        ]
        self.has_set_points, self.is_plants = bool(places), derived(torch.ones(self.encoder.width))
        self.is_plants[places] = 0
        self.is_seen = nn.Buffer(self.is_plants.clone(), persistent=self.has_set_points)

    def _add_scaling(self) -> None:
        """Adds what each fit takes from the data."""
        regressed, entries = self.num_quantities + 1, len(self.window.obs)
        self.target_mean = nn.Buffer(torch.zeros(regressed))
        self.target_std = nn.Buffer(torch.zeros(regressed))
        self.low = nn.Buffer(torch.zeros(regressed))
        self.high = nn.Buffer(torch.zeros(regressed))
        self.can_terminate = nn.Buffer(torch.tensor(False))
        self.termination_scale = nn.Buffer(torch.tensor([2.0, 0.0]))  # Slope and offset.
        unbounded = torch.tensor([[-LARGEST_VALUE], [LARGEST_VALUE]])
        self.input_range = nn.Buffer(unbounded.repeat(1, self.encoder.width))
        self.obs_std = nn.Buffer(torch.ones(self.num_quantities))
        self.turn_starts = nn.Buffer(torch.full((self.num_quantities,), NEVER_WRAPPED))
        self.final_reward: float | None = None  # What a terminal step is fitted to, if not its own.
        self.reward_bounds = (-math.inf, math.inf)
        self.usual_errors = nn.Buffer(torch.zeros(entries))
        self.flag_values = nn.Buffer(torch.zeros(2, entries))
        self.has_flags = False
        self.register_load_state_dict_post_hook(_note_flags)
        self.gain = nn.Buffer(torch.ones(entries))

    def _add_layout(self, quantities: list[int], categories: list[int], num_outputs: int) -> None:
        """Adds what is known of each entry, and where it lies among the outputs."""
        obs, limited = self.window.obs, self.window.limited
        self.is_exogenous = derived([column.exogenous for column in obs])
        self.exogenous_entries = derived(self.window.exogenous, torch.long)
        self.is_category = derived([bool(column.classes) for column in obs])
        self.column_order = derived(torch.tensor(quantities + categories).argsort())
        self.limited = derived(limited, torch.long)
        self.limits = derived(_lows_and_highs([obs[i].limits for i in limited]))

        self.quantities = derived(quantities, torch.long)
        self.periods = derived([obs[i].period for i in quantities])
        bounds = [(obs[i].low, obs[i].high) for i in quantities]
        self.space_bounds = derived(_lows_and_highs([*bounds, (-math.inf, math.inf)]))
        others = num_outputs - len(quantities)
        self.is_learned = derived([not obs[i].exogenous for i in quantities] + [True] * others)

        classes = torch.tensor([obs[i].classes for i in categories], dtype=torch.long)
        self.max_classes = int(classes.max()) if categories else 0
        ranks = torch.arange(self.max_classes)
        self.class_padding = derived(ranks >= classes[:, None])
        slots = len(quantities) + 1 + (classes.cumsum(0) - classes)[:, None] + ranks
        self.class_slots = derived(slots.masked_fill(self.class_padding, 0))
        self.class_features = derived(self.obs_encoder.is_class.nonzero()[:, 0])
        self.real_classes = derived((~self.class_padding).flatten().nonzero()[:, 0])
        self.first_class = derived([float(obs[i].low) for i in categories])

    def noise(self, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
        """Draws what `shape` steps need, on the CPU: normal, Gumbel and logistic noise.

        The logistic noise decides termination. A rollout's first value also picks its draw
        from the prior's posterior.
        """
        normal = torch.randn(*shape, self.num_noisy, generator=generator)
        gumbel = gumbel_noise((*shape, self.num_categories * self.max_classes), generator)
        logistic = torch.rand(*shape, int(self.num_noisy > 0), generator=generator).logit(1e-6)
        return torch.cat([normal, gumbel, logistic], dim=-1)

    def _quantities(self, state: Tensor) -> Tensor:
        obs = self.window.latest(state)
        return obs.index_select(-1, self.quantities) if self.num_categories else obs

    def _regressed(self, examples: Examples) -> Tensor:
        change = self._quantities(examples.next_obs) - self._quantities(examples.state)
        return torch.cat([self._wrapped(change, -self.periods / 2), examples.reward[:, None]], -1)

    def _wrapped(self, quantities: Tensor, starts: Tensor) -> Tensor:
        """Brings each angle into the turn that begins at its entry of `starts`."""
        if not self.encoder.has_angles:
            return quantities
        wraps = (self.periods > 0) & (starts != NEVER_WRAPPED)
        period, first = torch.where(wraps, self.periods, 1.0), torch.where(wraps, starts, 0.0)
        return torch.where(wraps, (quantities - first).remainder(period) + first, quantities)

    def calibrate(self, examples: Examples, is_whole: Tensor) -> None:
        """Takes the scaling, and the range that predictions may not leave, from training data.

        The prior rests on the examples whose history `is_whole`, and not filled in.
        """
        self.encoder.calibrate(self._joined(examples.state, examples.action))
        mean, std = mean_and_std(self._regressed(examples))
        self.target_mean.copy_(mean)
        self.target_std.copy_(std)
        inputs = self.encoder(self._joined(examples.state, examples.action))
        changes = self.targets(examples)[:, : self.num_quantities]
        if self.has_set_points:
            learned = changes[is_whole][:, self.is_learned[: self.num_quantities]]
            self.is_seen.copy_(inputs_that_matter(inputs[is_whole], learned, self.is_plants))
            inputs = inputs * self.is_seen
        self.input_range.copy_(torch.stack(inputs.aminmax(dim=0)))
        if self.prior:
            self.prior.fit(inputs, changes, is_whole, self.window.length > 1)
        if self.dynamics_fn:
            rows = torch.linspace(0, len(inputs) - 1, SAMPLE_ROWS).long()
            given = self.window.latest(examples.state)[rows], examples.action[rows]
            with seeded_globals(0):
                self.physics_sample.copy_(torch.cat([*given, self.dynamics_fn(*given)], dim=1))
        self.gain.fill_(1.0)
        self.can_terminate.copy_(examples.terminated.any())
        self.flag_values.copy_(flag_values(self.window.latest(examples.state), examples.next_obs))
        _note_flags(self)

        seen = torch.cat([self._quantities(examples.state), self._quantities(examples.next_obs)])
        seen = torch.cat([seen, examples.reward.repeat(2)[:, None]], dim=-1)
        low, high = seen.aminmax(dim=0)
        std = mean_and_std(seen[:, :-1])[1]
        self.obs_std.copy_(torch.where(std > 0, std, 1.0))
        jumps = self._quantities(examples.next_obs) - self._quantities(examples.state)
        first = (low[:-1] + high[:-1] - self.periods) / 2
        has_wrapped = (jumps.abs() > self.periods / 2).any(0)
        self.turn_starts.copy_(torch.where(has_wrapped, first, NEVER_WRAPPED))
        # Observations may go well past the data, but rewards hardly: the policy would go there.
        margin = (high - low) * seen.new_tensor([10.0] * self.num_quantities + [0.25])
        # The data outranks the space: some envs leave their declared bounds.
        self.low.copy_(torch.minimum(low, torch.maximum(low - margin, self.space_bounds[0])))
        self.high.copy_(torch.maximum(high, torch.minimum(high + margin, self.space_bounds[1])))

    def has_its_physics(self) -> bool:
        """Says whether `dynamics_fn` still gives the results that it gave at the last fit."""
        if not (self.dynamics_fn and self.physics_sample.any()):
            return True
        widths = [len(self.window.obs), len(self.window.action), len(self.window.obs)]
        obs, action, reached = self.physics_sample.split(widths, dim=1)
        with seeded_globals(0):
            difference = (self.dynamics_fn(obs, action) - reached).abs()
        return bool((difference <= 1e-3 * self.change_stds() + 1e-5 * reached.abs()).all())

    def inputs(self, state: Tensor, action: Tensor) -> Tensor:
        """Encodes `state` [..., S] and `action` [..., A]."""
        inputs = self.encoder.forward(self._joined(state, action))
        return inputs * self.is_seen if self.has_set_points else inputs

    def _joined(self, state: Tensor, action: Tensor) -> Tensor:
        """Joins the inputs, without the last action: under feedback it would mask `action`'s effect.

        The change that a `dynamics_fn` predicts comes last.
        """
        if self.window.with_last_action:
            state = state[..., : len(self.window.plant_columns)]
        if self.dynamics_fn is None:
            return torch.cat([state, action], dim=-1)
        obs = self.window.latest(state)
        change = self.difference(self.dynamics_fn(obs, action), obs)
        return torch.cat([state, action, change], dim=-1)

    def raw_outputs(self, members: Layers, inputs: Tensor, draws: Tensor | None = None) -> Tensor:
        """Evaluates the networks, and the prior's `draws`. An exogenous quantity's output is 0."""
        if self.prior:  # What lies beyond the data is left to it, since it extrapolates better.
            outputs = self.prior(
                self.network(members, inputs.clamp(*self.input_range)), inputs, draws
            )
        else:
            outputs = self.network(members, inputs)
        return outputs * self.is_learned if self.has_exogenous else outputs

    def novelty(self, state: Tensor, action: Tensor) -> Tensor:
        """Returns how far the inputs lie outside the range of the data, in its stds, [...]."""
        inputs = self.inputs(state, action)
        beyond = inputs - inputs.clamp(*self.input_range)
        return torch.where(self.encoder.is_class, UNSEEN_CLASS * beyond, beyond).norm(dim=-1)

    def is_out_of_reach(self, state: Tensor) -> Tensor:
        """Says whether the observation lies beyond the range that predictions may not leave, [...]."""
        quantities = self._quantities(state)
        return (quantities != quantities.clamp(self.low[:-1], self.high[:-1])).any(-1)

    def learned_rewards(self, steps: Transitions) -> np.ndarray:
        """Returns the rewards of `steps` without outliers, and without a terminal step's jump."""
        rewards = np.where(steps.terminated, steps.reward, steps.reward.clip(*self.reward_bounds))
        if self.final_reward is None:
            return rewards
        return np.where(steps.terminated, self.final_reward, rewards)

    def targets(self, examples: Examples) -> Tensor:
        """Returns what the outputs should be, [N, D], with 0 or 1 in place of each logit."""
        std = torch.where(self.target_std > 0, self.target_std, 1.0)
        regressed = (self._regressed(examples) - self.target_mean) / std
        classes = self.obs_encoder.unscaled(examples.next_obs).index_select(-1, self.class_features)
        return torch.cat([regressed, classes, examples.terminated[:, None].to(std)], dim=-1)

    def for_loss(
        self, outputs: Tensor, targets: Tensor, can_terminate: bool
    ) -> tuple[Prediction, Target]:
        """Names the parts of raw `outputs` and of their `targets`."""
        means, ends = self.num_quantities + 1, int(can_terminate)
        log_probs = self.class_log_probs(outputs) if self.num_categories else outputs[..., :0]
        logit = outputs[..., -1:][..., :ends]
        return (
            Prediction(outputs[..., :means], self._expected_error(outputs), log_probs, logit),
            Target(targets[..., :means], targets[..., means:-1], targets[..., -1:][..., :ends]),
        )

    def members(self, indices: Tensor | None = None) -> Layers:
        """Returns the layers of the members in `indices` [K], which may repeat; by default all."""
        weights = self.weights.detach()
        return self.network.unpack(weights if indices is None else weights[indices])

    def forward(
        self, members: Layers, state: Tensor, action: Tensor, draws: Tensor | None = None
    ) -> Tensor:
        """Returns raw outputs [K, N, D] for `state` [K, N, S] and `action` [K, N, A]."""
        return self.raw_outputs(members, self.inputs(state, action), draws)

    @torch.no_grad()
    def outputs_of_all(self, state: Tensor, action: Tensor) -> Tensor:
        """Gives every member the same `state` [N, S] and `action` [N, A]; returns [E, N, D]."""
        return self.raw_outputs(
            self.members(), self.inputs(state, action).expand(self.size, -1, -1)
        )

    def mean_next_obs(self, state: Tensor, action: Tensor) -> Tensor:
        """Returns the members' mean prediction [N, O] for `state` [N, S] and `action` [N, A]."""
        return self.mean_obs(self.next_obs(self.outputs_of_all(state, action), state))

    def _class_logits(self, outputs: Tensor) -> Tensor:
        return outputs[..., self.class_slots].masked_fill(self.class_padding, -1e4)

    def _expected_error(self, outputs: Tensor) -> Tensor:
        return F.softplus(outputs[..., -1 - self.num_noisy : -1] - ERROR_OFFSET)

    def class_log_probs(self, outputs: Tensor) -> Tensor:
        """Returns the log-probabilities of all categories' classes, side by side as in `targets`."""
        return self._unpadded(self._class_logits(outputs).log_softmax(-1))

    def _unpadded(self, of_classes: Tensor) -> Tensor:
        return of_classes.flatten(-2).index_select(-1, self.real_classes)

    def expected(self, outputs: Tensor) -> Tensor:
        """Puts raw `outputs` on the scale of `targets`: logits become probabilities."""
        values = outputs[..., : self.num_quantities + 1] * (self.target_std > 0)
        classes = self._unpadded(self._class_logits(outputs).softmax(-1))
        return torch.cat([values, classes, outputs[..., -1:].sigmoid()], dim=-1)

    def observation_part(self, values: Tensor) -> Tensor:
        """Drops the reward and termination from anything laid out like the outputs."""
        split = self.num_quantities
        return torch.cat([values[..., :split], values[..., split + 1 : -1]], dim=-1)

    def next_obs(self, outputs: Tensor, state: Tensor, noise: Tensor | None = None) -> Tensor:
        """Decodes the next observation [..., O]; without `noise`, the most likely one.

        An exogenous entry is forecast to stay, give or take its usual change.
        """
        decoded = self._decoded(outputs, state, noise)
        if not self.has_exogenous:
            return decoded
        held = self.window.latest(state)
        if noise is not None and self.num_noisy:
            steps = noise[..., : self.num_noisy] * self.target_std[:-1]
            held = held + self._in_column_order(steps, 0.0)
        return torch.where(self.is_exogenous, held, decoded)

    def _decoded(self, outputs: Tensor, state: Tensor, noise: Tensor | None) -> Tensor:
        n = self.num_quantities
        change = outputs[..., :n]
        if noise is not None and self.num_noisy:
            std = math.sqrt(math.pi / 2) * self._expected_error(outputs)  # As of a Gaussian.
            if self.prior:  # A network with so many inputs learns part of the noise by heart.
                std = torch.where(self.prior.noise_std > 0, self.prior.noise_std, std)
            change = change.addcmul(std, noise[..., :n])
        change = torch.addcmul(self.target_mean[:n], change, self.target_std[:n])
        quantities = self._wrapped(self._quantities(state) + change, self.turn_starts).clamp(
            self.low[:n], self.high[:n]
        )
        if not self.num_categories:
            return quantities
        scores = self._class_logits(outputs)
        if noise is not None:
            scores = scores + noise[
                ..., self.num_noisy : self.num_noisy + self.class_slots.numel()
            ].unflatten(-1, self.class_slots.shape)
        chosen = scores.argmax(-1) + self.first_class
        return torch.cat([quantities, chosen], dim=-1).index_select(-1, self.column_order)

    def outcome(self, outputs: Tensor, state: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        """Returns a step's standardised reward and its logit for termination, [..., 2]."""
        if self.outcomes is None:
            return self.outcome_part(outputs)
        return self.outcomes.forward(
            self.inputs(state, action), self.window.latest(state), next_obs
        )

    def outcome_part(self, values: Tensor) -> Tensor:
        """Keeps only the reward and termination of anything laid out like the outputs."""
        return torch.stack([values[..., self.num_quantities], values[..., -1]], dim=-1)

    def reward(self, outcome: Tensor) -> Tensor:
        """Decodes the reward, [...]."""
        reward = self.target_mean[-1] + outcome[..., 0] * self.target_std[-1]
        return reward.clamp(self.low[-1], self.high[-1])

    def terminated(self, outcome: Tensor, noise: Tensor | None = None) -> Tensor:
        """Decodes termination, [...]. Nothing ends until a real episode has."""
        threshold = noise[..., -1] if noise is not None and self.num_noisy else 0
        slope, offset = self.termination_scale
        return (slope * outcome[..., 1] + offset > threshold) & self.can_terminate

    def disagreement(self, outputs: Tensor, other_outputs: Tensor) -> Tensor:
        """Root mean square difference of two predictions, in standard deviations of the change, [...]."""
        difference = self.observation_part(self.expected(outputs) - self.expected(other_outputs))
        return difference.square().mean(-1).sqrt()

    def change_stds(self) -> Tensor:
        """Returns the standard deviation of one step's change, [O]; 1 for a category."""
        return self._in_column_order(self.target_std[:-1], 1.0)

    def obs_stds(self) -> Tensor:
        """Returns the standard deviation of each observed entry."""
        return self._in_column_order(self.obs_std, 1.0)

    def difference(self, first: Tensor, second: Tensor) -> Tensor:
        """Subtracts observations [..., O]; angles the shorter way round."""
        if not self.encoder.has_angles:
            return first - second
        periods, plain = self._in_column_order(self.periods, 0.0), first - second
        turns = (plain / periods.clamp(min=1e-6)).round()
        return torch.where(periods > 0, plain - turns * periods, plain)

    def mean_obs(self, each: Tensor) -> Tensor:
        """Averages observations [K, ..., O] over their first axis; angles around the circle."""
        if not self.encoder.has_angles:
            return each.mean(0)
        mean = each[0] + self.difference(each, each[0]).mean(0)
        turned = self._wrapped(mean.index_select(-1, self.quantities), self.turn_starts)
        return mean.index_copy(-1, self.quantities, turned)

    def _in_column_order(self, quantities: Tensor, rest: float) -> Tensor:
        padded = F.pad(quantities, (0, self.num_categories), value=rest)
        return padded.index_select(-1, self.column_order)


def _lows_and_highs(ranges: list[tuple[float, float]]) -> Tensor:
    """Lays N ranges out as [2, N], with finite numbers for open ends."""
    return torch.tensor(ranges, dtype=torch.float32).view(-1, 2).T.nan_to_num()


def _note_flags(ensemble: Ensemble, *_: object) -> None:
    """Notes in a plain bool whether any entry is a two-valued flag, so that no rollout reads a tensor."""
    ensemble.has_flags = bool(ensemble.flag_values.any())


def flag_values(obs: Tensor, next_obs: Tensor) -> Tensor:
    """Returns both values [2, O] of each two-valued entry in the steps [N, O]; 0 for the others."""
    seen = torch.cat([obs, next_obs])
    ends = torch.stack(seen.aminmax(dim=0))
    return ends * ((seen[:, None] == ends).any(1).all(0) & (obs != next_obs).any(0))


def snapped(next_obs: Tensor, obs: Tensor, values: Tensor) -> Tensor:
    """Rounds each two-valued entry of `next_obs` [..., O] to the nearer of its two `values`.

    A contact or a relay would creep between them in a rollout, where no real state lies.
    """
    low, high = values
    nearer = torch.where(next_obs - low < high - next_obs, low, high)
    return torch.where((low < high) & ((obs == low) | (obs == high)), nearer, next_obs)
