"""The policy network, defined once for real steps, imagined steps, learning and export."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rllib_mbmpo.config.settings import NetworkSettings
from rllib_mbmpo.data.columns import num_features
from rllib_mbmpo.data.seeds import torch_generator
from rllib_mbmpo.data.window import Window
from rllib_mbmpo.nets.actions import ActionHead
from rllib_mbmpo.nets.custom import CustomNetwork, Network
from rllib_mbmpo.nets.encoder import Encoder
from rllib_mbmpo.nets.networks import MLP, Layers, derived, lstm_summary
from rllib_mbmpo.nets.optimisers import Adam, Descent, Learned

INITIAL_LOG_STD, MIN_LOG_STD = -0.3, -2.0
CLONING_STEPS, CLONING_LR, CLONED_LOG_STD = 400, 5e-3, -1.2


def network_of(settings: NetworkSettings, inputs: int, outputs: int, layer_norm: bool) -> Network:
    """Builds the network of the policy or the critic: the user's own, or an MLP."""
    if settings.custom_model:
        return CustomNetwork(settings.custom_model, inputs, outputs)
    sizes = (inputs, *settings.fcnet_hiddens, outputs)
    return MLP(sizes, settings.fcnet_activation, layer_norm=layer_norm)


class PolicyWeights(NamedTuple):
    """Views of a stack of weight vectors. `log_std` is [T, 1, quantities]."""

    layers: Layers
    lstm: Layers
    log_std: Tensor


