"""A trial of one learner for all tasks: gradients of the return through the package's ensemble.

`python -m benchmarks.pathwise TASK STEPS [NAME=VALUE ...]` prints one line of JSON per evaluation.
"""

import json
import math
import sys
import time
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.tasks import TASKS, control_suite
from rllib_mbmpo.core.settings import DynamicsSettings
from rllib_mbmpo.core.spaces import FlatSpace
from rllib_mbmpo.core.trajectories import Transition, Transitions, as_float
from rllib_mbmpo.core.window import Window
from rllib_mbmpo.data.buffer import RealBuffer
from rllib_mbmpo.dynamics.ensemble import Ensemble
from rllib_mbmpo.dynamics.fitting import fit
from rllib_mbmpo.nets.preconditioning import make_optimiser

MEMBERS, CONTEXT = 3, 4


@dataclass(frozen=True)
class Choices:
    """What the trials vary."""

    seed: int = 200
    horizon: int = 6
    starts: int = 40  # For each member.
    updates: int = 100
    spans: tuple[float, ...] = (20.0, 200.0)  # The critic has a head for each 1 / (1 - discount).
    lam: float = 0.9
    entropy: float = 0.2  # The target, for each continuous entry.
    lr: float = 1e-3
    tau: float = 0.1
    end_gradient: float = 1.0
    inner_lr: float = 0.3
    centring: float = 0.3  # The share of the critic's mean error that its level takes up.
    judged: int = 5


def network(inputs: int, width: int, outputs: int) -> nn.Sequential:
    """Two hidden layers with layer norm."""
    layers = [nn.Linear(inputs, width), nn.LayerNorm(width), nn.SiLU()]
    layers += [nn.Linear(width, width), nn.LayerNorm(width), nn.SiLU(), nn.Linear(width, outputs)]
    layers[-1].weight.data *= 0.1
    layers[-1].bias.data *= 0
    return nn.Sequential(*layers)


@torch.no_grad()
def follow(slow: nn.Module, quick: nn.Module, rate: float) -> None:
    """Moves one network's weights towards the other's."""
    torch._foreach_lerp_([*slow.parameters()], [*quick.parameters()], rate)


class Draw(NamedTuple):
    """An action in the env's units, the policy's entropy, and a class's log-probability or 0."""

    action: Tensor
    entropy: Tensor
    log_prob: Tensor


