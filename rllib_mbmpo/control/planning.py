"""Model-predictive control in the ensemble, started from the policy and ended by the critic."""

import numpy as np
import torch
from torch import Tensor

from rllib_mbmpo.algorithm.critic import Critic, centred
from rllib_mbmpo.algorithm.policy import Policy
from rllib_mbmpo.control.limits import excess, intrusion, move_sizes
from rllib_mbmpo.data.seeds import torch_generator
from rllib_mbmpo.model.learned_model import LearnedModel

CANDIDATES, ROUNDS, ELITES = 40, 2, 5
LEAST_STEPS, MOST_STEPS = 8, 12
SIZES = (0.05, 1.0)  # The sizes of offsets to an action whose bounds are -1 and 1.
TAIL_STEPS, LATER_SHARE = 3.0, 0.2
TIME_CONSTANTS = (1.0, 3.0, 10.0)


class Planner:
    """Searches offsets to the policy's outputs, by the cross-entropy method.

    The policy stays in the loop, so each candidate keeps its feedback and the move limits. Each runs in
    all members. One that breaks a limit in any of them loses to all that break it by less. None goes
    deeper into a limit's margin than the policy would.
    """

    def __init__(
        self,
        policy: Policy,
        critic: Critic | None,
        model: LearnedModel,
        gamma: float,
        reward_centre: float,
        move_cost: float,
    ) -> None:
        """Takes the `gamma` and `reward_centre` of the critic. Without one, the last reward goes on."""
        self._policy, self._critic, self._model = policy, critic, model
        self._gamma, self._centre, self._move_cost = gamma, reward_centre, move_cost
        length = min(max(LEAST_STEPS, policy.window.length), MOST_STEPS)
        self._shapes = (-torch.arange(length)[:, None] / torch.tensor(TIME_CONSTANTS)).exp()
        shape = (ROUNDS, CANDIDATES, len(TIME_CONSTANTS), policy.head.width)
        sizes = torch.tensor(np.geomspace(*SIZES, CANDIDATES)).float()[:, None, None]
        self._draws = torch.randn(shape, generator=torch_generator(0)) * sizes
        self._draws[:, 0] = 0

    def __call__(self, states: Tensor, offset: Tensor | float = 0.0, step: int = 0) -> Tensor:
        """Returns the first action [N, A] of the best plan from each of `states` [N, S]."""
        return torch.stack([self._plan(state) for state in states + offset])

    def _plan(self, state: Tensor) -> Tensor:
        centre = torch.zeros_like(self._draws[0, 0])
        for number, draws in enumerate(self._draws):
            offsets = centre + draws / 2**number
            offsets[-1] = 0  # The policy itself.
            actions, returns, violations = self._outcomes(state, self._shapes @ offsets)
            # A candidate scores its mean lead over the policy, less the members' std of that lead.
            std, lead = torch.std_mean(returns - returns[:, -1:], dim=0, correction=0)
            crossing, nearing = violations
            nearing = torch.where(crossing > crossing.min(), torch.inf, nearing)
            allowed = nearing.min().maximum(violations[1, -1])
            scores = torch.where(nearing > allowed, -torch.inf, lead - std)
            best, order = scores.topk(ELITES)
            centre = offsets[order[best > -torch.inf]].mean(0)
        return actions[order[0]]

    def _outcomes(self, state: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the candidates' first actions [C, A], returns [E, C] and worst violations [2, C].

        Violations are measured with the limits tightened by the usual error, and then by the margin.
        """
        policy, model, (count, length, _) = self._policy, self._model, offsets.shape
        weights, window, ensemble = policy.unpack(policy.weights), policy.window, model.ensemble

        def act(states: Tensor, step: int) -> Tensor:
            features = policy.encoder.forward(states).flatten(0, 1)[None]
            outputs = (
                policy.outputs(weights, features).view(model.size, count, -1) + offsets[:, step]
            )
            return policy.head.to_env(
                policy.head.sample(outputs, weights.log_std, None), window.last_action(states)
            )

        paths = model.roll_out(state.expand(count, -1), act, length)
        rewards = centred(paths.rewards, paths.terminated, self._centre, self._gamma)
        if self._move_cost:
            rewards -= self._move_cost * move_sizes(window, paths.states[:, :, :-1], paths.actions)
        rewards *= paths.valid
        if self._critic is None:
            rest = rewards[..., -1] * TAIL_STEPS
        else:
            rest = self._critic(policy.encoder(paths.states[:, :, -1])) * ~paths.terminated.any(-1)
        returns = rewards @ self._gamma ** torch.arange(length) + self._gamma**length * rest
        violations = torch.zeros(2, count)
        if window.limited:
            reached = window.latest(paths.states[:, :, 1:])
            crossing = excess(ensemble, reached) + ensemble.usual_errors[ensemble.limited]
            crossing /= ensemble.obs_stds()[ensemble.limited]
            depths = torch.stack([crossing, intrusion(ensemble, reached)]).relu().sum(-1)
            # Only the first action is taken, so a plan may not make up later for going near now.
            depths[1] *= LATER_SHARE ** torch.arange(length)
            violations = depths.sum(-1).amax(1)
        return paths.actions[0, :, 0], returns.nan_to_num(-1e30), violations
