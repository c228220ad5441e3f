from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rllib_mbmpo.algorithm.imagination import MetaBatch, imagine, imagine_share
from rllib_mbmpo.algorithm.objective import adapt
from rllib_mbmpo.data.plant import KnownFunctions, Plant
from rllib_mbmpo.env.mbmpo_env import CartPoleWrapper
from rllib_mbmpo.errors import MBMPOWarning, TrainingError
from rllib_mbmpo.learning import learn
from rllib_mbmpo.model.learned_model import LearnedModel
from tests.helpers import Run, small


def rollouts_of(run, starts, length, known=None):
    policy, shape, generator = run.agent.policy, (*starts.shape[:2], length), torch.Generator()
    noises = run.ensemble.noise(shape, generator), policy.head.noise(shape, generator)
    model = LearnedModel(run.ensemble, known or run.simulator.known)
    weights = policy.weights.detach().expand(len(starts), -1)
    return imagine(model, policy, weights, starts, torch.zeros(*shape, 0), *noises)[0]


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
    run.steps.update(run.imagined())
    job = run.steps.job()
    whole, joined = (
        MetaBatch.join([imagine_share(share, run.model) for share in job.split(count)])
        for count in (1, runners)
    )
    assert whole.batch.mask.shape == (tasks, 8 * 5)
    torch.testing.assert_close(vars(whole.batch), vars(joined.batch), atol=1e-3, rtol=1e-3)
    assert np.isfinite(run.steps.update(joined)["total_loss"])


@given(st.integers(1, 20), st.integers(1, 7))
def test_members_are_used_evenly(tasks, members):
    run = Run(
        settings=small(dynamics={"ensemble_size": members, "train_steps": 1}, num_tasks=tasks)
    )
    ensemble = run.fit().ensemble
    # Each member moves the state by its own number.
    ensemble.weights.data.zero_()
    last_bias = ensemble.network.unpack(ensemble.weights.data)[-1][1]
    last_bias[:, 0, 0], last_bias[:, 0, 2] = torch.arange(members), -50
    for buffer, value in [("target_mean", 0), ("target_std", 1), ("low", -99), ("high", 99)]:
        ensemble.get_buffer(buffer).fill_(value)
    used = rollouts_of(run, torch.zeros(tasks, 1, 1), 1).states[:, 0, 1, 0].round().int().tolist()
    assert used == [task % members for task in range(tasks)]
    counts = [Counter(used)[member] for member in range(members)]
    assert max(counts) - min(counts) <= 1


def test_the_objective_starts_from_the_policy_that_sampled():
    run = Run(settings=small(**{"inner_adaptation_steps": 2, "inner_lr": 20.0})).trained().fit()
    run.steps.update(run.imagined())
    policy, after = run.agent.policy, run.imagined().batch
    context = adapt(policy, policy.weights, run.steps.before, run.settings.meta, True)

    def log_probs(context):
        views = policy.unpack(policy.weights, context)
        return policy.head.log_prob(
            policy.outputs(views, after.features), views.log_std, after.samples
        )

    torch.testing.assert_close(log_probs(context), after.log_probs)
    assert (log_probs(None) - after.log_probs).abs().max() > 0.01


def test_each_meta_step_but_the_first_adapts_and_the_adapted_policies_act():
    run = Run(settings=small(num_maml_steps=6))
    assert run.train()["imagination"]["num_adapting_steps"] == 5
    policy, adapted = run.agent.policy, run.agent.adapted
    assert (adapted != policy.weights).sum(1).tolist() == [policy.context_size] * 3
    for task in range(3):
        explorer = run.state.explorer(run.ledger, run.settings, 3 + task, "", None)
        assert torch.equal(explorer.rule._weights[0], adapted[task])


def test_rollouts_go_on_from_the_last_ones_unless_those_have_ended():
    def share_onward(**functions):
        run = Run(
            settings=small(rollouts_per_task=400, dynamics={"train_steps": 300}), **functions
        ).fit()
        run.steps.update(sampled := run.imagined())
        starts = run.steps.job().starts[:, ::4]
        return (starts == sampled.last_states[:, ::4]).float().mean().item()

    assert share_onward() == pytest.approx(0.47, abs=0.1)
    with pytest.warns(MBMPOWarning, match="disagrees"):
        assert share_onward(termination_fn=lambda obs: obs[:, 0] < 99) == 0


@pytest.mark.parametrize("env", [CartPoleWrapper, "CartPole-v1"])
def test_imagined_episodes_end_where_real_ones_would(env):
    run = Run(env, {"train_batch_size": 1000}).fit()
    buffer = run.buffer
    starts = buffer.states(buffer.episode_starts, run.window).expand(4, -1, -1)
    rollouts = rollouts_of(run, starts, 150)
    assert (rollouts.terminated & rollouts.valid).any(-1).float().mean() > 0.97
    # A random policy with white noise keeps the pole up for 22 steps.
    assert rollouts.valid.sum(-1).float().median() == pytest.approx(20, rel=0.25)


def test_user_functions_see_single_observations_and_the_window_shifts_exactly():
    run, shapes = Run(settings=small(history_length=3)).fit(), []

    def reward(obs, action, next_obs):
        shapes.append((obs.shape, next_obs.shape))
        return next_obs[:, 0]

    encoder = run.agent.policy.encoder
    rollouts = rollouts_of(run, torch.zeros(1, 1, 5), 4, KnownFunctions(reward))
    newest, change, _, older_change, _ = (encoder(rollouts.states) * encoder.scale + encoder.mean)[
        0, 0
    ].T
    assert shapes == [((4, 1), (4, 1))]
    torch.testing.assert_close(newest[1:], rollouts.rewards[0, 0])
    torch.testing.assert_close(change[1:], -newest.diff())
    torch.testing.assert_close(older_change[1:], change[:-1])


def test_the_rate_falls_over_the_second_half_of_an_iteration():
    def movement(step):
        run = Run(settings=small(**{"num_maml_steps": 8, "maml_optimizer_steps": 1})).fit()
        before = run.agent.policy.weights.detach().clone()
        run.steps.done = step
        run.steps.update(run.imagined())
        return (run.agent.policy.weights - before).abs().max().item()

    assert [movement(step) for step in (0, 4, 6)] == pytest.approx([3e-3, 3e-3, 1.5e-3], rel=1e-3)


def test_a_diverging_update_is_undone_and_stops_training_if_it_persists():
    run = Run().trained()
    run.change_meta(lr=1e38, num_maml_steps=20)
    run.fit()
    before = {name: value.clone() for name, value in run.agent.state_dict().items()}
    with (
        pytest.warns(MBMPOWarning, match="undone"),
        pytest.raises(TrainingError, match=r"lr=1e\+38"),
    ):
        for _ in range(10):
            assert run.steps.update(run.imagined()) == {}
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
    before = run.ensemble.weights.clone()
    with pytest.warns(MBMPOWarning, match="undone"), pytest.raises(TrainingError, match="diverged"):
        run.fit()
    assert torch.equal(run.ensemble.weights, before)
    assert len(run.buffer) == 30


def test_learning_makes_a_new_state_and_leaves_the_old_one_as_it_was():
    run = Run().trained()
    run.collect()
    before = {name: value.clone() for name, value in run.state.state_dict().items()}
    plant = Plant(run.held.obs, run.held.action, KnownFunctions(), 10)
    (first, _), (second, _) = (learn(run.state, run.ledger, plant, run.held.settings) for _ in "ab")
    torch.testing.assert_close(run.state.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert (run.findings.fits, first.dynamics.findings.fits) == (1, 2)
    assert not torch.equal(first.agent.learning, run.agent.learning)
