"""The meta-gradient, against two references that share no code with it."""

from dataclasses import replace

import higher
import pytest
import torch
from torch import nn
from torch.distributions import Categorical, Normal

from rllib_mbmpo.algorithm.batches import Batch
from rllib_mbmpo.algorithm.critic import standardise
from rllib_mbmpo.algorithm.meta_steps import minibatches, step_policy
from rllib_mbmpo.algorithm.objective import adapt, meta_loss, policy_loss
from rllib_mbmpo.algorithm.policy import Policy
from rllib_mbmpo.config.settings import MetaSettings, NetworkSettings
from rllib_mbmpo.data.columns import Column
from rllib_mbmpo.data.window import Window
from rllib_mbmpo.nets.optimisers import Adam
from tests.helpers import Run, small

ACTIONS = {"box": (Column(), Column()), "discrete": (Column(0, 2, classes=3),)}
LENGTHS = [9, 4, 1]
SETTINGS = MetaSettings(max_log_std=0.0, clip_param=0.2, entropy_coeff=0.0)
RATES = {"context": 0.3, "all": 0.05}  # No step is long enough to be shortened.


def make_policy(action, lstm=False):
    torch.manual_seed(0)
    network = NetworkSettings(
        fcnet_hiddens=(5,),
        fcnet_activation="tanh",
        use_lstm=lstm,
        lstm_cell_size=3,
        lstm_use_prev_action=True,
    )
    window = Window((Column(),) * 3, ACTIONS[action], length=3 if lstm else 1)
    policy = Policy(window, network, torch.Generator(), layer_norm=False).double()
    policy.weights.data = 0.4 * torch.randn_like(policy.weights)
    return policy


def make_batch(policy):
    shape = (len(LENGTHS), max(LENGTHS))
    features = torch.randn(*shape, policy.encoder.width).double()
    views = policy.unpack(policy.weights.detach().expand(len(LENGTHS), -1))
    outputs = policy.outputs(views, features)
    noise = policy.head.noise(shape, torch.default_generator).double()
    samples = policy.head.sample(outputs, views.log_std, noise)
    log_probs = policy.head.log_prob(outputs, views.log_std, samples) + 0.1 * torch.randn(shape)
    mask = (torch.arange(shape[1]) < torch.tensor(LENGTHS)[:, None]).double()
    return Batch(features, samples, log_probs, torch.randn(shape).double(), 0 * mask, mask)


class Plain(nn.Module):
    """The same policy from stock layers and distributions."""

    def __init__(self, policy):
        super().__init__()
        views = policy.unpack(policy.weights.detach())
        self.layers = nn.ModuleList(nn.Linear(*m.shape[1:]).double() for m, _ in views.layers)
        for layer, (matrix, bias) in zip(self.layers, views.layers, strict=True):
            layer.weight.data, layer.bias.data = matrix[0].T.clone(), bias[0, 0].clone()
        self.log_std = nn.Parameter(views.log_std[0, 0].clone())

    def forward(self, features, samples):
        out = self.layers[1](self.layers[0](features).tanh())
        if not self.log_std.numel():
            return Categorical(logits=out).log_prob(samples[:, 0].long())
        constant = 0.5 * torch.tensor(2 * torch.pi, dtype=torch.float64).log()
        return (Normal(out, self.log_std.exp()).log_prob(samples) + constant).sum(-1)


def higher_gradient(policy, before, after, steps, moved):
    plain = Plain(policy)
    for task, length in enumerate(LENGTHS):

        def terms(net, batch, at=(task, slice(length))):
            log_ratio = net(batch.features[at], batch.samples[at]) - batch.log_probs[at]
            return log_ratio.exp(), batch.advantages[at]

        sgd = torch.optim.SGD(
            plain.parameters() if moved == "all" else [plain.layers[0].bias], lr=RATES[moved]
        )
        with higher.innerloop_ctx(plain, sgd, copy_initial_weights=False) as (net, inner):
            for _ in range(steps):
                ratio, advantage = terms(net, before)
                inner.step(-(ratio * advantage).mean())
            ratio, advantage = terms(net, after)
            loss = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
            (loss / len(LENGTHS)).backward()
    parts = [part for layer in plain.layers for part in (layer.weight.grad.T, layer.bias.grad)]
    parts += [plain.log_std.grad] if plain.log_std.numel() else []
    return torch.cat([part.flatten() for part in parts])


def problem(action, lstm=False):
    policy = make_policy(action, lstm)
    return policy, make_batch(policy), make_batch(policy)


def loss_after_adaptation(policy, weights, before, after, settings, differentiable=True):
    context = adapt(policy, weights, before, settings, differentiable)
    return meta_loss(policy, weights, context, after, settings).total


