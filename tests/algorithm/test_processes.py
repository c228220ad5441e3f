"""The other cores, on real child processes."""

import gc
import pickle
import time
from functools import partial

import numpy as np
import pytest
import torch

from rllib_mbmpo.algorithm import processes
from rllib_mbmpo.algorithm.learners import Learners, pack
from rllib_mbmpo.errors import MBMPOWarning
from tests.helpers import Run, arrays_of, assert_same_arrays, small
from tests.toy_envs import Point


@pytest.fixture(autouse=True)
def any_size_gains(monkeypatch):
    monkeypatch.setattr(processes, "WEIGHTS_FOR_CORES", 0)


def up(learners):
    deadline = time.monotonic() + 120
    while not learners.connect():
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return learners


def on_cores(count, precondition=True, steps=5):
    rate = 6e-3 if precondition else 1e-7  # The critic always has one, which magnifies rounding.
    settings = small(dynamics={"precondition": precondition}, critic_lr=rate, num_maml_steps=steps)
    return Run(Point, settings, num_cpus_for_main_process=count)


def test_two_cores_equal_one_within_rounding_where_no_step_is_imagined_ahead():
    with on_cores(1, False, steps=2) as one, on_cores(2, False, steps=2) as two:
        two._loop.learners = up(Learners([processes.Helper(1)]))
        one.train(), two.train()
        assert two._loop.learners.traffic > 0 and not one._loop.learners.others
        for name in ("ensemble.weights", "policy.weights", "adapted"):
            expected, found = (arrays_of(run)[f"agent/{name}"] for run in (one, two))
            np.testing.assert_allclose(found, expected, atol=1e-3, err_msg=name)


def test_the_next_rollouts_start_before_each_update_but_for_the_last(monkeypatch):
    with on_cores(2) as run:
        learners = run.loop.learners = up(Learners([processes.Helper(1)]))
        imagine, updates = learners.imagine, []
        counters = run.agent.counters
        monkeypatch.setattr(
            learners, "imagine", lambda *a: updates.append(counters.updates) or imagine(*a)
        )
        run.collect()
        run.loop.learn()
    assert updates == [0, 0, 1, 2, 4, 4]


def test_each_update_gets_rollouts_as_if_the_present_policy_had_drawn_them():
    with on_cores(2) as run:
        run.loop.learners = up(Learners([processes.Helper(1)]))
        policy = run.fit().agent.policy
        for step in range(run.steps.count):
            sampled = run.loop.imagine_adapted(step)
            batch, views = sampled.batch, policy.unpack(policy.weights, run.steps.context)
            outputs = policy.outputs(views, batch.features)
            log_probs = policy.head.log_prob(outputs, views.log_std, batch.samples)
            torch.testing.assert_close(batch.log_probs, log_probs, atol=1e-4, rtol=0)
            run.loop.update_meta_policy(sampled, step)


@pytest.mark.parametrize(("width", "busy"), [(16, [True, False]), (512, [True, True])])
def test_only_large_members_take_several_to_imagine(width, busy):
    run = Run(Point, small(dynamics={"fcnet_hiddens": (width,)})).fit()
    learners, job = up(Learners([processes.Helper(1), processes.Helper(1)])), run.job()
    wait = learners.imagine(job, run.model)
    assert [learners.links[index].is_busy for index in range(2)] == busy
    torch.testing.assert_close(wait().returns, run.loop.runners.imagine(job, run.model).returns)
    learners.close()


def test_a_seed_repeats_whether_the_helper_is_up_absent_or_killed(monkeypatch):
    with on_cores(2) as helped, on_cores(2) as absent:
        learners = helped._loop.learners = up(Learners([processes.Helper(1)]))
        helped.trained(2)
        learners.others[0].process.kill()
        with pytest.warns(MBMPOWarning, match="Learner 1 was lost"):
            assert helped.train()["fault_tolerance"]["num_learners_lost"] == 1
        up(learners)
        helped.train()
        monkeypatch.setattr(processes.Helper, "is_up", lambda _: False)
        assert_same_arrays(arrays_of(absent.trained(4)), arrays_of(helped))
        assert absent._loop.learners.traffic == 0


def test_a_helper_ends_with_its_trainer_closed_or_not():
    closed, dropped = on_cores(2).trained(), on_cores(2).trained()
    children = [run._loop.learners.others[0].process for run in (closed, dropped)]
    assert [child.poll() for child in children] == [None, None]
    closed.close()
    del dropped
    gc.collect()
    assert None not in [child.poll() for child in children]


def test_a_reply_that_nobody_waited_for_is_not_taken_for_the_next():
    learners = up(Learners([processes.Helper(1)]))
    learners.start([partial(str, "old"), str])
    assert learners.start([partial(str, "new"), partial(str, "own")])() == ["new", "own"]
    learners.close()


def test_an_error_in_a_helper_is_raised_here():
    learners = up(Learners([processes.Helper(1)]))
    with pytest.warns(MBMPOWarning), pytest.raises(ValueError, match="no number"):
        learners.start([partial(int, "no number"), int])()
    learners.close()


def test_one_that_cannot_start_is_reported_and_not_missed(monkeypatch):
    monkeypatch.setattr(processes, "PROGRAM", "raise SystemExit(1)")
    learners = Learners([processes.Helper(1)])
    learners.others[0].process.wait()
    with pytest.warns(MBMPOWarning, match="did not start"):
        assert learners.start([int, str])() == [0, ""]


def test_a_program_that_embeds_python_is_not_started_again(monkeypatch):
    monkeypatch.setattr(processes.sys, "executable", "/opt/plant/console")
    assert not on_cores(2).trained()._loop.learners.others


def test_a_view_travels_without_the_rest_of_its_storage():
    weights = torch.nn.Parameter(torch.randn(100, 1_000))
    packed = pack({"row": weights.detach()[3], "bias": torch.nn.Parameter(torch.ones(2))})
    copy = pickle.loads(packed)
    assert len(packed) < 5_000
    assert torch.equal(copy["row"].add_(1), weights[3] + 1) and copy["bias"].requires_grad
