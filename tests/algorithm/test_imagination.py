from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rllib_mbmpo.algorithm.imagination import MetaBatch, draw_noise, imagine, imagine_share
from rllib_mbmpo.algorithm.objective import adapt
from rllib_mbmpo.env.mbmpo_env import CartPoleWrapper
from rllib_mbmpo.errors import MBMPOWarning, TrainingError
from rllib_mbmpo.model.learned_model import KnownFunctions, LearnedModel
from tests.helpers import Run, small
from tests.toy_envs import Point


def rollouts_of(run, starts, length, known=None):
    agent, shape = run.agent, (*starts.shape[:2], length)
    noise = draw_noise(agent.policy, run.model, shape, torch.Generator().manual_seed(0))
    weights = agent.policy.weights.detach().expand(len(starts), -1)
    return imagine(
        LearnedModel(agent.ensemble, known or run.simulator.known),
        agent.policy,
        weights,
        starts,
        noise,
    )


@given(
    st.integers(1, 12), st.integers(1, 6), st.integers(1, 9), st.integers(1, 5), st.integers(0, 2)
)
def test_any_counts_split_and_join_to_the_same_batch(tasks, members, horizon, runners, inner):
    settings = small(
        dynamics={"ensemble_size": members, "train_steps": 2},
        **{"inner_adaptation_steps": inner},
        num_tasks=tasks,
    )
    run = Run(settings=settings, horizon=horizon, termination_fn=lambda obs: obs[:, 0] > 1).fit()
    run.steps.update(run.imagined(), 0)
    job = run.job()
    whole, joined = (
        MetaBatch.join([imagine_share(share, run.model) for share in job.split(count)])
        for count in (1, runners)
    )
    assert whole.batch.mask.shape == (tasks, 8 * min(horizon, 5))
    torch.testing.assert_close(vars(whole.batch), vars(joined.batch), atol=1e-3, rtol=1e-3)
    assert np.isfinite(run.steps.update(joined, 1)["total_loss"])


@given(st.integers(1, 20), st.integers(1, 7))
def test_members_are_used_evenly(tasks, members):
    settings = small(
        dynamics={"ensemble_size": members, "train_steps": 1, "separate_rewards": False},
        num_tasks=tasks,
    )
    run = Run(settings=settings).fit()
    ensemble = run.agent.ensemble
    # Each member pays its own number as the reward.
    ensemble.weights.data.zero_()
    ensemble.network.unpack(ensemble.weights.data)[-1][1][:, 0, 1] = torch.arange(members)
    for buffer, value in [("target_mean", 0), ("target_std", 1), ("low", -9), ("high", 9)]:
        ensemble.get_buffer(buffer).fill_(value)
    used = (run.imagined().returns.mean(1) / 5).round().int().tolist()
    assert used == [task % members for task in range(tasks)]
    counts = [Counter(used)[member] for member in range(members)]
    assert max(counts) - min(counts) <= 1


def test_the_objective_starts_from_the_policy_that_sampled():
    run = Run(settings=small(**{"inner_adaptation_steps": 2, "inner_lr": 20.0})).trained().fit()
    run.steps.update(run.imagined(), 0)
    policy, after = run.agent.policy, run.imagined().batch
    context = adapt(policy, policy.weights, run.steps.before, run.steps.settings, True)

    def log_probs(context):
        views = policy.unpack(policy.weights, context)
        return policy.head.log_prob(
            policy.outputs(views, after.features), views.log_std, after.samples
        )

    torch.testing.assert_close(log_probs(context), after.log_probs)
    assert (log_probs(None) - after.log_probs).abs().max() > 0.05


def test_each_meta_step_but_the_first_adapts_and_the_adapted_policies_act():
    run = Run(settings=small(num_maml_steps=6, hold_back=False))
    assert run.train()["imagination"]["num_adapting_steps"] == 5
    policy, adapted = run.agent.policy, run.agent.adapted
    assert (adapted != policy.weights).sum(1).tolist() == [policy.context_size] * 3
    first, second = (run.agent.explorer(episode)._weights.layers[0][1] for episode in (3, 4))
    assert torch.equal(torch.cat([first, second]), policy.unpack(adapted[:2]).layers[0][1])