class Policy(nn.Module):
    """Holds the meta-policy's `weights` [1, P], and evaluates any stack of such weights [T, P].

    With `use_lstm`, an LSTM reads the window's frames, oldest first, and the fully connected
    layers see its output beside the newest observation. Otherwise they see the whole state.
    """

    def __init__(
        self,
        window: Window,
        settings: NetworkSettings,
        generator: torch.Generator,
        layer_norm: bool = True,
    ):
        super().__init__()
        self.window, self.settings = window, settings
        self.encoder = Encoder(window.columns, window.successors)
        self.head = ActionHead(window.action)
        self.obs_width, self.frame_width = num_features(window.obs), num_features(window.frame)

        self.history_features = num_features(window.columns[: window.history_width])
        # Each entry of a mask is one-hot, and its first class is "forbidden".
        self.forbidden = derived([num_features(window.obs[:i]) for i in window.masks], torch.long)

        width, lstm_weights = self.encoder.width, torch.zeros(1, 0)
        self.lstm: MLP | None = None
        if settings.use_lstm:
            seen = [True] * self.obs_width
            seen += [settings.lstm_use_prev_action] * num_features(window.action)
            seen += [True] * window.with_rewards
            self.frame_inputs = derived(torch.tensor(seen).nonzero()[:, 0])
            self.lstm = MLP((sum(seen) + settings.lstm_cell_size, 4 * settings.lstm_cell_size))
            width += self.obs_width + settings.lstm_cell_size - self.history_features
            lstm_weights = self.lstm.initial(1, generator, last_scale=2.0)
        self.network = network_of(settings, width, self.head.width, layer_norm)
        _, first_bias = self.network.unpack(torch.zeros(1, self.network.num_weights))[0]
        self.context_size = first_bias.shape[-1]
        parts = [
            self.network.initial(1, generator, last_scale=0.01),
            lstm_weights,
            torch.full((1, self.head.num_quantities), INITIAL_LOG_STD),
        ]
        self._part_sizes = [part.shape[1] for part in parts]
        self.weights = nn.Parameter(torch.cat(parts, dim=1))

    @property
    def block_shapes(self) -> list[tuple[int, int]]:
        """The weights as one matrix for each layer, and a last row for all that follows the layers."""
        return [*self.network.block_shapes, (1, sum(self._part_sizes[1:]))]

    def zero_context(self, tasks: int, inner_parameters: str) -> Tensor:
        """Returns each task's change to the `inner_parameters` before any inner step, [T, C]."""
        size = self.weights.shape[1] if inner_parameters == "all" else self.context_size
        return self.weights.new_zeros(tasks, size)

    def parts(self, weights: Tensor) -> tuple[Tensor, ...]:
        """Views `weights` [T, P] as the network's, the LSTM's and the log standard deviations."""
        return weights.split_with_sizes(self._part_sizes, dim=1)

    def unpack(self, weights: Tensor, context: Tensor | None = None) -> PolicyWeights:
        """Views `weights` [T, P] as layers. Do it once for many calls.

        With a `context` [T, C], the weights are one set [1, P], and each task adds its row: to the
        first layer's bias, or if the context is as long as the weights, to all of them.
        """
        if context is not None and context.shape[1] == weights.shape[1]:
            weights, context = weights + context, None
        network, lstm, log_std = self.parts(weights)
        layers, gates = self.network.unpack(network), self.lstm.unpack(lstm) if self.lstm else []
        if context is not None:
            layers = [(matrix.expand(len(context), -1, -1), bias) for matrix, bias in layers]
            layers[0] = layers[0][0], layers[0][1] + context.unsqueeze(1)
        return PolicyWeights(layers, gates, log_std.unsqueeze(1))

    def with_context(self, weights: Tensor, context: Tensor) -> Tensor:
        """Returns each task's own weights, [T, P]. See `unpack`."""
        if context.shape[1] == weights.shape[1]:
            return weights + context
        start = self.unpack(weights).layers[0][0].numel()
        return weights + F.pad(context, (start, weights.shape[1] - start - self.context_size))

    def outputs(self, weights: PolicyWeights, features: Tensor) -> Tensor:
        """Maps encoded states [T, N, F] to the head's inputs [T, N, D]."""
        seen = features
        if self.lstm:
            frames = features[..., self.obs_width : self.history_features].split(
                self.frame_width, dim=-1
            )
            inputs = [frame.index_select(-1, self.frame_inputs) for frame in reversed(frames)]
            summary = lstm_summary(weights.lstm[0], inputs)
            newest, rest = features[..., : self.obs_width], features[..., self.history_features :]
            seen = torch.cat([newest, summary, rest], dim=-1)
        forbidden = features.index_select(-1, self.forbidden) if self.window.masks else None
        return self.head.masked(self.network(weights.layers, seen), forbidden)

    def forward(
        self, state: Tensor, noise: Tensor | None = None, weights: PolicyWeights | None = None
    ) -> Tensor:
        """Maps states [N, S] to env actions [N, A]. By default: the meta-policy, without noise."""
        weights = weights or self.unpack(self.weights)
        outputs = self.outputs(weights, self.encoder(state).unsqueeze(0))
        samples = self.head.sample(outputs, weights.log_std, noise)[0]
        return self.head.to_env(samples, self.window.last_action(state))

    @torch.no_grad()
    def limit_std(self, max_log_std: float) -> None:
        """Brings the meta-policy's log standard deviation back within its limits."""
        self.parts(self.weights)[-1].clamp_(min(MIN_LOG_STD, max_log_std), max_log_std)


def fit_clone(loss: Callable[[Tensor], Tensor], weights: Tensor, count: int) -> None:
    """Moves `weights` in place to minimise `loss`, which takes a batch of indices below `count`."""
    batches = torch.randint(count, (CLONING_STEPS, 256), generator=torch_generator(0))
    Descent(loss, Learned(weights, Adam(weights), CLONING_LR)).run([*batches.to(weights.device)])


def clone(policy: Policy, states: Tensor, actions: Tensor) -> None:
    """Fits `policy` in place to take `actions` [N, A] in `states` [N, S], with little noise."""
    head, features = policy.head, policy.encoder(states)
    samples = head.from_env(actions, policy.window.last_action(states))

    def loss(picks: Tensor) -> Tensor:
        outputs = policy.outputs(policy.unpack(policy.weights), features[None, picks])
        log_std = outputs.new_tensor(CLONED_LOG_STD)
        return -head.log_prob(outputs, log_std, samples[None, picks]).mean()

    fit_clone(loss, policy.weights, len(states))
    with torch.no_grad():
        policy.unpack(policy.weights).log_std.fill_(CLONED_LOG_STD)
