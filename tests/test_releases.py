"""What a release stored still opens."""

import json
import shutil
import zipfile

import numpy as np
import pytest

from rllib_mbmpo import MBMPO, MBMPOConfig, Trainer, load_model, load_policy
from rllib_mbmpo.data.spaces import space_to_json
from rllib_mbmpo.errors import InputError, MBMPOWarning
from rllib_mbmpo.storage.checkpoint import Checkpoint
from rllib_mbmpo.storage.migrations import migrated, renamed
from tests.env.test_goals import Reach
from tests.helpers import DATA, arrays_of, assert_same_arrays

# Each folder holds 2 iterations of 20 Pendulum steps. actions.json has what its writer did.
STORED = sorted(path for path in DATA.glob("format-*/*") if path.is_dir())


def assert_acts_as_it_did(folder, act):
    stored = json.loads((folder.parent / "actions.json").read_text())
    actions = [act(obs)[0] for obs in stored["observations"]]
    assert actions == pytest.approx(stored["actions"][folder.name], abs=1e-6)


def assert_whole_and_trains_on(folder, trainer, train):
    with np.load(folder / "mbmpo_state.npz") as archive:
        stored = {
            renamed(name): archive[name]
            for name in archive
            if "/" in name and "kl_coeffs" not in name and "averaging" not in name
        }
    arrays = arrays_of(trainer)
    assert_same_arrays({name: arrays[name] for name in stored}, stored)
    result = train()
    assert (result["training_iteration"], result["timesteps_total"]) == (3, 60)
    assert np.isfinite(result["learners"]["default_policy"]["total_loss"])
    np.testing.assert_array_equal(arrays_of(trainer)["data/obs"][:40], stored["data/obs"])


def acting(algo):
    memory = {"state": algo.get_initial_state(), "prev_action": None}

    def act(obs):
        action, state, _ = algo.compute_single_action(obs, prev_reward=-1.0, **memory)
        memory.update(state=state, prev_action=action)
        return action

    return act


@pytest.mark.parametrize("stored", STORED, ids=lambda path: f"{path.parent.name}-{path.name}")
class TestAStoredCheckpoint:
    @pytest.fixture
    def folder(self, stored, tmp_path_factory):
        """A copy, since a run's journal goes into the checkpoint that it was loaded from."""
        return (
            shutil.copytree(stored.parent, tmp_path_factory.mktemp("stored") / "copy") / stored.name
        )

    def test_opens_by_load_policy(self, folder):
        policy = load_policy(folder)
        assert_acts_as_it_did(folder, lambda obs: policy(obs, prev_reward=-1.0))

    @pytest.mark.filterwarnings("ignore:This checkpoint has format 1")
    def test_opens_by_trainer_load(self, folder, tmp_path):
        trainer = Trainer.load(folder, "Pendulum-v1", horizon=20)
        policy = load_policy(trainer.save(tmp_path))
        assert_acts_as_it_did(folder, lambda obs: policy(obs, prev_reward=-1.0))
        assert_whole_and_trains_on(folder, trainer, trainer.train)

    def test_opens_by_from_checkpoint(self, folder, ray_cluster):
        algo = MBMPO.from_checkpoint(folder)
        assert_acts_as_it_did(folder, acting(algo))
        assert_whole_and_trains_on(folder, algo.trainer, algo.train)
        algo.stop()

    def test_opens_in_a_config_that_sets_no_shape(self, folder, build):
        config = MBMPOConfig().environment("Pendulum-v1", horizon=20)
        algo = build(config.training(train_batch_size=20, num_maml_steps=1))
        algo.restore_from_path(folder)
        assert_acts_as_it_did(folder, acting(algo))
        assert_whole_and_trains_on(folder, algo.trainer, algo.train)


def test_format_1_needs_its_env_to_train_and_says_what_it_cannot_know(tmp_path):
    again = Trainer.load(DATA / "format-1" / "plain").save(tmp_path)
    with pytest.raises(InputError, match=r"env \(Pendulum-v1\).*env=\.\.\."):
        Trainer.load(again).train()
    with pytest.warns(MBMPOWarning, match="whether the run had env_config, reward_fn"):
        Trainer.load(again, "Pendulum-v1", horizon=20)


def test_a_run_of_0_3_trains_on_with_its_own_members_and_critic(tmp_path):
    folder = shutil.copytree(DATA / "format-3" / "plant", tmp_path / "copy")
    trainer = Trainer.load(folder, "Pendulum-v1", horizon=20)
    before = arrays_of(trainer)
    trainer.train()
    for name in ("dynamics.optimiser", "agent.critic_optimiser"):
        key = f"state/{name}.steps"
        assert arrays_of(trainer)[key] == 1.5 * before[key] > 0  # A third round follows two.


@pytest.mark.parametrize(("history_length", "has_goal"), [(1, False), (3, False), (1, True)])
def test_a_run_of_0_3_lacks_only_the_new_parts_that_it_would_use(history_length, has_goal):
    with zipfile.ZipFile(DATA / "format-3" / "plant" / "mbmpo_state.npz") as archive:
        old = json.loads(archive.read("description.json"))
    old["settings"]["history_length"] = history_length
    if has_goal:
        old["observation_space"] = space_to_json(Reach.observation_space)
    parts = migrated(old, None)["shapes"]["architecture"]
    lacking = [name for name, is_there in parts.items() if not is_there]
    assert lacking == ["held_action"] * (history_length > 1) + ["goals"] * has_goal


def test_format_1_keeps_the_defaults_of_its_time():
    shapes = Checkpoint.read(DATA / "format-1" / "plain").shapes
    assert shapes.member_hiddens == (64, 64) and not shapes.architecture.process_noise


@pytest.mark.parametrize("folder", STORED, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_stored_model_predicts_as_it_did(folder):
    then = json.loads((DATA / "predictions.json").read_text())[
        f"{folder.parent.name}/{folder.name}"
    ]
    now = load_model(folder).predict([1, 0, 0.5], [[0.5]] * 3).mean
    np.testing.assert_allclose(now, then, atol=1e-5)


@pytest.mark.parametrize("unit", ["a", "b"])
def test_a_fleet_of_0_3_with_a_unit_that_has_drifted(unit):
    folder = DATA / "fleet-0.3.0"
    then = json.loads((folder / "answers.json").read_text())[unit]
    actions = load_policy(folder / "saved", unit=unit)(np.array([[-0.2], [0], [0.3]]))
    predicted = load_model(folder / "saved", unit=unit).predict([0.1], [[0.5]] * 3).mean
    np.testing.assert_allclose([actions[:, 0], predicted[:, 0]], [*then.values()], atol=1e-5)


def test_a_runners_journal_of_0_3_opens_with_all_its_steps_and_counts(tmp_path):
    folder = shutil.copytree(DATA / "journal-0.3.0", tmp_path / "copy")
    trainer = Trainer.load(folder / "run")
    with np.load(folder / "steps.npz") as steps:
        arrays = {name.removeprefix("data/"): x for name, x in arrays_of(trainer).items()}
        for name in ("obs", "action", "reward", "next_obs"):
            np.testing.assert_array_equal(arrays[name], steps[name])
    account = Checkpoint.read(trainer.save(tmp_path / "saved")).account
    assert (account.sampled_steps, account.evaluation_steps, account.lost_steps) == (27, 6, 1)