def test_rollouts_go_on_from_the_last_ones_unless_those_have_ended():
    def share_onward(**functions):
        run = Run(settings=small(rollouts_per_task=400, max_uncertainty=None), **functions).fit()
        run.steps.update(sampled := run.imagined(), 0)
        starts = run.job().starts[:, ::4]
        return (starts == sampled.last_states[:, ::4]).float().mean().item()

    assert share_onward() == pytest.approx(0.5, abs=0.1)
    with pytest.warns(MBMPOWarning, match="disagrees"):
        assert share_onward(termination_fn=lambda obs: obs[:, 0] < 99) == 0


def test_optimism_pays_where_poor_members_disagree_and_about_nothing_on_the_data():
    run = Run("Pendulum-v1", small(dynamics={"train_steps": 5}, optimism=1.0)).fit()
    near = run.agent.buffer.states(np.arange(200), run.agent.window).expand(3, -1, -1)

    def bonus(starts):
        paths = run.model.roll_out(torch.arange(3), starts, lambda s, _: 0 * s[..., :1], 1)
        return paths.bonus.mean().item() / run.model.optimism.weight

    assert abs(bonus(near)) < 0.15 < bonus(5 * near)
    assert (
        Run(Point, small(dynamics={"train_steps": 300}, optimism=1.0)).fit().model.optimism is None
    )


@pytest.mark.parametrize("env", [CartPoleWrapper, "CartPole-v1"])
def test_imagined_episodes_end_where_real_ones_would(env):
    run = Run(env, {"train_batch_size": 1000, "noise_colour": 0}).fit()
    buffer = run.agent.buffer
    starts = buffer.states(buffer.episode_starts, run.agent.window).expand(5, -1, -1)
    rollouts = rollouts_of(run, starts, 150)
    assert (rollouts.terminated & rollouts.valid).sum(-1).eq(1).all()
    real_length = len(buffer) / len(buffer.episode_starts)
    assert rollouts.valid.sum(-1).float().mean() == pytest.approx(real_length, rel=0.2)


def test_user_functions_see_single_observations_and_the_window_shifts_exactly():
    run, shapes = Run(settings=small(history_length=3)).fit(), []

    def reward(obs, action, next_obs):
        shapes.append((obs.shape, next_obs.shape))
        return next_obs[:, 0]

    encoder = run.agent.policy.encoder
    rollouts = rollouts_of(run, torch.zeros(1, 1, 5), 4, KnownFunctions(reward))
    newest, change, _, older_change, _ = (rollouts.features * encoder.scale + encoder.mean)[0, 0].T
    assert shapes == [((4, 1), (4, 1))]
    torch.testing.assert_close(newest[1:], rollouts.rewards[0, 0])
    torch.testing.assert_close(change[1:], -newest.diff())
    torch.testing.assert_close(older_change[1:], change[:-1])


def test_the_rate_falls_over_the_second_half_of_an_iteration():
    def movement(step):
        run = Run(settings=small(**{"num_maml_steps": 8, "maml_optimizer_steps": 1})).fit()
        before = run.agent.policy.weights.detach().clone()
        run.loop.update_meta_policy(run.imagined(), step)
        return (run.agent.policy.weights - before).abs().max().item()

    assert [movement(step) for step in (0, 4, 6)] == pytest.approx([3e-3, 3e-3, 1.5e-3], rel=1e-3)


def test_a_wild_critic_cannot_push_its_own_targets_out_of_reach():
    run = Run().fit()
    run.agent.critic.mean.fill_(1e9)
    assert run.imagined().batch.value_targets.abs().max() < 1000


