"""Starts the policy as a copy of another controller."""

import torch
from torch import Tensor

from rllib_mbmpo.maml.policy import Policy
from rllib_mbmpo.nets.adam import Adam

STEPS, BATCH_SIZE, LR = 400, 256, 5e-3
LOG_STD = -1.2


def clone(policy: Policy, states: Tensor, actions: Tensor, generator: torch.Generator) -> None:
    """Fits `policy` in place to take `actions` [N, A] in `states` [N, S], with little noise."""
    head, optimiser = policy.head, Adam(policy.weights)
    features = policy.encoder(states)
    samples = head.from_env(actions, policy.window.last_action(states))
    for step in range(STEPS):
        picks = torch.randint(len(states), (BATCH_SIZE,), generator=generator).to(states.device)
        outputs = policy.outputs(policy.unpack(policy.weights), features[None, picks])
        likelihood = head.log_prob(outputs, outputs.new_tensor(LOG_STD), samples[None, picks])
        (gradient,) = torch.autograd.grad(-likelihood.mean(), policy.weights)
        optimiser.step(policy.weights, gradient, LR * (1 - step / STEPS))
    with torch.no_grad():
        policy.unpack(policy.weights).log_std.fill_(LOG_STD)