class Learner:
    """The ensemble, a tanh-Gaussian or softmax policy with context inputs, and a state-value critic."""

    def __init__(self, env: gym.Env[Any, Any], choices: Choices) -> None:
        self.choices, self.rng = choices, np.random.default_rng(choices.seed)
        self.obs = FlatSpace(env.observation_space, "obs")
        self.action = FlatSpace(env.action_space, "action")
        size, columns = len(self.obs.columns), self.action.columns
        self.classes, self.entries = columns[0].classes, len(columns)
        self.centre = torch.tensor([float(c.centre) for c in columns])
        self.radius = torch.tensor([float(c.high - c.low) / 2 for c in columns])
        width = 16 * round(2 * size**0.33)
        self.dynamics = DynamicsSettings(
            MEMBERS, (width,) * 5, residual=True, waves=True, separate_rewards=True,
            separate_endings=False, filter_noise=False,
        )  # fmt: skip
        window = Window(self.obs.columns, columns)
        self.ensemble = Ensemble(window, self.dynamics, torch.manual_seed(choices.seed))
        self.fitter = make_optimiser(self.ensemble.weights, self.ensemble.network, True)
        self.buffer = RealBuffer(size, self.entries)
        self.policy = network(size + CONTEXT, width + 32, self.classes or 2 * self.entries)
        self.critic = network(size, width + 48, len(choices.spans))
        self.slow, self.deployed = (
            deepcopy(self.critic).requires_grad_(False),
            deepcopy(self.policy),
        )
        groups = [{"params": net.parameters()} for net in (self.policy, self.critic)]
        self.optimiser = torch.optim.AdamW(groups, choices.lr, (0.9, 0.99), fused=True)
        self.context, self.temperature = torch.zeros(MEMBERS, 1, CONTEXT), 0.01
        self.mean, self.scale = torch.zeros(size), torch.ones(size)
        self.spans = torch.tensor(choices.spans, dtype=torch.float32)
        self.level, self.width = torch.zeros_like(self.spans), torch.zeros_like(self.spans)

    def encode(self, state: Tensor) -> Tensor:
        """Standardises."""
        return ((state - self.mean) / self.scale).clamp(-10, 10)

    def draw(self, features: Tensor, context: Tensor, policy: Any = None) -> Draw:
        """Samples the learning policy, or takes the mode of the given one."""
        inputs = torch.cat([features, context.expand(*features.shape[:-1], -1)], -1)
        outputs, noisy = (policy or self.policy)(inputs), policy is None
        if self.classes:
            logs = outputs.log_softmax(-1)
            gumbel = -torch.empty_like(logs).exponential_().log() * noisy
            choice = (logs + gumbel).argmax(-1, keepdim=True)
            return Draw(
                choice.float(), -(logs.exp() * logs).sum(-1), logs.gather(-1, choice)[..., 0]
            )
        mean, raw = outputs.chunk(2, -1)
        log_std = 4.5 * (raw + 1.2).sigmoid() - 4
        std = log_std.exp()
        value = mean + std * torch.randn_like(mean) * noisy
        squash = 2 * (math.log(2) - value - F.softplus(-2 * value))
        entropy = (log_std + 1.419 + squash).mean(-1)
        return Draw(torch.addcmul(self.centre, value.tanh(), self.radius), entropy, 0 * entropy)

    def imagine(self, state: Tensor, context: Tensor, length: int) -> tuple[Tensor, ...]:
        """Returns states [H + 1, K, N, S], and each step's reward, survival, entropy and log-prob."""
        ensemble, states, draws = self.ensemble, [state], []
        members, outcomes = ensemble.network.unpack(ensemble.weights.detach()), ensemble.outcomes
        for _ in range(length):
            draws.append(self.draw(self.encode(state), context))
            outputs = ensemble(members, state, draws[-1].action)
            noise = torch.randn_like(state)
            state = ensemble.next_obs(outputs, state, noise)
            states.append(state)
        path = torch.stack(states)
        actions, entropy, log_prob = map(torch.stack, zip(*draws, strict=True))
        features = outcomes._features(ensemble.inputs(path[:-1], actions), path[:-1], path[1:])
        outcome = outcomes.network(outcomes.network.unpack(outcomes.weights.detach()), features)
        survival = 1 - outcome[..., 1].sigmoid() * ensemble.can_terminate
        survival = survival.detach().lerp(survival, self.choices.end_gradient)
        return path, ensemble.reward(outcome), survival, entropy, log_prob

    @torch.no_grad()
    def reached_states(self, count: int, length: int = 16) -> Tensor:
        """Returns real states and those that the policy reaches from them, [*, S]."""
        rows = self.buffer.draw_starts(MEMBERS * count, 2.0, 0.05, self.rng)
        starts = as_float(self.buffer.data.obs[rows]).view(MEMBERS, count, -1)
        path, _, survival, _, _ = self.imagine(starts, self.context, length)
        alive = (torch.rand_like(survival) < survival).cumprod(0) > 0
        return torch.cat([starts.flatten(0, 1), path[1:][alive]])

    def lambda_returns(self, rewards: Tensor, survival: Tensor, values: Tensor) -> Tensor:
        """Returns each step's, for each discount; [H, K, N, D]."""
        returns, later, gammas = [], values[-1], 1 - 1 / self.spans
        for step in reversed(range(len(rewards))):
            onward = values[step + 1].lerp(later, self.choices.lam)
            later = rewards[step, ..., None] + gammas * survival[step, ..., None] * onward
            returns.append(later)
        return torch.stack(returns[::-1])

    def update(self, pool: Tensor) -> None:
        """One step of policy and critic. A quarter of the rollouts, unadapted, give the inner step."""
        choices, count = self.choices, self.choices.starts
        prior = torch.zeros(MEMBERS, 1, CONTEXT, requires_grad=True)
        adapted = self.context.expand(-1, count - count // 4, -1)
        context = torch.cat([prior.expand(-1, count // 4, -1), adapted], 1)
        starts = pool[torch.randint(len(pool), (MEMBERS, count))]
        path, rewards, survival, entropy, log_prob = self.imagine(starts, context, choices.horizon)
        features = self.encode(path)
        values = self.level + self.width * self.slow(features)
        low, high = self.ensemble.low[-1].clamp(max=0), self.ensemble.high[-1].clamp(min=0)
        values = values + (values.clamp(self.spans * low, self.spans * high) - values).detach()
        targets = self.lambda_returns(rewards, survival, values)
        alive = torch.cat([torch.ones_like(survival[:1]), survival[:-1].detach()]).cumprod(0)
        weights = alive[..., None] / alive.sum()
        if self.classes:  # No gradient passes through a class.
            advantages = ((targets - values[:-1]) / self.width).detach().mean(-1)
            gain = (alive * advantages * log_prob).sum(0).mean()
        else:
            gain = (targets[0] / self.width).mean()
        policy_loss = -gain - self.temperature * (alive * entropy).sum(0).mean()
        errors = self.critic(features[:-1].detach()) - (targets.detach() - self.level) / self.width
        bias = (weights * errors.detach()).sum((0, 1, 2))
        self.optimiser.zero_grad()
        (policy_loss + (weights * (errors - bias).square()).sum()).backward()
        for net in (self.policy, self.critic):
            nn.utils.clip_grad_norm_(net.parameters(), 1.0, foreach=True)
        self.optimiser.step()
        with torch.no_grad():
            step = -choices.inner_lr * count * MEMBERS * prior.grad
            self.context.lerp_(step / step.norm(dim=-1, keepdim=True).clamp(min=1), 0.1)
            follow(self.slow, self.critic, choices.tau)
            self.rescale_values(targets[0].flatten(0, 1))
            self.level -= choices.centring * bias * self.width
            target = 0.5 * math.log(self.classes) if self.classes else choices.entropy
            miss = target - float((weights[..., 0] * entropy).sum())
            self.temperature = min(max(self.temperature * math.exp(0.05 * miss), 1e-5), 100)

    def rescale_values(self, targets: Tensor) -> None:
        """Moves the critics' scale towards that of `targets`, and keeps their values (PopArt)."""
        level = self.level.lerp(targets.mean(0), 0.05)
        width = self.width.lerp(targets.std(0) + 1e-8, 0.05)
        for last in (self.critic[-1], self.slow[-1]):
            last.weight.mul_((self.width / width)[:, None])
            last.bias.mul_(self.width).add_(self.level - level).div_(width)
        self.level, self.width = level, width

    def learn(self) -> None:
        """Fits the members, and takes a round of updates."""
        choices, data, steps = self.choices, self.buffer.data, len(self.buffer)
        age = steps / (steps + 4000)
        settings = replace(
            self.dynamics, lr=0.02 - 0.017 * age, weight_decay=0.2 - 0.17 * age,
            train_steps=round(150 - 60 * age), batch_size=round(64 + 224 * age),
        )  # fmt: skip
        fit(self.ensemble, self.fitter, self.buffer, settings, self.rng)
        self.mean, self.scale = as_float(data.obs.mean(0)), as_float(data.obs.std(0) + 1e-6)
        if not self.width.any():
            self.width += float(np.abs(data.reward).mean() + 1e-8)
        for update in range(choices.updates):
            if update % 10 == 0:
                pool = self.reached_states(32)
            self.update(pool)
            follow(self.deployed, self.policy, 1 / (5 + steps / 100))

    @torch.no_grad()
    def act(self, obs: Any, member: int | None) -> np.ndarray:
        """Explores with the policy adapted to `member`, or else acts as deployed."""
        features = self.encode(as_float(self.obs.flatten(obs)))
        if member is None:
            return self.draw(features, torch.zeros(CONTEXT), self.deployed).action.numpy()
        return self.draw(features, self.context[member, 0]).action.numpy()


def judge(learner: Learner, env: gym.Env[Any, Any], episodes: int) -> float:
    """Returns the deployed policy's mean return."""
    total = 0.0
    for seed in range(1000, 1000 + episodes):
        obs, ended = env.reset(seed=seed)[0], False
        while not ended:
            obs, reward, *ends, _ = env.step(learner.action.unflatten(learner.act(obs, None)))
            total, ended = total + float(reward), any(ends)
    return total / episodes


def run(task: str, steps: int, choices: Choices) -> None:
    """Learns every 100 steps at first, and less often as the data grows."""
    make = TASKS[task].make if task in TASKS else lambda: control_suite(task)
    env, judged, rows = make(), make(), []
    torch.manual_seed(choices.seed)
    learner, seconds, episode, due, mark = Learner(env, choices), 0.0, 0, 100, 1
    obs, started = env.reset(seed=choices.seed)[0], time.process_time()
    env.action_space.seed(choices.seed)
    for step in range(1, steps + 1):
        if len(learner.buffer):
            action = learner.act(obs, episode % MEMBERS)
        else:
            action = learner.action.flatten(env.action_space.sample())
        after, reward, *ends, _ = env.step(learner.action.unflatten(action))
        flat = learner.obs.flatten
        rows.append(Transition(flat(obs), action, float(reward), flat(after), *ends))
        obs, episode = (env.reset()[0], episode + 1) if any(ends) else (after, episode)
        if step in (due, steps):
            learner.buffer.add(Transitions.of_rows(rows))
            learner.learn()
            rows, due = [], due + round(100 + 200 * step / (step + 3000))
            if step >= mark * steps / choices.judged:
                seconds, mark = seconds + time.process_time() - started, mark + 1
                line = {"task": task, "steps": step, "seconds": round(seconds)}
                line |= {"return": round(judge(learner, judged, 3), 1)}
                print(json.dumps(line), flush=True)
                started = time.process_time()


if __name__ == "__main__":
    torch.set_num_threads(1)
    given = dict(word.split("=") for word in sys.argv[3:])
    run(sys.argv[1], int(sys.argv[2]), Choices(**{k: json.loads(v) for k, v in given.items()}))