def test_disagreement_attracts_only_while_there_is_nothing_to_climb():
    def shaping(env):
        return Run(env, {"noise_colour": 0}).fit().model.shaping  # Pink noise may find the goal.

    assert shaping("MountainCar-v0").weight > 0
    assert shaping("MountainCarContinuous-v0").weight > 0
    assert shaping("CartPole-v1") is None
    assert shaping("Pendulum-v1") is None


def test_disagreement_repels_when_the_env_is_never_stepped(tmp_path):
    logger = Run()
    logger.collect()
    run = Run.load(logger.save(tmp_path), Point, max_real_steps=0)
    job = run.fit().job()
    policy, weights = job.policy, job.policy.weights.detach().expand(3, -1)
    noise = draw_noise(policy, run.model, (3, 8, 1), torch.Generator().manual_seed(0))
    near, far = (
        imagine(run.model, policy, weights, starts, noise).bonus.mean()
        for starts in (job.starts, job.starts + 20)
    )
    assert far < 10 * near <= 0 and far < 0


def test_a_diverging_update_is_undone_and_stops_training_if_it_persists():
    run = Run().trained()
    before = {name: value.clone() for name, value in run.agent.state_dict().items()}
    run.steps.settings = replace(run.steps.settings, lr=1e38)
    with (
        pytest.warns(MBMPOWarning, match="undone"),
        pytest.raises(TrainingError, match=r"lr=1e\+38"),
    ):
        for _ in range(10):
            assert run.steps.update(run.imagined(), 0) == {}
    torch.testing.assert_close(run.agent.state_dict(), before, rtol=0, atol=0)


def test_a_reward_function_that_gives_only_nan_is_named():
    run = Run(reward_fn=lambda obs, action, next_obs: np.full(len(obs), np.nan))
    with (
        pytest.warns(MBMPOWarning),
        pytest.raises(TrainingError, match="reward function gives NaN"),
    ):
        run.trained(5)


def test_a_diverging_fit_is_undone_and_stops_training_if_it_persists():
    run = Run(settings=small(dynamics={"lr": 1e30}))
    before = run.agent.ensemble.weights.clone()
    with pytest.warns(MBMPOWarning, match="undone"), pytest.raises(TrainingError, match="diverged"):
        run.fit()
    assert torch.equal(run.agent.ensemble.weights, before)
    assert len(run.agent.buffer) == 30


class Ledge(Point):
    """Pays about 1 a step, less `cost`. Past 0.5 it ends, with a penalty of 1,000."""

    _max_episode_steps = 100

    def __init__(self, cost=0.0):
        super().__init__()
        self.cost = cost

    def step(self, action):
        obs, reward, *_ = super().step(action)
        has_fallen = bool(obs[0] > 0.5)
        return obs, -1e3 if has_fallen else 1 + reward / 100 - self.cost, has_fallen, False, {}


def last_steps(cost=0.0, **settings):
    """Returns the reward of a step off the ledge, and that with the bonus which learning adds."""
    given = small(dynamics={"train_steps": 5}, gamma=0.9, train_batch_size=300, **settings)
    run = Run(lambda: Ledge(cost), given, termination_fn=lambda obs: obs[:, 0] > 0.5).fit()
    paths = run.model.roll_out(torch.arange(3), torch.ones(3, 1, 1), lambda s, _: 0 * s, 1)
    assert paths.terminated.all()
    return paths.rewards.mean().item(), (paths.rewards + paths.bonus).mean().item()


@pytest.mark.parametrize(("optimism", "felt"), [(0.0, -1e3), (0.5, -250), (1.0, 0)])
def test_optimism_eases_the_penalty_of_an_end_but_leaves_the_reward(optimism, felt):
    assert last_steps(optimism=optimism) == pytest.approx((-1e3, felt), abs=2)


def test_an_eased_end_still_costs_as_much_as_going_on_poorly():
    assert last_steps(cost=6.0, optimism=1.0)[1] <= -5 / (1 - 0.9) + 1


def test_a_run_with_limits_feels_the_whole_penalty():
    assert last_steps(limits={0: (-4, 4)})[1] == pytest.approx(-1e3, abs=2)