@pytest.mark.parametrize("action", ACTIONS)
@pytest.mark.parametrize("steps", [0, 1, 2])
@pytest.mark.parametrize("moved", RATES)
def test_meta_gradient_equals_highers(action, steps, moved):
    policy, *batches = problem(action)
    settings = replace(
        SETTINGS, inner_adaptation_steps=steps, inner_parameters=moved, inner_lr=RATES[moved]
    )
    whole, first_order = (
        torch.autograd.grad(
            loss_after_adaptation(policy, policy.weights, *batches, settings, flag), policy.weights
        )[0][0]
        for flag in (True, False)
    )
    expected = higher_gradient(policy, *batches, steps, moved)
    assert expected.norm() > 0.05
    torch.testing.assert_close(whole, expected, rtol=1e-8, atol=1e-10)
    assert ((first_order - expected).norm() > 1e-3) == (steps > 0)


@pytest.mark.parametrize("action", ACTIONS)
@pytest.mark.parametrize(
    ("steps", "rate", "lstm"), [(1, 0.3, False), (2, 30.0, False), (1, 0.3, True)]
)
def test_meta_gradient_equals_finite_differences(action, steps, rate, lstm):
    policy, *batches = problem(action, lstm)
    settings = MetaSettings(
        inner_adaptation_steps=steps, inner_lr=rate, entropy_coeff=0.1, max_log_std=0.0
    )
    assert torch.autograd.gradcheck(
        lambda weights: loss_after_adaptation(policy, weights, *batches, settings), policy.weights
    )


@pytest.mark.parametrize(("rate", "is_shortened"), [(0.01, False), (1e4, True)])
def test_only_a_long_inner_step_is_shortened(rate, is_shortened):
    policy, batch, _ = problem("box")
    step, twice = (
        adapt(policy, policy.weights, batch, MetaSettings(inner_lr=r)) for r in (rate, 2 * rate)
    )
    torch.testing.assert_close(twice, step if is_shortened else 2 * step)
    assert (step.norm(dim=1) > 0.999).tolist() == [is_shortened] * 3


def test_the_outer_step_reads_the_post_adaptation_rollouts():
    def movement(pre_scale, post_scale):
        policy, before, after = problem("box")
        before.advantages.mul_(pre_scale)
        after.advantages.mul_(post_scale)
        settings = MetaSettings(entropy_coeff=0.0)
        start = policy.weights.detach().clone()
        policy.limit_std = lambda *_: None
        step_policy(
            policy, Adam(policy.weights), before, [after] * 4, settings, policy_loss, settings.lr
        )
        return (policy.weights - start).abs().max()

    assert movement(pre_scale=1, post_scale=0) < 1e-8  # Adam adds a tiny constant.
    assert movement(pre_scale=0, post_scale=1) > 1e-3


def test_adaptation_wins_on_tasks_whose_best_actions_conflict():
    generator, goals = torch.Generator().manual_seed(0), torch.tensor([[-0.7], [0.7]])
    settings, network = (
        MetaSettings(lr=1e-2, max_log_std=0.0, entropy_coeff=0.06),
        NetworkSettings(fcnet_hiddens=(8,), fcnet_activation="tanh"),
    )
    policy = Policy(Window((Column(),), (Column(-1, 1),)), network, generator)
    optimiser = Adam(policy.weights)

    @torch.no_grad()
    def sample(weights):
        features, mask, views = torch.ones(2, 128, 1), torch.ones(2, 128), policy.unpack(weights)
        outputs = policy.outputs(views, features)
        draws = policy.head.sample(outputs, views.log_std, policy.head.noise((2, 128), generator))
        rewards = -(policy.head.to_env(draws)[..., 0] - goals).square()
        log_probs = policy.head.log_prob(outputs, views.log_std, draws)
        batch = Batch(features, draws, log_probs, standardise(rewards, mask), rewards, mask)
        return batch, rewards.mean().item()

    returns = []
    for _ in range(60):
        weights = policy.weights.detach().expand(2, -1)
        before, return_before = sample(weights)
        context = adapt(policy, policy.weights, before, settings)
        after, return_after = sample(policy.with_context(policy.weights, context))
        batches = minibatches(after, torch.randperm(128, generator=generator), 4)
        step_policy(policy, optimiser, before, batches, settings, policy_loss, settings.lr)
        returns.append((return_before, return_after))
    before, after = torch.tensor(returns[-10:]).mean(0)
    # No single policy can beat -0.49, and the first adaptation gains little: the rest is learned.
    assert before < -0.45 and after > -0.15
    assert returns[0][1] < -0.45


@pytest.mark.parametrize("name", ["entropy_coeff", "gamma", "lr"])
def test_a_setting_follows_its_schedule_as_data_arrives(name):
    def weights(iterations, meta):
        run = Run(settings=small(**meta))
        return run.trained(iterations).agent.policy.weights.tolist()

    schedule = {f"{name}_schedule": ((30, 0.01), (60, 0.1))}
    assert weights(1, schedule) == weights(1, {name: 0.01})
    assert weights(2, schedule) != weights(2, {name: 0.01})
